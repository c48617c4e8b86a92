"""Detects drift from the training data in the charting frequency and value distribution of features.

Each patient counts once, regardless of the length of stay. Drift must be both large and significant after correction
for multiple testing, allowing for sampling error in the evaluated patients and in the training patients.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from scipy.special import ndtr
lazy from scipy.stats import betabinom

from efficare.data.bins import QUANTILE_COUNT
from efficare.data.dataset import select_one_stay_per_patient
from efficare.data.encoded import EncodedEvents
from efficare.data.events import NO_TEXT
from efficare.data.privacy import MIN_PATIENTS, is_reportable, suppress_small_cell
from efficare.data.stays import Stays
from efficare.inference.context import InferenceContext
from efficare.utils.jit import jit

# Columns of the per-token counts: events; the sum of squared per-patient event counts; patients with the token;
# patients with numeric values of it; and, of those, patients with most values beyond the LOW, MEDIAN or HIGH quantile.
EVENTS, SQUARES, PATIENTS, WITH_NUMBERS, FAR_BELOW, BELOW, ABOVE, FAR_ABOVE = range(8)
SIGNIFICANCE_LEVEL = 0.05
# Indices of the quantiles at about the 1st, 50th and 99th percentile.
LOW = 2
MEDIAN = QUANTILE_COUNT // 2
HIGH = QUANTILE_COUNT - 3
# Values have drifted if this fraction of the remaining patients crossed an outer quantile, or the median.
MIN_OUT_OF_RANGE_FRACTION = 0.25
MIN_ONE_SIDED_FRACTION = 0.7
MIN_FREQUENCY_RATIO = 2
# Training statistics count events, or all stays of a patient, and so are only approximately comparable. The null
# hypothesis therefore allows drift of up to this fraction of the thresholds above.
NULL_MARGIN = 0.4
# Minimum prevalence for testing a token's charting rate. Below it, the rate varies too much between patients.
MIN_RATE_TEST_PREVALENCE = 0.5


class DriftCounts:
    """Per-token counts for drift detection, accumulated over the first stay of each patient."""

    def __init__(self, context: InferenceContext) -> None:
        vocabulary = context.bundle.vocabulary
        self.stays = context.stays.take(select_one_stay_per_patient(context.table))
        self.counts = np.zeros((len(vocabulary), FAR_ABOVE + 1), np.int64)
        self.quantiles = np.ascontiguousarray(vocabulary.quantiles[:, [LOW, MEDIAN, HIGH]])
        self.stay_counts = np.zeros_like(self.counts)
        # For an item's text-free token, the vocabulary counts the patients who have the item with any text.
        tokens = pd.Series(np.arange(len(vocabulary)))
        text_free_tokens = tokens.where(vocabulary.table["text"].to_numpy() == NO_TEXT)
        self.item_token = text_free_tokens.groupby(vocabulary.items).transform("max").fillna(tokens).to_numpy(np.int32)

    def add(self, stays: Stays, events: Sequence[EncodedEvents]) -> None:
        for index in np.flatnonzero(np.isin(stays.stay, self.stays.stay)).tolist():
            stay = events[index]
            _count_stay(self.counts, self.stay_counts, self.quantiles, self.item_token, stay.token, stay.value)


@jit()
def _count_stay(
    counts: np.ndarray,
    stay_counts: np.ndarray,
    quantiles: np.ndarray,
    item_token: np.ndarray,
    tokens: np.ndarray,
    values: np.ndarray,
) -> None:
    """Add one stay to `counts`. `stay_counts` is a scratch buffer that is all zero on entry and on return."""
    for event in range(len(tokens)):
        token = tokens[event]
        value = values[event]
        if token >= 0:
            for present_token in (token, item_token[token]):
                counts[present_token, PATIENTS] += not stay_counts[present_token, PATIENTS]
                stay_counts[present_token, PATIENTS] = 1
            stay_counts[token, EVENTS] += 1
            stay_counts[token, WITH_NUMBERS] += not np.isnan(value)
            stay_counts[token, FAR_BELOW] += value < quantiles[token, 0]
            stay_counts[token, BELOW] += value < quantiles[token, 1]
            stay_counts[token, ABOVE] += value > quantiles[token, 1]
            stay_counts[token, FAR_ABOVE] += value > quantiles[token, 2]
    for token in tokens:
        if token >= 0 and stay_counts[token, EVENTS]:
            counts[token, EVENTS] += stay_counts[token, EVENTS]
            counts[token, SQUARES] += stay_counts[token, EVENTS] ** 2
            counts[token, WITH_NUMBERS] += stay_counts[token, WITH_NUMBERS] > 0
            for column in range(FAR_BELOW, FAR_ABOVE + 1):
                counts[token, column] += 2 * stay_counts[token, column] > stay_counts[token, WITH_NUMBERS]
            stay_counts[token] = 0
            stay_counts[item_token[token], PATIENTS] = 0


class DriftCandidate(NamedTuple):
    token: int
    p_value: float
    """The p-value under the null hypothesis of no drift."""
    description: str


def compute_tail_probability(count: int, patient_count: int, null_rate: float, training_count: float) -> float:
    """Return the beta-binomial P(X ≥ count), where `null_rate` is estimated from `training_count` patients."""
    alpha = null_rate * training_count + 1
    beta = (1 - null_rate) * training_count + 1
    return float(betabinom.sf(count - 1, patient_count, alpha, beta))


def find_value_drift(ranks: np.ndarray, training_counts: np.ndarray, counts: np.ndarray) -> Iterator[DriftCandidate]:
    patient_counts = counts[:, WITH_NUMBERS]
    for column, training_rate, min_fraction, description in (
        (FAR_BELOW, ranks[:, LOW], MIN_OUT_OF_RANGE_FRACTION, "below the training range"),
        (FAR_ABOVE, 1 - ranks[:, HIGH], MIN_OUT_OF_RANGE_FRACTION, "above the training range"),
        (BELOW, np.maximum(0.5, ranks[:, MEDIAN]), MIN_ONE_SIDED_FRACTION, "below the training median"),
        (ABOVE, np.maximum(0.5, 1 - ranks[:, MEDIAN]), MIN_ONE_SIDED_FRACTION, "above the training median"),
    ):
        rate = counts[:, column] / patient_counts.clip(1)
        null_rate = training_rate + NULL_MARGIN * min_fraction * (1 - training_rate)
        is_large = rate > training_rate + min_fraction * (1 - training_rate)
        for token in np.flatnonzero(is_large & is_reportable(patient_counts)).tolist():
            count = counts[token, column]
            p_value = compute_tail_probability(count, patient_counts[token], null_rate[token], training_counts[token])
            yield DriftCandidate(token, p_value, f"{description} for {rate[token]:.0%} of patients")


def find_presence_drift(
    training_rate: np.ndarray, training_count: int, token_patient_counts: np.ndarray, patient_count: int
) -> Iterator[DriftCandidate]:
    rate = token_patient_counts / patient_count
    null_ratio = MIN_FREQUENCY_RATIO**NULL_MARGIN
    is_rarer = rate * MIN_FREQUENCY_RATIO < training_rate
    for token in np.flatnonzero(is_rarer | (rate > MIN_FREQUENCY_RATIO * training_rate)).tolist():
        count = token_patient_counts[token]
        if is_rarer[token]:
            tail_count, null_rate = patient_count - count, 1 - training_rate[token] / null_ratio
        else:
            tail_count, null_rate = count, training_rate[token] * null_ratio
        p_value = compute_tail_probability(tail_count, patient_count, null_rate, training_count)
        group = f"{rate[token]:.0%} of" if is_reportable(count) else f"fewer than {MIN_PATIENTS}"
        description = f"charted for {group} patients, and {training_rate[token]:.0%} in training"
        yield DriftCandidate(token, p_value, description if count else "never charted")


def find_rate_drift(
    expected: np.ndarray, is_tested: np.ndarray, training_counts: np.ndarray, counts: np.ndarray
) -> Iterator[DriftCandidate]:
    """Yield charting rate drift. `expected` is each token's event count over the same hours at its training rate."""
    (tokens,) = np.nonzero(is_tested & (counts[:, EVENTS] > 0) & is_reportable(counts[:, PATIENTS]))
    events, squares, patients = counts[tokens][:, [EVENTS, SQUARES, PATIENTS]].T
    ratio = events / expected[tokens]
    # The standard error of the log ratio, which is large if a few patients account for most events.
    standard_error = np.sqrt(squares * (1 + patients / training_counts[tokens])) / events
    excess = np.abs(np.log(ratio)) - NULL_MARGIN * np.log(MIN_FREQUENCY_RATIO)
    for row in np.flatnonzero(np.maximum(ratio, 1 / ratio) > MIN_FREQUENCY_RATIO).tolist():
        p_value = ndtr(-excess[row] / standard_error[row])
        yield DriftCandidate(tokens[row], p_value, f"charted {ratio[row]:.2f} times as often")


