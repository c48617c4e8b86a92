"""Triton kernels of the running statistics. `running_statistics.py` has their PyTorch reference.

One program per row sums its events by slot, and then one per stay and block of slots scans the hours. No program
writes the padding rows of a batch, so outputs are zero-initialized.
"""
# mypy: disable-error-code="no-untyped-def"

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from efficare.data.bins import QUANTILE_COUNT
from efficare.data.collate import Batch, copy_to_device
from efficare.models.kernels import simd
from efficare.models.kernels import slot_statistics as statistic
from efficare.models.kernels.slot_statistics import SlotTables

LANES = tl.constexpr(simd.LANES)
QUANTILE_COLUMNS = tl.constexpr(QUANTILE_COUNT)
SLOT_EVENT_TILE_SIZE = tl.constexpr(64)


@triton.jit
def compute_normal_scores(quantiles, scores, slot, value):
    first = slot * QUANTILE_COLUMNS
    upper = first + 1
    for level in tl.static_range(5):
        upper += tl.where(tl.load(quantiles + upper + (16 >> level) - 1) < value, 16 >> level, 0)
    low = tl.load(quantiles + upper - 1).to(tl.float64)
    span = tl.load(quantiles + upper).to(tl.float64) - low
    excess = value.to(tl.float64) - low
    ratio = (excess / tl.where(span > 0, span, 1.0)).to(tl.float32)
    fraction = tl.where(excess <= 0, 0.0, tl.where(excess >= span, 1.0, ratio))
    low_score = tl.load(scores + upper - 1)
    return low_score + fraction * (tl.load(scores + upper) - low_score)


