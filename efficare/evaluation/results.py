"""Evaluation results: the metrics of predictions, paired differences from comparators, and the output files.

`evaluate` passes the predictions of one model, and `crossval` the pooled predictions of its folds.
"""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from efficare.data.privacy import suppress_small_cell
from efficare.evaluation import subgroups
from efficare.evaluation.baselines.fit import BASELINE_TITLES
from efficare.evaluation.bootstrap import PatientBootstrap, compute_paired_differences, summarize_metrics
from efficare.evaluation.comparators import ExternalScore
from efficare.evaluation.prediction_files import write_meds_predictions, write_predictions
from efficare.evaluation.predictions import Predictions
from efficare.tasks.base import Task
from efficare.tasks.metrics import Metrics, Replicates, get_point_estimate
from efficare.tasks.types import Binary
from efficare.utils.outputs import write_file_atomically, write_json
from efficare.utils.workers import get_cpu_count, map_in_threads


class Results:
    def __init__(self, stays: pa.Table, tasks: list[Task], predictions: Mapping[str, Predictions]) -> None:
        self.stays = stays
        self.tasks = tasks
        self.predictions = predictions
        self.baseline_predictions: dict[str, dict[str, Predictions]] = {task.name: {} for task in tasks}
        """Baseline predictions, keyed by task name and learner."""
        self.bootstrap = PatientBootstrap(stays)
        self.replicates = self.map_tasks(lambda task: self.bootstrap.compute_replicates(task, predictions[task.name]))
        self.metrics = self.map_tasks(self.compute_metrics)
        """Metrics by task name, in the layout of metrics.json."""

    def map_tasks[Result](self, function: Callable[[Task], Result]) -> dict[str, Result]:
        results = map_in_threads(function, self.tasks, get_cpu_count(), len(self.tasks))
        return {task.name: result for task, result in zip(self.tasks, results, strict=True)}

    def compute_metrics(self, task: Task) -> Metrics:
        predictions = self.predictions[task.name]
        replicates = self.replicates[task.name]
        result = task.kind.compute_metrics(predictions.label, predictions.prediction)
        patient_count = self.bootstrap.count_patients(predictions.stay_index)
        for metric in result.keys() - {"rows", "classes"}:
            result[metric] = suppress_small_cell(result[metric], patient_count)
        if task.has_utility:
            result["utility"] = get_point_estimate(replicates["utility"])
        result["intervals"] = {name: estimate["interval"] for name, estimate in summarize_metrics(replicates).items()}
        if isinstance(task.kind, Binary):
            result["calibration"] = subgroups.compute_calibration_curve(predictions, self.bootstrap)
        result["subgroups"] = subgroups.compute_metrics_by_subgroup(task, predictions, self.stays, self.bootstrap)
        return result

    def compare_baseline(self, task: Task, learner: str, baseline_predictions: Predictions) -> None:
        self.baseline_predictions[task.name][learner] = baseline_predictions
        self.record_comparison(task, learner, baseline_predictions, self.replicates[task.name])

    def compare_score(self, score: ExternalScore) -> None:
        """Compare with an external score, on the samples for which it has a value."""
        for task, values in score.align_to_samples(self.tasks, self.predictions, self.stays).items():
            has_value = ~np.isnan(values)
            model_predictions = self.predictions[task.name].take(has_value)
            score_predictions = replace(model_predictions, prediction=values[has_value], gain=None, alarm=None)
            omitted_metrics = []
            if not score.values.between(0, 1).all():  # a point score rather than a probability
                omitted_metrics.append("brier")
            if len(np.unique(score_predictions.prediction)) < len(score_predictions.prediction):
                # The trapezoid interpolates across tied values, so a constant score would get an AUPRC above 0.5.
                omitted_metrics.append("auprc")
            model_replicates = self.bootstrap.compute_replicates(task, model_predictions)
            self.record_comparison(task, score.title, score_predictions, model_replicates, omitted_metrics)

    def record_comparison(
        self, task: Task, title: str, other: Predictions, model_replicates: Replicates, omitted: Collection[str] = ()
    ) -> None:
        """Compare `other` with `model_replicates`, which must cover the same samples, on all but `omitted` metrics."""
        other_replicates = self.bootstrap.compute_replicates(task, other)
        other_replicates = {metric: values for metric, values in other_replicates.items() if metric not in omitted}
        model_replicates = {metric: model_replicates[metric] for metric in other_replicates}
        self.metrics[task.name].setdefault("comparisons", {})[title] = {
            "samples": len(other.hour),
            "patients": self.bootstrap.count_patients(other.stay_index),
            "ours": summarize_metrics(model_replicates),
            "theirs": summarize_metrics(other_replicates),
            "difference": compute_paired_differences(model_replicates, other_replicates),
        }

    def write(self, output_directory: Path, metadata: dict[str, Any]) -> None:
        """Write metrics.json and the prediction files. All are staged before any existing file is replaced."""
        has_meds_ids = pa.types.is_integer(self.stays["patient_id"].type)
        previous_files = list_previous_files(output_directory)
        writers: dict[Path, Callable[[Path], None]] = {}
        for task in self.tasks:
            model_predictions = self.predictions[task.name]
            for learner, predictions in {"": model_predictions, **self.baseline_predictions[task.name]}.items():
                path = get_listfile_path(output_directory, task.name, learner)
                writers[path] = partial(write_predictions, self.stays, task, predictions)
            if has_meds_ids and isinstance(task.kind, Binary):
                path = get_meds_path(output_directory, task.name)
                writers[path] = partial(write_meds_predictions, self.stays, model_predictions)
        thread_count = min(get_cpu_count(), len(self.tasks))
        with write_file_atomically(output_directory / "metrics.json", private=False) as temporary, ExitStack() as stack:
            staged = {path: stack.enter_context(write_file_atomically(path)) for path in writers}
            list(map_in_threads(lambda path: writers[path](staged[path]), writers, thread_count, len(writers)))
            write_json(temporary, metadata | self.metrics)
        for path in previous_files - writers.keys():
            path.unlink(missing_ok=True)  # stale predictions could be mistaken for this model's


def get_listfile_path(output_directory: Path, task: str, learner: str) -> Path:
    return output_directory / "predictions" / learner / f"{task}.csv"


def get_meds_path(output_directory: Path, task: str) -> Path:
    return output_directory / f"meds/{task}.parquet"


def list_previous_files(output_directory: Path) -> set[Path]:
    """Return the prediction file paths of the tasks and baselines listed in an existing metrics.json."""
    files = set()
    with suppress(OSError, ValueError, AttributeError):
        for name, result in json.loads((output_directory / "metrics.json").read_text("utf-8")).items():
            if isinstance(result, dict):
                task = Path(name).name
                learners = ["", *(set(BASELINE_TITLES) & set(result.get("comparisons", ())))]
                files.add(get_meds_path(output_directory, task))
                files.update(get_listfile_path(output_directory, task, learner) for learner in learners)
    return files
