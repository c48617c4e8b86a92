"""Measures the wall time and peak memory of a command and its child processes."""

import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

REPOSITORY = Path(__file__).parents[2]
PYTHON = sys.executable


class ResourceUsage(NamedTuple):
    seconds: float
    gigabytes: float
    """Peak total resident memory of the process tree. Shared pages count once per process."""
    largest_process_gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.1f} GB"


def build_environment(**variables: str) -> dict[str, str]:
    """Return os.environ with `variables` added and this interpreter's script directory first on PATH."""
    return os.environ | {"PATH": f"{Path(PYTHON).parent}{os.pathsep}{os.environ['PATH']}"} | variables


def measure_command(*command: object, cwd: Path | None = None) -> ResourceUsage:
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        peak_total_bytes = 0
        peak_process_bytes = 0
        process = psutil.Popen(list(map(str, command)), cwd=cwd, env=build_environment(), stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                sizes = [member.memory_info().rss for member in (process, *process.children(recursive=True))]
                peak_total_bytes = max(peak_total_bytes, sum(sizes))
                peak_process_bytes = max(peak_process_bytes, *sizes)
            with suppress(psutil.TimeoutExpired):
                process.wait(0.3)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
        return ResourceUsage(time.perf_counter() - started, peak_total_bytes / 1e9, peak_process_bytes / 1e9)
