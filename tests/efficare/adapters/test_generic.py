import re

import numpy as np
import pandas as pd
import pytest

from efficare import load_model
from tests.support.commands import (
    get_error_message,
    read_events_table,
    read_fingerprint,
    read_json,
    read_stays_table,
    run_command,
    run_predict,
)
from tests.support.exports import get_time, make_export, write_csvs
from tests.support.mimic import write_splits
from tests.support.online import assert_matches_batch


@pytest.fixture(scope="module")
def clean_dataset(build, tmp_path_factory):
    return build(write_csvs(tmp_path_factory.mktemp("clean"), make_export()))


def test_clean_export_has_all_four_tasks(clean_dataset):
    stay = read_stays_table(clean_dataset).loc[101]
    assert (stay.hours, stay.mortality, stay.death_hour, stay.age, stay.sex) == (54, 1, 54, 41, "M")
    assert [list(read_stays_table(clean_dataset).phenotypes[stay]) for stay in (101, 102)] == [[23], [8]]
    assert len(read_json(clean_dataset / "manifest.json")["tasks"]) == 4
    assert read_events_table(clean_dataset).query("stay_id == 104 and name == 'pH'").value.tolist() == [7.4] * 3


def write_german_spreadsheet(directory, tables):
    tables["events"]["value"] = tables["events"].value.str.replace(".", ",")
    tables["stays"]["died_in_hospital"] = tables["stays"].died_in_hospital.map({1: "Ja", 0: "Nein"})
    tables["events"]["name"] = tables["events"].name.str.replace(" ", "\xa0")
    tables["diagnoses"]["code"] = tables["diagnoses"].code.str.lstrip("0").str.replace(".", ",")
    for name, rows in tables.items():
        rows = rows.iloc[:, ::-1].rename(columns=lambda column_name: f" {column_name.replace('_', ' ').title()} ")
        text = rows.to_csv(sep=";", index=False, date_format="%d.%m.%Y %H:%M", lineterminator="\r\n")
        (directory / f"{name.upper()}.CSV").write_bytes(f"\ufeffExport;;\r\n\r\n{text};;;\r\n\r\n".encode())


def write_us_tsv(directory, tables):
    tables["stays"]["died_in_hospital"] = tables["stays"].died_in_hospital == 1
    write_csvs(directory, tables, sep="\t", date_format="%m/%d/%Y %I:%M %p")


def write_utc_offsets(directory, tables):
    tables["events"]["time"] += pd.Timedelta(hours=2)
    write_csvs(directory, tables, date_format="%Y-%m-%dT%H:%M:%SZ")
    write_csvs(directory, {"events": tables["events"]}, date_format="%Y-%m-%d %H:%M:%S+02:00")


def write_mixed_format_parts(directory, tables):
    events = tables.pop("events").astype({"stay_id": float})
    (directory / "events").mkdir()
    events[:30].to_parquet(directory / "events/one.parquet")
    events[30:].to_csv(directory / "events/two.csv.gz", index=False)
    for name, rows in tables.items():
        rows.to_parquet(directory / f"{name}.parquet")


def write_duplicate_event_ids(directory, tables):
    events = tables["events"].assign(event_id=lambda rows: rows.index)
    write_csvs(
        directory, tables | {"events": pd.concat([events[:9].assign(available_at=get_time(45)), events, events[-5:]])}
    )


@pytest.mark.parametrize(
    "write_export",
    [write_german_spreadsheet, write_us_tsv, write_utc_offsets, write_mixed_format_parts, write_duplicate_event_ids],
)
def test_export_variant_builds_clean_dataset(build, clean_dataset, tmp_path, write_export):
    write_export(tmp_path, make_export())
    assert read_fingerprint(build(tmp_path)) == read_fingerprint(clean_dataset)


def make_cell_writer(table, column, value):
    def write_export(directory, tables):
        tables[table] = tables[table].astype({column: object})
        tables[table].loc[1, column] = value
        write_csvs(directory, tables)

    return write_export


@pytest.mark.parametrize(
    ("write_export", "expected"),
    [
        (make_cell_writer("stays", "stay_id", 101), "stays.csv, line 3: duplicate stay_id"),
        (make_cell_writer("stays", "discharged_at", get_time(-1)), "line 3: discharged_at is before admitted_at"),
        (make_cell_writer("stays", "discharged_at", get_time(30_000)), "limit of 20,000 hours"),
        (make_cell_writer("stays", "died_at", get_time(3)), "died_in_hospital is false"),
        (make_cell_writer("stays", "died_in_hospital", "perhaps"), "is not a boolean"),
        (make_cell_writer("stays", "sex", "2"), "write F or M"),
        (make_cell_writer("events", "time", "2024-03-15"), "events.csv, line 3: time is a date without a time of day"),
        (make_cell_writer("events", "time", "2024-03-15T10:00:00Z"), "--timezone"),
        (make_cell_writer("events", "value", "x" * 200_000), "limit of 100,000 bytes"),
        (make_cell_writer("diagnoses", "icd_version", 11), "neither 9 nor 10"),
    ],
)
def test_invalid_cell_error_describes_problem(tmp_path, write_export, expected):
    write_export(tmp_path / "raw", make_export())
    assert expected in get_error_message("build", "--input", tmp_path / "raw", "--dataset", tmp_path / "built")


