"""Affine calibration of a network's outputs: one slope and intercept per output, fitted on the validation split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from efficare.data.privacy import is_reportable
from efficare.data.stays import Stays
from efficare.tasks.base import Samples, Task, TaskSpec
from efficare.tasks.metrics import find_best_threshold, round_risk
from efficare.tasks.types.base import MIN_CALIBRATION_PATIENTS, count_distinct
lazy from efficare.models.heads import Heads

# The target fraction of hours above each alert threshold.
ALERT_RATES = np.array([0.005, 0.01, 0.02, 0.05, 0.1])
# Minimum patient count for adjusting the mean risk. With fewer patients its estimate is too noisy.
MIN_PATIENTS_FOR_MEAN_RISK = 30


@dataclass(frozen=True)
class RawOutputs(Samples):
    """A network's outputs on the samples of a task. `stay_index` holds the dataset's stay numbers, `Stays.stay`."""

    outputs: np.ndarray
    """Uncalibrated outputs, samples × head width."""


@dataclass(frozen=True)
class Calibration:
    slope: list[float]
    intercept: list[float]
    alert_thresholds: dict[str, list[float]] = field(default_factory=dict)
    """For each early-warning task, the risk thresholds at which alert metrics are reported."""
    utility_thresholds: dict[str, float] = field(default_factory=dict)
    """For each task with a utility function, the risk threshold that maximizes utility."""

    @classmethod
    def from_class_weights(cls, heads: Heads, positive_weight: np.ndarray) -> Calibration:
        """Return the calibration that undoes the class weights, which restores the training split's base rates."""
        tasks = [task for task in heads.tasks if not task.training_only]
        transforms = [task.kind.get_training_calibration(positive_weight[heads.get_columns(task)]) for task in tasks]
        return cls(
            np.concatenate([transform.slope for transform in transforms]).tolist(),
            np.concatenate([transform.intercept for transform in transforms]).tolist(),
        )

    def apply(self, outputs: np.ndarray, columns: slice) -> np.ndarray:
        return outputs * np.array(self.slope[columns], outputs.dtype) + np.array(self.intercept[columns], outputs.dtype)


class CalibrationResult(NamedTuple):
    calibration: Calibration
    unfitted: dict[str, int]
    """For each task with too few patients per outcome, the number of columns that were not refitted."""


def fit_calibration(
    tasks: Sequence[Task],
    heads: Heads,
    raw_outputs: Mapping[str, RawOutputs],
    start: Calibration,
    stays: Stays,
    patient_numbers: np.ndarray,
    training_stays: Stays | None = None,
) -> CalibrationResult:
    """Refine the calibration `start` on the raw outputs of each task.

    `stays` must include every scored stay, and `patient_numbers` has one entry per stay. If `training_stays` is
    given, the slope and the mean risk are shrunk towards the training prior.
    """
    slope = np.array(start.slope)
    intercept = np.array(start.intercept)
    alerts = dict(start.alert_thresholds)
    utilities = dict(start.utility_thresholds)
    unfitted = {}
    for task in (task for task in tasks if task.kind.is_calibrated):
        if task.name not in raw_outputs:
            unfitted[task.name] = len(task.columns)
            continue
        # If a task was also scored at every hour, fit on all the hourly outputs.
        stay, hour, label, outputs = raw_outputs.get((task.get_hourly_variant() or task).name, raw_outputs[task.name])
        stay_index = np.searchsorted(stays.stay, stay)
        patient_count = count_distinct(patient_numbers[stay_index])
        columns = heads.get_columns(task)
        outputs = start.apply(outputs, columns)
        transform = task.kind.fit_calibration(outputs, label, stay_index, patient_numbers[stay_index])
        samples = raw_outputs[task.name]
        if training_stays and len(samples.label) and patient_count >= MIN_PATIENTS_FOR_MEAN_RISK:
            sample_arrays = (start.apply(samples.outputs, columns), samples.label, samples.stay_index)
            training_label = task.get_samples(training_stays).label
            transform = task.kind.shrink_to_training_prior(transform, *sample_arrays, training_label)
        slope[columns] *= transform.slope
        intercept[columns] = transform.slope * intercept[columns] + transform.intercept
        if transform.unfitted_count:
            unfitted[task.name] = transform.unfitted_count
        if task.outcome and is_reportable(patient_count):
            risk = task.kind.to_prediction(outputs * transform.slope + transform.intercept)
            alerts[task.name] = [compute_alert_threshold(risk, alert_rate) for alert_rate in ALERT_RATES]
            if task.has_utility:
                gains = task.compute_alarm_gains(stays, Samples(stay_index, hour, label))
                utilities[task.name] = find_best_threshold(gains, risk)
    return CalibrationResult(Calibration(slope.tolist(), intercept.tolist(), alerts, utilities), unfitted)


def compute_alert_threshold(risk: np.ndarray, alert_rate: float) -> float:
    """Return a rounded threshold that about `alert_rate` of the risks exceed. Clustered risks need extra digits."""
    exact = float(np.quantile(risk, 1 - alert_rate))
    for digits in (2, 3):
        threshold = round_risk(exact, digits)
        if abs((risk > threshold).mean() - alert_rate) <= alert_rate / 5:
            return threshold
    return round_risk(exact, 4)


def format_uncalibrated_warning(tasks: Sequence[TaskSpec], unfitted: Mapping[str, int]) -> str:
    names = [
        task.name + (f" ({unfitted[task.name]} of {len(task.columns)})" if task.kind.class_names else "")
        for task in tasks
        if task.name in unfitted
    ]
    return (
        f"Too few patients for calibration (under {MIN_CALIBRATION_PATIENTS} with or without the outcome), "
        f"so these tasks keep the base rates of the training split: {'; '.join(names)}."
    )
