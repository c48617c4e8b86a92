"""Device and kernel backend selection.

A listed GPU may still be unusable because of an old driver, another job's exclusive lock or insufficient memory.
Triton may also fail to compile for it.
"""

import os
from collections.abc import Callable

import numpy as np
import torch

from efficare.data.collate import Batch
from efficare.models.base import Network
from efficare.models.kernels.backends import Backend
from efficare.utils.config import BackendOption, Device
from efficare.utils.errors import require
lazy from efficare.utils.console import log_info

CPU = torch.device("cpu")
TOLERANCE = 1e-3


def check_backend(network: Network, batch: Batch, backend: Backend) -> None:
    """Raise AssertionError if the outputs or gradients of `backend` differ from the PyTorch reference.

    The check draws no random numbers, so it does not affect a seeded run.
    """
    output_counts = np.full(len(batch.hour), network.config.heads.width)
    was_training = network.training
    results = []
    try:
        for candidate in ("torch", backend):
            outputs = network.eval()(batch, output_counts, candidate)
            grad_outputs = torch.arange(outputs.numel(), device=outputs.device).view_as(outputs).sin()
            gradients = torch.autograd.grad(outputs, list(network.parameters()), grad_outputs, materialize_grads=True)
            results.append([outputs, *gradients])
    finally:
        network.train(was_training)
    for expected, actual in zip(*results, strict=True):
        max_magnitude = expected.abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(actual, expected, rtol=TOLERANCE, atol=TOLERANCE * max(1, max_magnitude))


def select_device(requested: Device, local_rank: int = 0) -> torch.device:
    if requested == "cpu":
        return CPU
    reason = "none was found"
    if torch.cuda.is_available():
        gpu = torch.device("cuda", local_rank % torch.cuda.device_count())
        try:
            (torch.ones(1, device=gpu) + 1).item()
            return gpu
        except (RuntimeError, AssertionError) as error:
            reason = str(error).splitlines()[0]
    elif torch.cuda.device_count():
        reason = "PyTorch cannot use its driver"
    require(requested == "auto", f"--device cuda needs a usable GPU ({reason}); pass --device cpu")
    if torch.cuda.device_count():
        log_info(f"Running on the CPU, since the GPU is not usable ({reason}).")
    return CPU


def supports_triton(device: torch.device) -> bool:
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def require_backend(requested: BackendOption, device: torch.device) -> None:
    require(requested != "numba" or device == CPU, "--backend numba runs on the CPU; pass --device cpu")
    require(requested != "triton" or supports_triton(device), "--backend triton needs a usable GPU; remove it")


def select_backend(requested: BackendOption, network: Network, get_batch: Callable[[], Batch]) -> Backend:
    """Select the backend for the network's device. Triton is used only if it matches PyTorch on `get_batch()`."""
    device = next(network.parameters()).device
    require_backend(requested, device)
    if requested in ("torch", "numba"):
        return requested
    if not supports_triton(device):
        return "numba"
    batch = get_batch().to(device)
    try:
        check_backend(network, batch, "triton")
    except Exception as error:  # the compiler, the driver and the comparison raise different exception types
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        require(requested == "auto", f"Triton's kernels failed their check ({reason}); pass --backend torch")
        log_info(f"Using PyTorch's kernels, since Triton's failed their check ({reason}).")
        return "torch"
    log_info("Using Triton's kernels, which agree with PyTorch's on a first batch.")
    return "triton"
