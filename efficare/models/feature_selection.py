"""Univariate feature selection: tests each token's association with the training labels and assigns feature slots.

A slot has over a thousand weights, so a slot for an uninformative token overfits. Every token, numeric or text, is
therefore tested. Each stay contributes one sample per task, and the tests use only events before the sample's hour.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy from scipy.special import ndtr
lazy from scipy.stats import false_discovery_control

from efficare.data.bins import BIN_COUNT, NO_BIN
from efficare.data.dataset import Dataset
from efficare.data.encoded import EncodedEvents, concatenate_events
from efficare.data.reading import map_stays
from efficare.data.stays import Stays
from efficare.data.vocabulary import UNKNOWN, Vocabulary
from efficare.models.kernels.simd import LANES
from efficare.tasks.base import Samples, Task
from efficare.utils.jit import jit

MAX_SLOTS = 128
# The maximum number of distinct tokens. The remaining slots repeat the strongest tokens to give them more channels.
MAX_TOKENS = 96
MAX_REPEATS = 8
# The fraction of tokens reserved for the most frequent numeric items, which may be predictive only in interactions.
FREQUENT_NUMERIC_FRACTION = 0.25
MAX_STAYS = 10_000
FALSE_DISCOVERY_RATE = 0.1
STRONG_Z_SCORE = 5
RECENCY_HALF_LIFE = 6
# The features tested per token: presence, recency, presence of its item, and whether it is the item's latest token.
# Numeric tokens add the latest bin, its distance from the middle bin, the mean bin, and the latest minus the mean.
SEEN, RECENCY, ITEM_SEEN, IS_CURRENT, LATEST, EXTREMITY, MEAN, TREND = range(8)
TOKEN_FEATURE_COUNT = 8


class AssociationScores(NamedTuple):
    strength: np.ndarray
    """For each token, the maximum absolute z-score over all features and labels, after per-label normalization."""
    is_significant: np.ndarray


def compute_association_scores(dataset: Dataset, vocabulary: Vocabulary, tasks: Sequence[Task]) -> AssociationScores:
    stays = dataset.get_stay_arrays("train").take(slice(MAX_STAYS))  # a random subset: stays are stored in hash order
    task_samples = [draw_sample_per_stay(task, stays) for task in tasks]
    hours = np.zeros((len(tasks), len(stays)), np.int64)
    task_sums = []
    for task, task_hours, samples in zip(tasks, hours, task_samples, strict=True):
        task_hours[samples.stay_index] = samples.hour
        task_sums.append(CovarianceSums(center_labels_by_hour(task, samples), len(vocabulary), TOKEN_FEATURE_COUNT))
    # Each item is represented by its most frequent token.
    event_counts = pd.Series(vocabulary.table["events"].to_numpy())
    representative_tokens = event_counts.groupby(vocabulary.items).transform("idxmax").to_numpy()

    def compute_features(chunk: Stays, events: Sequence[EncodedEvents]) -> tuple[np.ndarray, list[tuple]]:
        stay_indices = np.searchsorted(stays.stay, chunk.stay)
        event_offsets = np.cumsum([0, *(len(stay.hour) for stay in events)])
        joined = concatenate_events(events)
        compute = partial(_compute_token_features, joined.hour, joined.token, joined.bin, event_offsets)
        return stay_indices, [compute(task_hours[stay_indices], representative_tokens) for task_hours in hours]

    for stay_indices, task_features in map_stays(dataset, vocabulary, stays, compute_features):
        for sums, samples, (tokens, features, row_counts) in zip(task_sums, task_samples, task_features, strict=True):
            sums.add(np.searchsorted(samples.stay_index, stay_indices).repeat(row_counts), tokens, features)
    task_scores = [np.abs(sums.compute_z_scores()).max(axis=1) for sums in task_sums]
    scores = np.hstack(task_scores)  # (tokens, labels)
    test_count = TOKEN_FEATURE_COUNT * scores.shape[1]
    p_values = np.minimum(1, test_count * 2 * ndtr(-scores.max(axis=1)))
    is_significant = false_discovery_control(p_values) <= FALSE_DISCOVERY_RATE
    return AssociationScores(normalize_per_label(scores).max(axis=1), is_significant)


def normalize_per_label(scores: np.ndarray) -> np.ndarray:
    """Rescale each label's z-scores above STRONG_Z_SCORE so that its maximum equals the maximum over all labels.

    `scores` has shape (tokens, labels). The same effect size gives a lower z-score for a rare label than for a common
    one, so without rescaling the predictors of a rare label would get no slot.
    """
    label_maxima = scores.max(axis=0).clip(STRONG_Z_SCORE)
    return np.where(scores > STRONG_Z_SCORE, scores * (label_maxima.max() / label_maxima), scores)


def select_tokens(vocabulary: Vocabulary, scores: AssociationScores, max_count: int = MAX_TOKENS) -> list[int]:
    """Return token IDs by priority: strong associations, then common numeric items, then weaker associations."""
    by_strength = np.argsort(-scores.strength, kind="stable")
    significant = by_strength[scores.is_significant[by_strength]]
    numeric = vocabulary.get_top_numeric_tokens(len(vocabulary))
    is_frequent = vocabulary.table["events"].to_numpy()[numeric] >= vocabulary.max_patient_count / 2
    strongest = significant[: round(max_count * (1 - FREQUENT_NUMERIC_FRACTION))]
    candidates = np.concatenate([strongest, numeric[is_frequent], significant])
    return pd.unique(candidates)[:max_count].tolist()


def assign_slots(vocabulary: Vocabulary, scores: AssociationScores) -> list[int]:
    """Return each slot's token ID. Kernels process LANES slots at once, so repeats fill the last block at no cost."""
    tokens = np.array(select_tokens(vocabulary, scores), int)
    # Allocate the remaining slots by the D'Hondt method. The high exponent concentrates them on the strongest tokens.
    weights = (scores.strength[tokens] ** 2 * vocabulary.patient_fraction[tokens]) ** 2
    priorities = weights[:, None] / np.arange(1, MAX_REPEATS + 1)
    repeat_indices = np.argsort(-priorities.ravel(), kind="stable") // MAX_REPEATS
    repeat_indices = repeat_indices[scores.is_significant[tokens[repeat_indices]]]
    return [*tokens.tolist(), *tokens[repeat_indices[: -len(tokens) % LANES]].tolist()]


