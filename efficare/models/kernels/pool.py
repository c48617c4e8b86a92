"""Hourly event pooling: the max, mean and normalized sum of each source's event activations.

The event layer is linear, so an event's pre-activation is the sum of three table rows, indexed by its token, bin and
hour. The Numba backend fuses the sum, ReLU and pooling in one loop and never stores per-event activations; its
backward pass recomputes them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from efficare.data.collate import Batch
from efficare.models.kernels import simd
from efficare.models.kernels.simd import LANES, WIDTH, Lanes, add_to, broadcast, kernel, load, store, unsigned_range

# Added under the square root of the normalized sum. The normalization is applied twice, so with a smaller value the
# output would be almost discontinuous where a filter activates, and integrated gradients would not converge.
EPSILON = 0.01
POOLINGS = 3


class EventTables(NamedTuple):
    token: Tensor
    """Shape (batch tokens, LANES)."""
    bin: Tensor
    """Shape (sources, BIN_COUNT + 1, LANES). The last bin is zero, for events without a numeric value."""
    time: Tensor
    """Shape (sources, distinct hours, LANES), including the bias."""
    bias: Tensor
    """Shape (sources, LANES): the pre-activation of an event whose gate is 0."""


def normalize_sum(total: Tensor) -> Tensor:
    return total / torch.sqrt(total.abs() + EPSILON)


@kernel
def normalize_sum_lanes(total: Lanes) -> Lanes:
    """Normalize a sum of ReLU outputs, which is non-negative and needs no abs."""
    return total / simd.sqrt(total + EPSILON)


@kernel
def compute_normalization_derivative(total: Lanes) -> Lanes:
    shifted = total + EPSILON
    return (total * 0.5 + EPSILON) / (shifted * simd.sqrt(shifted))


def compute_event_activations(tables: EventTables, batch: Batch, segment: Tensor) -> Tensor:
    """Return shape (events, LANES). Uses `index_select`: the backward pass of plain indexing sorts on a GPU."""
    source = segment % batch.source_count

    def select_source_rows(table: Tensor, row: Tensor) -> Tensor:
        return table.flatten(0, 1).index_select(0, source * table.shape[1] + row)

    hour = pad(batch.hour_index, (0, 1))[segment // batch.source_count]
    token_and_bin = tables.token.index_select(0, batch.token) + select_source_rows(tables.bin, batch.bin)
    linear = token_and_bin + select_source_rows(tables.time, hour)
    if batch.gate is not None:
        linear = tables.bias.index_select(0, source).lerp(linear, batch.gate[:, None])
    return linear.relu()


def pool_events_torch(tables: EventTables, batch: Batch) -> Tensor:
    """Pool events to shape (sources * POOLINGS, rows, LANES) on any device."""
    source_count = batch.source_count
    row_count = len(batch.hour)
    counts = batch.segment_offsets.diff()
    segment = batch.get_event_segments()
    activation = compute_event_activations(tables, batch, segment)
    initial = activation.new_zeros(len(counts) + 1, LANES)  # the last segment takes the padding events
    maximum = initial.scatter_reduce(0, segment[:, None].expand_as(activation), activation, "amax")[:-1]
    total = initial.index_add(0, segment, activation)[:-1]
    pooled = torch.cat([maximum, total / counts.clamp(min=1)[:, None], normalize_sum(total)], dim=1)
    return pooled.view(row_count, source_count * POOLINGS, LANES).transpose(0, 1)


def pool_events_numba(tables: EventTables, batch: Batch) -> Tensor:
    """Pool events on the CPU. Gradients are computed for `batch.gate` if it is set, and otherwise for `tables`."""
    return _FusedPool.apply(*tables, batch.gate, batch)


class _FusedPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tables, gate, batch = arguments
        events = (batch.token, batch.bin, batch.segment_offsets, batch.hour_index)
        ctx.inputs = tuple(map(simd.as_contiguous_array, (*tables, *events)))
        ctx.gate = None if gate is None else simd.as_contiguous_array(gate)
        pooled = simd.allocate_aligned(batch.source_count * POOLINGS, len(batch.hour), LANES)
        _forward(ctx.inputs, ctx.gate, pooled)
        return torch.from_numpy(pooled)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient = simd.as_contiguous_array(gradients[0])
        *_, segment_offsets, _ = ctx.inputs
        max_segment_size = np.diff(segment_offsets).max()
        *grad_tables, grad_gate = map(torch.from_numpy, _backward(ctx.inputs, ctx.gate, gradient, max_segment_size))
        return (*grad_tables, None, None, None) if ctx.gate is None else (None, None, None, None, grad_gate, None)


@kernel
def _apply_gate(linear: Lanes, bias: Lanes, gate: np.ndarray | None, event: int) -> Lanes:
    """Interpolate from `bias` to `linear` by the event's gate. Numba prunes the None branch at compile time."""
    if gate is None:
        return linear
    return bias + (linear - bias) * gate[event]


