"""Remaining ICU length of stay, which the MIMIC-III benchmark evaluates both in hours and as one of ten classes.

The head outputs the hours, followed by one score per class. A prediction has shape (samples, 2): hours and class index.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
lazy from torch import Tensor
lazy from torch.nn.functional import smooth_l1_loss

from efficare.tasks.metrics import BootstrapMetrics, Metrics, Replicates, compute_mean_or_none, get_point_estimate
from efficare.tasks.types.base import LossOptions, TaskType
from efficare.tasks.types.multiclass import compute_cross_entropies

LENGTH_CLASS_COUNT = 10
CLASS_EDGES = 24.0 * np.array([1, 2, 3, 4, 5, 6, 7, 8, 14])
# The hours that the benchmark assigns to each predicted class.
CLASS_HOURS = np.array(
    [
        *(11.450379, 35.070846, 59.206531, 83.382723, 107.487817),
        *(131.579534, 155.643957, 179.660558, 254.306624, 585.325890),
    ]
)
TYPICAL_KAPPA = 0.2


def to_length_class(remaining_hours: np.ndarray) -> np.ndarray:
    return np.searchsorted(CLASS_EDGES, remaining_hours, side="right")


def compute_kappa_gains(true_classes: np.ndarray) -> np.ndarray:
    """Return the matrix that maps class probabilities to the expected gain in linear kappa from predicting each class.

    The most probable class is nearly always the first or the last, so predicting it gives a low kappa.
    """
    distance = np.abs(np.arange(LENGTH_CLASS_COUNT)[:, None] - np.arange(LENGTH_CLASS_COUNT))
    expected_distance = np.bincount(true_classes, minlength=LENGTH_CLASS_COUNT) @ distance / max(1, len(true_classes))
    return (1 - TYPICAL_KAPPA) * expected_distance - distance


@dataclass(frozen=True)
class RemainingStay(TaskType):
    name = "remaining stay"
    primary_metrics: ClassVar = {"Kappa": "kappa", "MAD (hours)": "mad"}
    validation_metric = ("kappa", "kappa")
    predicts_probabilities = False
    is_calibrated = False
    unit = "hours"
    label_has_six_decimals = True

    @property
    def output_count(self) -> int:
        return 1 + LENGTH_CLASS_COUNT

    def encode_target(self, label: np.ndarray) -> np.ndarray:
        return np.column_stack([label, np.eye(LENGTH_CLASS_COUNT, dtype=bool)[to_length_class(label)]])

    def compute_losses(self, outputs: Tensor, target: Tensor, options: LossOptions) -> Tensor:
        hours, class_logits = outputs.split([1, LENGTH_CLASS_COUNT], dim=2)
        hours_losses = smooth_l1_loss(hours, target[:, None, :1].expand_as(hours), reduction="none").sum((1, 2))
        return compute_cross_entropies(class_logits, target[:, 1:]).add(hours_losses, alpha=options.hours_weight)

    def to_prediction(self, outputs: np.ndarray) -> np.ndarray:
        return np.stack([outputs[:, 0].clip(0), outputs[:, 1:].argmax(axis=1)], axis=1, dtype=outputs.dtype)

    def to_output_columns(self, prediction: np.ndarray) -> np.ndarray:
        return prediction[:, :1]

    def compute_replicates(self, bootstrap: BootstrapMetrics, label: np.ndarray, prediction: np.ndarray) -> Replicates:
        return {
            "kappa": bootstrap.compute_kappa(to_length_class(label), prediction[:, 1].astype(int), LENGTH_CLASS_COUNT),
            "mad": bootstrap.compute_mean(np.abs(label - prediction[:, 0])),
        }

    def compute_metrics(self, label: np.ndarray, prediction: np.ndarray) -> Metrics:
        error = np.abs(label - prediction[:, 0])
        classes = (to_length_class(label), to_length_class(prediction[:, 0]))
        kappa_from_hours = BootstrapMetrics.unweighted(len(label)).compute_kappa(*classes, LENGTH_CLASS_COUNT)
        return super().compute_metrics(label, prediction) | {
            "mse": compute_mean_or_none(error**2),
            "mape": compute_mean_or_none(100 * error / (label + 0.1)),
            "kappa_from_hours": get_point_estimate(kappa_from_hours),
        }

    def format_label_summary(self, label: np.ndarray) -> str:
        return f"{label.mean():.0f} h"
