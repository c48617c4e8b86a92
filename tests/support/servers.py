"""Starts real servers on the loopback interface for the duration of a benchmark or test."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tests.support.processes import build_environment

PARQUET_CONTENT_TYPE = "application/vnd.apache.parquet"


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition: Callable[[], Any], timeout: float = 120) -> Any:
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Condition not met within timeout={timeout} s"
        time.sleep(0.05)
    return result


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def start_process(
    *command: object, port: int | None = None, cwd: Path | None = None, user: str | None = None, **variables: str
) -> Iterator[Any]:
    """Yield the process once it listens on `port`, and kill it on exit. `process.read_log()` returns its output."""
    with tempfile.NamedTemporaryFile("w+") as log:
        options: dict = {"cwd": cwd, "env": build_environment(**variables), "user": user, "start_new_session": True}
        process: Any = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
        process.read_log = lambda: Path(log.name).read_text()
        try:
            if port:
                wait_until(lambda: is_listening(port) or process.poll() is not None)
                assert is_listening(port), process.read_log()
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def as_json(rows: list[dict]) -> bytes:
    return json.dumps({"dataframe_records": rows}).encode()


@contextmanager
def serve_champion(**variables: str) -> Iterator[tuple[Any, Callable[..., tuple[int, Any]]]]:
    """Yield the `mlflow models serve` process, and a function that posts a body and returns (status, response)."""
    port = find_free_port()

    def post(body: bytes, content_type: str = "application/json") -> tuple[int, Any]:
        url = f"http://127.0.0.1:{port}/invocations"
        request = urllib.request.Request(url, body, {"Content-Type": content_type})
        try:
            with urllib.request.urlopen(request, timeout=120) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    command = ["mlflow", "models", "serve", "-m", "models:/efficare@champion", "--env-manager", "local", "--port", port]
    with start_process(
        *command, port=port, cwd=None, user=None, MLFLOW_DISABLE_TELEMETRY="true", **variables
    ) as server:
        yield server, post
