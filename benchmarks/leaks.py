"""`python -m benchmarks.leaks`: injects target leaks into a dataset export, and counts those that the audit detects."""

import json
import subprocess
import tempfile
from pathlib import Path

import tyro

from tests.support.planted_leaks import ACCEPTED_EXPORT_CHECKS, export_with_leaks
from tests.support.processes import build_environment, measure_command


def main(dataset: Path, seed: int = 0, true_values: tuple[float, ...] = ()) -> None:
    tables, leaks = export_with_leaks(dataset, seed)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for name, table in tables.items():
            table.to_parquet(directory / f"{name}.parquet", index=False)
        measure_command(
            "efficare",
            "build",
            "--input",
            directory,
            "--true-values",
            *true_values,
            "--accept",
            *ACCEPTED_EXPORT_CHECKS,
            cwd=directory,
        )
        subprocess.run(
            ["efficare", "audit", "--out", "audit.json"], cwd=directory, env=build_environment(), capture_output=True
        )
        findings = json.loads((directory / "audit.json").read_text())["findings"]
    failed = {finding["item"]: finding["evidence"] for finding in findings if finding["status"] == "unsettled"}
    for name in leaks:
        print(f"{name}: {failed.get(name, 'MISSED')}")
    print(f"Detected {len(failed.keys() & leaks)} of {len(leaks)}. Other failures: {sorted(failed.keys() - leaks)}")


if __name__ == "__main__":
    tyro.cli(main)