def detect_drift(context: InferenceContext, drift_counts: DriftCounts) -> list[dict[str, Any]]:
    """Return the features with significant drift, in descending order of affected events."""
    vocabulary = context.bundle.vocabulary
    training = context.bundle.provenance.data
    counts = drift_counts.counts
    if not is_reportable(len(drift_counts.stays)):
        return []
    events, patients = (vocabulary.table[name].to_numpy() for name in ("events", "patients"))
    expected = np.maximum(events, 1) * drift_counts.stays.bucket_counts.sum() / training.training_hours
    training_rate = patients / training.training_stays
    # The text-free token of a text item also receives texts unseen in training, so its rate is inflated on other data.
    has_stable_rate = vocabulary.is_numeric | (vocabulary.table["text"].to_numpy() != NO_TEXT)
    is_rate_tested = has_stable_rate & (training_rate >= MIN_RATE_TEST_PREVALENCE)
    candidates = [
        *find_value_drift(vocabulary.quantile_ranks, patients, counts),
        *find_presence_drift(training_rate, training.training_stays, counts[:, PATIENTS], len(drift_counts.stays)),
        *find_rate_drift(expected, is_rate_tested, patients, counts),
    ]
    # Bonferroni correction over each token's tests: two for presence, two for rate and four for values.
    test_count = 2 * len(vocabulary) + 2 * is_rate_tested.sum() + 4 * vocabulary.is_numeric.sum()
    descriptions: dict[int, str] = {}
    for token, p_value, description in candidates:
        if p_value * test_count <= SIGNIFICANCE_LEVEL:
            descriptions.setdefault(token, description)
    affected_events = np.maximum(counts[:, EVENTS], expected)
    patient_counts = [count and suppress_small_cell(count, count) for count in counts[:, PATIENTS].tolist()]
    return [
        {"feature": vocabulary.display_names[token], "shift": descriptions[token], "stays": patient_counts[token]}
        for token in sorted(descriptions, key=lambda token: -affected_events[token])
    ]
