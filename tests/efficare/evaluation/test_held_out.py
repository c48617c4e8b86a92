"""Held-out metrics exclude training patients, and insufficient data is reported or rejected."""

import shutil

import numpy as np
import pandas as pd
import pytest

from efficare.artifacts.bundle import load_bundle
from tests.support.commands import (
    get_error_message,
    read_json,
    read_output,
    read_stays_table,
    run_command,
    run_evaluate,
)
from tests.support.exports import make_export, write_csvs
from tests.support.mimic import write_splits

UNKNOWN_COHORT_CAVEAT = "is unknown; pass --trained-on"


@pytest.fixture(scope="module")
def run_directory(train, small):
    return train(small)


@pytest.fixture(scope="module")
def held_out_stays(small, resplit):
    """Return the names of the test stays of `resplit` whose patients are not in the training split of `small`."""
    training_stays = read_stays_table(small).query("split == 'train'")
    test_stays = read_stays_table(resplit).query("split == 'test'")
    names = set(test_stays.name[~test_stays.patient_id.isin(training_stays.patient_id)])
    assert 0 < len(names) < len(test_stays)
    return names


def read_evaluated_stays(directory):
    return set(pd.read_csv(directory / "predictions/phenotyping.csv").stay)


def test_evaluate_excludes_training_patients(train, small, resplit, held_out_stays, tmp_path, capsys):
    run_directory = train(small, "--epochs", 1, register=True)
    version = next(word for word in read_output(capsys).split() if word.startswith("models:/"))
    for model in (run_directory / "model", version.rstrip(".,")):
        metrics = run_evaluate(model, resplit, tmp_path)
        assert read_evaluated_stays(tmp_path) == held_out_stays
        assert "training patients and are excluded" in " ".join(metrics["caveats"])


def test_comparison_excludes_training_patients_of_both_models(run_directory, train, resplit, held_out_stays, tmp_path):
    run_evaluate(train(resplit, "--epochs", 1) / "model", resplit, tmp_path, "--against", run_directory / "model")
    assert read_evaluated_stays(tmp_path) == held_out_stays


def test_report_excludes_training_patients(run_directory, resplit, tmp_path):
    run_command("report", "--model", run_directory / "model", "--dataset", resplit, "--out", tmp_path / "report.html")
    assert "training patients and are excluded" in (tmp_path / "report.html").read_text()


def test_model_outside_run_directory_reports_unknown_training_cohort(
    run_directory, small, resplit, held_out_stays, tmp_path
):
    moved = shutil.copytree(run_directory / "model", tmp_path / "moved/model")
    assert UNKNOWN_COHORT_CAVEAT in " ".join(run_evaluate(moved, resplit, tmp_path)["caveats"])
    run_command("report", "--model", moved, "--dataset", resplit, "--out", tmp_path / "report.html")
    assert UNKNOWN_COHORT_CAVEAT in (tmp_path / "report.html").read_text()
    run_evaluate(moved, resplit, tmp_path, "--trained-on", small)
    assert read_evaluated_stays(tmp_path) == held_out_stays


def test_unrelated_ids_flag_disables_exclusion(run_directory, resplit, held_out_stays, tmp_path):
    run_evaluate(run_directory / "model", resplit, tmp_path, "--unrelated-ids")
    assert read_evaluated_stays(tmp_path) > held_out_stays


@pytest.fixture(scope="module")
def build_with_splits(build, tmp_path_factory):
    """Return a function that builds a 120-stay export with the given splits. Patients with odd ids die."""
    directory = tmp_path_factory.mktemp("export")
    raw = write_csvs(directory / "raw", make_export(120))

    def build_with_splits(**patients):
        return build(raw, "--splits", write_splits(directory / "splits.csv", **patients))

    return build_with_splits


@pytest.mark.parametrize("validation", [range(42, 121, 2), [41]])
def test_insufficient_outcome_count_keeps_training_base_rates(build_with_splits, train, tmp_path, capsys, validation):
    dataset = build_with_splits(train=range(1, 41), val=validation)
    model = train(dataset) / "model"
    assert "keep the base rates of the training split" in read_output(capsys)
    assert set(load_bundle(model).calibration.slope) == {1}
    metrics = run_evaluate(model, dataset, tmp_path / "scores", "--split", "train")
    assert metrics["in-hospital-mortality"]["mean_risk"] == pytest.approx(0.5, abs=0.1)
    assert "keep the base rates of the training split" in " ".join(metrics["caveats"])
    assert "too few patients" in get_error_message(
        "calibrate", "--model", model, "--dataset", dataset, "--out", tmp_path / "new"
    )
    assert not (tmp_path / "new").exists()


def test_calibrate_excludes_training_patients(build_with_splits, train, tmp_path, capsys):
    model = train(build_with_splits(train=range(1, 41), val=range(41, 81))) / "model"
    command = ["calibrate", "--model", model, "--out", tmp_path / "local", "--dataset"]
    run_command(*command, build_with_splits(train=range(81, 121), val=range(21, 81)))
    assert "20 held-out patients share an id" in read_output(capsys)
    assert read_json(tmp_path / "local/model.json")["training"]["calibrated_on"]["stays"] == 40
    assert "every patient in the val split" in get_error_message(
        *command, build_with_splits(train=range(81, 121), val=range(1, 41))
    )


def test_out_of_vocabulary_dataset_is_rejected(run_directory, build, tmp_path):
    tables = make_export(20)
    tables["events"]["name"] = "Local " + tables["events"].name
    tables["events"]["item"] = np.nan
    dataset = build(write_csvs(tmp_path / "raw", tables))
    flags = ["--model", run_directory / "model", "--dataset", dataset, "--split", "all", "--unrelated-ids"]
    for command in ("evaluate", "report", "calibrate"):
        message = get_error_message(command, *flags, "--out", tmp_path / "out")
        assert "100.0% of the events in" in message and "are not in the vocabulary of" in message
        assert "Local Heart Rate" in message
        assert not (tmp_path / "out").exists()