@kernel
def _forward(inputs: tuple, gate: np.ndarray | None, pooled: np.ndarray) -> None:
    token_table, bin_table, time_table, bias_table, token, bins, segment_offsets, hour = inputs
    source_count = len(bin_table)
    for row in range(len(hour)):
        for source in range(source_count):
            start = segment_offsets[row * source_count + source]
            stop = segment_offsets[row * source_count + source + 1]
            inverse_count = np.float32(1) / np.float32(max(1, stop - start))
            for lane in range(0, LANES, WIDTH):
                time = load(time_table, (source, hour[row], lane))
                bias = load(bias_table, (source, lane))
                maximum = total = broadcast(0)
                for event in unsigned_range(start, stop):
                    linear = load(token_table, (token[event], lane)) + load(bin_table, (source, bins[event], lane))
                    activation = simd.elementwise_max(_apply_gate(linear + time, bias, gate, event), 0)
                    maximum = simd.elementwise_max(activation, maximum)
                    total += activation
                store(pooled, (source * POOLINGS, row, lane), maximum)
                store(pooled, (source * POOLINGS + 1, row, lane), total * inverse_count)
                store(pooled, (source * POOLINGS + 2, row, lane), normalize_sum_lanes(total) if stop > start else total)


@kernel
def _backward(inputs: tuple, gate: np.ndarray | None, gradient: np.ndarray, max_segment_size: int) -> tuple:
    """Return the gradients of the three tables and the gate. Tied maxima split their gradient evenly."""
    token_table, bin_table, time_table, bias_table, token, bins, segment_offsets, hour = inputs
    source_count = len(bin_table)
    grad_gate = np.zeros(0 if gate is None else len(token), np.float32)
    grad_token = simd.allocate_zeros(token_table.shape)
    grad_bin = simd.allocate_zeros(bin_table.shape)
    grad_time = simd.allocate_zeros(time_table.shape)
    # Caches one segment's activations, so that later passes do not repeat the table lookups.
    activations = simd.allocate_zeros((max_segment_size, WIDTH))
    for row in range(len(hour)):
        for source in range(source_count):
            start = np.uint64(segment_offsets[row * source_count + source])
            stop = np.uint64(segment_offsets[row * source_count + source + 1])
            if start == stop:
                continue
            inverse_count = np.float32(1) / np.float32(stop - start)
            for lane in range(0, LANES, WIDTH):
                time = load(time_table, (source, hour[row], lane))
                bias = load(bias_table, (source, lane))
                maximum = total = tie_count = grad_hour = broadcast(0)
                for event in range(start, stop):
                    linear = load(token_table, (token[event], lane)) + load(bin_table, (source, bins[event], lane))
                    activation = simd.elementwise_max(_apply_gate(linear + time, bias, gate, event), 0)
                    store(activations, (event - start, 0), activation)
                    maximum = simd.elementwise_max(activation, maximum)
                    total += activation
                for event in range(start, stop):
                    tie_count += simd.select_if_equal(load(activations, (event - start, 0)), maximum, 1, 0)
                grad_active = load(gradient, (source * POOLINGS + 1, row, lane)) * inverse_count
                derivative = compute_normalization_derivative(total)
                grad_active += load(gradient, (source * POOLINGS + 2, row, lane)) * derivative
                grad_maximum = grad_active + load(gradient, (source * POOLINGS, row, lane)) / tie_count
                for event in range(start, stop):
                    activation = load(activations, (event - start, 0))
                    grad_activation = simd.select_if_equal(activation, maximum, grad_maximum, grad_active)
                    grad = simd.select_if_greater(activation, 0, grad_activation, 0)
                    token_index = (token[event], lane)
                    bin_index = (source, bins[event], lane)
                    if gate is None:
                        add_to(grad_token, token_index, grad)
                        add_to(grad_bin, bin_index, grad)
                        grad_hour += grad
                    else:
                        linear = load(token_table, token_index) + load(bin_table, bin_index)
                        grad_gate[event] += simd.sum_lanes(grad * (linear + time - bias))
                add_to(grad_time, (source, hour[row], lane), grad_hour)
    return grad_token, grad_bin, grad_time, grad_gate
