"""Multiclass classification. A label is a class index."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
lazy from torch import Tensor

from efficare.tasks.metrics import BootstrapMetrics, Metrics, Replicates, compute_nanmean, get_point_estimate
from efficare.tasks.types.base import (
    MIN_CALIBRATION_PATIENTS,
    AffineCalibration,
    LossOptions,
    TaskType,
    count_distinct,
    fit_logit_calibration,
)


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def compute_cross_entropies(logits: Tensor, one_hot: Tensor) -> Tensor:
    """Return shape (samples,), summed over members, from (samples, members, classes) and (samples, classes)."""
    # PyTorch vectorizes over the last axis. There are too few classes for that, so samples go on the last axis.
    return -(logits.permute(1, 2, 0).log_softmax(1) * one_hot.T).sum((0, 1))


@dataclass(frozen=True)
class Multiclass(TaskType):
    classes: tuple[str, ...]

    name = "multiclass"
    primary_metrics: ClassVar = {"Macro AUROC": "ave_auc_macro", "Accuracy": "acc", "Log-loss": "log_loss"}
    validation_metric = ("macro_auroc", "ave_auc_macro")

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes

    def compute_losses(self, outputs: Tensor, target: Tensor, options: LossOptions) -> Tensor:
        return compute_cross_entropies(outputs, target)

    def to_label_matrix(self, label: np.ndarray) -> np.ndarray:
        return np.eye(self.output_count, dtype=np.float32)[label]

    def compute_prior_outputs(self, label: np.ndarray) -> np.ndarray:
        counts = np.bincount(label, minlength=self.output_count) + 1
        return np.log(counts / counts.sum()).astype(np.float32)

    def fit_calibration(
        self, outputs: np.ndarray, label: np.ndarray, stay: np.ndarray, patient: np.ndarray
    ) -> AffineCalibration:
        """Fit a shared temperature and one intercept per class."""
        patient_counts = [count_distinct(patient[label == index]) for index in range(self.output_count)]
        if min(patient_counts) < MIN_CALIBRATION_PATIENTS:
            return AffineCalibration.identity(self.output_count, unfitted_count=self.output_count)
        one_hot = self.to_label_matrix(label)

        def compute_loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
            probabilities = softmax(logits)
            return compute_log_losses(label, probabilities).sum(), probabilities - one_hot

        # Samples of one stay are correlated, so the weight makes each stay count as one sample.
        return fit_logit_calibration(outputs, count_distinct(stay) / len(stay), compute_loss)

    def to_prediction(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(outputs)

    def get_attribution_target(self, outputs: Tensor, class_index: int) -> Tensor:
        """Return the one-vs-rest log-odds of `class_index`."""
        other_indices = [index for index in range(self.output_count) if index != class_index]
        return outputs[:, class_index] - outputs[:, other_indices].logsumexp(dim=1)

    def compute_replicates(self, bootstrap: BootstrapMetrics, label: np.ndarray, prediction: np.ndarray) -> Replicates:
        return {
            "ave_auc_macro": compute_nanmean(bootstrap.compute_aurocs(self.to_label_matrix(label), prediction)),
            "acc": bootstrap.compute_mean(prediction.argmax(axis=1) == label),
            "log_loss": bootstrap.compute_mean(compute_log_losses(label, prediction)),
        }

    def compute_metrics(self, label: np.ndarray, prediction: np.ndarray) -> Metrics:
        aurocs = BootstrapMetrics.unweighted(len(label)).compute_aurocs(self.to_label_matrix(label), prediction)
        return super().compute_metrics(label, prediction) | {
            "classes": list(self.classes),
            "positives": np.bincount(label, minlength=self.output_count).tolist(),
            "auc_scores": list(map(get_point_estimate, aurocs)),
        }

    def format_label_summary(self, label: np.ndarray) -> str:
        return f"{np.bincount(label).max() / len(label):.1%} in one class"

    def get_label_columns(self, label: np.ndarray, numbered: bool) -> dict[str, np.ndarray]:
        return {"y_true": np.array(self.classes, object)[label]}

    def get_prediction_columns(self, prediction: np.ndarray) -> dict[str, np.ndarray]:
        return {f"pred_{name}": probability for name, probability in zip(self.classes, prediction.T, strict=True)}

    def recode_labels(self, label: np.ndarray, source_type: TaskType) -> np.ndarray | None:
        """Accept any subset of the classes, since some may not occur at another hospital."""
        if source_type.name != self.name or not set(source_type.class_names) <= set(self.classes):
            return None
        return np.array([self.classes.index(name) for name in source_type.class_names])[label]


def compute_log_losses(label: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return -np.log(probabilities[np.arange(len(label)), label].clip(1e-12))