def draw_sample_per_stay(task: Task, stays: Stays) -> Samples:
    """Draw one sample per stay, weighted by its label's deviation from the mean so that rare outcomes are retained."""
    samples = task.get_samples(stays)
    numeric_labels = task.kind.to_label_matrix(samples.label)
    weight = np.abs(numeric_labels - numeric_labels.sum(axis=0) / max(1, len(numeric_labels))).sum(axis=1)
    sampling_keys = weight / np.random.default_rng(0).exponential(size=len(weight))
    return samples.take(pd.Series(sampling_keys).groupby(samples.stay_index).idxmax().to_numpy(int))


def center_labels_by_hour(task: Task, samples: Samples) -> np.ndarray:
    """Return label ranks minus their mean at similar hours, shape (samples, labels).

    This removes the hour as a confounder: later samples have more events of every token.
    """
    labels = pd.DataFrame(task.kind.to_label_matrix(samples.label)).rank(pct=True)
    return (labels - labels.groupby(np.floor(2 * np.log2(samples.hour))).transform("mean")).round(9).to_numpy()


class CovarianceSums:
    """Accumulates the covariance of sparse features with zero-mean `labels` (samples, labels), and its variance."""

    def __init__(self, labels: np.ndarray, token_count: int, feature_count: int) -> None:
        self.labels = np.ascontiguousarray(labels, float)
        self.sums = np.zeros((token_count, feature_count, 3, labels.shape[1] + 1))
        """The sums of x·y, x·y² and x²·y², for each feature x and label y. The last y is the constant 1."""

    def add(self, sample: np.ndarray, token: np.ndarray, features: np.ndarray) -> None:
        """Add rows of `features`, each of one sample and token. All other features are zero."""
        _add_products(self.sums, self.labels, sample, token, features)

    def compute_z_scores(self) -> np.ndarray:
        """Return the z-score of each covariance, shape (tokens, features, labels).

        The denominator uses the larger of two variance estimates. The pooled one is too small if a few positives have
        a rare token, and the heteroskedasticity-robust one is too small if only negatives have it.
        """
        products, by_squared_label, squared_products = np.moveaxis(self.sums[..., :-1], 2, 0)
        mean, _, mean_square = np.moveaxis(self.sums[..., -1:], 2, 0) / max(1, len(self.labels))
        label_squares = (self.labels**2).sum(axis=0)
        pooled_variance = (mean_square - mean**2) * label_squares
        robust_variance = squared_products - 2 * mean * by_squared_label + mean**2 * label_squares
        return products / np.sqrt(np.maximum(pooled_variance, robust_variance).clip(1e-6))


