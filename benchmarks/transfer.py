"""`python -m benchmarks.transfer`: measures performance by local stay count, with and without `--from`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from matplotlib.figure import Figure

from efficare.artifacts.bundle import load_bundle
from efficare.data.dataset import Dataset
from efficare.evaluation.bootstrap import PatientBootstrap, compute_paired_differences, summarize_replicates
from efficare.evaluation.folds import find_stay_indices, pool_predictions
from efficare.evaluation.predictions import Predictions, predict_samples
from efficare.inference.context import InferenceContext
from efficare.tasks.metrics import Replicates
from efficare.tasks.registry import load_dataset_tasks
from efficare.utils.workers import get_cpu_count
from spark_jobs.resplit import resplit_dataset
from spark_jobs.session import open_spark_runner
from spark_jobs.splits import add_validation_split, assign_fold_splits, hash_ids
from trainer.config import TrainConfig
from trainer.experiments.crossval import is_built
from trainer.experiments.experiment import Experiment, load_or_compute_predictions

FOLD_COUNT = 3
PRETRAINED = "Pretrained, no fine-tuning"
FINE_TUNED = "With --from"
FROM_SCRATCH = "From scratch"


def subsample_split(stays: pd.DataFrame, split: pd.Series, size: int) -> pd.Series:
    """Keep the entire test split, and `size` other stays for training and validation combined."""
    is_candidate = split.notna() & (split != "test")
    order = pd.Series(hash_ids(stays.patient_id, "local"))[is_candidate].rank(method="first")
    mask = (split == "test") | (order <= size).reindex(split.index, fill_value=False)
    return add_validation_split(stays[mask], split[mask] == "test", None, 0).reindex(split.index)


def predict_fold(experiment: Experiment, fold: Dataset, parent: str, task: str) -> dict[str, Predictions]:
    def predict_pretrained() -> dict[str, Predictions]:
        bundle = load_bundle(parent)
        target_task = replace(load_dataset_tasks(fold, [task])[0], head=bundle.tasks[0].name)
        return predict_samples(InferenceContext(parent, bundle, fold, "test"), [target_task])

    directory = fold.path.parent
    predictions = {PRETRAINED: load_or_compute_predictions(directory / "parent", task, predict_pretrained)}
    for title, run, pretrained_model in (
        (FINE_TUNED, directory / "tuned", parent),
        (FROM_SCRATCH, directory / "alone", None),
    ):
        config = TrainConfig(dataset=fold.path, run=run, tasks=(task,), from_=pretrained_model, resume=True)
        predictions[title] = load_or_compute_predictions(
            run / "predictions", task, partial(experiment.train_and_predict, config, fold)
        )
    return predictions


def plot_learning_curves(scores: dict[int, dict[str, Replicates]], path: Path) -> None:
    figure = Figure((5, 3.2), layout="constrained")
    axes = figure.subplots()
    for title in (FINE_TUNED, FROM_SCRATCH, PRETRAINED):
        aurocs = np.stack([replicates[title]["auroc"] for replicates in scores.values()])
        axes.plot(list(scores), aurocs[:, 0], "--" if title == PRETRAINED else "o-", label=title)
        if title != PRETRAINED:
            axes.fill_between(list(scores), *np.percentile(aurocs[:, 1:], [2.5, 97.5], axis=1), alpha=0.15)
    axes.set(xscale="log", xlabel="Local stays", ylabel="AUROC in held-out hospitals")
    axes.set_xticks(list(scores), map(str, scores))
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def main(dataset: Path, parent: str, task: str, out: Path, sizes: tuple[int, ...] = (100, 400, 1600)) -> None:
    """Cross-validate with three folds of held-out sites. Without fine-tuning, `parent` uses its first task's head."""
    out.mkdir(parents=True, exist_ok=True)
    full_dataset = Dataset(dataset)
    (target_task,) = load_dataset_tasks(full_dataset, [task])
    stays = full_dataset.all_stays.select(["patient_id", "site"]).to_pandas()
    paths = {
        size: [out / f"{size}-fold-{fold_index + 1}" / "dataset" for fold_index in range(FOLD_COUNT)] for size in sizes
    }
    with open_spark_runner(None, get_cpu_count(), out) as spark:
        for size in sizes:
            for path, split in zip(paths[size], assign_fold_splits(stays, FOLD_COUNT, "site", 0), strict=True):
                if not is_built(path):
                    resplit_dataset(
                        spark, full_dataset, subsample_split(stays, split, size), "fold of whole sites", path
                    )

    resume_config = {"dataset": full_dataset.fingerprint, "parent": load_bundle(parent).fingerprint, "task": task}
    experiment = Experiment(out / "transfer.json", "transfer", resume_config, None)
    bootstrap = PatientBootstrap(full_dataset.all_stays)
    scores = {}
    for size in sizes:
        folds = list(map(Dataset, paths[size]))
        parts = [predict_fold(experiment, fold, parent, task) for fold in folds]
        stay_indices = [find_stay_indices(fold.get_stays("test"), full_dataset.all_stays) for fold in folds]
        scores[size] = {
            title: bootstrap.compute_replicates(
                target_task, pool_predictions([part[title] for part in parts], stay_indices)
            )
            for title in parts[0]
        }
        # Per-fold calibration changes the ranking of risks across folds, but not within a fold.
        within_fold_aurocs = {}
        for title in parts[0]:
            per_fold = (
                pool_predictions([part[title]], [indices]) for part, indices in zip(parts, stay_indices, strict=True)
            )
            within_fold_aurocs[title] = np.mean(
                [bootstrap.compute_replicates(target_task, fold)["auroc"] for fold in per_fold], axis=0
            )
        for title, replicates in scores[size].items():
            print(
                size,
                title,
                *(f"{name} {summarize_replicates(replicates[name])}" for name in ("auroc", "average_precision")),
            )
            print(
                "  paired difference, --from minus this:",
                compute_paired_differences(scores[size][FINE_TUNED], replicates)["auroc"],
            )
            print("  mean within-fold AUROC:", summarize_replicates(within_fold_aurocs[title]))
            print(
                "  within-fold difference:",
                summarize_replicates(within_fold_aurocs[FINE_TUNED] - within_fold_aurocs[title]),
                flush=True,
            )
    plot_learning_curves(scores, out / "transfer.png")
    experiment.log_results(out / "transfer.png")


if __name__ == "__main__":
    tyro.cli(main)
