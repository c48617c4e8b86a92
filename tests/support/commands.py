"""Runs CLI commands in this process or in a subprocess, and reads their outputs."""

import json
import subprocess

import pandas as pd
import pytest

from efficare.cli import main
from tests.support.processes import build_environment


def run_command(*arguments):
    main([str(argument) for argument in arguments])


def get_error_message(*arguments):
    """Run a command that must fail, and return its one-line error message."""
    with pytest.raises(SystemExit) as exit_info:
        run_command(*arguments)
    message = exit_info.value.code
    assert message.startswith("error: ")
    assert "\n" not in message
    return message


def run_subprocess(*command, cwd=None, fails=False, timeout=240, **variables):
    command = [str(argument) for argument in command]
    result = subprocess.run(
        command, cwd=cwd, env=build_environment(**variables), capture_output=True, text=True, timeout=timeout
    )
    assert (result.returncode != 0) == fails, result.stdout + result.stderr
    # A slow stage logs its progress to stderr, which comes first so that the last line is the command's last output.
    return result.stderr + result.stdout


def build_import_blocker(names):
    """Return a script prefix that makes the modules in `names` unimportable."""
    return f"""
import importlib.machinery, sys
find = importlib.machinery.PathFinder.find_spec
importlib.machinery.PathFinder.find_spec = lambda name, *rest: None if name in {names} else find(name, *rest)
"""


def read_json(path):
    return json.loads(path.read_text())


def read_history(run):
    return [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]


def run_predict(model, dataset, output_path):
    run_command("predict", "--model", model, "--dataset", dataset, "--out", output_path)
    return pd.read_parquet(output_path).set_index(["stay_id", "hour"]).sort_index()


def run_evaluate(model, dataset, output_directory, *flags):
    run_command("evaluate", "--model", model, "--dataset", dataset, "--out", output_directory, *flags)
    return read_json(output_directory / "metrics.json")


def read_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_stays_table(dataset):
    return pd.read_parquet(dataset / "stays.parquet").set_index("stay_id").sort_index()


def read_events_table(dataset):
    """Return a dataset's events joined with their IDs and names, using only pandas."""
    events = pd.read_parquet(dataset / "events").drop(columns="split")
    events = events.merge(pd.read_parquet(dataset / "stays.parquet")[["stay", "stay_id"]])
    events = events.merge(pd.read_parquet(dataset / "items.parquet")[["item", "source", "name", "unit"]])
    events = events.merge(pd.read_parquet(dataset / "texts"), how="left")
    columns = ["stay_id", "available", "charted", "hour", "source", "name", "unit", "text_value", "value"]
    return events[columns].sort_values(columns, ignore_index=True)


def read_fingerprint(dataset):
    return read_json(dataset / "manifest.json")["fingerprint"]


def read_output(capsys):
    """Return stdout since the last call, with whitespace collapsed to undo line wrapping."""
    return " ".join(capsys.readouterr().out.split())
