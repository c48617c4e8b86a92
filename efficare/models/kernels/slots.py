"""A separate linear layer with ReLU for each feature slot, from its running statistics to its output channels.

Slots are laid out along the SIMD lanes, so the Numba backend needs no transpose. An unobserved slot outputs zeros.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from efficare.data.collate import Batch
from efficare.models.kernels import simd
from efficare.models.kernels.simd import LANES, WIDTH, add_to, broadcast, kernel, load, store, unsigned_range
from efficare.models.kernels.slot_statistics import STATISTIC_COUNT
from efficare.utils.jit import inline_kernel

MASK_COUNT = 256
ROW_TILE_SIZE = 16


def sample_dropout_masks(shape: tuple[int, ...], dropout_probability: float, batch: Batch) -> tuple[Tensor, Tensor]:
    """Sample a pool of dropout masks (masks, LANES) and indices of `shape` into it.

    Sampling every element independently would take longer than the layer itself.
    """
    device = batch.hour.device
    if not dropout_probability:
        return torch.ones(1, LANES, device=device), torch.zeros(shape, dtype=torch.int32, device=device)
    masks = batch.dropout(torch.ones(MASK_COUNT, LANES, device=device), dropout_probability)
    return masks, torch.randint(MASK_COUNT, shape, generator=batch.generator, dtype=torch.int32, device=device)


def apply_slot_layer_torch(statistics: Tensor, weight: Tensor, masks: Tensor, mask_index: Tensor) -> Tensor:
    """Return shape (rows, channels, slots), with slots padded to a multiple of LANES.

    `statistics` is (rows, STATISTIC_COUNT, slots), `weight` is (channels, STATISTIC_COUNT, slots), and `mask_index` is
    (rows, channels, slots / LANES).
    """
    return torch.einsum("rfs,cfs->rcs", statistics, weight).relu() * masks[mask_index].flatten(2)


def apply_slot_layer_numba(statistics: Tensor, weight: Tensor, masks: Tensor, mask_index: Tensor) -> Tensor:
    """Apply the layer on the CPU. Gradients are computed for `weight` only."""
    # The weights of WIDTH slots are made contiguous, so that they fit in the L1 cache.
    return _FusedSlots.apply(statistics, weight.unflatten(2, (-1, WIDTH)).permute(2, 0, 1, 3), masks, mask_index)


class _FusedSlots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.inputs = tuple(map(simd.as_contiguous_array, tensors))
        ctx.activation = simd.allocate_aligned(*tensors[3].shape[:2], tensors[0].shape[2])
        _forward(ctx.inputs, ctx.activation)
        return torch.from_numpy(ctx.activation)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        grad_weight = _backward(ctx.inputs, ctx.activation, simd.as_contiguous_array(gradients[0]))
        return None, torch.from_numpy(grad_weight), None, None


@inline_kernel
def _load_tile(statistics: np.ndarray, first_row: int, slot: int, tile: np.ndarray) -> int:
    """Copy WIDTH slots of a tile of rows to `tile` and return the row count. This avoids cache conflict misses."""
    row_count = min(ROW_TILE_SIZE, len(statistics) - first_row)
    for row in range(row_count):
        for statistic in range(STATISTIC_COUNT):
            store(tile, (row, statistic, 0), load(statistics, (first_row + row, statistic, slot)))
    return row_count


@kernel
def _forward(inputs: tuple, activation: np.ndarray) -> None:
    """Each load of a weight is reused for four rows, whose independent sums also hide the latency of an addition."""
    statistics, weight, masks, mask_index = inputs
    tile = simd.allocate_zeros((ROW_TILE_SIZE, STATISTIC_COUNT, WIDTH))
    for first_row in range(0, len(statistics), ROW_TILE_SIZE):
        for group, slot in enumerate(range(0, statistics.shape[2], WIDTH)):
            row_count = _load_tile(statistics, first_row, slot, tile)
            for channel in unsigned_range(0, weight.shape[1]):
                for row in range(0, row_count, 4):
                    a = b = c = d = broadcast(0)
                    for statistic in range(STATISTIC_COUNT):
                        factor = load(weight, (group, channel, statistic, 0))
                        a += load(tile, (row, statistic, 0)) * factor
                        b += load(tile, (row + 1, statistic, 0)) * factor
                        c += load(tile, (row + 2, statistic, 0)) * factor
                        d += load(tile, (row + 3, statistic, 0)) * factor
                    for output_row, total in enumerate((a, b, c, d), first_row + row):
                        if output_row < len(statistics):
                            mask = load(masks, (mask_index[output_row, channel, slot // LANES], slot % LANES))
                            store(activation, (output_row, channel, slot), simd.elementwise_max(total, 0) * mask)


@kernel
def _backward(inputs: tuple, activation: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    statistics, weight, masks, mask_index = inputs
    tile = simd.allocate_zeros((ROW_TILE_SIZE, STATISTIC_COUNT, WIDTH))
    grad_tile = simd.allocate_zeros((ROW_TILE_SIZE, WIDTH))
    grad_weight = simd.allocate_zeros(weight.shape)
    for first_row in range(0, len(statistics), ROW_TILE_SIZE):
        for group, slot in enumerate(range(0, statistics.shape[2], WIDTH)):
            row_count = _load_tile(statistics, first_row, slot, tile)
            for channel in unsigned_range(0, weight.shape[1]):
                for row in range(row_count):
                    index = (np.uint64(first_row + row), channel)
                    mask = load(masks, (mask_index[(*index, slot // LANES)], slot % LANES))
                    grad = load(gradient, (*index, slot)) * mask
                    store(grad_tile, (row, 0), simd.select_if_greater(load(activation, (*index, slot)), 0, grad, 0))
                for statistic in range(0, STATISTIC_COUNT, 3):
                    a = b = c = broadcast(0)
                    for row in range(row_count):
                        grad = load(grad_tile, (row, 0))
                        a += load(tile, (row, statistic, 0)) * grad
                        b += load(tile, (row, statistic + 1, 0)) * grad
                        c += load(tile, (row, statistic + 2, 0)) * grad
                    for weight_index, total in enumerate((a, b, c), statistic):
                        add_to(grad_weight, (group, channel, weight_index, 0), total)
    return grad_weight
