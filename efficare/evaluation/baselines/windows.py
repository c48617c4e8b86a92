"""Computes the baselines' feature vector for a stay and hour from the events available by that hour."""

from collections.abc import Sequence

import numpy as np
lazy from scipy.ndimage import maximum_filter1d, minimum_filter1d

from efficare.data.collate import DEMOGRAPHIC_FEATURE_COUNT, BatchStart, collate_stays
from efficare.data.encoded import EncodedEvents
from efficare.data.vocabulary import UNKNOWN, Vocabulary
from efficare.models.default import DefaultModelConfig
from efficare.models.heads import Heads
from efficare.models.slot_layer import build_feature_matrix

RECENT_HOURS = (24, 6)
MAX_NUMERIC_TOKENS = 128
MAX_COUNTED_TOKENS = 256
# For a tree model, these running-statistics features of the network are redundant with the others.
REDUNDANT_FEATURES = ("latest²", "seen", "recency", "just charted")


class WindowFeaturizer:
    """Features: statistics of frequent numeric tokens, counts of other common tokens, and running statistics."""

    def __init__(self, vocabulary: Vocabulary, tracked_token_ids: Sequence[int]) -> None:
        model_config = DefaultModelConfig(heads=Heads([]), slot_tokens=tuple(tracked_token_ids))
        self.vocabulary = vocabulary
        self.running_statistics = model_config.build_running_statistics(vocabulary)
        feature_names = [name for name in model_config.slot_features if name not in REDUNDANT_FEATURES]
        self.statistics_to_features = build_feature_matrix(feature_names)
        self.numeric = np.sort(vocabulary.get_top_numeric_tokens(MAX_NUMERIC_TOKENS))
        by_patients = np.argsort(-vocabulary.table["patients"].to_numpy(), kind="stable")
        counted = by_patients[~np.isin(by_patients, self.numeric)][:MAX_COUNTED_TOKENS]
        self.width = len(self.numeric) + len(counted)
        self.column = np.full(len(vocabulary), -1)
        self.column[[*self.numeric, *counted]] = np.arange(self.width)
        # Values are clipped to the training range, since an extreme data entry error would dominate a mean.
        self.min_values, self.max_values = vocabulary.quantiles[self.numeric][:, [0, -1]].T

    def compute_features(self, events: EncodedEvents, age: float, female: float, hours: np.ndarray) -> np.ndarray:
        """Return hours × features, NaN where nothing was charted. `hours` ascend; each uses the record as of then."""
        changes, _ = events.find_revisions()
        spans = np.split(hours, np.flatnonzero(np.diff(np.searchsorted(changes, hours))) + 1)
        features = [self.compute_snapshot_features(events.as_of(span[-1]), age, female, span) for span in spans]
        return np.concatenate(features)

    def compute_running_features(self, events: EncodedEvents, hours: np.ndarray) -> np.ndarray:
        """Return the network's running-statistics features, as hours × (features · slots)."""
        unique_hours, inverse = np.unique(hours, return_inverse=True)
        start = BatchStart.from_demographics(np.zeros((1, DEMOGRAPHIC_FEATURE_COUNT), np.float32))
        batch = collate_stays(start, [events], self.vocabulary, unique_hours[-1:])
        statistics = self.running_statistics(batch, unique_hours - 1, "numba")
        features = self.statistics_to_features.numpy() @ statistics[:, :, : self.running_statistics.slot_count].numpy()
        return features.reshape(len(statistics), -1)[inverse]

    def compute_snapshot_features(
        self, events: EncodedEvents, age: float, female: float, hours: np.ndarray
    ) -> np.ndarray:
        running_features = self.compute_running_features(events, hours)
        length = hours.max()
        numeric_count = len(self.numeric)
        rows = hours - 1
        events = events.take((events.token != UNKNOWN) & (events.hour < length) & (self.column[events.token] >= 0))
        column = self.column[events.token]
        event_counts = np.bincount(events.hour * self.width + column, minlength=length * self.width).reshape(length, -1)
        is_number = (column < numeric_count) & ~np.isnan(events.value)
        cell = (events.hour[is_number], column[is_number])
        column = column[is_number]
        value = events.value[is_number].clip(self.min_values[column], self.max_values[column]).astype(float)

        def aggregate_hourly(combine: np.ufunc, initial_value: float, amounts: np.ndarray | float) -> np.ndarray:
            table = np.full((length, numeric_count), initial_value)
            combine.at(table, cell, amounts)
            return table

        def sum_window(table: np.ndarray, window: int) -> np.ndarray:
            cumulative = np.concatenate([0 * table[:1], table.cumsum(axis=0)])
            return cumulative[hours] - cumulative[np.maximum(0, hours - window)]

        count, total, squares = (aggregate_hourly(np.add, 0.0, amounts) for amounts in (1.0, value, value**2))
        low = aggregate_hourly(np.minimum, np.inf, value)
        high = aggregate_hourly(np.maximum, -np.inf, value)
        latest = 0 * total
        latest[cell] = value
        last_hour = np.maximum.accumulate(np.where(count > 0, np.arange(length)[:, None], 0), axis=0)[rows]
        with np.errstate(invalid="ignore", divide="ignore"):
            total_count = sum_window(count, length)
            nan_mask = total_count / total_count
            mean = sum_window(total, length) / total_count
            last = np.take_along_axis(latest, last_hour, axis=0) * nan_mask
            first = (total / count)[(count > 0).argmax(axis=0), np.arange(numeric_count)] * nan_mask
            std = np.sqrt(np.maximum(0, sum_window(squares, length) / total_count - mean**2))
            blocks = [last, first, last - first, (rows[:, None] - last_hour) * nan_mask, mean, std]
            blocks += [np.minimum.accumulate(low)[rows], np.maximum.accumulate(high)[rows]]
            for window in RECENT_HOURS:
                trailing = {"size": window, "axis": 0, "origin": (window - 1) // 2, "mode": "nearest"}
                blocks += [minimum_filter1d(low, **trailing)[rows], maximum_filter1d(high, **trailing)[rows]]
                blocks.append(sum_window(total, window) / sum_window(count, window))
        blocks += [np.log1p(sum_window(event_counts, window)) for window in (length, RECENT_HOURS[0])]
        blocks += [running_features, np.full((len(hours), 2), [age, female]), np.log(hours)[:, None]]
        features = np.hstack(blocks, dtype=np.float32)
        features[np.isinf(features)] = np.nan
        return features
