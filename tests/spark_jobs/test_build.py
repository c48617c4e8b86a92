import gzip
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest

from efficare.io import table
from spark_jobs import layout
from tests.support.commands import (
    get_error_message,
    read_directory,
    read_events_table,
    read_json,
    read_stays_table,
    run_subprocess,
)
from tests.support.mimic import MimicBuilder


@pytest.mark.slow
def test_dataset_is_invariant_to_row_order_letter_case_and_sharding(
    spark, build, small_raw, small, tmp_path, monkeypatch
):
    for path in small_raw.glob("*.csv"):
        rows = pd.read_csv(path, dtype=str, keep_default_na=False).sample(frac=1, random_state=0).iloc[:, ::-1]
        rows.rename(columns=str.lower).assign(extra="x").to_csv(tmp_path / path.name.lower(), index=False)
    monkeypatch.setattr(layout, "INPUT_ROWS_PER_SHARD", 100_000)
    monkeypatch.setattr(table, "CHUNK_BYTES", 10 << 20)
    other_dataset = build(tmp_path)
    assert read_stays_table(other_dataset).file.nunique() > read_stays_table(small).file.nunique()
    pd.testing.assert_frame_equal(read_events_table(other_dataset), read_events_table(small))
    assert pq.read_table(other_dataset / "vocabulary.parquet") == pq.read_table(small / "vocabulary.parquet")
    assert (
        read_json(other_dataset / "manifest.json")["fingerprint"] == read_json(small / "manifest.json")["fingerprint"]
    )


@pytest.mark.parametrize("name", ["mimic-iii-demo-complete", "clif-demo", "exports/clean"])
def test_spark_and_serial_runner_write_identical_datasets(build, open_data, request, name):
    def read_tables(dataset):
        return {path.relative_to(dataset): pq.ParquetFile(path).read() for path in dataset.rglob("*.parquet")}

    expected = build(open_data / "data" / name)
    request.getfixturevalue("spark")
    actual = build(open_data / "data" / name)
    assert read_json(actual / "manifest.json") == read_json(expected / "manifest.json")
    expected_tables = read_tables(expected)
    actual_tables = read_tables(actual)
    assert actual_tables.keys() == expected_tables.keys()
    for path, actual_table in actual_tables.items():
        pd.testing.assert_frame_equal(actual_table.to_pandas(), expected_tables[path].to_pandas(), obj=str(path))


def test_stay_events_are_sorted_within_one_row_group(small):
    for (file, group), stays in read_stays_table(small).query("events > 0").groupby(["file", "row_group"]):
        events = pq.ParquetFile(small / file).read_row_group(group).to_pandas()
        assert events.groupby("stay").size().to_dict() == stays.set_index("stay").events.to_dict()
        assert events.set_index(["stay", "available"]).index.is_monotonic_increasing
    assert read_stays_table(small).groupby("patient_id").split.nunique().max() == 1


def test_corpus_contains_distinct_tokens_per_training_hour(small):
    sentences = pd.read_parquet(small / "corpus").tokens
    vocabulary = pd.read_parquet(small / "vocabulary.parquet")
    events = pd.read_parquet(small / "events")
    events = events.query("split == 'train'").merge(vocabulary.query("text == 0")[["item", "source"]])
    assert len(sentences) == events.groupby(["stay", "hour", "source"]).ngroups
    assert all(len(set(tokens)) == len(tokens) for tokens in sentences)
    assert all(len(set(vocabulary.source.values[tokens])) == 1 for tokens in sentences[:500])


def remove_table(raw):
    (raw / "LABEVENTS.csv").unlink()


def remove_column(raw):
    pd.read_csv(raw / "ICUSTAYS.csv").drop(columns="INTIME").to_csv(raw / "ICUSTAYS.csv", index=False)


def truncate_gzip(raw):
    header, row, *_ = (raw / "CHARTEVENTS.csv").read_bytes().splitlines(keepends=True)
    (raw / "CHARTEVENTS.csv.gz").write_bytes(gzip.compress(header + row * 20_000)[:-30])
    (raw / "CHARTEVENTS.csv").unlink()


def make_row_appender(make_last_row):
    def corrupt_input(raw):
        header, row, *_ = (raw / "CHARTEVENTS.csv").read_text().splitlines(keepends=True)
        (raw / "CHARTEVENTS.csv").write_text(header + row * 20_000 + make_last_row(row))

    return corrupt_input


def make_patients_minors(raw):
    (raw / "PATIENTS.csv").write_text((raw / "PATIENTS.csv").read_text().replace("2090", "2149"))


@pytest.mark.parametrize(
    ("corrupt_input", "expected"),
    [
        (remove_table, "has no table LABEVENTS"),
        (remove_column, "ICUSTAYS.csv has no column intime"),
        (truncate_gzip, "CHARTEVENTS.csv.gz is truncated"),
        (make_row_appender(lambda row: "1,SECRET\n"), "CHARTEVENTS.csv, line 20002: has 2 fields"),
        (make_row_appender(lambda row: row.replace(",80,", ',"SECRET,')), "line 20002: has a stray or unclosed quote"),
        (make_row_appender(lambda row: row.replace("2150-01-01", "SECRET")), "line 20002: charttime is not a time"),
        (make_patients_minors, "the cohort is empty"),
    ],
)
def test_invalid_input_reports_one_line_and_preserves_existing_dataset(spark, small, tmp_path, corrupt_input, expected):
    raw = MimicBuilder().add_stay(1).write(tmp_path / "raw")
    dataset = shutil.copytree(small, tmp_path / "built")
    before = read_directory(dataset)
    corrupt_input(raw)
    message = get_error_message("build", "--input", raw, "--dataset", dataset)
    assert expected in message
    assert "SECRET" not in message
    assert read_directory(dataset) == before


def test_directory_with_unrelated_files_is_not_overwritten(small_raw, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    assert "thesis.txt" in get_error_message("build", "--input", small_raw, "--dataset", tmp_path)
    assert "thesis.txt" in get_error_message("synth", "--out", tmp_path)
    assert (tmp_path / "thesis.txt").read_text() == "mine"


def test_missing_java_error_states_required_version(small_raw, tmp_path):
    output = run_subprocess(
        "efficare", "build", "--input", small_raw, cwd=tmp_path, fails=True, JAVA_HOME=str(tmp_path)
    )
    assert output.count("\n") == 1
    assert "needs Java 17" in output
