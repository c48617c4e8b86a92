"""Counts patients by charted feature, charting time and label, in one pass over the training events.

Each task is first reduced to one early sample per patient with a few binary labels.
A feature is a token, or an item regardless of its text. Item features are indexed after token features.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from efficare.data.bins import NO_BIN
from efficare.data.dataset import MODEL_COLUMNS, Dataset
from efficare.data.reading import MAX_THREADS, split_by_row_group
from efficare.data.stays import Stays
from efficare.data.vocabulary import UNKNOWN, Vocabulary
from efficare.tasks.base import Samples, Task
from efficare.tasks.types import Binary
from efficare.utils.jit import jit
from efficare.utils.workers import get_cpu_count, map_with_progress

# Columns of the timing counts: patients with the feature; those who have it only at admission, at discharge or in their
# last hours; the expected count in the last hours if it were charted once at a uniformly random time; and patients who
# have it at several times.
PATIENTS, AT_ADMISSION, AT_DISCHARGE, LATE, EXPECTED_LATE, REPEATED = range(6)
LAST_HOURS = 6
# For a short stay, the final window is at most this fraction of the stay.
MAX_LAST_FRACTION = 0.25
TIME_TOLERANCE_SECONDS = 60
# A whole-stay label is checked against the events up to this hour.
FIRST_DAY_HOURS = 24


class BinarizedTask(NamedTuple):
    task: Task
    hour: np.ndarray
    """The prediction hour of each stay, or 0 if it has no sample."""
    labels: np.ndarray
    """Binary labels, stays × groups."""
    groups: list[str]
    """A description of each group's positives, worded to follow "patients with"."""


def binarize_task(task: Task, stays: Stays) -> BinarizedTask:
    samples = select_early_samples(task, stays)
    hour = np.zeros(len(stays), np.int64)
    hour[samples.stay_index] = np.minimum(samples.hour, FIRST_DAY_HOURS) if task.timing == "end" else samples.hour
    groups = binarize_labels(task, samples.label)
    labels = np.zeros((len(stays), len(groups)), np.int32)
    labels[samples.stay_index] = np.column_stack(list(groups.values()))
    return BinarizedTask(task, hour, labels, list(groups))


def select_early_samples(task: Task, stays: Stays) -> Samples:
    """Return each stay's first sample, or for a binary task its first positive one.

    A stay without one gets the sample nearest to the hour of a random positive stay. Otherwise the two groups would
    differ in how much has been charted so far, and every common item would separate them.
    """
    samples = task.get_samples(stays)
    priority = -samples.hour.astype(float)
    if isinstance(task.kind, Binary) and samples.label.any():
        is_positive = samples.label == 1
        positive_hours = pd.Series(samples.hour[is_positive]).groupby(samples.stay_index[is_positive]).min()
        target_hour = np.random.default_rng(0).choice(positive_hours, len(stays))[samples.stay_index]
        priority = np.where(is_positive, 1 + 1 / samples.hour, -np.abs(samples.hour - target_hour))
    return samples.take(pd.Series(priority).groupby(samples.stay_index).idxmax().to_numpy(int))


def binarize_labels(task: Task, label: np.ndarray) -> dict[str, np.ndarray]:
    if task.kind.class_names:
        return dict(zip(task.kind.class_names, task.kind.to_label_matrix(label).T, strict=True))
    if isinstance(task.kind, Binary):
        return {"the outcome": label}
    percentile = pd.Series(label).rank(method="min", pct=True).to_numpy()
    return {
        "a label in the lowest fifth": percentile <= 0.2,
        "a label in the lower half": percentile <= 0.5,
        "a label in the highest fifth": percentile > 0.8,
    }


class FeatureCounts(NamedTuple):
    token: np.ndarray
    """A token id of each feature's item."""
    item: np.ndarray
    """The index of each feature's item feature."""
    timing: np.ndarray
    """Timing counts, features × columns PATIENTS to REPEATED."""
    by_bin: list[np.ndarray]
    """Patient counts per task, features × bin of the latest value × (all patients, then each group)."""


