"""Decision analysis for binary tasks, where a risk above a threshold triggers an alert or another action."""

from collections.abc import Callable

import numpy as np

from efficare.data.privacy import is_reportable, suppress_small_cell
from efficare.data.stays import Stays
from efficare.evaluation.predictions import Predictions
from efficare.tasks.base import Task
from efficare.tasks.metrics import Metrics, compute_mean_or_none
from efficare.utils.jit import jit


def compute_net_benefit(predictions: Predictions, thresholds: np.ndarray) -> np.ndarray:
    """Return the net benefit per sample: (TP - FP × the threshold's odds) / N (Vickers and Elkin)."""
    true_positives, false_positives = (
        len(risks) - np.searchsorted(risks, thresholds, side="right")
        for risks in (np.sort(predictions.prediction[predictions.label == label]) for label in (1, 0))
    )
    return (true_positives - false_positives * thresholds / (1 - thresholds)) / len(predictions.label)


def compute_confusion_per_100(predictions: Predictions, threshold: float) -> dict[str, int]:
    """Return confusion counts per 100 stays. A stay with the outcome must be flagged at a positive sample to count."""
    stay = np.unique(predictions.stay_index, return_inverse=True)[1]
    is_above = predictions.prediction > threshold
    has_outcome = np.bincount(stay, predictions.label) > 0
    is_flagged = np.bincount(stay, is_above & (predictions.label == has_outcome[stay])) > 0
    groups = {
        "true_positive": has_outcome & is_flagged,
        "false_negative": has_outcome & ~is_flagged,
        "false_positive": ~has_outcome & is_flagged,
        "true_negative": ~has_outcome & ~is_flagged,
    }
    # Rounding the cumulative sum makes the counts add up to 100.
    totals = np.round(100 * np.cumsum([group.mean() for group in groups.values()])).astype(int)
    return dict(zip(groups, np.diff(totals, prepend=0).tolist(), strict=True))


@jit()
def compute_alert_mask(stay: np.ndarray, hour: np.ndarray, is_above: np.ndarray, snooze_hours: int) -> np.ndarray:
    """Return the mask of samples that raise an alert after snoozing. Samples must be sorted by stay and hour."""
    alerts = np.zeros(len(stay), np.bool_)
    last_alert = -1
    for sample in range(len(stay)):
        if is_above[sample] and (
            last_alert < 0 or stay[sample] != stay[last_alert] or hour[sample] - hour[last_alert] >= snooze_hours
        ):
            alerts[sample] = True
            last_alert = sample
    return alerts


def compute_alert_burden(
    task: Task,
    predictions: Predictions,
    stays: Stays,
    threshold: float,
    snooze_hours: int,
    count_patients: Callable[[np.ndarray], int],
) -> Metrics:
    """Return the alert rate, PPV, sensitivity and lead time for an upcoming outcome, such as death within 24 hours.

    An outcome counts if it follows a scored hour within the horizon. Lead time is measured from the first true alert.
    """
    stay, hour, label, *_ = predictions
    alerts = compute_alert_mask(stay, hour, predictions.prediction > threshold, snooze_hours)
    true_alerts = np.flatnonzero(alerts & (label == 1))
    alerted_stays, first_indices = np.unique(stay[true_alerts], return_index=True)
    lead_hours = task.get_onset_hours(stays)[alerted_stays] - hour[true_alerts[first_indices]]
    outcome_count = len(np.unique(stay[label == 1]))
    sensitivity = len(alerted_stays) / max(1, outcome_count)
    alert_count = suppress_small_cell(int(alerts.sum()), count_patients(stay))
    return {
        "threshold": threshold,
        "snooze_hours": snooze_hours,
        "alerts": alert_count,
        "alerts_per_100_patient_days": None if alert_count is None else 2400 * alert_count / len(stay),
        "precision": suppress_small_cell(compute_mean_or_none(label[alerts]), count_patients(stay[alerts])),
        f"{task.outcome}s": suppress_small_cell(outcome_count, count_patients(stay)),
        f"{task.outcome}s_warned": suppress_small_cell(sensitivity, count_patients(stay[label == 1])),
        "median_lead_hours": float(np.median(lead_hours)) if is_reportable(count_patients(alerted_stays)) else None,
    }
