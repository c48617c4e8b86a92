"""`python -m benchmarks.pipeline`: times each stage from raw files to evaluation, optionally against a baseline."""

import json
import statistics
from pathlib import Path

import tyro

from tests.support.processes import PYTHON, REPOSITORY, ResourceUsage, measure_command

WARM_UP_PATIENTS = 200


def run_stage(checkout: Path, directory: Path, *arguments: object) -> ResourceUsage:
    directory.mkdir(parents=True, exist_ok=True)
    command = ["env", f"PYTHONPATH={checkout.resolve()}", PYTHON, "-P", "-c", "from efficare.cli import main; main()"]
    return measure_command(*command, *arguments, cwd=directory)


def list_stages(input_directory: Path, preset: str, epochs: int) -> list[list[object]]:
    return [
        ["build", "--input", input_directory.resolve()],
        ["embed", "--preset", preset],
        ["train", "--preset", preset, "--epochs", epochs, "--patience", 0],
        ["evaluate"],
    ]


def read_mean_epoch_seconds(directory: Path) -> float:
    lines = (directory / "runs/latest/history.jsonl").read_text().splitlines()
    return statistics.mean(json.loads(line)["seconds"] for line in lines)


def print_row(title: str, seconds: list[float], details: str = "") -> None:
    speedup = f", speedup {seconds[1] / seconds[0]:.2f}×" if len(seconds) > 1 else ""
    print(f"{title}: {' against '.join(f'{value:.1f} s' for value in seconds)}{speedup}{details}", flush=True)


def main(input: Path, out: Path, preset: str = "default", baseline: Path | None = None, warm_up: bool = True) -> None:
    """Run the pipeline. The dataset remains in OUT/data/buckets for the other benchmarks.

    Args:
        baseline: A checkout of another version. Its stages alternate with this version's, in OUT/baseline.
        warm_up: Run each version on a few patients first, so that its kernels are compiled.
    """
    out.mkdir(parents=True)
    directories = {REPOSITORY: out} | ({baseline: out / "baseline"} if baseline else {})
    for checkout, directory in directories.items() if warm_up else ():
        stages = list_stages(directory / "warm-up/data/raw", preset, 3)
        for stage in [["synth", "--patients", WARM_UP_PATIENTS], *stages]:
            run_stage(checkout, directory / "warm-up", *stage)
    stage_seconds = []
    for stage in list_stages(input, preset, 14):
        usages = [run_stage(checkout, directory, *stage) for checkout, directory in directories.items()]
        stage_seconds.append([usage.seconds for usage in usages])
        print_row(
            str(stage[0]), stage_seconds[-1], f"; {' against '.join(f'{use.gigabytes:.1f} GB' for use in usages)}"
        )
    print_row("Total", list(map(sum, zip(*stage_seconds, strict=True))))
    print_row("Mean epoch, with validation", list(map(read_mean_epoch_seconds, directories.values())))


if __name__ == "__main__":
    tyro.cli(main)