def count_features(
    dataset: Dataset, vocabulary: Vocabulary, stays: Stays, binarized_tasks: Sequence[BinarizedTask]
) -> FeatureCounts:
    _, first_token, item_of_token = np.unique(vocabulary.items, return_index=True, return_inverse=True)
    item_feature = len(vocabulary) + item_of_token
    token = np.concatenate([np.arange(len(vocabulary)), first_token])
    all_patients = np.ones((len(stays), 1), np.int32)
    memberships = [np.hstack([all_patients, binarized.labels]) for binarized in binarized_tasks]
    timing = np.zeros((len(token), REPEATED + 1))
    by_bin = [np.zeros((len(token), NO_BIN + 1, membership.shape[1]), np.int32) for membership in memberships]
    row_groups = [rows for rows in split_by_row_group(stays) if stays.row_group_id[rows[0]] in dataset.row_groups]

    def read_group(rows: np.ndarray) -> tuple[np.ndarray, ...]:
        columns = dataset.read_row_group(int(stays.row_group_id[rows[0]]), [*MODEL_COLUMNS, "charted"])
        events = vocabulary.encode(columns)
        first = np.searchsorted(columns["stay"], stays.stay[rows])
        offsets = np.column_stack([first, first + stays.events[rows]])
        return rows, offsets, columns["charted"], events.hour, events.token, events.bin

    thread_count = min(get_cpu_count(), MAX_THREADS)
    for group_data in map_with_progress("Checking for leakage", read_group, row_groups, thread_count, lookahead=2):
        rows, offsets, charted, hour, tokens, bins = group_data
        _count_timing(timing, offsets, 3600.0 * stays.hours[rows], charted, tokens, item_feature)
        for counts, binarized, membership in zip(by_bin, binarized_tasks, memberships, strict=True):
            _count_bins(counts, offsets, binarized.hour[rows], membership[rows], hour, tokens, bins, item_feature)
    return FeatureCounts(token, item_feature[token], timing, by_bin)


@jit()
def _count_timing(
    counts: np.ndarray,
    offsets: np.ndarray,
    seconds: np.ndarray,
    charted: np.ndarray,
    tokens: np.ndarray,
    item_feature: np.ndarray,
) -> None:
    latest_stay = np.full(len(counts), -1)
    first = np.empty(len(counts), np.int64)
    last = np.empty(len(counts), np.int64)
    stay_features = np.empty(len(counts), np.int64)
    for stay in range(len(offsets)):
        feature_count = 0
        for event in range(offsets[stay, 0], offsets[stay, 1]):
            if tokens[event] == UNKNOWN:
                continue
            for feature in (np.int64(tokens[event]), item_feature[tokens[event]]):
                if latest_stay[feature] != stay:
                    latest_stay[feature] = stay
                    first[feature] = charted[event]
                    last[feature] = charted[event]
                    stay_features[feature_count] = feature
                    feature_count += 1
                first[feature] = min(first[feature], charted[event])
                last[feature] = max(last[feature], charted[event])
        end = max(1.0, seconds[stay])
        window = min(3600.0 * LAST_HOURS, MAX_LAST_FRACTION * end)
        for feature in stay_features[:feature_count]:
            counts[feature, PATIENTS] += 1
            counts[feature, AT_ADMISSION] += max(-first[feature], last[feature]) <= TIME_TOLERANCE_SECONDS
            counts[feature, AT_DISCHARGE] += first[feature] >= end - TIME_TOLERANCE_SECONDS
            counts[feature, LATE] += first[feature] >= end - window
            counts[feature, EXPECTED_LATE] += window / end
            counts[feature, REPEATED] += last[feature] - first[feature] > TIME_TOLERANCE_SECONDS


@jit()
def _count_bins(
    counts: np.ndarray,
    offsets: np.ndarray,
    prediction_hours: np.ndarray,
    membership: np.ndarray,
    hour: np.ndarray,
    tokens: np.ndarray,
    bins: np.ndarray,
    item_feature: np.ndarray,
) -> None:
    latest_stay = np.full(len(counts), -1)
    for stay in range(len(offsets)):
        start = offsets[stay, 0]
        stop = start + np.searchsorted(hour[start : offsets[stay, 1]], prediction_hours[stay])
        # In reverse order, the first occurrence of a feature is its latest event.
        for event in range(stop - 1, start - 1, -1):
            if tokens[event] == UNKNOWN:
                continue
            for feature, bin_index in (
                (np.int64(tokens[event]), np.int64(bins[event])),
                (item_feature[tokens[event]], NO_BIN),
            ):
                if latest_stay[feature] != stay:
                    latest_stay[feature] = stay
                    for group in range(membership.shape[1]):
                        counts[feature, bin_index, group] += membership[stay, group]
