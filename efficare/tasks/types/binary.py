"""Binary and multilabel classification."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
lazy from scipy.optimize import brentq
lazy from torch import Tensor
lazy from torch.nn.functional import binary_cross_entropy_with_logits

from efficare.tasks.metrics import (
    BootstrapMetrics,
    Metrics,
    Replicates,
    compute_mean_or_none,
    compute_nanmean,
    get_point_estimate,
)
from efficare.tasks.types.base import (
    MIN_CALIBRATION_PATIENTS,
    AffineCalibration,
    LossOptions,
    TaskType,
    count_distinct,
    fit_logit_calibration,
)

MAX_POSITIVE_WEIGHT = 50
# The number of positive validation stays at which validation and training have equal weight in a calibration.
PRIOR_POSITIVE_COUNT = 50


def sigmoid(logit: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logit))


@dataclass(frozen=True)
class SigmoidTaskType(TaskType):
    """A task type whose outputs are independent logits of the positive class."""

    def compute_losses(self, outputs: Tensor, target: Tensor, options: LossOptions) -> Tensor:
        target = target[:, None].expand_as(outputs)
        losses = binary_cross_entropy_with_logits(outputs, target, pos_weight=options.positive_weight, reduction="none")
        return losses.sum((1, 2)) / self.output_count

    def compute_imbalance_ratio(self, label: np.ndarray) -> np.ndarray:
        positives = self.to_label_matrix(label).sum(axis=0)
        return (np.maximum(len(label) - positives, 1) / np.maximum(positives, 1)).astype(np.float32)

    def compute_prior_outputs(self, label: np.ndarray) -> np.ndarray:
        return -np.log(self.compute_imbalance_ratio(label))

    def compute_class_weights(self, label: np.ndarray) -> np.ndarray:
        return self.compute_imbalance_ratio(label).clip(1, MAX_POSITIVE_WEIGHT)

    def get_training_calibration(self, positive_weight: np.ndarray) -> AffineCalibration:
        return AffineCalibration(np.ones(self.output_count), -np.log(positive_weight.astype(float)))

    def fit_calibration(
        self, outputs: np.ndarray, label: np.ndarray, stay: np.ndarray, patient: np.ndarray
    ) -> AffineCalibration:
        slope, intercept, unfitted_count = AffineCalibration.identity(self.output_count)
        patient_count = count_distinct(patient)
        for column, target in enumerate(self.to_label_matrix(label).T):
            positive_patient_count = count_distinct(patient[target == 1])
            if min(positive_patient_count, patient_count - positive_patient_count) >= MIN_CALIBRATION_PATIENTS:
                slope[[column]], intercept[[column]], _ = fit_platt_scaling(outputs[:, [column]], target, stay)
            else:
                unfitted_count += 1
        return AffineCalibration(slope, intercept, unfitted_count)

    def shrink_to_training_prior(
        self,
        calibration: AffineCalibration,
        outputs: np.ndarray,
        label: np.ndarray,
        stay: np.ndarray,
        training_label: np.ndarray,
    ) -> AffineCalibration:
        """Shrink the slope toward 1, and set the mean predicted risk to a weighted mean of both splits' prevalences.

        With few validation positives, the training split gives the better estimate of both. An uncalibrated model
        misses the training prevalence: on a small dataset it overfits the positives and underestimates held-out risk.
        """
        target = self.to_label_matrix(label)
        positive_stay_counts = np.array([count_distinct(stay[column == 1]) for column in target.T])
        validation_weight = positive_stay_counts / (positive_stay_counts + PRIOR_POSITIVE_COUNT)
        training_rate = self.to_label_matrix(training_label).mean(axis=0, dtype=float)
        rate = validation_weight * target.mean(axis=0) + (1 - validation_weight) * training_rate
        slope = calibration.slope**validation_weight
        intercept = np.array(list(map(solve_logit_offset, (outputs * slope).T, rate, strict=True)))
        return calibration._replace(slope=slope, intercept=intercept)


def solve_logit_offset(logit: np.ndarray, rate: float) -> float:
    """Return the logit offset at which the mean predicted probability equals `rate`."""
    max_offset = np.abs(logit).max() + 30
    return brentq(lambda offset: sigmoid(logit + offset).mean() - rate, -max_offset, max_offset) if 0 < rate < 1 else 0


def fit_platt_scaling(logit: np.ndarray, label: np.ndarray, stay: np.ndarray) -> AffineCalibration:
    """Calibrate `logit`, of shape (samples, 1), by minimizing the L2-regularized log-loss."""
    target = label[:, None]

    def compute_loss(fitted: np.ndarray) -> tuple[float, np.ndarray]:
        return (np.logaddexp(0, fitted) - target * fitted).sum(), sigmoid(fitted) - target

    # Samples of one stay are correlated, so the weight makes each positive stay count as one positive sample.
    return fit_logit_calibration(logit, count_distinct(stay[label == 1]) / np.count_nonzero(label == 1), compute_loss)


@dataclass(frozen=True)
class Binary(SigmoidTaskType):
    name = "binary"
    primary_metrics: ClassVar = {
        "AUROC": "auroc",
        "Average precision": "average_precision",
        "AUPRC": "auprc",
        "Brier": "brier",
    }
    validation_metric = ("average_precision", "average_precision")

    def to_prediction(self, outputs: np.ndarray) -> np.ndarray:
        return sigmoid(outputs[:, 0])

    def compute_replicates(self, bootstrap: BootstrapMetrics, label: np.ndarray, prediction: np.ndarray) -> Replicates:
        brier = bootstrap.compute_mean((prediction - label) ** 2)
        return bootstrap.compute_ranking_metrics(label, prediction) | {"brier": brier}

    def compute_metrics(self, label: np.ndarray, prediction: np.ndarray) -> Metrics:
        """Return the metrics under the key names of the MIMIC-III benchmark."""
        positive = label == 1
        predicted_positive = prediction > 0.5
        return super().compute_metrics(label, prediction) | {
            "positives": int(positive.sum()),
            "acc": compute_mean_or_none(predicted_positive == positive),
            "prec0": compute_mean_or_none(~positive[~predicted_positive]),
            "prec1": compute_mean_or_none(positive[predicted_positive]),
            "rec0": compute_mean_or_none(~predicted_positive[~positive]),
            "rec1": compute_mean_or_none(predicted_positive[positive]),
            "mean_risk": compute_mean_or_none(prediction.astype(float)),
            "observed_rate": compute_mean_or_none(positive),
        }

    def get_label_columns(self, label: np.ndarray, numbered: bool) -> dict[str, np.ndarray]:
        return {"y_true": label.astype(np.int8)}


@dataclass(frozen=True)
class Multilabel(SigmoidTaskType):
    labels: tuple[str, ...]

    name = "multilabel"
    primary_metrics: ClassVar = {"Macro AUROC": "ave_auc_macro", "Micro AUROC": "ave_auc_micro"}
    validation_metric = ("macro_auroc", "ave_auc_macro")

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.labels

    def to_prediction(self, outputs: np.ndarray) -> np.ndarray:
        return sigmoid(outputs)

    def compute_replicates(self, bootstrap: BootstrapMetrics, label: np.ndarray, prediction: np.ndarray) -> Replicates:
        pooled = BootstrapMetrics(bootstrap.weights, np.repeat(bootstrap.patient, self.output_count))
        return {
            "ave_auc_macro": compute_nanmean(bootstrap.compute_aurocs(label, prediction)),
            "ave_auc_micro": pooled.compute_ranking_metrics(label.ravel(), prediction.ravel())["auroc"],
        }

    def compute_metrics(self, label: np.ndarray, prediction: np.ndarray) -> Metrics:
        """Return the metrics. AUROC is averaged over the labels for which it is defined; `defined` is their count."""
        aurocs = BootstrapMetrics.unweighted(len(label)).compute_aurocs(label, prediction)
        defined = np.isfinite(aurocs[:, 0])
        positives = label.sum(axis=0, dtype=int)
        weighted_auroc = float(np.average(aurocs[defined, 0], weights=positives[defined])) if defined.any() else None
        return super().compute_metrics(label, prediction) | {
            "defined": int(defined.sum()),
            "ave_auc_weighted": weighted_auroc,
            "positives": positives.tolist(),
            "auc_scores": list(map(get_point_estimate, aurocs)),
        }

    def get_label_columns(self, label: np.ndarray, numbered: bool) -> dict[str, np.ndarray]:
        column_names = [f"label_{index + 1}" for index in range(self.output_count)] if numbered else self.labels
        return dict(zip(column_names, label.astype(np.int8).T, strict=True))

    def get_prediction_columns(self, prediction: np.ndarray) -> dict[str, np.ndarray]:
        return {f"pred_{number}": risk for number, risk in enumerate(prediction.T, 1)}

    def recode_labels(self, label: np.ndarray, source_type: TaskType) -> np.ndarray | None:
        """Accept any subset of the labels, since some may not occur at another hospital."""
        if source_type.name != self.name or not set(source_type.class_names) <= set(self.labels):
            return None
        recoded = np.zeros((len(label), self.output_count), label.dtype)
        recoded[:, [self.labels.index(name) for name in source_type.class_names]] = label
        return recoded