def test_ambiguous_dialect_error_suggests_flag(build, tmp_path):
    stays = "stay_id;patient_id;admitted_at\nA;a;03/04/2024 10:00\n"
    (tmp_path / "stays.csv").write_text(stays)
    (tmp_path / "events.csv").write_bytes("stay_id;time;name;value\nA;04/04/2024 10:00;Größe;1.234\n".encode("cp1252"))
    flags = []
    for flag, value in {"--encoding": "cp1252", "--date-order": "day-first", "--decimal": "comma"}.items():
        assert flag in get_error_message("build", "--input", tmp_path, "--dataset", tmp_path / "built", *flags)
        flags += [flag, value]
    assert read_events_table(build(tmp_path, *flags))[["stay_id", "hour", "name", "value"]].values.tolist() == [
        ["A", 23, "Größe", 1234]
    ]


def test_patient_in_two_splits_is_rejected(tmp_path):
    (tmp_path / "splits.csv").write_text("patient_id,split\n1,train\n2,val\n1,test\n")
    flags = ["--input", write_csvs(tmp_path, make_export()), "--splits", tmp_path / "splits.csv"]
    assert "line 4: the patient is in two splits" in get_error_message("build", *flags)


def test_unlabeled_tasks_are_omitted_and_open_stay_is_scored_without_labels(build, train, tmp_path, capsys):
    tables = make_export(20)
    tables["stays"] = (
        tables["stays"].drop(columns="died_at").assign(stay_id=lambda rows: "=" + rows.stay_id.astype(str))
    )
    tables["events"] = tables["events"].assign(stay_id=lambda rows: "=" + rows.stay_id.astype(str), source="monitor")
    tables["stays"].loc[1, "discharged_at"] = None
    tables["events"].loc[tables["events"].time == get_time(40), "time"] = get_time(50)
    del tables["diagnoses"]
    dataset = build(write_csvs(tmp_path / "raw", tables))
    output = capsys.readouterr().out
    assert "decompensation is omitted" in output
    assert "phenotyping is omitted" in output

    rows = run_predict(train(dataset) / "model", dataset, tmp_path / "rows.parquet")
    assert list(rows.columns) == ["mortality", "remaining_hours"]
    assert len(rows.loc["=102"]) == 50
    run_command("labels", "--dataset", dataset, "--out", tmp_path / "labels")
    for path in (tmp_path / "labels").iterdir():
        assert set(pd.read_csv(path).stay) == {f"'={stay}" for stay in range(101, 121) if stay != 102}


def test_lab_without_store_time_is_delayed_in_build_and_predict(build, train, clean_dataset, tmp_path):
    def get_delays_by_source(dataset):
        events = read_events_table(dataset)
        return ((events.available - events.charted) // 60).groupby(events.source).unique().map(sorted).to_dict()

    assert get_delays_by_source(clean_dataset) == {"chart": [0], "lab": [120]}
    tables = make_export()
    tables["events"]["available_at"] = (tables["events"].time + pd.Timedelta(minutes=7)).where(
        lambda time: time > get_time(30)
    )
    raw = write_csvs(tmp_path / "raw", tables)
    assert get_delays_by_source(build(raw, "--event-time", "chart")) == {"chart": [0], "lab": [0]}
    dataset = build(raw, "--lab-delay-minutes", 300)
    assert get_delays_by_source(dataset) == {"chart": [0, 7], "lab": [7, 300]}

    model = train(dataset) / "model"
    expected = run_predict(model, dataset, tmp_path / "rows.parquet")
    assert_matches_batch(load_model(model).predict(tables["stays"], tables["events"]), expected)


def test_summary_mortality_rate_includes_short_stays(build, tmp_path, capsys):
    tables = make_export()
    is_death = tables["stays"].died_in_hospital == 1
    tables["stays"].loc[is_death, ["discharged_at", "died_at"]] = get_time(20)
    splits = write_splits(tmp_path / "splits.csv", train=range(1, 9))
    build(write_csvs(tmp_path / "raw", tables), "--splits", splits)
    assert re.search(r"train +8 +\d+ +50.0%", capsys.readouterr().out)


def test_item_names_are_unicode_normalized(build, tmp_path):
    tables = make_export()
    tables["events"]["item"] = None
    tables["events"]["name"] = np.where(tables["events"].index % 2, "Fr\u00e9quence", "Fre\u0301quence")
    assert set(read_events_table(build(write_csvs(tmp_path, tables))).name) == {"Fr\u00e9quence"}
