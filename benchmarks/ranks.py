"""`python -m benchmarks.ranks`: compares the two-rank speedup under each launcher with two independent processes."""

import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tyro

from tests.support.processes import PYTHON, measure_command

TORCHRUN = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "-m", "--"]


def main(dataset: Path, batch_size: int = 64, epochs: int = 4) -> None:
    flags = ["--dataset", dataset.resolve(), "--embeddings", "random", "--threads", 1, "--batch-size", batch_size]

    def time_epoch(*launcher: object) -> float:
        """Return the median epoch time, excluding the first epoch, which also reads events and loads kernels."""
        with tempfile.TemporaryDirectory() as directory:
            measure_command(
                *launcher, "trainer.train", *flags, "--epochs", epochs, "--patience", 0, cwd=Path(directory)
            )
            history = Path(directory, "runs/latest/history.jsonl").read_text().splitlines()
        return statistics.median(json.loads(line)["seconds"] for line in history[1:])

    single_process_seconds = time_epoch(PYTHON, "-m")
    with ThreadPoolExecutor(2) as pool:
        independent_speedup = sum(
            single_process_seconds / seconds for seconds in pool.map(lambda _: time_epoch(PYTHON, "-m"), range(2))
        )
    print(
        f"one process: {single_process_seconds:.2f} s per epoch\ntwo independent processes: {independent_speedup:.2f}×",
        flush=True,
    )
    for launcher in (["horovodrun", "-np", 2, PYTHON, "-m"], TORCHRUN):
        speedup = single_process_seconds / time_epoch(*launcher)
        print(
            f"{launcher[0]}: {speedup:.2f}×, {speedup / independent_speedup:.2f} of the independent speedup", flush=True
        )


if __name__ == "__main__":
    tyro.cli(main)
