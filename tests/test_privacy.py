"""One patient has canaries in every field. No shareable output may contain them, or that patient's outcome."""

import sqlite3

import pandas as pd
import pytest

from tests.support.commands import read_json, run_command, run_evaluate
from tests.support.exports import get_time, make_export, write_csvs
from tests.support.mimic import write_splits

CANARY = "canary"
CANARY_NUMBER = "7345.25"
CANARY_ID = "90817263"
MORTALITY_TASK = "in-hospital-mortality"
PATIENT_COUNT = 121
FAST_FLAGS = ["--embeddings", "random", "--epochs", 1, "--min-count", 1]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Patient 1 is the only patient at a site, and has most of the rows of two item keys common to all patients."""
    tables = make_export(PATIENT_COUNT)
    stays, events = tables["stays"], tables["events"]
    for column in ("discharged_at", "died_at"):  # shorter stays keep the baselines' fits fast
        stays[column] -= pd.to_timedelta(stays.index // 8 * 48, "h")
    stays["site"] = [f"{CANARY} site", *"AABB" * 30]
    stays["ethnicity"] = [f"{CANARY} ethnicity", *["other"] * 120]
    common_events = stays[["stay_id"]].assign(time=get_time(2), source="drug", item=7, name="", value=1)
    variants = [
        {"item": 7, "source": "drug", "name": f"{CANARY} name", "value": CANARY_NUMBER},
        {"item": 220045, "name": f"{CANARY} rate", "unit": "bpm", "value": CANARY_NUMBER},
        {"item": 220048, "name": "Rhythm", "value": f"{CANARY} text"},
        {"name": f"Sodium {CANARY}", "unit": f"{CANARY} unit", "value": 1},
        {"name": "Note", "source": f"{CANARY} source", "value": 1},
    ]
    rows = [{"stay_id": 101, "time": get_time(minute / 60), **variant} for minute in range(500) for variant in variants]
    tables["events"] = pd.concat([events, common_events, pd.DataFrame(rows)])
    for table in tables.values():
        table["stay_id"] = table.stay_id.replace(101, int(CANARY_ID))
    stays["patient_id"] = stays.patient_id.replace(1, int(CANARY_ID))
    return write_csvs(tmp_path_factory.mktemp("canaries"), tables)


def read_as_text(path):
    if path.suffix == ".parquet":
        return repr(pd.read_parquet(path).to_dict("list"))
    if path.suffix == ".db":
        with sqlite3.connect(path) as connection:
            return "\n".join(connection.iterdump())
    return "" if path.suffix in (".safetensors", ".py", ".pyc", ".nbi", ".nbc") else path.read_text("utf-8")


def assert_no_canary(paths):
    files = [file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()]
    assert len(files) >= len(paths)
    for file in files:
        text = read_as_text(file).lower()
        assert not [canary for canary in (CANARY, CANARY_NUMBER, CANARY_ID) if canary in text], file


@pytest.mark.parametrize("split", ["train", "test"])
def test_bundle_report_metrics_and_registry_have_no_canary(
    build, input_directory, tmp_path_factory, monkeypatch, split
):
    monkeypatch.chdir(directory := tmp_path_factory.mktemp("shared"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    patients = {"train": [*range(2, 50)], "val": [*range(50, 70)], "test": [*range(70, PATIENT_COUNT + 1)]}
    patients[split].append(CANARY_ID)
    dataset = build(input_directory, "--splits", write_splits(directory / "splits.csv", **patients))
    # Both allowed items are functions of the stay index.
    run_command("train", "--dataset", dataset, *FAST_FLAGS, "--allow", "Heart Rate", "pH")
    for command in ("evaluate", "audit --stays 5 --out audit.json", "report --baselines", "match --out match.toml"):
        run_command(*command.split(), "--dataset", dataset)
    run_files = ["model", "history.jsonl", "evaluation/metrics.json", "report.html"]
    other_files = ["mlflow.db", "mlruns", "audit.json", "match.toml"]
    assert_no_canary([*(directory / "runs/latest" / name for name in run_files), *map(directory.joinpath, other_files)])
    assert_no_canary([dataset / "manifest.json"])


def test_crossval_suppresses_single_patient_fold(input_directory, tmp_path):
    flags = ["--by", "site", "--folds", 3, "--tasks", MORTALITY_TASK, "--baselines", "logistic", *FAST_FLAGS]
    run_command("crossval", "--input", input_directory, "--out", tmp_path, *flags)
    assert_no_canary([tmp_path / "metrics.json", tmp_path / "results.md"])
    result = read_json(tmp_path / "metrics.json")[MORTALITY_TASK]
    assert result["folds"]["3"] == {"model": None, "logistic": None}
    # With both other groups' means, subtraction from the total would give that patient's outcome and risk.
    for groups in ([result["folds"][fold]["model"] for fold in "12"], result["subgroups"]["site"]["groups"].values()):
        assert sorted(group["observed_rate"] is None for group in groups) == [False, True]
        assert all(group["auroc"]["value"] is not None for group in groups)


def list_numbers(value):
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        return [number for child in children for number in list_numbers(child)]
    return [value] if isinstance(value, float) else []


def test_single_patient_splits_have_no_statistics(build, train, input_directory, tmp_path):
    splits = write_splits(tmp_path / "splits.csv", train=range(3, PATIENT_COUNT + 1), val=[2], test=[CANARY_ID])
    dataset = build(input_directory, "--splits", splits)
    model = train(dataset, "--epochs", 1) / "model"
    result = run_evaluate(model, dataset, tmp_path, "--against", "logistic")
    tasks = [value for value in result.values() if isinstance(value, dict)]
    assert len(tasks) == 4
    assert list_numbers([tasks, result["shifts"]]) == []
    assert read_json(model / "model.json")["training"]["validation"] == {}
    assert list_numbers([read_json(dataset / "manifest.json")["splits"][name] for name in ("val", "test")]) == []
    run_command("report", "--model", model, "--dataset", dataset, "--out", tmp_path / "report.html")
    assert_no_canary([tmp_path / "report.html"])
