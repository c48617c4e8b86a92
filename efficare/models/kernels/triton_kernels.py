"""Triton kernels of the event layer. `pool.py` and `scan.py` have their PyTorch references.

Pooling launches one program per segment. Its backward pass uses atomic adds, so on a GPU the low-order bits of a
gradient vary between runs. The scan launches one program per stay and block, and a separate matrix product applies
the linear layer to the selected rows. No program writes the padding rows of a batch, so outputs are
zero-initialized.
"""
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from efficare.data.bins import BIN_COUNT
from efficare.data.collate import Batch, copy_to_device
from efficare.models.kernels import pool, simd
from efficare.models.kernels.pool import POOLINGS, EventTables
from efficare.models.kernels.scan import ExponentialDecay

LANES = tl.constexpr(simd.LANES)
EPSILON = tl.constexpr(pool.EPSILON)
BIN_TABLE_ROWS = tl.constexpr(BIN_COUNT + 1)
EVENT_TILE_SIZE = tl.constexpr(16)
# Atomic additions to one address are serialized, so the few rows of the bin table have several gradient buffers.
BIN_GRADIENT_COPIES = tl.constexpr(64)


@triton.jit
def compute_normalization_derivative(total):
    return (total * 0.5 + EPSILON) / ((total + EPSILON) * tl.sqrt(total + EPSILON))


@triton.jit
def compute_activations(token_table, bin_table, time, token, bins, first, stop):
    """Return the activations (EVENT_TILE_SIZE, LANES) of a tile of events, and their token and bin table offsets."""
    event = first + tl.arange(0, EVENT_TILE_SIZE)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    in_bounds = event < stop
    token_row = tl.load(token + event, in_bounds, 0).to(tl.int64) * LANES + lane
    bin_row = tl.load(bins + event, in_bounds, 0).to(tl.int64) * LANES + lane
    linear = tl.load(token_table + token_row) + tl.load(bin_table + bin_row) + time[None, :]
    return tl.where(in_bounds, tl.maximum(linear, 0.0), 0.0), token_row, bin_row


@triton.jit
def pool_forward(
    token_table, bin_table, time_table, token, bins, segment_offsets, hour, pooled, totals, ties, row_count, hour_count
):
    row = tl.program_id(0).to(tl.int64)
    source = tl.program_id(1)
    lane = tl.arange(0, LANES)
    segment = row * tl.num_programs(1) + source
    start = tl.load(segment_offsets + segment)
    stop = tl.load(segment_offsets + segment + 1)
    time = tl.load(time_table + (source * hour_count + tl.load(hour + row)) * LANES + lane)
    maximum = tl.zeros([LANES], tl.float32)
    total = tl.zeros([LANES], tl.float32)
    tie_count = tl.zeros([LANES], tl.float32)
    source_bins = bin_table + source * BIN_TABLE_ROWS * LANES
    for first in range(start, stop, EVENT_TILE_SIZE):
        activation, _, _ = compute_activations(token_table, source_bins, time, token, bins, first, stop)
        new_maximum = tl.maximum(maximum, tl.max(activation, 0))
        new_ties = tl.sum((activation == new_maximum[None, :]).to(tl.float32), 0)
        tie_count = tl.where(new_maximum == maximum, tie_count, 0.0) + new_ties
        maximum = new_maximum
        total += tl.sum(activation, 0)
    out = pooled + (source * 3 * row_count + row) * LANES + lane
    tl.store(out, maximum)
    tl.store(out + row_count * LANES, total / tl.maximum(stop - start, 1))
    tl.store(out + 2 * row_count * LANES, total / tl.sqrt(total + EPSILON))
    tl.store(totals + segment * LANES + lane, total)
    tl.store(ties + segment * LANES + lane, tl.maximum(tie_count, 1.0))


