"""The interface of a task type: its head size, loss, calibration, metrics and output columns.

Its methods take three arrays with one row per sample: `label` is the ground truth, `outputs` are the head's logits or
regression outputs, and `prediction` is derived from calibrated outputs, for example probabilities.

PyTorch and SciPy are imported on first use: dataset builds need neither, and inference does not need SciPy.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
lazy from scipy.optimize import minimize

from efficare.tasks.metrics import BootstrapMetrics, Metrics, Replicates, get_point_estimate

if TYPE_CHECKING:  # NamedTuple evaluates its annotations, which would trigger a lazy import
    from torch import Tensor

# Minimum patient count per class for fitting a calibration. With fewer, the fit follows the split's sampling noise.
MIN_CALIBRATION_PATIENTS = 10
# Standard deviations of the Gaussian priors on a calibration's log slope and intercepts.
LOG_SLOPE_PRIOR_STD = 0.5
INTERCEPT_PRIOR_STD = 1.0


class LossOptions(NamedTuple):
    positive_weight: Tensor | None
    """The weight of positive samples for each output, or None without class balancing."""
    hours_weight: float
    """The weight of the remaining-hours regression loss, relative to the length-of-stay classification loss."""


class AffineCalibration(NamedTuple):
    """A slope and an intercept for each output of a head."""

    slope: np.ndarray
    intercept: np.ndarray
    unfitted_count: int = 0
    """The number of output columns left uncalibrated because they had too few patients."""

    @classmethod
    def identity(cls, output_count: int, unfitted_count: int = 0) -> AffineCalibration:
        return cls(np.ones(output_count), np.zeros(output_count), unfitted_count)


@dataclass(frozen=True)
class TaskType(ABC):
    name: ClassVar[str]
    primary_metrics: ClassVar[dict[str, str]]
    """The metrics shown in summary tables, as a mapping from display name to metric key."""
    validation_metric: ClassVar[tuple[str, str]]
    """The metric that selects the best epoch, as (name in the training history, metric key)."""
    predicts_probabilities: ClassVar[bool] = True
    is_calibrated: ClassVar[bool] = True
    unit: ClassVar[str] = ""
    label_has_six_decimals: ClassVar[bool] = False

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names of the classes or labels, or () if the task has a single prediction column."""
        return ()

    @property
    def output_count(self) -> int:
        return max(1, len(self.class_names))

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}

    def encode_target(self, label: np.ndarray) -> np.ndarray:
        """Return the `target` of `compute_losses`, shape (samples, columns)."""
        return self.to_label_matrix(label)

    @abstractmethod
    def compute_losses(self, outputs: Tensor, target: Tensor, options: LossOptions) -> Tensor:
        """Return shape (samples,), summed over ensemble members. `outputs` is (samples, members, output_count)."""

    def compute_prior_outputs(self, label: np.ndarray) -> np.ndarray:
        """Return the outputs of a null model that predicts the label prevalence."""
        return np.zeros(self.output_count, np.float32)

    def compute_class_weights(self, label: np.ndarray) -> np.ndarray:
        return np.ones(self.output_count, np.float32)

    def get_training_calibration(self, positive_weight: np.ndarray) -> AffineCalibration:
        """Return the transform that inverts the class weighting or label standardization used in training."""
        return AffineCalibration.identity(self.output_count)

    def fit_calibration(
        self, outputs: np.ndarray, label: np.ndarray, stay: np.ndarray, patient: np.ndarray
    ) -> AffineCalibration:
        return AffineCalibration.identity(self.output_count)

    def shrink_to_training_prior(
        self,
        calibration: AffineCalibration,
        outputs: np.ndarray,
        label: np.ndarray,
        stay: np.ndarray,
        training_label: np.ndarray,
    ) -> AffineCalibration:
        """Shrink a calibration fitted on the validation split toward a prior from the much larger training split."""
        return calibration

    @abstractmethod
    def to_prediction(self, outputs: np.ndarray) -> np.ndarray: ...

    def to_output_columns(self, prediction: np.ndarray) -> np.ndarray:
        """Return the user-facing prediction columns, with shape (samples, columns)."""
        return prediction.reshape(len(prediction), max(1, len(self.class_names)))

    def get_attribution_target(self, outputs: Tensor, class_index: int) -> Tensor:
        """Return the attribution target for `class_index`: the log-odds, or the regression output."""
        return outputs[:, class_index]

    @abstractmethod
    def compute_replicates(self, bootstrap: BootstrapMetrics, label: np.ndarray, prediction: np.ndarray) -> Replicates:
        """Return the metrics that have confidence intervals, for each bootstrap resample."""

    def compute_metrics(self, label: np.ndarray, prediction: np.ndarray) -> Metrics:
        scores = self.compute_replicates(BootstrapMetrics.unweighted(len(label)), label, prediction)
        return {"rows": len(label), **{name: get_point_estimate(values) for name, values in scores.items()}}

    def to_label_matrix(self, label: np.ndarray) -> np.ndarray:
        """Return the labels as a (samples, columns) matrix whose column means are rates or mean values."""
        return label.reshape(len(label), max(1, len(self.class_names)))

    def format_label_summary(self, label: np.ndarray) -> str:
        """Return a short summary of the labels, such as the prevalence."""
        return f"{label.mean():.1%}"

    def get_label_columns(self, label: np.ndarray, numbered: bool) -> dict[str, np.ndarray]:
        """Return the label columns of a listfile."""
        return {"y_true": label}

    def get_prediction_columns(self, prediction: np.ndarray) -> dict[str, np.ndarray]:
        """Return the prediction columns of a listfile."""
        return {"prediction": self.to_output_columns(prediction)[:, 0]}

    def recode_labels(self, label: np.ndarray, source_type: TaskType) -> np.ndarray | None:
        """Convert `label` from the encoding of `source_type` to this type's. Return None if they are incompatible."""
        return label if (source_type.name, source_type.class_names) == (self.name, self.class_names) else None


def fit_logit_calibration(
    logits: np.ndarray, weight: float, compute_loss: Callable[[np.ndarray], tuple[float, np.ndarray]]
) -> AffineCalibration:
    """Fit one positive slope, and an intercept for each column of `logits`, under their Gaussian priors.

    `compute_loss` returns the summed loss of calibrated logits and its gradient. `weight` scales both.
    """
    column_count = logits.shape[1]
    precision = np.array([LOG_SLOPE_PRIOR_STD, *[INTERCEPT_PRIOR_STD] * column_count]) ** -2

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = np.exp(parameters[0]) * logits.astype(float)
        loss, error = compute_loss(scaled + parameters[1:])
        gradient = np.array([(error * scaled).sum(), *error.sum(axis=0)])
        return weight * loss + precision @ parameters**2 / 2, weight * gradient + precision * parameters

    bounds = [(-7, 3), *[(None, None)] * column_count]
    fitted = minimize(compute_objective, np.zeros(1 + column_count), jac=True, bounds=bounds).x
    return AffineCalibration(np.full(column_count, np.exp(fitted[0])), fitted[1:])


def count_distinct(ids: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(ids)))
