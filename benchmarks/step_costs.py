"""`python -m benchmarks.step_costs`: splits step time into per-stay cost and the fixed cost that every rank repeats."""

import timeit
from collections.abc import Callable
from pathlib import Path

import torch
import tyro

from efficare.artifacts.bundle import load_bundle
from efficare.data.dataset import Dataset
from efficare.data.store import Allocator
from efficare.distributed import SINGLE_PROCESS
from efficare.models.recipe import MAX_TRAINING_HOURS
from efficare.tasks.registry import load_labelled_tasks
from efficare.utils.workers import tune_gc_and_malloc
from tests.support.loaders import load_microbatches, make_loss
from trainer.optim import Optimizer, train_step
from trainer.rank_events import read_event_store

STAY_COUNT = 1024
BATCH_SIZES = (8, 64)


def measure_milliseconds(function: Callable[[], object]) -> float:
    return 1000 * min(timeit.repeat(function, number=1, repeat=5))


def main(model: Path, dataset: Path) -> None:
    tune_gc_and_malloc()
    torch.set_num_threads(1)
    bundle = load_bundle(model)
    loaded_dataset = Dataset(dataset)
    network = bundle.network.train()
    loss = make_loss(network, load_labelled_tasks(loaded_dataset, bundle.tasks))
    optimizer = Optimizer(network, loss.recipe, 1e-6, SINGLE_PROCESS)
    stays = loaded_dataset.get_stay_arrays("train").take(slice(STAY_COUNT))
    store = read_event_store(loaded_dataset, bundle.vocabulary, stays, MAX_TRAINING_HOURS, Allocator(), 1)

    def time_step(batch_size: int) -> tuple[float, float]:
        """Return the milliseconds per step in total, including batch selection, and for the token table alone."""
        microbatches = load_microbatches(loss, store, batch_size)

        def run_steps() -> None:
            for microbatch in load_microbatches(loss, store, batch_size):
                train_step(optimizer, loss, [microbatch])

        def build_token_tables() -> None:
            for microbatch in microbatches:
                network.events.build_tables(microbatch.batch, "numba").token.sum().backward()

        step_count = len(microbatches)
        return measure_milliseconds(run_steps) / step_count, measure_milliseconds(build_token_tables) / step_count

    (small_batch_cost, token_table_cost), (large_batch_cost, _) = map(time_step, BATCH_SIZES)
    per_stay = (large_batch_cost - small_batch_cost) / (BATCH_SIZES[1] - BATCH_SIZES[0])
    fixed_cost = small_batch_cost - BATCH_SIZES[0] * per_stay
    costs = {
        "token table": token_table_cost,
        "Muon": measure_milliseconds(optimizer.apply_muon),
        "Adam": measure_milliseconds(optimizer.apply_adamw),
        "EMA update": measure_milliseconds(optimizer.update_ema),
    }
    costs["Python and small operations"] = fixed_cost - sum(costs.values())
    print(
        f"Per stay: {per_stay:.2f} ms. Per step: {fixed_cost:.1f} ms, {optimizer.reduce_buffer.nbytes:,} gradient bytes"
    )
    for name, cost in costs.items():
        print(f"  {name}: {cost:.2f} ms")


if __name__ == "__main__":
    tyro.cli(main)
