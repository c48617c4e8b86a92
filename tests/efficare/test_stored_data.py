"""Tests that every stored format version still loads, and that corrupt files raise an error or remain usable."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from efficare import load_model
from efficare.artifacts import tracking
from efficare.artifacts.bundle import load_bundle
from efficare.data.dataset import Dataset
from tests.support.commands import get_error_message, read_history, run_command, run_predict
from tests.support.dataset_export import export_dataset
from tests.support.exports import get_time
from trainer.checkpoint import Checkpoint

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "data/format-1"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "stored")


def read_predictions(directory):
    return pd.read_parquet(directory / "predictions.parquet").set_index(["stay_id", "hour"]).sort_index()


def test_format_1_model_reproduces_stored_predictions(preset, tmp_path):
    run_directory = FORMAT_1_DIRECTORY / preset
    expected = read_predictions(run_directory)
    actual = run_predict(run_directory / "model", FORMAT_1_DIRECTORY / "dataset", tmp_path / "rows.parquet")
    pd.testing.assert_frame_equal(actual.loc[expected.index], expected, rtol=1e-4)
    scorer = load_model(run_directory / "model").scorer(run_directory / "ward.parquet")
    scores = scorer.score(get_time(50)).set_index(["stay_id", "hour"])
    np.testing.assert_allclose(scores.loc[(101, 50), expected.columns], expected.loc[101, 50], rtol=1e-4)


def test_format_1_tables_get_missing_columns_on_load():
    dataset = Dataset(FORMAT_1_DIRECTORY / "dataset")
    bundle = load_bundle(FORMAT_1_DIRECTORY / "default/model")
    for column in (dataset.all_stays["site"], dataset.read_vocabulary().table["key"], bundle.vocabulary.table["key"]):
        assert (column.type, column.null_count) == (pa.string(), len(column))


def test_registered_format_1_model_loads_with_current_release(tmp_path):
    """Its loader module is `efficare.serving`, which resolves to the current release if that is already imported."""
    shutil.copytree(FORMAT_1_DIRECTORY / "default/model", tmp_path / "data/bundle")
    (tmp_path / "MLmodel").write_text(
        "flavors: {python_function: {data: data/bundle, loader_module: efficare.serving, python_version: 3.11.7}}"
    )
    stays, events = export_dataset(FORMAT_1_DIRECTORY / "dataset").values()
    rows = events.merge(stays[["stay_id", "admitted_at", "discharged_at", "age", "sex"]]).query("stay_id == 101")
    with tracking.connect_to_mlflow(None) as mlflow:
        actual = mlflow.pyfunc.load_model(str(tmp_path)).predict(rows).set_index(["stay_id", "hour"])
    expected = read_predictions(FORMAT_1_DIRECTORY / "default").loc[actual.index]
    np.testing.assert_allclose(actual[expected.columns], expected, rtol=1e-4)


def test_format_1_checkpoint_resumes_without_its_mlflow_run(stored):
    flags = ["--preset", "paper", "--embeddings", "random", "--epochs", 2, "--resume"]
    run_command("train", "--dataset", stored / "dataset", "--run", stored / "paper", *flags)
    assert [record["epoch"] for record in read_history(stored / "paper")] == [1, 2]


def test_format_1_default_checkpoint_recovers_feature_slots(stored):
    """The checkpoint is the paper preset's, with its weights replaced by those of the default model's bundle."""
    network = load_model(stored / "default/model").bundle.network
    weights = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
    checkpoint = Checkpoint.load(stored / "paper/checkpoint.safetensors")
    checkpoint.identity["preset"] = "default"
    checkpoint.tensors |= {name: weights.clone() for name in ("weights", "averaged", "best")}
    checkpoint.tensors |= {name: torch.ones_like(weights) for name in ("exp_avg", "exp_avg_sq")}
    checkpoint.save(stored / "default/checkpoint.safetensors")
    flags = ["--embeddings", "random", "--epochs", 2, "--resume"]
    run_command("train", "--dataset", stored / "dataset", "--run", stored / "default", *flags)
    assert len(read_history(stored / "default")) == 2
    assert load_model(stored / "default/model").bundle.network.config.slot_tokens == network.config.slot_tokens != ()


@pytest.mark.parametrize("file", ["dataset/manifest.json", "default/model/model.json"])
def test_newer_format_error_names_file_and_version(stored, file):
    (stored / file).write_text(json.dumps(json.loads((stored / file).read_text()) | {"format_version": 99}))
    message = get_error_message("predict", "--model", stored / "default/model", "--dataset", stored / "dataset")
    assert f"{file} has format version 99" in message


def try_predict(stored):
    """Return the predictions, or None if the command exits with an error message."""
    try:
        return run_predict(stored / "default/model", stored / "dataset", stored / "rows.parquet")
    except SystemExit as error:
        assert error.code.startswith("error: ")


def test_truncation_or_byte_flip_is_rejected_or_has_no_effect(stored):
    expected = try_predict(stored)
    rng = np.random.default_rng(0)
    rejected_count = 0
    for path in [
        *stored.glob("default/model/*"),
        *stored.glob("dataset/events/*/*"),
        *stored.glob("dataset/stays.*"),
        stored / "dataset/manifest.json",
    ]:
        original = path.read_bytes()
        for offset in rng.integers(len(original), size=6):
            for damaged in (
                original[:offset],
                original[:offset] + bytes([original[offset] ^ 0xFF]) + original[offset + 1 :],
            ):
                path.write_bytes(damaged)
                rejected_count += (actual := try_predict(stored)) is None
                assert actual is None or actual.equals(expected), (path, offset)
        path.write_bytes(original)
    assert rejected_count > 40


INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1
CORRUPT_VALUES = (INT32_MIN, -1, 0, INT32_MAX)
# By column, the values that must be rejected in the first row: stay 0, which has 54 hours and 9 events.
REJECTED_VALUES = {
    # Stays.from_table checks these ranges. hours=0 is less than the last sample hour.
    "hours": CORRUPT_VALUES,
    "first_sample_hour": (INT32_MIN, -1, 0),
    "last_decompensation_hour": (INT32_MAX,),
    "last_length_of_stay_hour": (INT32_MAX,),
    # encode_row_group checks each stay's event count. Both files have a `stay` column.
    "events": CORRUPT_VALUES,
    "stay": (INT32_MIN, -1, INT32_MAX),
}


@pytest.mark.parametrize("value", CORRUPT_VALUES)
def test_corrupt_numeric_cell_is_rejected_or_gives_valid_predictions(stored, value):
    """Other columns are unused by predict, are not indices, or are bounds-checked in the kernels (event `hour`)."""
    baseline = try_predict(stored)
    rejected_columns = set()
    for path in (stored / "dataset/stays.parquet", next(stored.glob("dataset/events/split=train/*"))):
        original = path.read_bytes()
        table = pq.ParquetFile(path).read()
        for index, field in enumerate(table.schema):
            if (pa.types.is_signed_integer(field.type) and field.type != pa.int8()) or pa.types.is_floating(field.type):
                column = pa.array([value, *table[index].to_pylist()[1:]], field.type)
                pq.write_table(table.set_column(index, field, column), path)
                actual = try_predict(stored)
                assert (actual is None) == (value in REJECTED_VALUES.get(field.name, ())), (path.name, field.name)
                if actual is None:
                    rejected_columns.add(field.name)
                    continue
                renamed_ids = {table[index][0].as_py(): value} if field.name == "stay_id" else {}
                assert list(actual.index) == sorted(baseline.rename(renamed_ids, level="stay_id").index), field.name
                assert np.isfinite(actual.to_numpy()).all(), field.name
                assert actual.drop(columns="remaining_hours").stack().between(0, 1).all(), field.name
        path.write_bytes(original)
    assert rejected_columns == {name for name, values in REJECTED_VALUES.items() if value in values}


def test_training_on_format_1_dataset_refits_bins_without_rare_values(train, stored):
    events = pd.read_parquet(stored / "dataset/events/split=train").merge(
        pd.read_parquet(stored / "dataset/stays.parquet"), on="stay"
    )

    def count_rare_quantiles(model):
        knots = pd.read_parquet(model / "vocabulary.parquet").explode("knots").dropna(subset="knots")
        values = events.astype({"value": "float32"}).groupby(["item", "value"]).patient_id.nunique()
        return values.reindex(list(zip(knots["item"], np.float32(knots.knots), strict=True))).between(1, 4).sum()

    assert count_rare_quantiles(stored / "default/model") > 0
    assert count_rare_quantiles(train(stored / "dataset") / "model") == 0


def test_format_1_scorer_state_migrates_local_time_to_elapsed_time():
    """The only stay was admitted at 20:00 on the day before DST starts, and has events at 22:10 and 04:10."""
    scorer = load_model(FORMAT_1_DIRECTORY / "default/model").scorer(
        FORMAT_1_DIRECTORY / "default/ward-in-berlin.parquet"
    )
    row = scorer.score("2024-03-31 05:00").iloc[0]
    assert (row.hour, row.hours_since_last_event) == (8, pytest.approx(50 / 60))


@pytest.mark.parametrize("version", [2, 3])
def test_later_formats_reproduce_predictions_and_resume_training(tmp_path, version):
    stored = shutil.copytree(FORMAT_1_DIRECTORY.with_name(f"format-{version}"), tmp_path / "stored")
    expected = read_predictions(stored)
    actual = run_predict(stored / "run/model", stored / "dataset", tmp_path / "rows.parquet")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4)
    scorer = load_model(stored / "run/model").scorer(stored / "ward.parquet")
    scores = scorer.score(get_time(50)).set_index(["stay_id", "hour"])
    np.testing.assert_allclose(scores[expected.columns], expected.loc[scores.index], rtol=1e-4)
    flags = ["--preset", "paper", "--embeddings", "random", "--tasks", "fast", "ward", "--epochs", 2, "--resume"]
    run_command("train", "--dataset", stored / "dataset", "--run", stored / "run", *flags)
    assert len(read_history(stored / "run")) == 2


@pytest.mark.parametrize(("model_version", "dataset_version"), [(2, 3), (3, 2)])
def test_vocabulary_covers_same_export_in_other_format_version(model_version, dataset_version):
    """Format 3 hashes normalized names, units and texts, and format 2 exact ones."""
    vocabulary = load_bundle(FORMAT_1_DIRECTORY.with_name(f"format-{model_version}") / "run/model").vocabulary
    dataset = Dataset(FORMAT_1_DIRECTORY.with_name(f"format-{dataset_version}") / "dataset")
    events = [vocabulary.encode(dataset.create_reader(vocabulary)(group)) for group in dataset.row_groups]
    tokens = np.concatenate([group.token for group in events])
    assert tokens.min() >= 0
    assert "Sinus; regular" in vocabulary.table["text_value"].take(tokens).to_pylist()
