"""`efficare crossval`: trains and predicts in each fold, and evaluates the pooled out-of-fold predictions."""

import hashlib
import json
from dataclasses import asdict, fields, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from efficare.adapters.config import BuildConfig, ReadingConfig
from efficare.artifacts.bundle import load_bundle
from efficare.artifacts.provenance import Finding
from efficare.artifacts.version_tags import format_truncated_list
from efficare.data.dataset import DATASET_FORMAT, Dataset
from efficare.evaluation.audit import apply_allowed, load_findings
from efficare.evaluation.baselines.fit import BASELINE_TITLES, Baselines
from efficare.evaluation.comparators import Comparators, resolve_comparators
from efficare.evaluation.folds import (
    MODEL,
    build_fold_table,
    compute_metrics_by_fold,
    find_stay_indices,
    pool_predictions,
)
from efficare.evaluation.leakage.detection import get_items_with_status
from efficare.evaluation.predictions import Predictions
from efficare.evaluation.result_tables import LEGEND, build_result_tables, format_markdown_table, print_tables
from efficare.evaluation.results import Results
from efficare.io.writer import open_table_writer
from efficare.tasks.base import Task
from efficare.tasks.define import reapply_task_definitions
from efficare.tasks.registry import has_samples, load_dataset_tasks
from efficare.tasks.stored import list_stored_tasks
from efficare.utils.console import console, escape_markdown, log_info
from efficare.utils.errors import require
from efficare.utils.locations import is_url
from efficare.utils.outputs import lock_path, write_file_atomically, write_json
from efficare.utils.workers import get_cpu_count
from spark_jobs.manifest import describe_inputs
from spark_jobs.pipeline import build_dataset
from spark_jobs.resplit import resplit_dataset
from spark_jobs.session import open_spark_runner
from spark_jobs.splits import assign_fold_splits
from trainer.checkpoint import MODEL_DIRECTORY, PRETRAINED_MODEL_KEY, get_hyperparameters
from trainer.config import CrossvalConfig, LearningConfig, TrainConfig
from trainer.experiments.experiment import Experiment, load_or_compute_predictions
from trainer.finetune import PretrainedModel

FoldPredictions = dict[tuple[str, str], Predictions]
"""Predictions by (predictor name, task name)."""
LEAKAGE_NOTES = {
    "unsettled": "The folds' models read possible leaks, so these scores may not be valid: {}.",
    "allowed": "The folds' models read items that look like leaks, and that were allowed: {}.",
}


def run_cross_validation(config: CrossvalConfig) -> None:
    with lock_path(config.out):
        dataset = load_full_dataset(config)
        tasks = load_dataset_tasks(dataset, config.tasks)
        require(tasks, f"{dataset.path} has no task with labels; define one with `efficare task`")
        comparators = load_checked_comparators(config, dataset, tasks)
        splits = split_into_folds(dataset, config)
        flags = {field.name: getattr(config, field.name) for field in fields(LearningConfig)}
        train_config = replace(TrainConfig(**flags), tasks=tuple(task.name for task in tasks), resume=True)
        resume_config = get_hyperparameters(train_config) | {
            "dataset": dataset.fingerprint,
            "tasks": {task.name: task.fingerprint for task in tasks},
            **{name: getattr(config, name) for name in ("folds", "by", "epochs", "patience")},
        }
        if pretrained := PretrainedModel.from_config(train_config):
            resume_config[PRETRAINED_MODEL_KEY] = pretrained.bundle.fingerprint
        experiment = Experiment(config.out / "crossval.json", "crossval", resume_config, config.tracking_uri)

        folds = build_fold_datasets(dataset, splits, config)
        for fold in folds:
            validate_fold(fold, tasks)
        predictions = [predict_fold(experiment, fold, train_config, comparators.learners) for fold in folds]
        stay_indices = [find_stay_indices(fold.get_stays("test"), dataset.all_stays) for fold in folds]
        pooled_predictions = {
            key: pool_predictions([part[key] for part in predictions], stay_indices) for key in predictions[0]
        }
        stay_folds = np.zeros(dataset.all_stays.num_rows, np.int32)
        for number, indices in enumerate(stay_indices, 1):
            stay_folds[indices] = number
        results = evaluate_pooled_predictions(dataset, tasks, pooled_predictions, comparators, stay_folds)
        write_results(config, dataset, results, stay_folds, collect_findings(folds, config))
        experiment.log_results(config.out / "results.md")


