"""Patient-weighted metrics, from which each task type computes its results.

A bootstrap resample is a vector of patient weights, so samples are sorted once and all resamples are evaluated in one
pass. A point estimate is the special case of one resample in which every weight is 1.
"""

from typing import Any, NamedTuple

import numpy as np

from efficare.utils.jit import jit

RANKING_METRICS = ("auroc", "average_precision", "auprc", "minpse")
LOWER_IS_BETTER = ("brier", "mad", "rmse", "log_loss")
Metrics = dict[str, Any]
"""Metrics in the format of metrics.json. An undefined metric is None."""
Replicates = dict[str, np.ndarray]
"""For each metric, the point estimate followed by its value on each resample. An undefined value is NaN."""


class BootstrapMetrics(NamedTuple):
    """Metrics of a set of samples under patient-level bootstrap weights. Each method returns one value per resample."""

    weights: np.ndarray
    """The number of times each patient was drawn, with shape (patients, resamples)."""
    patient: np.ndarray
    """The patient index of each sample."""

    @classmethod
    def unweighted(cls, sample_count: int) -> BootstrapMetrics:
        return cls(np.ones((1, 1), np.uint8), np.zeros(sample_count, np.int32))

    def compute_ranking_metrics(self, label: np.ndarray, risk: np.ndarray) -> Replicates:
        """Return RANKING_METRICS. `auprc` is the MIMIC-III benchmark's trapezoidal area, not average precision."""
        order = np.argsort(-risk)
        sorted_columns = (self.patient[order], label[order] == 1, risk[order].astype(float))
        scores = _compute_ranking_metrics(self.weights, *sorted_columns)
        return dict(zip(RANKING_METRICS, scores, strict=True))

    def compute_aurocs(self, labels: np.ndarray, risks: np.ndarray) -> np.ndarray:
        """Return AUROCs with shape (columns, resamples), for inputs with shape (samples, columns)."""
        columns = zip(labels.T, risks.T, strict=True)
        return np.stack([self.compute_ranking_metrics(label, risk)["auroc"] for label, risk in columns])

    def compute_sums(self, values: np.ndarray | None, group: np.ndarray | int = 0, group_count: int = 1) -> np.ndarray:
        """Sum `values` by group, giving shape (group_count, resamples). If `values` is None, count the samples."""
        by_patient = np.bincount(self.patient * group_count + group, values, len(self.weights) * group_count)
        return _compute_weighted_sums(self.weights, by_patient.reshape(-1, group_count).astype(float))

    def compute_mean(self, values: np.ndarray) -> np.ndarray:
        return safe_divide(self.compute_sums(values)[0], self.compute_sums(None)[0])

    def compute_kappa(self, true_class: np.ndarray, predicted_class: np.ndarray, class_count: int) -> np.ndarray:
        """Return Cohen's kappa, with linear weights over the classes that occur."""
        rank = np.cumsum(np.bincount(np.concatenate([true_class, predicted_class]), minlength=class_count) > 0)
        distance = np.abs(rank[:, None] - rank)
        cell_index = class_count * true_class + predicted_class
        confusion = self.compute_sums(None, cell_index, class_count**2).reshape(class_count, class_count, -1)
        observed = np.einsum("ij,ijr->r", distance, confusion) * confusion.sum((0, 1))
        expected = np.einsum("ij,ir,jr->r", distance, confusion.sum(1), confusion.sum(0))
        return 1 - safe_divide(observed, expected)


def safe_divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", divide="ignore"):
        return numerator / denominator


def compute_nanmean(scores: np.ndarray) -> np.ndarray:
    """Return the mean over the first axis, ignoring NaN."""
    return safe_divide(np.nansum(scores, axis=0), np.isfinite(scores).sum(axis=0))


def get_point_estimate(replicates: np.ndarray) -> float | None:
    return float(replicates[0]) if np.isfinite(replicates[0]) else None


