"""`python -m benchmarks.tasks`: times defining five custom tasks, and training on them versus the built-in four."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tyro

from efficare.data.dataset import Dataset
from efficare.tasks.base import expand_hour_ranges
from efficare.tasks.builtin import TASKS
from tests.support.processes import measure_command


def write_task_inputs(dataset: Dataset, directory: Path) -> dict[str, list[object]]:
    """Write synthetic label files, and return the `efficare task` flags of five hourly tasks."""
    rng = np.random.default_rng(0)
    stays = dataset.get_stay_arrays("all")
    stay_ids = dataset.all_stays["stay_id"].to_numpy()
    stay_index, hour = expand_hour_ranges(1, stays.whole_hours)
    hourly = pd.DataFrame({"stay_id": stay_ids[stay_index], "hour": hour})
    files = {
        "binary": hourly.assign(label=rng.random(len(hour)) < 0.1),
        "multiclass": hourly.assign(label=rng.integers(4, size=len(hour))),
        "regression": hourly.assign(label=rng.normal(size=len(hour)).round(2)),
        "onsets": pd.DataFrame({"stay_id": stay_ids, "hour": stays.hours * rng.random(len(stays))})[::4],
    }
    flags: dict[str, list[object]] = {"event": ["--event", "Heart Rate", "--above", 140, "--horizon", 6]}
    for name, rows in files.items():
        rows.to_csv(directory / f"{name}.csv", index=False)
        flags[name] = [
            *(["--horizon", 12, "--onsets"] if name == "onsets" else ["--labels"]),
            directory / f"{name}.csv",
        ]
    print(f"{len(stays):,} stays, {stays.events.sum():,} events, {len(hour):,} hourly labels")
    return flags


def main(dataset: Path) -> None:
    dataset_flags = ["--dataset", dataset.resolve()]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        custom_tasks = {
            f"benchmark-{name}": flags for name, flags in write_task_inputs(Dataset(dataset), directory).items()
        }
        for name, flags in custom_tasks.items():
            print(f"{name}: {measure_command('efficare', 'task', name, *dataset_flags, *flags)}", flush=True)

        def time_epoch(preset: str, tasks: list[str]) -> float:
            """Return the shorter of epochs 2 and 3. The first epoch includes kernel loading."""
            flags = ["--preset", preset, "--embeddings", "random", "--epochs", 3, "--tasks", *tasks]
            measure_command("efficare", "train", *dataset_flags, *flags, cwd=directory)
            history = (directory / "runs/latest/history.jsonl").read_text().splitlines()
            return min(json.loads(line)["seconds"] for line in history[1:])

        for preset in ("default", "paper"):
            builtin_seconds = time_epoch(preset, [task.name for task in TASKS])
            custom_seconds = time_epoch(preset, list(custom_tasks))
            ratio = custom_seconds / builtin_seconds
            print(f"Epoch, {preset}: {custom_seconds:.1f} s versus {builtin_seconds:.1f} s, {ratio:.2f}×", flush=True)
        for name in custom_tasks:
            measure_command("efficare", "task", name, *dataset_flags, "--remove")


if __name__ == "__main__":
    tyro.cli(main)