@triton.jit
def sum_slot_events(
    slot_of_token, counter_of_token, quantiles, scores, token, values, segment_offsets, totals, counts,
    source_count, slot_count,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    stop = tl.load(segment_offsets + (row + 1) * source_count)
    for first in range(tl.load(segment_offsets + row * source_count), stop, SLOT_EVENT_TILE_SIZE):
        event = first + tl.arange(0, SLOT_EVENT_TILE_SIZE)
        token_index = tl.load(token + event, event < stop, 0)
        value = tl.load(values + event, event < stop, 0.0)
        slot = tl.load(slot_of_token + token_index, event < stop, -1)
        counter = tl.load(counter_of_token + token_index, event < stop, -1)
        lowest = tl.load(quantiles + slot * QUANTILE_COLUMNS, slot >= 0, 0.0)
        is_text = lowest != lowest  # NaN
        is_number = (slot >= 0) & (lowest == lowest) & (value == value)
        score = tl.where(is_text, 1.0, compute_normal_scores(quantiles, scores, tl.maximum(slot, 0), value))
        tl.atomic_add(totals + row * slot_count + slot, score, is_text | is_number, sem="relaxed")
        tl.atomic_add(counts + row * slot_count + slot, 1.0, is_number, sem="relaxed")
        tl.atomic_add(counts + row * slot_count + counter, 1.0, counter >= 0, sem="relaxed")


@triton.jit
def compute_statistics_kernel(
    totals, counts, total_of_slot, counter_of_slot, stay_offsets, output_index, statistics,
    slot_count, long_decay, short_decay,
):  # fmt: skip
    """Write each selected row to `statistics[output_index[row]]`. Decay applies every hour, with or without events."""
    stay = tl.program_id(0)
    slot = tl.program_id(1) * LANES + tl.arange(0, LANES)
    width = tl.num_programs(1) * LANES
    start = tl.load(stay_offsets + stay)
    stop = tl.load(stay_offsets + stay + 1)
    total_column = tl.load(total_of_slot + slot, slot < slot_count, 0)
    count_column = tl.load(counter_of_slot + slot, slot < slot_count, 0)
    zero = tl.zeros([LANES], tl.float32)
    # Triton does not support chained assignment.
    seen, latest, first, minimum, maximum = zero, zero, zero, zero, zero
    change, variability, gap, age = zero, zero, zero, zero
    mean, long_mean, short_mean = zero, zero, zero
    total_count, long_count, short_count = zero, zero, zero
    long_hours, short_hours, long_recency, short_recency = zero, zero, zero, zero
    for row in range(start, stop):
        count = tl.load(counts + row * slot_count + count_column, slot < slot_count, 0.0)
        value = tl.load(totals + row * slot_count + total_column, slot < slot_count, 0.0) / tl.maximum(count, 1.0)
        is_observed = count > 0
        present = is_observed.to(tl.float32)
        is_first = is_observed & (seen == 0)
        seen = tl.maximum(seen, present)
        first = tl.where(is_first, value, first)
        minimum = tl.where(is_first | (is_observed & (value < minimum)), value, minimum)
        maximum = tl.where(is_first | (is_observed & (value > maximum)), value, maximum)
        change = tl.where(is_observed, tl.where(is_first, 0.0, value - latest), change)
        latest = tl.where(is_observed, value, latest)
        age = tl.where(row == start, 0.0, age + 1)
        gap = tl.where(is_observed, age, gap)
        age = tl.where(is_observed, 0.0, age)

        total_count += count
        long_count = long_count * long_decay + count
        short_count = short_count * short_decay + count
        long_fraction = count / tl.maximum(long_count, 1.0)
        mean += (value - mean) * count / tl.maximum(total_count, 1.0)
        long_mean += (value - long_mean) * long_fraction
        short_mean += (value - short_mean) * count / tl.maximum(short_count, 1.0)
        variability += (tl.abs(change) - variability) * long_fraction
        long_hours = long_hours * long_decay + present
        short_hours = short_hours * short_decay + present
        long_recency = tl.maximum(long_recency * long_decay, present)
        short_recency = tl.maximum(short_recency * short_decay, present)

        output_row = tl.load(output_index + row)
        if output_row >= 0:
            out = statistics + output_row * statistic.STATISTIC_COUNT * width + slot
            tl.store(out + statistic.LATEST * width, latest)
            tl.store(out + statistic.MEAN * width, mean)
            tl.store(out + statistic.LONG_MEAN * width, long_mean)
            tl.store(out + statistic.SHORT_MEAN * width, short_mean)
            tl.store(out + statistic.LATEST_SQUARED * width, latest * latest)
            tl.store(out + statistic.MEAN_SQUARED * width, mean * mean)
            tl.store(out + statistic.LONG_MEAN_SQUARED * width, long_mean * long_mean)
            tl.store(out + statistic.FIRST * width, first)
            tl.store(out + statistic.MINIMUM * width, minimum)
            tl.store(out + statistic.MAXIMUM * width, maximum)
            tl.store(out + statistic.CHANGE * width, change)
            tl.store(out + statistic.VARIABILITY * width, variability)
            tl.store(out + statistic.LOG_COUNT * width, tl.log(1 + total_count))
            tl.store(out + statistic.LOG_GAP * width, tl.log(1 + gap))
            tl.store(out + statistic.SEEN * width, seen)
            tl.store(out + statistic.LONG_HOURS * width, long_hours)
            tl.store(out + statistic.SHORT_HOURS * width, short_hours)
            tl.store(out + statistic.LONG_RECENCY * width, long_recency)
            tl.store(out + statistic.SHORT_RECENCY * width, short_recency)
            tl.store(out + statistic.LOG_AGE * width, seen * tl.log(1 + age))
            tl.store(out + statistic.LOG_HOUR * width, seen * tl.log(zero + (row - start + 2)))


def compute_statistics_triton(
    tables: SlotTables, batch: Batch, rows: np.ndarray | Tensor, decays: list[float]
) -> Tensor:
    """Return shape (len(rows), STATISTIC_COUNT, slots padded to LANES)."""
    row_count, slot_count = len(batch.hour), len(tables.scores)
    totals, counts = batch.value.new_zeros(2, row_count, slot_count)
    token_tables = (tables.slot_of_token, tables.counter_of_token, tables.quantiles, tables.scores)
    events = (batch.token, batch.value, batch.segment_offsets)
    sum_slot_events[row_count,](*token_tables, *events, totals, counts, batch.source_count, slot_count, num_warps=2)
    block_count = triton.cdiv(slot_count, simd.LANES)
    statistics = counts.new_zeros(len(rows), statistic.STATISTIC_COUNT, block_count * simd.LANES)
    stay_offsets = copy_to_device(batch.stay_offsets, counts.device)
    indices = (tables.total_of_slot, tables.counter_of_slot, stay_offsets, batch.build_output_index(rows))
    launch = compute_statistics_kernel[len(batch.stay_offsets) - 1, block_count]
    launch(totals, counts, *indices, statistics, slot_count, *decays, num_warps=2)
    return statistics
