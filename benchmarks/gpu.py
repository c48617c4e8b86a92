"""`python -m benchmarks.gpu`: checks the training step on a GPU, and times epochs of MIMIC-III's size.

It needs only torch, numpy, numba, pyarrow and triton. The stays are random, so it measures speed but not accuracy.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from benchmarks.step import measure_baseline_throughput
from efficare.data.store import NO_DROPOUT, EventStore
from efficare.distributed import ProcessGroup
from efficare.models.base import Network
from efficare.models.devices import check_backend
from efficare.models.registry import get_model_entry
from efficare.tasks.builtin import TASKS
from tests.support.loaders import make_dataloader, make_loss, make_store
from tests.support.random_stays import make_full_size_vocabulary, make_random_stays
from trainer.optim import Optimizer
from trainer.resident_step import ResidentStep

DISTINCT_STAY_COUNT = 1024
SLOT_COUNT = 128
COPY_COUNT = 29  # MIMIC-III has about 30,000 training stays
BASELINE_BATCH_COUNT = 20


def build_network(preset: str, store: EventStore, device: torch.device) -> Network:
    config_type = get_model_entry(preset).get_config_type()
    config = config_type(heads=config_type.build_heads(TASKS), slot_tokens=tuple(range(SLOT_COUNT)))
    network = config.build_model(0.3 * torch.randn(len(store.vocabulary), 100), store.vocabulary).to(device)
    network.backend = "triton"
    return network


def measure_seconds(function: Callable[[], object], repeat_count: int = 3) -> float:
    seconds = []
    for _ in range(repeat_count):
        torch.cuda.synchronize()
        started = time.perf_counter()
        function()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def check_and_time_preset(preset: str, store: EventStore, group: ProcessGroup) -> None:
    network = build_network(preset, store, group.device)
    check_backend(network, store.select_batch(np.arange(8)).to(group.device), "triton")
    loss = make_loss(network)
    batch_size = loss.recipe.get_batch_size(len(store.stays))
    dataloader = make_dataloader(loss, store, batch_size)
    optimizer = Optimizer(network, loss.recipe, 0.001, group)

    assert dataloader.events.resident
    step = ResidentStep(optimizer, loss, store, dataloader.events.resident)
    # Without dropout, the padded step must give the gradient of the host's batch under the PyTorch reference.
    plan = replace(dataloader.plan_epoch(0), dropout=NO_DROPOUT)
    network.eval().backend = "torch"
    expected = optimizer.compute_gradient(lambda: loss(next(dataloader.load_steps(plan))[0]))
    network.backend = "triton"
    next(step.run_steps(plan))
    torch.testing.assert_close(optimizer.reduce_buffer, expected, rtol=1e-3, atol=1e-3 * expected.abs().max().item())
    network.train()
    step.inputs = []  # The graph is captured again, with dropout.
    epochs = itertools.count(1)
    seconds = measure_seconds(lambda: list(step.run_steps(dataloader.plan_epoch(next(epochs)))))
    if not (step.write_gradient.is_graphed and optimizer.run_update.is_graphed):  # type: ignore[attr-defined]
        sys.exit("A CUDA graph failed its check")
    baseline = len(store.stays) / measure_baseline(store, batch_size, group.device)
    print(f"| {preset} | {batch_size} | {seconds:.2f} | {baseline:.2f} | {baseline / seconds:.1f}× |", flush=True)


def measure_baseline(store: EventStore, batch_size: int, device: torch.device) -> float:
    """Return the stays per second of the paper's model in ragged PyTorch, on batches that are already on the GPU."""
    network = build_network("paper", store, device)
    dataloader = make_dataloader(make_loss(network), store, batch_size)
    steps = itertools.islice(dataloader.load_steps(dataloader.plan_epoch(1)), BASELINE_BATCH_COUNT)
    return measure_baseline_throughput(network, [microbatch.to(device) for (microbatch,) in steps])


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark requires a CUDA device and a CUDA build of torch")
    group = ProcessGroup()
    group.set_device(torch.device("cuda", 0))
    stays, events = make_random_stays(DISTINCT_STAY_COUNT, np.random.default_rng(0))
    store = make_store(stays, events, make_full_size_vocabulary(), COPY_COUNT)
    print(f"{torch.cuda.get_device_name()}: {len(store.stays):,} stays, {store.event_counts.sum():,} events\n")
    print("| Model | Batch | Seconds per epoch | Ragged PyTorch | Speedup |\n|---|---|---|---|---|")
    for preset in ("default", "paper"):
        check_and_time_preset(preset, store, group)
    print("\nThe Triton kernels, the padded step and the CUDA graphs match their references.")


if __name__ == "__main__":
    main()
