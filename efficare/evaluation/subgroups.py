"""Metrics by hour of stay, risk bin and patient subgroup, with small groups suppressed."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from efficare.data.privacy import MIN_PATIENTS, is_reportable, suppress_small_cell
from efficare.evaluation.bootstrap import PatientBootstrap, summarize_metrics
from efficare.evaluation.predictions import Predictions
from efficare.tasks.base import TaskSpec
from efficare.tasks.types import Binary

MIN_GROUP_PATIENTS = 20
HOUR_BANDS = (0, 6, 12, 24, 48, 96, 168, np.inf)
AGE_BANDS = {"under 45": 0, "45–64": 45, "65–79": 65, "80 and over": 80}
RISK_BIN_COUNT = 10
# These metrics are sample means, so a suppressed group's value follows from the total and the other groups.
MEAN_METRICS = ("mean_risk", "observed_rate", "brier", "mad", "rmse", "r2", "acc", "log_loss", "utility")


def get_suppression_reason(task: TaskSpec, predictions: Predictions, bootstrap: PatientBootstrap) -> str | None:
    if bootstrap.count_patients(predictions.stay_index) < MIN_GROUP_PATIENTS:
        return f"fewer than {MIN_GROUP_PATIENTS} patients"
    for label, preposition in ((1, "with"), (0, "without")) if isinstance(task.kind, Binary) else ():
        if not is_reportable(bootstrap.count_patients(predictions.stay_index[predictions.label == label])):
            return f"fewer than {MIN_PATIENTS} patients {preposition} the outcome"
    return None


def compute_group_metrics(task: TaskSpec, predictions: Predictions, bootstrap: PatientBootstrap) -> dict[str, Any]:
    counts = {"patients": bootstrap.count_patients(predictions.stay_index), "rows": len(predictions.stay_index)}
    rates = compute_rates(predictions) if isinstance(task.kind, Binary) else {}
    return {**counts, **rates, **summarize_metrics(bootstrap.compute_replicates(task, predictions))}


def compute_reportable_groups(
    task: TaskSpec, predictions: Predictions, masks: Mapping[str, np.ndarray], bootstrap: PatientBootstrap
) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Return the metrics of the reportable groups, and the reason for each suppressed group.

    `masks` select disjoint samples. If too few patients remain outside the reported groups, subtraction from the total
    would reveal them, so the smallest reported group loses its MEAN_METRICS (complementary suppression).
    """
    groups, reasons = {}, {}
    is_remainder = np.ones(len(predictions.hour), bool)
    for name, mask in masks.items():
        group_predictions = predictions.take(mask)
        if reason := get_suppression_reason(task, group_predictions, bootstrap):
            reasons[name] = reason
        else:
            groups[name] = compute_group_metrics(task, group_predictions, bootstrap)
            is_remainder &= ~mask
    remainder = predictions.stay_index[is_remainder]
    if groups and len(remainder) and not is_reportable(bootstrap.count_patients(remainder)):
        smallest = min(groups.values(), key=lambda group: group["patients"])
        for metric in smallest.keys() & MEAN_METRICS:
            smallest[metric] = dict.fromkeys(smallest[metric]) if isinstance(smallest[metric], dict) else None
    return groups, reasons


def compute_rates(predictions: Predictions) -> dict[str, float]:
    return {"mean_risk": float(predictions.prediction.mean()), "observed_rate": float(predictions.label.mean())}


def compute_metrics_by_hour(task: TaskSpec, predictions: Predictions, bootstrap: PatientBootstrap) -> dict[str, Any]:
    bands = {}
    for low, high in pairwise(HOUR_BANDS):
        mask = (predictions.hour > low) & (predictions.hour <= high)
        if mask.any():
            bands[f"{low + 1}–{high}" if np.isfinite(high) else f"over {low}"] = mask
    groups, reasons = compute_reportable_groups(task, predictions, bands, bootstrap)
    return {"by_hour": {band: groups.get(band) for band in bands}, "hours_withheld": reasons}


def compute_calibration_curve(predictions: Predictions, bootstrap: PatientBootstrap) -> list[dict[str, float]]:
    """Return the calibration curve over risk deciles, or over fewer bins if there are too few patients."""
    order = np.argsort(predictions.prediction)
    for bin_count in range(RISK_BIN_COUNT, 0, -1):
        bins = list(map(predictions.take, np.array_split(order, bin_count)))
        if all(is_reportable(bootstrap.count_patients(risk_bin.stay_index)) for risk_bin in bins):
            return [{"rows": len(risk_bin.stay_index), **compute_rates(risk_bin)} for risk_bin in bins]
    return []


def compute_metrics_by_subgroup(
    task: TaskSpec, predictions: Predictions, stays: pa.Table, bootstrap: PatientBootstrap
) -> dict[str, Any]:
    """Return metrics by subgroup. Suppressed groups are listed by reason, unnamed if they have too few patients."""
    age = pd.cut(stays["age"].to_numpy(), [*AGE_BANDS.values(), np.inf], right=False, labels=list(AGE_BANDS))
    groupings = {"sex": stays["sex"].to_pandas(), "age": age}
    groupings |= {name: stays[name].to_pandas() for name in ("ethnicity", "site")}
    result = {}
    for title, values in groupings.items():
        group_of_stay, names = pd.factorize(values, sort=True)
        group = group_of_stay[predictions.stay_index]
        masks = {str(name): group == index for index, name in enumerate(names)}
        reported, suppressed = compute_reportable_groups(task, predictions, masks, bootstrap)
        reasons: dict[str, list[str | None]] = {}
        for name, reason in suppressed.items():
            patient_count = bootstrap.count_patients(predictions.stay_index[masks[name]])
            reasons.setdefault(reason, []).append(suppress_small_cell(name, patient_count))
        if len(names):
            result[title] = {"groups": reported, "withheld": len(names) - len(reported), "reasons": reasons}
    return result
