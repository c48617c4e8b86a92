"""The layout of a slot's running statistics, and their Numba kernel. `running_statistics.py` has the reference."""

from functools import cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from efficare.data.bins import QUANTILE_COUNT
from efficare.data.collate import NOT_SELECTED
from efficare.data.events import MAX_STAY_HOURS
from efficare.models.kernels import simd
from efficare.models.kernels.simd import WIDTH, broadcast, load, unsigned_range
from efficare.utils.jit import inline_kernel

# A slot's statistics are zero until its item is first observed. These change only when it is observed again.
LATEST, MEAN, LONG_MEAN, SHORT_MEAN, LATEST_SQUARED, MEAN_SQUARED, LONG_MEAN_SQUARED = range(7)
FIRST, MINIMUM, MAXIMUM, CHANGE, VARIABILITY, LOG_COUNT, LOG_GAP, SEEN = range(7, 15)
PIECEWISE_CONSTANT_COUNT = 15
# These change hourly: decayed counts of observed hours, decayed recency, log hours since last seen and since admission.
LONG_HOURS, SHORT_HOURS, LONG_RECENCY, SHORT_RECENCY, LOG_AGE, LOG_HOUR = range(15, 21)
STATISTIC_COUNT = 21
# The state extends the statistics, as of the last observation, with the denominators of the means and that hour.
COUNT, LONG_COUNT, SHORT_COUNT, LAST_HOUR = range(17, 21)
STATE_SIZE = 21
NO_SLOT = -1


class SlotTables(NamedTuple):
    """The buffers of `RunningStatistics` that the kernels read. The first two are indexed by a batch's tokens."""

    slot_of_token: Tensor
    counter_of_token: Tensor
    total_of_slot: Tensor
    counter_of_slot: Tensor
    quantiles: Tensor
    scores: Tensor


@cache
def build_decay_table(*half_lives: float) -> np.ndarray:
    """Return a lookup table indexed by age in hours: the decay factor for each half-life, then log(1 + age)."""
    age = np.arange(MAX_STAY_HOURS + 2)[:, None]
    factors = 0.5 ** (age / half_lives)
    # Flush tiny factors to zero, because arithmetic on subnormal floats is slow.
    return np.hstack([factors * (factors > 1e-12), np.log1p(age)]).astype(np.float32)


@inline_kernel
def _compute_normal_score(quantiles: np.ndarray, scores: np.ndarray, slot: int, value: float) -> float:
    exceeded_counts = broadcast(0)
    for offset in range(1, QUANTILE_COUNT, WIDTH):
        exceeded_counts += simd.select_if_greater(value, load(quantiles, (slot, offset)), 1, 0)
    lower = np.uint64(min(simd.sum_lanes(exceeded_counts), QUANTILE_COUNT - 2))
    upper = lower + np.uint64(1)
    low = np.float64(quantiles[slot, lower])
    high = np.float64(quantiles[slot, upper])
    fraction = min(1.0, max(0.0, value - low) / max(high - low, 1e-300))
    return scores[slot, lower] + fraction * (scores[slot, upper] - scores[slot, lower])