def load_checked_comparators(config: CrossvalConfig, dataset: Dataset, tasks: list[Task]) -> Comparators:
    """Load the comparators, and validate external scores before any training starts."""
    comparators = resolve_comparators([*config.baselines, *config.against], dataset, config.dialect, config)
    message = "crossval --against accepts only scores: a model may have been trained on these stays"
    require(not comparators.models, message)
    if comparators.scores:
        samples = {task.name: task.get_samples(dataset.get_stay_arrays("all")) for task in tasks}
        for score in comparators.scores:
            score.align_to_samples(tasks, samples, dataset.all_stays)
    return comparators


def validate_fold(fold: Dataset, tasks: list[Task]) -> None:
    """Raise InputError unless every task has the same classes in `fold`, and training and validation samples."""
    directory, hint = fold.path.parent, "pass fewer --folds or other --tasks, and another --out"
    for task, fold_task in zip(tasks, load_dataset_tasks(fold, [task.name for task in tasks]), strict=True):
        has_same_classes = fold_task.kind.class_names == task.kind.class_names
        require(has_same_classes, f"{directory}: {task.name} has other classes; merge the rare ones")
        for split in ("train", "val"):
            stays = fold.get_stay_arrays(split)
            require(has_samples(fold_task, stays), f"{directory} has no {split} sample of {task.name}; {hint}")


def predict_fold(
    experiment: Experiment, fold: Dataset, train_config: TrainConfig, learners: list[str]
) -> FoldPredictions:
    directory, cache = fold.path.parent, fold.path.with_name("predictions")

    def train_fold_model() -> dict[str, Predictions]:
        console.rule(f"{directory.name}: the model")
        return experiment.train_and_predict(replace(train_config, dataset=fold.path, run=directory), fold)

    @lru_cache(1)  # The learners of a task reuse its features.
    def get_baselines(task: Task) -> Baselines:
        return Baselines(fold, task, train_config.exclude)

    def fit_baseline(learner: str, task: Task) -> dict[str, Predictions]:
        log_info(f"{directory.name}: {BASELINE_TITLES[learner].lower()}, {task.name}")
        return {task.name: get_baselines(task).predict(learner, fold.get_stay_arrays("test"), train_config.seed)}

    predictions = {}
    for task in load_dataset_tasks(fold, train_config.tasks):
        predictions[MODEL, task.name] = load_or_compute_predictions(cache, task.name, train_fold_model)
        for learner in learners:
            compute = partial(fit_baseline, learner, task)
            predictions[learner, task.name] = load_or_compute_predictions(cache / learner, task.name, compute)
    return predictions


def collect_findings(folds: list[Dataset], config: CrossvalConfig) -> list[Finding]:
    """Return one leakage finding for each item that is flagged in any fold."""
    findings: dict[str, Finding] = {}
    for fold in folds:
        for finding in load_findings(load_bundle(fold.path.with_name(MODEL_DIRECTORY)), config.tracking_uri):
            if finding["status"] == "unsettled" or finding["item"] not in findings:
                findings[finding["item"]] = finding
    return apply_allowed(findings.values(), config.allow)


def evaluate_pooled_predictions(
    dataset: Dataset, tasks: list[Task], predictions: FoldPredictions, comparators: Comparators, stay_folds: np.ndarray
) -> Results:
    results = Results(dataset.all_stays, tasks, {task.name: predictions[MODEL, task.name] for task in tasks})
    for task in tasks:
        for learner in comparators.learners:
            results.compare_baseline(task, learner, predictions[learner, task.name])
        results.metrics[task.name]["folds"] = compute_metrics_by_fold(results, task, stay_folds)
    for score in comparators.scores:
        results.compare_score(score)
    return results


