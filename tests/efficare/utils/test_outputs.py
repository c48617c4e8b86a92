"""Replacing an output neither loses data nor widens its permissions."""

import os
import shutil
import threading
import time

import pandas as pd
import pytest

from efficare import load_model
from efficare.artifacts.bundle import Bundle
from efficare.evaluation import results
from efficare.utils import outputs
from efficare.utils.outputs import get_permission_bits
from tests.support.commands import (
    get_error_message,
    read_directory,
    read_history,
    run_command,
    run_evaluate,
    run_predict,
)


@pytest.fixture(scope="module")
def run(train, small):
    return train(small)


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def test_retraining_archives_complete_previous_run(run, train, small, tmp_path):
    run_directory = shutil.copytree(run, tmp_path / "run")
    original_files = {
        path: content for path, content in read_directory(run_directory).items() if not path.name.startswith(".")
    }
    (run_directory / "notes.txt").write_text("user content")
    train(small, "--run", run_directory, "--seed", 1, "--epochs", 1)
    (archived_run,) = (run_directory / "earlier").iterdir()
    assert read_directory(archived_run) == original_files
    assert len(read_history(run_directory)) == 1
    assert (run_directory / "notes.txt").read_text() == "user content"


def test_interrupted_retraining_does_not_mix_runs(run, train, small, tmp_path, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    run_directory = shutil.copytree(run, tmp_path / "run")
    monkeypatch.setattr(Bundle, "save", raise_interrupt)
    with pytest.raises(SystemExit, match="130"):
        train(small, "--run", run_directory, "--seed", 1, "--epochs", 1, register=True)
    (archived_run,) = (run_directory / "earlier").iterdir()
    assert not (run_directory / "model").exists()
    assert read_directory(archived_run / "model") == read_directory(run / "model")
    assert read_history(archived_run) == read_history(run)


@pytest.mark.slow
def test_user_file_in_output_subdirectory_is_not_deleted(spark, run, small, small_raw, tmp_path):
    flags = ["--model", run / "model", "--dataset", small]
    explain_command = ["explain", *flags, "--pages", 1, "--out", tmp_path / "explanations"]
    run_command(*explain_command)
    build_command = ["build", "--input", small_raw, "--dataset", shutil.copytree(small, tmp_path / "built")]
    for command, file in (
        (explain_command, "explanations/pages/notes.html"),
        (build_command, "built/events/split=train/notes.txt"),
    ):
        (tmp_path / file).write_text("user content")
        assert file.partition("/")[2] in get_error_message(*command)
        assert (tmp_path / file).read_text() == "user content"


def test_failed_evaluation_preserves_previous_output(run, small, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    run_evaluate(run / "model", small, tmp_path)
    expected = read_directory(tmp_path)
    monkeypatch.setattr(results, "write_meds_predictions", raise_disk_full)
    assert "No space" in get_error_message(
        "evaluate", "--model", run / "model", "--dataset", small, "--out", tmp_path, "--split", "val"
    )
    assert read_directory(tmp_path) == expected


def test_swap_recovery_waits_for_writer_lock(tmp_path):
    path = tmp_path / "output"
    for role in ("old", "new"):
        outputs.get_sibling_path(path, role).mkdir()
        (outputs.get_sibling_path(path, role) / role).touch()
    with outputs.lock_path(path):
        reader = threading.Thread(target=outputs.recover_interrupted_swap, args=[path])
        reader.start()
        time.sleep(0.3)
        outputs.get_sibling_path(path, "new").rename(path)
    reader.join()
    assert [file.name for file in path.iterdir()] == ["new"]

    shutil.rmtree(path)
    outputs.recover_interrupted_swap(path)
    assert [file.name for file in path.iterdir()] == ["old"]


@pytest.mark.slow
def test_patient_data_is_private_and_replaced_outputs_keep_permissions(spark, small_raw, tmp_path):
    def run_all_commands():
        dataset = ["--dataset", tmp_path / "buckets"]
        model = ["--model", tmp_path / "run/model", *dataset]
        run_command("build", "--input", small_raw, *dataset)
        run_command("train", *dataset, "--run", tmp_path / "run", "--embeddings", "random", "--epochs", 1)
        run_command("predict", *model, "--out", tmp_path / "rows.parquet")
        run_command("evaluate", *model, "--out", tmp_path / "evaluation")
        run_command("explain", *model, "--out", tmp_path / "explanations", "--pages", 1)
        run_command("labels", *dataset, "--out", tmp_path / "labels")
        load_model(tmp_path / "run/model").scorer().save(tmp_path / "scorer.parquet")

    run_all_commands()
    private_patterns = [
        "buckets",
        "rows.parquet",
        "explanations",
        "scorer.parquet",
        "run/training-patients.parquet",
        "run/checkpoint*",
    ]
    private_patterns += [
        "evaluation/predictions/*",
        "evaluation/meds/*",
        "labels/*",
        "buckets/stays.parquet",
        "explanations/pages/*",
    ]
    for pattern in private_patterns:
        assert {get_permission_bits(path) & 0o007 for path in tmp_path.glob(pattern)} == {0}, pattern

    paths = [path for path in tmp_path.rglob("*") if not path.name.startswith(".")]
    for path in paths:
        path.chmod(0o700 if path.is_dir() else 0o600)
    run_all_commands()
    assert [path for path in paths if get_permission_bits(path) & 0o077] == []


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv", "rows.csv.gz"])
def test_predict_output_format_follows_file_extension(run, small, tmp_path, name):
    command = ["predict", "--model", run / "model", "--dataset", small, "--out"]
    run_command(*command, tmp_path / name)
    actual = (
        pd.read_csv(tmp_path / name, sep="\t" if "tsv" in name else ",").set_index(["stay_id", "hour"]).sort_index()
    )
    expected = run_predict(run / "model", small, tmp_path / "rows.parquet")
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_index_type=False)
    assert "use the suffix .parquet" in get_error_message(*command, tmp_path / "rows.xlsx")
