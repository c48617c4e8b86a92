"""Causal scans over hours: the running max, mean and normalized sum within each stay, followed by a linear layer.

The mean at hour t divides by the elapsed hours, never by the length of the stay, which would leak future information.
Each lane can decay earlier hours exponentially. The Numba backend processes one block at a time, so the pooled
features stay in cache until the linear layer reads them.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from efficare.data.collate import NOT_SELECTED, Batch
from efficare.data.events import MAX_STAY_HOURS
from efficare.models.kernels import simd
from efficare.models.kernels.matmul import add_product
from efficare.models.kernels.pool import POOLINGS, compute_normalization_derivative, normalize_sum, normalize_sum_lanes
from efficare.models.kernels.simd import LANES, WIDTH, broadcast, kernel, load, store, unsigned_range

FEATURES_PER_BLOCK = POOLINGS * LANES


class ExponentialDecay(nn.Module):
    """Per-lane exponential decay of earlier hours. An infinite half-life weights all hours equally."""

    decay: Tensor
    inverse_weight: Tensor
    """Shape (MAX_STAY_HOURS + 1, LANES): the reciprocal of the cumulative weight, which converts a sum to a mean."""

    def __init__(self, half_lives: np.ndarray) -> None:
        super().__init__()
        decay = 0.5 ** (1 / half_lives)
        self.register_buffer("decay", torch.from_numpy(decay).float(), persistent=False)
        self.register_buffer("inverse_weight", compute_inverse_weights(tuple(decay)).clone(), persistent=False)


@cache
def compute_inverse_weights(decay: tuple[float, ...]) -> Tensor:
    # The exponent is clipped where a term no longer changes the sum, because subnormal numbers are very slow.
    terms = np.exp(np.outer(np.arange(MAX_STAY_HOURS + 1), np.log(decay)).clip(-100))
    return torch.from_numpy(1 / terms.cumsum(axis=0)).float()


def scan_with_decay(hourly: Tensor, batch: Batch, decay: Tensor | float, use_maximum: bool = False) -> Tensor:
    """Return the decayed cumulative sum, or maximum if `use_maximum`, of `hourly` (..., rows, lanes) within each stay.

    This is a Hillis-Steele scan: each pass doubles the stride, so there is no loop over stays or hours.
    """
    stride = 1
    while stride < len(batch.distinct_hours):
        shifted = hourly.roll(stride, -2) * (decay**stride * (batch.hour >= stride)[:, None])
        hourly = torch.where(shifted > hourly, shifted, hourly) if use_maximum else hourly + shifted
        stride *= 2
    return hourly


def compute_running_pools(hourly: Tensor, exponential_decay: ExponentialDecay, batch: Batch) -> Tensor:
    """Map (blocks, rows, LANES) to the running max, mean and normalized sum, shape (3, blocks, rows, LANES)."""
    total = scan_with_decay(hourly, batch, exponential_decay.decay)
    maximum = scan_with_decay(hourly, batch, exponential_decay.decay, use_maximum=True)
    return torch.stack([maximum, total * exponential_decay.inverse_weight[batch.hour], normalize_sum(total)])


def scan_hours_torch(
    hourly: Tensor, weight: Tensor, exponential_decay: ExponentialDecay, batch: Batch, output_counts: np.ndarray
) -> Tensor:
    """Return shape (rows, outputs) on any device. Only the first `output_counts[row]` outputs of a row are valid.

    `hourly` has shape (blocks, rows, LANES) and is non-negative. `weight` has shape (outputs, 3, blocks, LANES).
    """
    return torch.einsum("pbrl,opbl->ro", compute_running_pools(hourly, exponential_decay, batch), weight)


def scan_hours_numba(
    hourly: Tensor, weight: Tensor, exponential_decay: ExponentialDecay, batch: Batch, output_counts: np.ndarray
) -> Tensor:
    return _FusedScan.apply(hourly, weight, exponential_decay, batch, output_counts.clip(max=len(weight)))


class _FusedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        hourly, weight, exponential_decay, batch, output_counts = arguments
        # Sort rows by output count, so that rows with equal counts are contiguous and use one matrix product.
        ctx.order = np.argsort(-output_counts, kind="stable")[: np.count_nonzero(output_counts)]
        output_index = batch.build_output_index(ctx.order).numpy()
        tensors = (hourly, exponential_decay.decay, exponential_decay.inverse_weight, batch.hour)
        groups = _group_rows(output_counts[ctx.order])
        ctx.inputs = (*map(simd.as_contiguous_array, tensors), batch.stay_offsets, output_index, groups)
        ctx.weight = weight.permute(2, 0, 1, 3).flatten(2)  # (blocks, outputs, features)
        state = batch.get_state("pools", len(hourly), 2, LANES)
        padded_weight = simd.as_contiguous_array(pad(ctx.weight.mT, (0, -len(weight) % WIDTH)))
        outputs = np.zeros((len(output_counts), len(weight)), np.float32)
        outputs[ctx.order] = _forward(ctx.inputs, padded_weight, state)[:, : len(weight)]
        return torch.from_numpy(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        grad_hourly = simd.allocate_aligned(*ctx.inputs[0].shape)
        gradient = simd.as_contiguous_array(gradients[0]).take(ctx.order, axis=0)
        grad_blocks = _backward(ctx.inputs, simd.as_contiguous_array(ctx.weight), gradient, grad_hourly)
        grad_weight = torch.from_numpy(grad_blocks).unflatten(2, (POOLINGS, LANES)).permute(1, 2, 0, 3)
        return torch.from_numpy(grad_hourly), grad_weight, None, None, None


def _group_rows(output_counts: np.ndarray) -> np.ndarray:
    """Return (start, stop, output count) for each run of equal `output_counts`, shape (groups, 3)."""
    starts = np.flatnonzero(np.diff(output_counts, prepend=-1))
    return np.column_stack([starts, np.append(starts, len(output_counts))[1:], output_counts[starts]])


@kernel
def _pool_hours(
    inputs: tuple, block: int, stay: int, state: np.ndarray, history: np.ndarray, features: np.ndarray
) -> None:
    """Advance `state` through a stay. Write each hour's max and sum to `history`, and selected rows to `features`."""
    hourly, decays, inverse_weight, hour, stay_offsets, output_index, _ = inputs
    first_row = np.uint64(stay_offsets[stay])
    for lane in range(0, LANES, WIDTH):
        decay = load(decays, (lane,))
        maximum = load(state, (stay, block, 0, lane))
        total = load(state, (stay, block, 1, lane))
        for row in unsigned_range(first_row, stay_offsets[stay + 1]):
            value = load(hourly, (block, row, lane))
            maximum = simd.elementwise_max(value, maximum * decay)
            total = total * decay + value
            store(history, (lane // WIDTH, row - first_row, 0), maximum)
            store(history, (lane // WIDTH, row - first_row, WIDTH), total)
            if output_index[row] != NOT_SELECTED:
                store(features, (output_index[row], lane), maximum)
                store(features, (output_index[row], LANES + lane), total * load(inverse_weight, (hour[row], lane)))
                store(features, (output_index[row], 2 * LANES + lane), normalize_sum_lanes(total))
        store(state, (stay, block, 0, lane), maximum)
        store(state, (stay, block, 1, lane), total)


@kernel
def _allocate_history(stay_offsets: np.ndarray) -> np.ndarray:
    max_hours = 0
    for stay in range(len(stay_offsets) - 1):
        max_hours = max(max_hours, stay_offsets[stay + 1] - stay_offsets[stay])
    return simd.allocate_zeros((LANES // WIDTH, max_hours, 2 * WIDTH))


@kernel
def _forward(inputs: tuple, weight: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Return shape (selected rows, outputs). `weight` is (blocks, features, outputs padded to a multiple of WIDTH)."""
    stay_offsets, _, groups = inputs[4:]
    features = simd.allocate_zeros((groups[-1, 1] if len(groups) else 0, FEATURES_PER_BLOCK))
    outputs = simd.allocate_zeros((len(features), weight.shape[2]))
    history = _allocate_history(stay_offsets)
    for block in range(len(weight)):
        for stay in range(len(state)):
            _pool_hours(inputs, block, stay, state, history, features)
        for start, stop, output_count in groups:
            add_product(features[start:stop], weight[block], outputs[start:stop], output_count)
    return outputs


@kernel
def _backward(inputs: tuple, weight: np.ndarray, gradient: np.ndarray, grad_hourly: np.ndarray) -> np.ndarray:
    stay_offsets, _, groups = inputs[4:]
    features = simd.allocate_zeros((len(gradient), FEATURES_PER_BLOCK))
    grad_features = simd.allocate_zeros(features.shape)
    grad_weight = simd.allocate_zeros(weight.shape)
    state = simd.allocate_zeros((len(stay_offsets) - 1, len(weight), 2, LANES))
    history = _allocate_history(stay_offsets)
    for block in range(len(weight)):
        grad_features.fill(0)
        for start, stop, output_count in groups:
            grad_outputs = gradient[start:stop, :output_count]
            add_product(grad_outputs, weight[block], grad_features[start:stop], FEATURES_PER_BLOCK)
        for stay in range(len(state)):
            _pool_hours(inputs, block, stay, state, history, features)
            _scan_backward(inputs, block, stay, history, grad_features, grad_hourly)
        for start, stop, output_count in groups:
            grad_outputs = gradient[start:stop, :output_count]
            add_product(grad_outputs.T, features[start:stop], grad_weight[block], FEATURES_PER_BLOCK)
    return grad_weight


@kernel
def _scan_backward(
    inputs: tuple, block: int, stay: int, history: np.ndarray, grad_features: np.ndarray, grad_hourly: np.ndarray
) -> None:
    """Backpropagate a sum's gradient to all earlier hours, and a maximum's to its argmax (the latest on a tie)."""
    hourly, decays, inverse_weight, _, stay_offsets, output_index, _ = inputs
    first_row = stay_offsets[stay]
    for lane in range(0, LANES, WIDTH):
        decay = load(decays, (lane,))
        grad_sum = grad_maximum = broadcast(0)
        for hour in range(stay_offsets[stay + 1] - first_row - 1, -1, -1):
            row = np.uint64(first_row + hour)
            maximum = load(history, (lane // WIDTH, hour, 0))
            if output_index[row] != NOT_SELECTED:
                derivative = compute_normalization_derivative(load(history, (lane // WIDTH, hour, WIDTH)))
                grad_maximum += load(grad_features, (output_index[row], lane))
                grad_sum += load(grad_features, (output_index[row], LANES + lane)) * load(inverse_weight, (hour, lane))
                grad_sum += load(grad_features, (output_index[row], 2 * LANES + lane)) * derivative
            value = load(hourly, (block, row, lane))
            store(grad_hourly, (block, row, lane), grad_sum + simd.select_if_greater(maximum, value, 0, grad_maximum))
            grad_sum = grad_sum * decay
            grad_maximum = simd.select_if_greater(maximum, value, grad_maximum * decay, 0)
