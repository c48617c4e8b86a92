"""`python -m benchmarks.epoch`: compares epoch and inference throughput with the ragged PyTorch baseline's step."""

import json
import tempfile
from pathlib import Path

import torch
import tyro

from benchmarks.step import BATCH_SIZE, build_paper_model, measure_baseline_throughput
from efficare.data.dataset import Dataset
from efficare.data.store import Allocator
from efficare.models.recipe import MAX_TRAINING_HOURS
from efficare.utils.workers import get_cpu_count
from tests.support.loaders import load_microbatches, make_loss
from tests.support.processes import measure_command
from trainer.rank_events import read_event_store

BASELINE_BATCH_COUNT = 60


def measure_best_baseline_throughput(dataset: Dataset) -> float:
    stays = dataset.get_stay_arrays("train").take(slice(BATCH_SIZE * BASELINE_BATCH_COUNT))
    vocabulary = dataset.read_vocabulary()
    store = read_event_store(dataset, vocabulary, stays, MAX_TRAINING_HOURS, Allocator(), 1)
    batches = load_microbatches(make_loss(build_paper_model(vocabulary)), store, BATCH_SIZE)
    rates = []
    for thread_count in {1, min(4, get_cpu_count())}:
        torch.set_num_threads(thread_count)
        rates.append(measure_baseline_throughput(build_paper_model(vocabulary), batches))
    return max(rates)


def main(dataset: Path) -> None:
    loaded_dataset = Dataset(dataset)
    dataset_flags = ["--dataset", dataset.resolve()]
    baseline_rate = measure_best_baseline_throughput(loaded_dataset)
    print(f"PyTorch baseline, step only: {baseline_rate:,.0f} stays/s", flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)

        def measure_training(title: str, *command: object) -> float:
            """Return stays per second in the second epoch. The first epoch includes kernel loading."""
            usage = measure_command(*command, *dataset_flags, "--embeddings", "random", "--epochs", 2, cwd=directory)
            seconds = json.loads((directory / "runs/latest/history.jsonl").read_text().splitlines()[-1])["seconds"]
            rate = loaded_dataset.get_stays("train").num_rows / seconds
            memory = f"{usage.largest_process_gigabytes:.1f} GB per rank"
            print(
                f"{title}: {seconds:.1f} s, {rate:,.0f} stays/s, {rate / baseline_rate:.1f}× baseline, {memory}",
                flush=True,
            )
            return rate

        for preset in ("paper", "default"):
            training_rate = measure_training(f"epoch, {preset}", "efficare", "train", "--preset", preset)
            for command, split in (("predict", "all"), ("evaluate", "all"), ("evaluate", "test")):
                usage = measure_command("efficare", command, *dataset_flags, "--split", split, cwd=directory)
                rate = loaded_dataset.get_stays(split).num_rows / usage.seconds
                print(
                    f"  {command} {split}: {usage}, {rate:,.0f} stays/s, {rate / training_rate:.1f}× training",
                    flush=True,
                )
    print(f"--help: {min(measure_command('efficare', 'train', '--help').seconds for _ in range(3)):.2f} s")


if __name__ == "__main__":
    tyro.cli(main)