def write_results(
    config: CrossvalConfig, dataset: Dataset, results: Results, stay_folds: np.ndarray, findings: list[Finding]
) -> None:
    out = config.out
    method = f"Pooled predictions of {config.folds} folds, each of which holds out whole {config.by}s."
    caveats = [method, *dataset.list_caveats(with_split=False)]
    leak_notes = [
        template.format(format_truncated_list(names))
        for status, template in LEAKAGE_NOTES.items()
        if (names := get_items_with_status(status, findings))
    ]
    metadata = {
        "dataset": dataset.fingerprint,
        "split": f"{config.folds} folds by {config.by}",
        "stays": len(stay_folds),
        "synthetic": dataset.manifest.synthetic,
        "caveats": [*leak_notes, *caveats],
        "leak_findings": findings,
    }
    results.write(out, metadata)
    folds = dataset.all_stays.select(["stay_id", "patient_id", "site"]).append_column("fold", pa.array(stay_folds))
    with open_table_writer(out / "folds.csv", folds.schema) as write:
        write(folds)
    tables = [*build_result_tables(results)]
    tables += [build_fold_table(task, results.metrics[task.name]) for task in results.tasks]
    with write_file_atomically(out / "results.md", private=False) as temporary:
        heading = "".join(f"**{escape_markdown(note)}**\n\n" for note in leak_notes)
        footer = "\n".join([LEGEND, *map(escape_markdown, caveats), ""])
        temporary.write_text(heading + "".join(map(format_markdown_table, tables)) + footer, "utf-8")
    print_tables(tables)
    for line in (LEGEND, *caveats, *leak_notes):
        log_info(line)
    log_info(f"Wrote {out / 'results.md'}, metrics.json, folds.csv and predictions/")


def load_full_dataset(config: CrossvalConfig) -> Dataset:
    if config.input is None:
        dataset = Dataset(config.dataset)
        problem = f"{config.dataset} has format version {dataset.manifest.format_version}"
        require(dataset.manifest.supports_resplit, f"{problem}; rebuild it, or pass its raw tables with --input")
        return dataset
    reading_options = {field.name: getattr(config, field.name) for field in fields(ReadingConfig)}
    dataset = build_if_stale(BuildConfig(input=config.input, dataset=config.out / "dataset", **reading_options))
    # Custom tasks are defined on --dataset. They are reapplied in every run, so that a changed definition is detected.
    if config.dataset.resolve() != dataset.path:
        task_names = set(config.tasks) & set(list_stored_tasks(config.dataset))
        for problem in reapply_task_definitions(config.dataset, dataset, task_names):
            log_info(problem)
    return dataset


def build_if_stale(config: BuildConfig) -> Dataset:
    """Return the dataset, rebuilding it only if the raw files, the mapping or the flags have changed."""
    record_path = config.dataset.with_name("input.json")
    flags = asdict(config) | {"master": None, "dataset": None, "format_version": DATASET_FORMAT.version}
    flags["files"] = list_input_files(config.input, excluded=config.dataset.parent)
    mapping = config.mapping.read_bytes() if config.mapping and config.mapping.is_file() else b""
    digest = hashlib.sha256(repr(flags).encode() + mapping).hexdigest()
    if record_path.exists() and is_built(config.dataset) and json.loads(record_path.read_text("utf-8")) == digest:
        dataset = Dataset(config.dataset)
        input_manifest = dataset.manifest.input
        root = config.input if config.input.is_dir() else config.input.parent
        files = [root / name for name in input_manifest.file_sizes]
        if all(map(Path.exists, files)) and describe_inputs(root, files)[0] == input_manifest.fingerprint:
            return dataset
    console.rule("Building")
    record_path.unlink(missing_ok=True)
    build_dataset(config)
    write_json(record_path, digest)
    return Dataset(config.dataset)


def list_input_files(root: Path, excluded: Path) -> list[tuple[str, int, float]]:
    """Return the name, size and modification time of each file in `root`, read or not: a new one may be a table."""
    paths = root.resolve().rglob("*", recurse_symlinks=not is_url(root)) if root.is_dir() else [root]
    excluded = excluded.resolve()
    stats = {str(path): path.stat() for path in paths if path.is_file() and excluded not in path.parents}
    return sorted((name, stat.st_size, stat.st_mtime) for name, stat in stats.items())


def is_built(path: Path) -> bool:
    return (path / DATASET_FORMAT.metadata_file).exists()


def split_into_folds(dataset: Dataset, config: CrossvalConfig) -> list[pd.Series]:
    stays = dataset.all_stays.select(["patient_id", "site"]).to_pandas()
    return assign_fold_splits(stays, config.folds, config.by, config.seed)


def build_fold_datasets(dataset: Dataset, splits: list[pd.Series], config: CrossvalConfig) -> list[Dataset]:
    paths = [config.out / f"fold-{number}" / "dataset" for number in range(1, config.folds + 1)]
    if missing := [(path, split) for path, split in zip(paths, splits, strict=True) if not is_built(path)]:
        with open_spark_runner(config.master, get_cpu_count(), config.out) as spark:
            for path, split in missing:
                log_info(f"Fitting the vocabulary and bins of {path.parent.name}")
                resplit_dataset(spark, dataset, split, f"fold of whole {config.by}s", path)
    return list(map(Dataset, paths))
