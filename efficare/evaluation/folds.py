"""Pools cross-validation predictions, and computes per-fold metrics."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from efficare.evaluation import subgroups
from efficare.evaluation.baselines.fit import BASELINE_TITLES
from efficare.evaluation.predictions import Predictions
from efficare.evaluation.primary_metrics import format_estimate, get_primary_metrics
from efficare.evaluation.result_tables import Table
from efficare.evaluation.results import Results
from efficare.io.arrays import find_indices
from efficare.tasks.base import Task
from efficare.tasks.metrics import Metrics

MODEL = "model"


def find_stay_indices(stays: pa.Table, all_stays: pa.Table) -> np.ndarray:
    return find_indices(stays["stay_id"].combine_chunks(), all_stays["stay_id"].combine_chunks())


def pool_predictions(fold_predictions: Sequence[Predictions], fold_stay_indices: Sequence[np.ndarray]) -> Predictions:
    """Concatenate the folds' predictions, with `stay_index` mapped to indices into all stays, by stay and hour."""
    return Predictions.merge(
        replace(predictions, stay_index=indices[predictions.stay_index])
        for predictions, indices in zip(fold_predictions, fold_stay_indices, strict=True)
    )


def compute_metrics_by_fold(results: Results, task: Task, fold_of_stay: np.ndarray) -> dict[str, Any]:
    """Return the metrics of the model and each baseline by fold, or None where a fold is too small to report."""
    all_predictions = {MODEL: results.predictions[task.name], **results.baseline_predictions[task.name]}
    fold = fold_of_stay[results.predictions[task.name].stay_index]
    masks = {str(number): fold == number for number in np.unique(fold).tolist()}
    groups = {
        predictor: subgroups.compute_reportable_groups(task, predictions, masks, results.bootstrap)[0]
        for predictor, predictions in all_predictions.items()
    }
    return {number: {predictor: groups[predictor].get(number) for predictor in groups} for number in masks}


def build_fold_table(task: Task, result: Metrics) -> Table:
    title, metric = next(iter(get_primary_metrics(task).items()))
    folds = result["folds"]
    rows = []
    for number, fold in folds.items():
        cells = (format_estimate(metrics[metric]) if metrics else "suppressed" for metrics in fold.values())
        rows.append([number, *cells])
    names = [BASELINE_TITLES.get(predictor, "Model") for predictor in next(iter(folds.values()), ())]
    return Table([f"{task.name}, {title} in fold", *names], rows, 1)
