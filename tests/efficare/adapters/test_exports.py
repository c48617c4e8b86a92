"""Exports of twelve synthetic stays. Each directory differs from `clean` in one formatting convention."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from efficare import InputError, load_model
from tests.support.commands import (
    get_error_message,
    read_events_table,
    read_fingerprint,
    read_json,
    read_output,
    read_stays_table,
    run_predict,
)
from tests.support.processes import REPOSITORY

EXPORTS = REPOSITORY / "tests/data/exports"


@pytest.fixture(scope="module")
def clean_dataset(build):
    return build(EXPORTS / "clean")


@pytest.fixture(scope="module")
def clean_model(train, clean_dataset):
    return train(clean_dataset) / "model"


def read_export_tables(name):
    return [pd.read_csv(EXPORTS / name / f"{table}.csv", dtype=str) for table in ("stays", "events")]


@pytest.mark.parametrize(
    "case",
    [
        "limits",
        "null-marks",
        "placeholder-deaths",
        "code-lists",
        "clock-change --timezone Europe/Berlin",
        "sas-times",
        "partitioned",
        "decimal-columns",
        "zipped",
        "old-age",
        "short-years --date-order year-first",
    ],
)
def test_export_variant_builds_clean_dataset(build, clean_dataset, case):
    name, *flags = case.split()
    assert read_fingerprint(build(EXPORTS / name, *flags)) == read_fingerprint(clean_dataset)


@pytest.mark.parametrize("case", ["limits", "null-marks", "sas-times", "old-age", "clock-change"])
def test_in_memory_variant_predictions_match_clean_dataset(clean_dataset, clean_model, tmp_path, case):
    expected = run_predict(clean_model, clean_dataset, tmp_path / "rows.parquet")
    dialect = {"timezone": "Europe/Berlin"} if case == "clock-change" else {}
    actual = load_model(clean_model).predict(*read_export_tables(case), **dialect)
    actual = actual.astype({"stay_id": int}).set_index(["stay_id", "hour"]).sort_index()
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_placeholder_deaths_are_counted(build):
    dataset = build(EXPORTS / "placeholder-deaths")
    assert read_stays_table(dataset).mortality.sum() == 3
    assert read_json(dataset / "manifest.json")["notes"]["death_dates_that_no_stay_can_have"] == 9


def test_value_pair_is_split_into_two_numeric_items(build, clean_dataset):
    names = {"blood pressure (first)": "systolic", "blood pressure (second)": "diastolic"}
    events = read_events_table(build(EXPORTS / "pairs")).replace({"name": names})
    pd.testing.assert_frame_equal(events.sort_values(list(events), ignore_index=True), read_events_table(clean_dataset))


def test_date_only_item_is_available_at_end_of_day(build, clean_model, tmp_path, capsys):
    dataset = build(EXPORTS / "midnight-labs")
    assert "available at the end of their day" in read_output(capsys)
    labs = (
        read_events_table(dataset).query("source == 'lab'").merge(read_stays_table(dataset).admitted_at.reset_index())
    )
    available_at = labs.admitted_at + pd.to_timedelta(labs.available, "s")
    charted = labs.admitted_at + pd.to_timedelta(labs.charted, "s")
    assert len(labs)
    assert (available_at == charted.dt.normalize() + pd.Timedelta(days=1)).all()

    # The model was trained on labs with timestamps; these labs have only dates.
    expected = run_predict(clean_model, dataset, tmp_path / "rows.parquet")
    actual = load_model(clean_model).predict(*read_export_tables("midnight-labs"))
    np.testing.assert_allclose(actual[expected.columns], expected, rtol=1e-5)


def test_item_key_with_three_units_yields_three_items(build, clean_dataset):
    dataset = build(EXPORTS / "weight-units")
    items = pd.read_parquet(dataset / "items.parquet").query("name == 'weight'")
    assert sorted(items.unit) == ["kg", "lb", "oz"]
    weights = read_events_table(dataset).merge(items[["name", "unit", "role_factor"]])
    np.testing.assert_allclose(
        weights.value * weights.role_factor,
        read_events_table(clean_dataset).query("name == 'weight'").value,
        atol=0.001,
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("unknown-patients", ["stays.csv, line", "patient_id"]),
        ("missing-code", ["heart rate", "--missing-codes -999", "--true-values -999"]),
        ("short-years", ["--date-order year-first"]),
    ],
)
def test_ambiguous_export_is_rejected(tmp_path, name, expected):
    message = get_error_message("build", "--input", EXPORTS / name, "--dataset", tmp_path / "built")
    assert all(substring in message for substring in expected), message


def test_sentinel_flags_keep_or_drop_value(build, clean_model, tmp_path):
    unfiltered_events = read_events_table(build(EXPORTS / "missing-code", "--true-values", -999))
    (tmp_path / "settings.toml").write_text("missing_codes = [-999]")
    dataset = build(EXPORTS / "missing-code", "--config", tmp_path / "settings.toml")
    assert -999 in unfiltered_events.value.values
    pd.testing.assert_frame_equal(
        read_events_table(dataset), unfiltered_events.query("value != -999").reset_index(drop=True)
    )

    model = load_model(clean_model)
    with pytest.raises(InputError, match=r"heart rate.*missing_codes"):
        model.predict(*read_export_tables("missing-code"))
    expected = run_predict(clean_model, dataset, tmp_path / "rows.parquet")
    actual = model.predict(*read_export_tables("missing-code"), missing_codes=[-999])
    np.testing.assert_allclose(actual[expected.columns], expected, rtol=1e-5)


@pytest.mark.parametrize("suffix", ["bz2", "xz", "zst", "lz4"])
def test_compressed_events_build_clean_dataset(build, clean_dataset, tmp_path, suffix):
    raw = shutil.copytree(EXPORTS / "clean", tmp_path / "raw")
    if suffix == "xz":
        pd.read_csv(raw / "events.csv", dtype=str).to_csv(raw / "events.csv.xz", index=False)
    else:
        with pa.output_stream(raw / f"events.csv.{suffix}") as file:
            file.write((raw / "events.csv").read_bytes())
    (raw / "events.csv").unlink()
    assert read_fingerprint(build(raw)) == read_fingerprint(clean_dataset)


def test_model_stores_dataset_timezone(build, train, tmp_path):
    dataset = build(EXPORTS / "clock-change", "--timezone", "Europe/Berlin")
    path = train(dataset, "--epochs", 1) / "model"
    expected = run_predict(path, dataset, tmp_path / "rows.parquet")
    stays, events = read_export_tables("clock-change")
    actual = load_model(path).predict(stays, events).astype({"stay_id": int}).set_index(["stay_id", "hour"])
    np.testing.assert_allclose(actual.sort_index(), expected, rtol=1e-5)
    scorer = load_model(path).scorer()
    scorer.admit(stays[:1])
    assert scorer.score("2024-03-31 15:20").hour.tolist() == [47]  # two days after admission, minus the DST hour
