"""Matrix multiplication inside Numba kernels, and with it the projection of token embeddings by per-source weights.

On narrow matrices `add_product` is about twice as fast as PyTorch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from efficare.data.collate import Batch
from efficare.models.kernels import simd
from efficare.models.kernels.simd import LANES, WIDTH, add_to, broadcast, kernel, load, unsigned_range

ROW_TILE_SIZE = 6
# The number of rows of the right matrix that stay in cache during one pass over the left matrix.
DEPTH_TILE_SIZE = 128


@kernel
def add_product(left: np.ndarray, right: np.ndarray, out: np.ndarray, column_count: int) -> None:
    """Add `left @ right` to the first `column_count` columns of `out`, rounded up to a multiple of WIDTH.

    `left` has shape (rows, depth) and sets both loop bounds. Each load from `right` is reused for a tile of six rows,
    and the last row is repeated to pad the final tile.
    """
    row_count, depth = left.shape
    for start in range(0, depth, DEPTH_TILE_SIZE):
        for first_row in range(0, row_count, ROW_TILE_SIZE):
            a, b, c, d, e, f = (
                np.uint64(first_row),
                np.uint64(min(first_row + 1, row_count - 1)),
                np.uint64(min(first_row + 2, row_count - 1)),
                np.uint64(min(first_row + 3, row_count - 1)),
                np.uint64(min(first_row + 4, row_count - 1)),
                np.uint64(min(first_row + 5, row_count - 1)),
            )
            for column in range(0, column_count, WIDTH):
                sum_a = sum_b = sum_c = sum_d = sum_e = sum_f = broadcast(0)
                for inner in unsigned_range(start, min(start + DEPTH_TILE_SIZE, depth)):
                    right_values = load(right, (inner, column))
                    sum_a += right_values * left[a, inner]
                    sum_b += right_values * left[b, inner]
                    sum_c += right_values * left[c, inner]
                    sum_d += right_values * left[d, inner]
                    sum_e += right_values * left[e, inner]
                    sum_f += right_values * left[f, inner]
                for row, total in enumerate((sum_a, sum_b, sum_c, sum_d, sum_e, sum_f), first_row):
                    if row < row_count:
                        add_to(out, (row, column), total)


def project_tokens_torch(vectors: Tensor, weight: Tensor, batch: Batch) -> Tensor:
    """Project by `weight` (sources, dimensions, LANES), giving shape (batch tokens, LANES)."""
    by_source = vectors.index_select(0, batch.tokens).split(np.diff(batch.source_offsets).tolist())
    return torch.cat([rows @ matrix for rows, matrix in zip(by_source, weight.unbind(), strict=True)])


def project_tokens_numba(vectors: Tensor, weight: Tensor, batch: Batch) -> Tensor:
    return _FusedProjection.apply(vectors, weight, batch)


class _FusedProjection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, weight: Tensor, batch: Batch) -> Tensor:
        ctx.inputs = (simd.as_contiguous_array(vectors.index_select(0, batch.tokens)), batch.source_offsets)
        return torch.from_numpy(_forward(*ctx.inputs, simd.as_contiguous_array(weight)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, torch.from_numpy(_backward(*ctx.inputs, simd.as_contiguous_array(gradients[0]))), None


@kernel
def _forward(vectors: np.ndarray, source_offsets: np.ndarray, weight: np.ndarray) -> np.ndarray:
    table = simd.allocate_zeros((len(vectors), LANES))
    for source in range(len(weight)):
        source_rows = slice(source_offsets[source], source_offsets[source + 1])
        add_product(vectors[source_rows], weight[source], table[source_rows], LANES)
    return table


@kernel
def _backward(vectors: np.ndarray, source_offsets: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    grad_weight = simd.allocate_zeros((len(source_offsets) - 1, vectors.shape[1], LANES))
    for source in range(len(grad_weight)):
        source_rows = slice(source_offsets[source], source_offsets[source + 1])
        add_product(vectors[source_rows].T, gradient[source_rows], grad_weight[source], LANES)
    return grad_weight