@inline_kernel
def _update_state(
    stay_state: np.ndarray, slot: int, hour: int, value: float, count: float, decay_table: np.ndarray
) -> None:
    """Update a slot's state with one hour's mean `value` of `count` observations."""
    if not stay_state[SEEN, slot]:
        stay_state[SEEN, slot] = 1
        stay_state[LATEST, slot] = stay_state[FIRST, slot] = value
        stay_state[MINIMUM, slot] = stay_state[MAXIMUM, slot] = value
    gap = np.uint64(hour - int(stay_state[LAST_HOUR, slot]))
    stay_state[LAST_HOUR, slot] = hour
    stay_state[LOG_GAP, slot] = decay_table[gap, 2]
    stay_state[CHANGE, slot] = value - stay_state[LATEST, slot]
    stay_state[LATEST, slot] = value
    stay_state[MINIMUM, slot] = min(stay_state[MINIMUM, slot], value)
    stay_state[MAXIMUM, slot] = max(stay_state[MAXIMUM, slot], value)
    for timescale in range(2):
        decay = decay_table[gap, timescale]
        stay_state[LONG_COUNT + timescale, slot] *= decay
        stay_state[LONG_HOURS + timescale, slot] = stay_state[LONG_HOURS + timescale, slot] * decay + 1
    for timescale in range(3):
        mean_index = MEAN + timescale
        count_index = COUNT + timescale
        stay_state[count_index, slot] += count
        stay_state[mean_index, slot] += (value - stay_state[mean_index, slot]) * count / stay_state[count_index, slot]
    deviation = abs(stay_state[CHANGE, slot]) - stay_state[VARIABILITY, slot]
    stay_state[VARIABILITY, slot] += deviation * count / stay_state[LONG_COUNT, slot]
    stay_state[LOG_COUNT, slot] = np.log(np.float32(1) + stay_state[COUNT, slot])
    for statistic in range(LATEST, LONG_MEAN + 1):
        stay_state[LATEST_SQUARED + statistic, slot] = stay_state[statistic, slot] * stay_state[statistic, slot]


@inline_kernel
def _read_state(stay_state: np.ndarray, hour: int, decay_table: np.ndarray, statistics: np.ndarray, row: int) -> None:
    """Write one stay's statistics, decayed to `hour`, to `statistics[row]`."""
    for statistic in range(PIECEWISE_CONSTANT_COUNT):
        for slot in unsigned_range(0, stay_state.shape[1]):
            statistics[row, statistic, slot] = stay_state[statistic, slot]
    for slot in unsigned_range(0, stay_state.shape[1]):
        age = np.uint64(hour - int(stay_state[LAST_HOUR, slot]))
        for timescale in range(2):
            decay = decay_table[age, timescale]
            statistics[row, LONG_HOURS + timescale, slot] = stay_state[LONG_HOURS + timescale, slot] * decay
            statistics[row, LONG_RECENCY + timescale, slot] = stay_state[SEEN, slot] * decay
        statistics[row, LOG_AGE, slot] = stay_state[SEEN, slot] * decay_table[age, 2]
        statistics[row, LOG_HOUR, slot] = stay_state[SEEN, slot] * decay_table[hour + 1, 2]


@inline_kernel
def compute_statistics(
    inputs: tuple, state: np.ndarray, total: np.ndarray, count: np.ndarray, statistics: np.ndarray
) -> None:
    """Advance `state` (stays, STATE_SIZE, slots) and write `statistics` (selected rows, STATISTIC_COUNT, padded slots).

    `total` and `count` are zero-initialized scratch buffers of shape (slots,) that accumulate each hour.
    """
    tables, events, decay_table, stay_offsets, output_index = inputs
    slot_of_token, counter_of_token, total_of_slot, counter_of_slot, quantiles, scores = tables
    token, value, row_offsets, hour = events
    for stay in range(len(state)):
        stay_state = state[stay]
        for row in unsigned_range(stay_offsets[stay], stay_offsets[stay + 1]):
            for event in unsigned_range(row_offsets[row], row_offsets[row + np.uint64(1)]):
                token_index = np.uint64(token[event])
                if counter_of_token[token_index] != NO_SLOT:
                    count[counter_of_token[token_index]] += 1
                if slot_of_token[token_index] == NO_SLOT:
                    continue
                slot = np.uint64(slot_of_token[token_index])
                if np.isnan(quantiles[slot, 0]):
                    total[slot] += 1
                elif not np.isnan(value[event]):
                    total[slot] += _compute_normal_score(quantiles, scores, slot, value[event])
                    count[slot] += 1
            for slot in unsigned_range(0, len(quantiles)):
                observation_count = count[np.uint64(counter_of_slot[slot])]
                if observation_count > 0:
                    mean_value = total[total_of_slot[slot]] / observation_count
                    _update_state(stay_state, slot, hour[row], mean_value, observation_count, decay_table)
            total[:] = 0
            count[:] = 0
            if output_index[row] != NOT_SELECTED:
                _read_state(stay_state, hour[row], decay_table, statistics, np.uint64(output_index[row]))