def compute_mean_or_none(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


@jit(error_model="numpy")
def _compute_ranking_metrics(
    weights: np.ndarray, patient: np.ndarray, positive: np.ndarray, risk: np.ndarray
) -> np.ndarray:
    """Return shape (RANKING_METRICS, resamples) for samples sorted by descending risk. Ties share a threshold."""
    resample_count = weights.shape[1]
    positives = np.zeros(resample_count)
    cumulative = np.zeros((2, resample_count), np.int32)
    tied = np.zeros((2, resample_count), np.int32)
    # Explicit loops compile much faster than array expressions.
    for sample in range(len(risk)):
        for resample in range(resample_count if positive[sample] else 0):
            positives[resample] += weights[patient[sample], resample]
    scores = np.zeros((4, resample_count))
    start = 0
    while start < len(risk):
        stop = start + 1
        has_positive = positive[start]
        while stop < len(risk) and risk[stop] == risk[start]:
            has_positive = has_positive or positive[stop]
            stop += 1
        counts = tied if has_positive else cumulative
        for sample in range(start, stop):
            class_counts = counts[int(positive[sample])]
            patient_weights = weights[patient[sample]]
            for resample in range(resample_count):
                class_counts[resample] += patient_weights[resample]
        for resample in range(resample_count if has_positive else 0):
            false_positives = cumulative[0, resample]
            true_positives = cumulative[1, resample]
            predicted_positives = true_positives + false_positives
            previous_precision = true_positives / predicted_positives if predicted_positives else 1.0
            new_positives = tied[1, resample]
            scores[0, resample] += new_positives * (false_positives + tied[0, resample] / 2)
            false_positives = false_positives + tied[0, resample]
            true_positives = true_positives + new_positives
            precision = true_positives / max(1, true_positives + false_positives)
            scores[1, resample] += new_positives * precision
            scores[2, resample] += new_positives * (previous_precision + precision) / 2
            scores[3, resample] = max(scores[3, resample], min(precision * positives[resample], true_positives))
            cumulative[0, resample] = false_positives
            cumulative[1, resample] = true_positives
            tied[0, resample] = 0
            tied[1, resample] = 0
        start = stop
    for resample in range(resample_count):
        negatives = cumulative[0, resample]
        for metric in range(len(scores)):
            scores[metric, resample] /= positives[resample] if negatives and positives[resample] else np.nan
        scores[0, resample] = 1 - scores[0, resample] / max(1, negatives)
    return scores


@jit()
def _compute_weighted_sums(weights: np.ndarray, by_patient: np.ndarray) -> np.ndarray:
    """Return `by_patient.T @ weights`. `by_patient` is sparse, so this loop is faster than a dense matrix product."""
    sums = np.zeros((by_patient.shape[1], weights.shape[1]))
    for patient, group in zip(*np.nonzero(by_patient)):  # noqa: B905
        value = by_patient[patient, group]
        group_sums = sums[group]
        patient_weights = weights[patient]
        for resample in range(len(patient_weights)):
            group_sums[resample] += value * patient_weights[resample]
    return sums


def compute_utility(bootstrap: BootstrapMetrics, gain: np.ndarray, alarm: np.ndarray) -> np.ndarray:
    """Return the total gain of the raised alarms, as a fraction of the maximum achievable gain."""
    return safe_divide(bootstrap.compute_sums(gain * alarm)[0], bootstrap.compute_sums(gain.clip(0))[0])


def find_best_threshold(gain: np.ndarray, risk: np.ndarray) -> float:
    """Return the threshold that maximizes the total gain of alarms at `risk > threshold`."""
    order = np.argsort(risk)
    suffix_gain = np.append(gain[order][::-1].cumsum()[::-1], 0)
    candidates = np.unique([round_risk(quantile) for quantile in np.quantile(risk, np.linspace(0, 1, 1001))])
    return float(candidates[suffix_gain[np.searchsorted(risk[order], candidates, side="right")].argmax()])


def round_risk(risk: float, digits: int = 2) -> float:
    """Round a threshold for privacy: bundles store it, and an exact quantile is one patient's predicted risk."""
    return float(f"{risk:.{digits}g}") if risk <= 0.5 else round(1 - float(f"{1 - risk:.{digits}g}"), 12)
