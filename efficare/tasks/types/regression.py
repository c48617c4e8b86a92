"""Regression on a continuous label, which the head predicts as a z-score under the training distribution."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
lazy from torch import Tensor
lazy from torch.nn.functional import huber_loss

from efficare.tasks.metrics import BootstrapMetrics, Replicates, safe_divide
from efficare.tasks.types.base import (
    MIN_CALIBRATION_PATIENTS,
    AffineCalibration,
    LossOptions,
    TaskType,
    count_distinct,
)

# The Huber threshold in standard deviations. The loss is linear beyond it, to limit the effect of data entry errors.
HUBER_DELTA = 3.0


@dataclass(frozen=True)
class Regression(TaskType):
    centre: float
    spread: float

    name = "regression"
    primary_metrics: ClassVar = {"R²": "r2", "MAD": "mad", "RMSE": "rmse"}
    validation_metric = ("r2", "r2")
    predicts_probabilities = False

    @classmethod
    def from_labels(cls, label: np.ndarray) -> Regression:
        """Estimate the mean and standard deviation of `label`. Both are rounded for privacy, as bundles store them."""
        winsorized = label.clip(*np.quantile(label, [0.001, 0.999]))
        std = float(f"{winsorized.std() or label.std():.2g}")
        return cls(float(round(winsorized.mean() / std, 1) * std), std)

    def encode_target(self, label: np.ndarray) -> np.ndarray:
        return (label[:, None] - self.centre) / self.spread

    def compute_losses(self, outputs: Tensor, target: Tensor, options: LossOptions) -> Tensor:
        return huber_loss(outputs[:, :, 0], target.expand(outputs.shape[:2]), "none", HUBER_DELTA).sum(1)

    def get_training_calibration(self, positive_weight: np.ndarray) -> AffineCalibration:
        return AffineCalibration(np.array([self.spread]), np.array([self.centre]))

    def fit_calibration(
        self, outputs: np.ndarray, label: np.ndarray, stay: np.ndarray, patient: np.ndarray
    ) -> AffineCalibration:
        """Fit a ridge regression, shrunk toward the identity by a prior worth MIN_CALIBRATION_PATIENTS patients."""
        patient_count = count_distinct(patient)
        if patient_count < 2 * MIN_CALIBRATION_PATIENTS:
            return AffineCalibration.identity(1, unfitted_count=1)
        predicted = outputs[:, 0].astype(float)
        error = label - predicted
        median_error = np.median(error)
        error = error.clip(median_error - HUBER_DELTA * self.spread, median_error + HUBER_DELTA * self.spread)
        centered = predicted - predicted.mean()
        prior_weight = MIN_CALIBRATION_PATIENTS / patient_count
        slope = max(0.01, 1 + (centered * error).mean() / (centered.var() + prior_weight * self.spread**2))
        intercept = error.mean() / (1 + prior_weight) + (1 - slope) * predicted.mean()
        return AffineCalibration(np.array([slope]), np.array([intercept]))

    def to_prediction(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0]

    def compute_replicates(self, bootstrap: BootstrapMetrics, label: np.ndarray, prediction: np.ndarray) -> Replicates:
        squared_error = bootstrap.compute_mean((prediction - label) ** 2)
        deviation = label - label[:1]
        variance = bootstrap.compute_mean(deviation**2) - bootstrap.compute_mean(deviation) ** 2
        return {
            "r2": 1 - safe_divide(squared_error, variance),
            "mad": bootstrap.compute_mean(np.abs(prediction - label)),
            "rmse": np.sqrt(squared_error),
        }

    def format_label_summary(self, label: np.ndarray) -> str:
        return f"{label.mean():.3g}"