@triton.jit
def pool_backward(
    token_table, bin_table, time_table, token, bins, segment_offsets, hour, pooled, totals, ties,
    row_count, hour_count, gradient, grad_token, grad_bin, grad_time,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    source = tl.program_id(1)
    lane = tl.arange(0, LANES)
    segment = row * tl.num_programs(1) + source
    out = (source * 3 * row_count + row) * LANES + lane
    start = tl.load(segment_offsets + segment)
    stop = tl.load(segment_offsets + segment + 1)
    time_row = (source * hour_count + tl.load(hour + row)) * LANES + lane
    source_bins = bin_table + source * BIN_TABLE_ROWS * LANES
    bin_offset = (source * BIN_GRADIENT_COPIES + row % BIN_GRADIENT_COPIES) * BIN_TABLE_ROWS * LANES
    time = tl.load(time_table + time_row)
    maximum = tl.load(pooled + out)
    grad_active = tl.load(gradient + out + row_count * LANES) / tl.maximum(stop - start, 1)
    derivative = compute_normalization_derivative(tl.load(totals + segment * LANES + lane))
    grad_active += tl.load(gradient + out + 2 * row_count * LANES) * derivative
    grad_maximum = grad_active + tl.load(gradient + out) / tl.load(ties + segment * LANES + lane)
    grad_hour = tl.zeros([LANES], tl.float32)
    for first in range(start, stop, EVENT_TILE_SIZE):
        activation, token_row, bin_row = compute_activations(token_table, source_bins, time, token, bins, first, stop)
        grad_activation = tl.where(activation == maximum[None, :], grad_maximum[None, :], grad_active[None, :])
        grad = tl.where(activation > 0, grad_activation, 0.0)
        tl.atomic_add(grad_token + token_row, grad, activation > 0, sem="relaxed")
        tl.atomic_add(grad_bin + bin_offset + bin_row, grad, activation > 0, sem="relaxed")
        grad_hour += tl.sum(grad, 0)
    tl.atomic_add(grad_time + time_row, grad_hour, grad_hour != 0, sem="relaxed")


@triton.jit
def scan_forward(hourly, decays, inverse_weight, stay_offsets, output_index, maxima, totals, row_count, pools):
    """Scan `hourly` (blocks, rows, LANES) into `pools` (selected rows, 3, blocks, LANES)."""
    stay = tl.program_id(0)
    block = tl.program_id(1)
    width = tl.num_programs(1) * LANES
    lane = tl.arange(0, LANES)
    start = tl.load(stay_offsets + stay)
    stop = tl.load(stay_offsets + stay + 1)
    decay = tl.load(decays + lane)
    maximum = tl.zeros([LANES], tl.float32)
    total = tl.zeros([LANES], tl.float32)
    for row in range(start, stop):
        offset = (block * row_count + row) * LANES + lane
        value = tl.load(hourly + offset)
        output_row = tl.load(output_index + row)
        maximum = tl.maximum(value, maximum * decay)
        total = total * decay + value
        tl.store(maxima + offset, maximum)
        tl.store(totals + offset, total)
        if output_row >= 0:
            out = pools + output_row * 3 * width + block * LANES + lane
            tl.store(out, maximum)
            tl.store(out + width, total * tl.load(inverse_weight + (row - start) * LANES + lane))
            tl.store(out + 2 * width, total / tl.sqrt(total + EPSILON))


@triton.jit
def scan_backward(
    hourly, decays, inverse_weight, stay_offsets, output_index, maxima, totals, row_count, gradient, grad_hourly
):
    stay = tl.program_id(0)
    block = tl.program_id(1)
    width = tl.num_programs(1) * LANES
    lane = tl.arange(0, LANES)
    start = tl.load(stay_offsets + stay)
    stop = tl.load(stay_offsets + stay + 1)
    decay = tl.load(decays + lane)
    grad_sum = tl.zeros([LANES], tl.float32)
    grad_maximum = tl.zeros([LANES], tl.float32)
    for step in range(0, stop - start):
        row = stop - 1 - step
        offset = (block * row_count + row) * LANES + lane
        is_maximum_earlier = tl.load(maxima + offset) > tl.load(hourly + offset)
        output_row = tl.load(output_index + row)
        if output_row >= 0:
            out = gradient + output_row * 3 * width + block * LANES + lane
            grad_maximum += tl.load(out)
            grad_sum += tl.load(out + width) * tl.load(inverse_weight + (row - start) * LANES + lane)
            grad_sum += tl.load(out + 2 * width) * compute_normalization_derivative(tl.load(totals + offset))
        tl.store(grad_hourly + offset, grad_sum + tl.where(is_maximum_earlier, 0.0, grad_maximum))
        grad_sum = grad_sum * decay
        grad_maximum = tl.where(is_maximum_earlier, grad_maximum * decay, 0.0)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, bins: Tensor, time: Tensor, batch: Batch) -> Tensor:
        row_count = len(batch.hour)
        tables = [table.contiguous() for table in (token, bins, time)]
        pooled = token.new_empty(batch.source_count * POOLINGS, row_count, simd.LANES)
        totals, ties = token.new_empty(2, row_count * batch.source_count, simd.LANES)
        events = (batch.token, batch.bin, batch.segment_offsets, batch.hour_index)
        ctx.save_for_backward(*tables, *events, pooled, totals, ties)
        ctx.grid = (row_count, batch.source_count)
        ctx.sizes = (row_count, time.shape[1])
        pool_forward[ctx.grid](*tables, *events, pooled, totals, ties, *ctx.sizes, num_warps=2)
        return pooled

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        token, bins, time = ctx.saved_tensors[:3]
        grad_token, grad_time = torch.zeros_like(token), torch.zeros_like(time)
        grad_bins = bins.new_zeros(len(bins), BIN_GRADIENT_COPIES.value, *bins.shape[1:])
        arguments = (*ctx.saved_tensors, *ctx.sizes, gradients[0].contiguous(), grad_token, grad_bins, grad_time)
        pool_backward[ctx.grid](*arguments, num_warps=2)
        return grad_token, grad_bins.sum(1), grad_time, None


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hourly: Tensor, exponential_decay: ExponentialDecay, batch: Batch, rows: Tensor) -> Tensor:
        hourly = hourly.contiguous()
        block_count, row_count, lane_count = hourly.shape
        pools = hourly.new_zeros(len(rows), POOLINGS * block_count * lane_count)
        ctx.grid = (len(batch.stay_offsets) - 1, block_count)
        ctx.row_count = row_count
        decay_tables = (exponential_decay.decay, exponential_decay.inverse_weight)
        indices = (copy_to_device(batch.stay_offsets, hourly.device), batch.build_output_index(rows))
        tensors = (hourly, *decay_tables, *indices, torch.empty_like(hourly), torch.empty_like(hourly))
        scan_forward[ctx.grid](*tensors, row_count, pools, num_warps=2)
        ctx.save_for_backward(*tensors)
        return pools

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        grad_hourly = torch.zeros_like(ctx.saved_tensors[0])
        scan_backward[ctx.grid](*ctx.saved_tensors, ctx.row_count, gradients[0].contiguous(), grad_hourly, num_warps=2)
        return grad_hourly, None, None, None


def pool_events_triton(tables: EventTables, batch: Batch) -> Tensor:
    return _Pool.apply(tables.token, tables.bin, tables.time, batch)


def scan_hours_triton(
    hourly: Tensor, weight: Tensor, exponential_decay: ExponentialDecay, batch: Batch, output_counts: np.ndarray
) -> Tensor:
    rows = batch.get_selected_rows(output_counts)
    outputs = _Scan.apply(hourly, exponential_decay, batch, rows) @ weight.flatten(1).T
    return outputs.new_zeros(len(batch.hour), len(weight)).index_copy(0, rows, outputs)
