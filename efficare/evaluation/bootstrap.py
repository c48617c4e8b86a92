"""Patient-level bootstrap for 95% confidence intervals, since the samples of one patient are strongly correlated.

The same patients always yield the same resamples, so the replicates of two models are paired.
"""

import numpy as np
import pyarrow as pa

from efficare.data.dataset import encode_patient_ids
from efficare.data.privacy import is_reportable
from efficare.evaluation.predictions import Predictions
from efficare.tasks.base import TaskSpec
from efficare.tasks.metrics import LOWER_IS_BETTER, BootstrapMetrics, Replicates, compute_utility
from efficare.tasks.types.base import count_distinct

RESAMPLE_COUNT = 1000


class PatientBootstrap:
    def __init__(self, stays: pa.Table) -> None:
        self.patient_of_stay = encode_patient_ids(stays)
        patient_count = count_distinct(self.patient_of_stay)
        rng = np.random.default_rng(0)
        draw_counts = (
            np.bincount(rng.integers(patient_count, size=patient_count), minlength=patient_count)
            for _ in range(RESAMPLE_COUNT)
        )
        original_counts = np.ones(patient_count, np.uint8)
        self.weights = np.stack([original_counts, *(counts.astype(np.uint8) for counts in draw_counts)], axis=1)
        """Draw counts, patients × replicates. Replicate 0 is the original sample, and gives the point estimate."""

    def count_patients(self, stay_index: np.ndarray) -> int:
        return count_distinct(self.patient_of_stay[stay_index])

    def compute_replicates(self, task: TaskSpec, predictions: Predictions) -> Replicates:
        bootstrap_metrics = BootstrapMetrics(self.weights, self.patient_of_stay[predictions.stay_index])
        replicates = task.kind.compute_replicates(bootstrap_metrics, predictions.label, predictions.prediction)
        if predictions.gain is not None and predictions.alarm is not None:
            replicates["utility"] = compute_utility(bootstrap_metrics, predictions.gain, predictions.alarm)
        if not is_reportable(self.count_patients(predictions.stay_index)):
            return {metric: np.full_like(values, np.nan) for metric, values in replicates.items()}
        return replicates


def summarize_replicates(replicates: np.ndarray) -> dict[str, float | list[float] | None]:
    """Return the point estimate and its 95% CI. The CI is None if over 1% of the replicates are undefined."""
    resampled = replicates[1:][np.isfinite(replicates[1:])]
    if not np.isfinite(replicates[0]):
        return {"value": None, "interval": None}
    if len(resampled) < 0.99 * RESAMPLE_COUNT:
        return {"value": float(replicates[0]), "interval": None}
    return {"value": float(replicates[0]), "interval": np.percentile(resampled, [2.5, 97.5]).tolist()}


def summarize_metrics(replicates: Replicates) -> dict[str, dict]:
    return {metric: summarize_replicates(values) for metric, values in replicates.items()}


def compute_paired_differences(first: Replicates, second: Replicates) -> dict[str, dict]:
    """Return the paired differences `first - second`. The verdict is "better" or "worse" only if the CI excludes 0."""
    differences = summarize_metrics({metric: first[metric] - second[metric] for metric in first})
    for metric, difference in differences.items():
        low, high = difference["interval"] or (0, 0)
        if_higher, if_lower = ("worse", "better") if metric in LOWER_IS_BETTER else ("better", "worse")
        difference["verdict"] = if_higher if low > 0 else if_lower if high < 0 else "not shown to differ"
    return differences