@jit()
def _add_products(
    sums: np.ndarray, labels: np.ndarray, sample: np.ndarray, token: np.ndarray, features: np.ndarray
) -> None:
    label = np.ones(sums.shape[3])
    for row in range(len(token)):
        for index in range(labels.shape[1] if row == 0 or sample[row] != sample[row - 1] else 0):
            label[index] = labels[sample[row], index]
        token_id = np.uint32(token[row])
        for feature in range(features.shape[1]):
            for index in range(len(label) if features[row, feature] else 0):
                product = features[row, feature] * label[index]
                sums[token_id, feature, 0, index] += product
                sums[token_id, feature, 1, index] += product * label[index]
                sums[token_id, feature, 2, index] += product * product


@jit()
def _compute_token_features(
    hour: np.ndarray,
    token: np.ndarray,
    value_bin: np.ndarray,
    event_offsets: np.ndarray,
    hours: np.ndarray,
    representative_tokens: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a row for each token of each stay before `hours[stay]`: token IDs, features, and each stay's row count."""
    max_rows = min(2 * len(token), len(hours) * len(representative_tokens))
    tokens = np.empty(max_rows, np.int32)
    features = np.empty((max_rows, TOKEN_FEATURE_COUNT), np.float32)
    value_counts = np.empty(max_rows, np.float32)
    stay_offsets = np.zeros(len(hours) + 1, np.int32)
    row_of_token = np.full(len(representative_tokens), -1)
    row_count = 0
    for stay in range(len(hours)):
        # In reverse order, the first event of a token or item is its latest.
        for event in range(event_offsets[stay + 1] - 1, event_offsets[stay] - 1, -1):
            if token[event] == UNKNOWN or hour[event] >= hours[stay]:
                continue
            for token_id in (np.int64(token[event]), np.int64(representative_tokens[token[event]])):
                if row_of_token[token_id] < stay_offsets[stay]:
                    row_of_token[token_id] = row_count
                    tokens[row_count], value_counts[row_count] = token_id, 0
                    features[row_count] = 0
                    row_count += 1
            token_row = row_of_token[token[event]]
            item_row = row_of_token[representative_tokens[token[event]]]
            if not features[token_row, SEEN]:
                features[token_row, SEEN] = 1
                features[token_row, RECENCY] = 0.5 ** ((hours[stay] - 1 - hour[event]) / RECENCY_HALF_LIFE)
                features[token_row, IS_CURRENT] = not features[item_row, ITEM_SEEN]
            features[item_row, ITEM_SEEN] = 1
            if value_bin[event] != NO_BIN:
                centered_bin = value_bin[event] - (BIN_COUNT - 1) / 2
                if not value_counts[token_row]:
                    features[token_row, LATEST] = centered_bin
                    features[token_row, EXTREMITY] = abs(centered_bin) - BIN_COUNT / 4
                value_counts[token_row] += 1
                features[token_row, MEAN] += (centered_bin - features[token_row, MEAN]) / value_counts[token_row]
                features[token_row, TREND] = features[token_row, LATEST] - features[token_row, MEAN]
        stay_offsets[stay + 1] = row_count
    return tokens[:row_count], features[:row_count], stay_offsets[1:] - stay_offsets[:-1]
