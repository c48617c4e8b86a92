"""Predictions of a model or a baseline on a task's samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from efficare.artifacts.calibration import RawOutputs
from efficare.data.stays import Stays
from efficare.inference.context import InferenceContext, Observer
from efficare.tasks.base import Samples, Task


@dataclass(frozen=True)
class Predictions(Samples):
    prediction: np.ndarray
    """The predictions in the task type's representation, such as risks."""
    gain: np.ndarray | None = None
    """The utility gained by raising an alarm at each sample, for a task with a utility."""
    alarm: np.ndarray | None = None
    """1 where an alarm is raised and 0 elsewhere, or NaN if no threshold could be selected."""

    def with_alarms(self, task: Task, stays: Stays, threshold: float | None) -> Predictions:
        alarm = np.full(len(self.hour), np.nan) if threshold is None else 1.0 * (self.prediction > threshold)
        return replace(self, gain=task.compute_alarm_gains(stays, self), alarm=alarm)


def predict_samples(
    context: InferenceContext, tasks: Sequence[Task], observers: Sequence[Observer] = ()
) -> dict[str, Predictions]:
    return build_predictions(context, tasks, context.compute_raw_outputs(tasks, observers))


def build_predictions(
    context: InferenceContext, tasks: Sequence[Task], raw_outputs: Mapping[str, RawOutputs]
) -> dict[str, Predictions]:
    predictions = {}
    for task in tasks:
        stay, hour, label, outputs = raw_outputs[task.name]
        prediction = context.bundle.compute_predictions(task, outputs)
        predictions[task.name] = Predictions(context.get_stay_indices(stay), hour, label, prediction)
        if task.has_utility:
            threshold = context.bundle.calibration.utility_thresholds.get(task.name)
            predictions[task.name] = predictions[task.name].with_alarms(task, context.stays, threshold)
    return predictions
