"""`efficare ablate`: trains each row of the paper's results table with several seeds, and caches the predictions."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from efficare.data.dataset import SPLITS, Dataset
from efficare.data.selection import get_code_status_mask, is_benchmark_variable, require_items
from efficare.evaluation.baselines.fit import BASELINE_TITLES, Baselines
from efficare.evaluation.bootstrap import PatientBootstrap
from efficare.evaluation.predictions import Predictions
from efficare.evaluation.result_tables import compare_rows, write_comparison
from efficare.tasks.base import Task
from efficare.tasks.registry import has_samples, load_dataset_tasks
from efficare.utils.console import console, log_info
from efficare.utils.errors import require
from efficare.utils.outputs import lock_path
from trainer.config import AblateConfig, TrainConfig
from trainer.experiments.experiment import Experiment, load_or_compute_predictions

PAPER = {"preset": "paper"}
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "default": ("Default model", {}),
    "no-code-status": ("Default, no code status", {"without": ("code-status",)}),
    "fasttext": ("Paper's model", PAPER),
    "random": ("Paper's, random vectors", PAPER | {"embeddings": "random"}),
    "retrofit": ("Paper's, retrofitted vectors", PAPER | {"embeddings": "retrofit"}),
    "count-over-100": ("Paper's, count over 100", PAPER | {"min_count": 101}),
    "17-variables": ("Paper's, 17 variables", PAPER | {"without": ("other-variables",)}),
    "no-demographics": ("Paper's, no demographics", PAPER | {"without": ("demographics",)}),
    "no-time": ("Paper's, no time features", PAPER | {"without": ("time",)}),
    "max-pooling": ("Paper's, max pooling only", PAPER | {"without": ("averages",)}),
    "single-task": ("Paper's, a model for each task", PAPER),
    **{learner: (title, {}) for learner, title in BASELINE_TITLES.items()},
}


def run_ablation(config: AblateConfig) -> None:
    with lock_path(config.out):
        Ablation(config).run()


class Ablation:
    def __init__(self, config: AblateConfig) -> None:
        self.config = config
        self.dataset = Dataset(config.dataset)
        splits = list(map(self.dataset.get_stay_arrays, SPLITS))
        requested = load_dataset_tasks(self.dataset, config.tasks)
        self.tasks = [task for task in requested if all(has_samples(task, stays) for stays in splits)]
        for task in requested if config.tasks else ():
            require(task in self.tasks, f"{task.name} lacks samples in a split of {config.dataset}; check --splits")
        require(self.tasks, f"{config.dataset} has no task with samples in all three splits; check --splits")
        self.baselines: Baselines | None = None
        resume_config: dict[str, Any] = {"dataset": self.dataset.fingerprint, "epochs": config.epochs}
        resume_config |= asdict(config.fasttext)
        if fingerprints := {task.name: task.fingerprint for task in self.tasks if task.fingerprint or config.tasks}:
            resume_config["tasks"] = fingerprints
        if config.exclude:
            require_items(self.dataset.read_vocabulary(), config.exclude)
            resume_config["exclude"] = config.exclude
        self.experiment = Experiment(config.out / "ablation.json", "ablate", resume_config, config.tracking_uri)

    def find_inapplicable_ablations(self) -> dict[str, str]:
        vocabulary = self.dataset.read_vocabulary()
        reasons = {
            "no-code-status": (not get_code_status_mask(vocabulary).any(), "no item records code status"),
            "17-variables": (not is_benchmark_variable(vocabulary).any(), "the items do not have MIMIC's ids"),
            "count-over-100": (not vocabulary.get_frequent_mask(101).any(), "no token is that frequent"),
            "single-task": (len(self.tasks) == 1, "there is one task"),
        }
        return {row: reason for row, (applies, reason) in reasons.items() if applies}

    def run(self) -> None:
        config = self.config
        skip_reasons = self.find_inapplicable_ablations()
        requested = [row for row in ROWS if row in (config.rows or ROWS)]
        bootstrap = PatientBootstrap(self.dataset.get_stays("test"))

        def compute_replicates(row: str, task: Task) -> list[Any]:
            return [bootstrap.compute_replicates(task, predicted) for predicted in self.iterate_predictions(row, task)]

        rows = [row for row in requested if row not in skip_reasons]
        replicates = {ROWS[row][0]: {task.name: compute_replicates(row, task) for task in self.tasks} for row in rows}
        notes = [f"Skipped: {ROWS[row][0]}, as {skip_reasons[row]}." for row in requested if row in skip_reasons]
        require(replicates, " ".join(notes) + " Pass other --rows")
        notes = [f"Test split; mean of {config.seeds} seed(s).", *self.dataset.list_caveats(), *notes]
        write_comparison(config.out, self.tasks, compare_rows(replicates), notes)
        self.experiment.log_results(config.out / "results.md")
        log_info((config.out / "results.md").read_text("utf-8"))
        log_info(f"Wrote {config.out / 'results.md'} and results.json")

    def iterate_predictions(self, row: str, task: Task) -> Iterator[Predictions]:
        """Yield the test predictions of each seed, computing only those that are not cached."""
        for seed in range(1 if row == "logistic" else self.config.seeds):
            directory = self.config.out / f"{row}-{seed}"
            compute = partial(self.compute_predictions, row, task, seed, directory)
            yield load_or_compute_predictions(directory, task.name, compute)

    def compute_predictions(self, row: str, task: Task, seed: int, directory: Path) -> dict[str, Predictions]:
        suffix = f", {task.name}" if row in (*BASELINE_TITLES, "single-task") else ""
        console.rule(f"{ROWS[row][0]}{suffix}, seed {seed}")
        if row in BASELINE_TITLES:
            return self.fit_baseline(row, task, seed)
        return self.train_network(row, task, seed, directory)

    def fit_baseline(self, learner: str, task: Task, seed: int) -> dict[str, Predictions]:
        if self.baselines is None or self.baselines.task != task:
            self.baselines = Baselines(self.dataset, task, self.config.exclude)
        return {task.name: self.baselines.predict(learner, self.dataset.get_stay_arrays("test"), seed)}

    def train_network(self, row: str, task: Task, seed: int, directory: Path) -> dict[str, Predictions]:
        run, tasks = directory, self.tasks
        if row == "single-task":
            run, tasks = directory.with_name(f"{directory.name}-{task.name}"), [task]
        names = ("dataset", "fasttext", "epochs", "tracking_uri", "exclude")
        common_flags = {name: getattr(self.config, name) for name in names}
        flags: dict[str, Any] = common_flags | ROWS[row][1] | {"tasks": tuple(task.name for task in tasks)}
        return self.experiment.train_and_predict(TrainConfig(run=run, seed=seed, resume=True, **flags), self.dataset)
