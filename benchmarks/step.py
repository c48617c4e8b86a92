"""`python -m benchmarks.step`: compares the fused training step with ragged PyTorch on the same batches."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.plain_model import build_baseline_inputs, forward_baseline
from efficare.data.vocabulary import Vocabulary
from efficare.distributed import ProcessGroup
from efficare.models.base import Network
from efficare.models.heads import EnsembleOutputs
from efficare.models.paper import PaperModelConfig
from efficare.tasks.builtin import TASKS
from efficare.utils.workers import get_cpu_count
from tests.support.loaders import load_microbatches, make_loss, make_store
from tests.support.random_stays import make_full_size_vocabulary, make_random_stays
from trainer.dataloader import Microbatch
from trainer.optim import Optimizer, train_step

BATCH_SIZE = 16
BATCH_COUNT = 40
ROUND_COUNT = 3


def measure_throughput(run_step: Callable[[int], object], batches: Sequence[Microbatch]) -> float:
    run_step(0)
    seconds = []
    for _ in range(ROUND_COUNT):
        started = time.perf_counter()
        for index in range(len(batches)):
            run_step(index)
        seconds.append(time.perf_counter() - started)
    return sum(len(microbatch.batch.stay_offsets) - 1 for microbatch in batches) / statistics.median(seconds)


def measure_baseline_throughput(model: Any, batches: Sequence[Microbatch]) -> float:
    """Return the stays per second of the paper's `model` in ragged PyTorch, timing only the step on ready inputs."""
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    inputs = list(map(build_baseline_inputs, batches))
    with torch.no_grad():
        expected = model.eval()(batches[0].batch, batches[0].output_counts * 0 + 12)[:, :12]
        torch.testing.assert_close(forward_baseline(model, inputs[0])[:, :12], expected, atol=1e-3, rtol=1e-3)
    loss = make_loss(model.train())

    def run_step(index: int) -> None:
        optimizer.zero_grad()
        outputs = forward_baseline(model, inputs[index])
        loss.sum_task_losses(EnsembleOutputs.from_single_model(outputs), batches[index].targets).backward()
        optimizer.step()
        if index == len(batches) - 1 and outputs.is_cuda:
            torch.cuda.synchronize()

    return measure_throughput(run_step, batches)


def measure_fused_throughput(model: Network, batches: Sequence[Microbatch]) -> float:
    """Return the fused step's stays per second on one thread, as the trainer uses at this batch size."""
    torch.set_num_threads(1)
    loss = make_loss(model)
    optimizer = Optimizer(model, loss.recipe, 0.001, ProcessGroup())
    return measure_throughput(lambda index: train_step(optimizer, loss, [batches[index]]), batches)


def build_paper_model(vocabulary: Vocabulary) -> Network:
    config = PaperModelConfig(heads=PaperModelConfig.build_heads(TASKS))
    return config.build_model(0.3 * torch.randn(len(vocabulary), 100), vocabulary)


def main() -> None:
    vocabulary = make_full_size_vocabulary()
    store = make_store(*make_random_stays(BATCH_SIZE * BATCH_COUNT, np.random.default_rng(0)), vocabulary)
    batches = load_microbatches(make_loss(build_paper_model(vocabulary)), store, BATCH_SIZE)
    stay_count = BATCH_SIZE * BATCH_COUNT
    mean_hours, mean_events = (
        sum(len(getattr(microbatch.batch, name)) for microbatch in batches) / stay_count for name in ("hour", "token")
    )
    print(f"Batches of {BATCH_SIZE} stays, of {mean_hours:.0f} hours and {mean_events:,.0f} events on average")
    fused_throughput = measure_fused_throughput(build_paper_model(vocabulary), batches)
    print(f"fused, 1 thread: {fused_throughput:,.0f} stays/s")
    for threads in sorted({1, min(4, get_cpu_count())}):
        torch.set_num_threads(threads)
        baseline_throughput = measure_baseline_throughput(build_paper_model(vocabulary), batches)
        speedup = fused_throughput / baseline_throughput
        print(f"baseline, {threads} thread(s): {baseline_throughput:,.0f} stays/s; fused is {speedup:.1f}×")


if __name__ == "__main__":
    main()
