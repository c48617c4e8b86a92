"""Dispatch of each operation to its PyTorch reference, Numba or Triton implementation."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

from efficare.data.collate import Batch
from efficare.models.kernels.matmul import project_tokens_numba, project_tokens_torch
from efficare.models.kernels.pool import pool_events_numba, pool_events_torch
from efficare.models.kernels.scan import scan_hours_numba, scan_hours_torch

Backend = Literal["torch", "numba", "triton"]


class Operations(NamedTuple):
    project: Callable[..., Tensor]
    pool: Callable[..., Tensor]
    scan: Callable[..., Tensor]


def resolve_backend(batch: Batch, preferred: Backend | None) -> Backend:
    """Return `preferred`, or the device's default if it is None or the batch has recurrent state or gates."""
    if preferred and batch.state is None and batch.gate is None:
        return preferred
    return "numba" if batch.hour.is_cpu else "torch"


def get_operations(backend: Backend) -> Operations:
    if backend == "triton":
        from efficare.models.kernels.triton_kernels import pool_events_triton, scan_hours_triton

        return Operations(project_tokens_torch, pool_events_triton, scan_hours_triton)
    if backend == "numba":
        return Operations(project_tokens_numba, pool_events_numba, scan_hours_numba)
    return Operations(project_tokens_torch, pool_events_torch, scan_hours_torch)
