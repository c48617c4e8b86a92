"""Custom hospital schemas, read through a TOML mapping."""

import re
import tomllib
from contextlib import suppress

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from efficare import InputError
from efficare.adapters import formats
from efficare.adapters.config import BuildConfig
from efficare.adapters.mapping import schema
from spark_jobs import pipeline
from tests.support.commands import (
    get_error_message,
    read_events_table,
    read_fingerprint,
    read_json,
    read_output,
    read_stays_table,
    run_command,
)
from tests.support.exports import ITEMS, START, get_time, make_export, write_csvs

STAYS = """
[stays]
table = "Encounters"
stay_id = "ICU No"
patient_id = "mrn"
admitted_at = "came"
discharged_at = "went"
died_at = { column = "went", where = { fate = "deceased" } }
died_in_hospital = { column = "fate", values = { Deceased = true }, otherwise = false }
lookup.people = "mrn"
age = "people.years"
sex = { column = "people.sex_code", values = { 1 = "M", 2 = "F" } }
where = { kind = ["icu", "ccu"] }
"""
MAPPING = f"""{STAYS}
[events.monitor]
stay_id = "icu_no"
time = {{ minutes = "since" }}
columns = ["hr", "rhythm"]
items.hr = {{ name = "Heart Rate", item = 220045, unit = "bpm" }}
items.rhythm = {{ name = "Rhythm", item = 220048 }}

[events.results]
table = "lab/results"
patient_id = "mrn"
source = "lab"
time = "drawn"
lookup."lab/tests" = {{ key = "code", by = "test" }}
item = "test"
name = "tests.title"
unit = "tests.unit"
value.first = ["number", "words"]
unless = {{ status = "cancelled" }}

[diagnoses]
stay_id = "icu_no"
code = "code"
icd_version = {{ constant = 9 }}
"""


def make_hospital_tables():
    """Return the cohort of `make_export` in a custom hospital schema."""
    tables = make_export()
    stays = tables["stays"].rename(columns={"stay_id": "icu_no", "patient_id": "mrn"})
    encounters = stays[["icu_no", "mrn"]].assign(came=START, went=stays.discharged_at, kind="ICU")
    encounters["fate"] = stays.died_in_hospital.map({1: "Deceased", 0: "Home"})
    events = tables["events"].rename(columns={"stay_id": "icu_no"}).merge(stays)
    monitor = events.pivot(index=["icu_no", "time"], columns="name", values="value").reset_index()
    monitor = monitor.assign(since=(monitor.time - START) // pd.Timedelta(minutes=1), hr=monitor["Heart Rate"])
    results = events.query("source == 'lab'").rename(columns={"time": "drawn", "item": "test", "value": "number"})
    results = results[["mrn", "drawn", "test", "number"]].assign(words="", status="final")
    return {
        "encounters": pd.concat([encounters, encounters[:1].assign(icu_no=900, kind="ward")]),
        "people": stays[["mrn"]].assign(years=stays.age, sex_code=stays.sex.map({"M": 1.0, "F": 2.0})),
        "monitor": monitor[["icu_no", "since", "hr", "Rhythm"]],
        "lab/results": pd.concat([results, results[:2].assign(status="Cancelled", number="6.5")]),
        "lab/tests": pd.DataFrame(
            [{"code": code, "title": name, "unit": unit} for code, (_, name, unit) in ITEMS.items()]
        ),
        "diagnoses": tables["diagnoses"].rename(columns={"stay_id": "icu_no"}),
    }


def write_mapped_export(directory, mapping=MAPPING, tables=None, **options):
    write_csvs(directory, tables or make_hospital_tables(), **options)
    (directory / "mapping.toml").write_text(mapping)
    return directory, "--mapping", directory / "mapping.toml"


@pytest.fixture(scope="module")
def generic_dataset(build, tmp_path_factory):
    return build(write_csvs(tmp_path_factory.mktemp("generic"), make_export()))


def test_mapped_tables_match_generic_dataset(build, generic_dataset, tmp_path):
    dataset = build(*write_mapped_export(tmp_path))
    assert read_fingerprint(dataset) == read_fingerprint(generic_dataset)
    manifest = read_json(dataset / "manifest.json")
    assert manifest["cohort"] == {"all rows": 9, "that pass the mapping's filter": 8}
    assert {name: (table["kept"], table["dropped"]) for name, table in manifest["ledger"].items()} == {
        "monitor.csv (values)": (48, {}),
        "results.csv": (24, {"left_out_by_a_filter": 2}),
    }


def test_mapped_spreadsheet_csv_and_parquet_match_generic_dataset(build, generic_dataset, tmp_path):
    tables = make_hospital_tables()
    tables["lab/results"]["number"] = tables["lab/results"].number.str.replace(".", ",")
    tables["encounters"]["kind"] += "\0"
    tables["monitor"]["since"] = tables["monitor"].since.map("{},0".format)
    assert read_fingerprint(
        build(*write_mapped_export(tmp_path / "a", tables=tables, sep=";", date_format="%d.%m.%Y %H:%M"))
    ) == read_fingerprint(generic_dataset)
    arguments = write_mapped_export(tmp_path / "b")
    (tmp_path / "b/monitor.csv").unlink()
    monitor = make_hospital_tables()["monitor"]
    monitor.assign(since=pd.to_timedelta(monitor.since, "min")).to_parquet(tmp_path / "b/monitor.parquet")
    assert read_fingerprint(build(*arguments)) == read_fingerprint(generic_dataset)


def build_section_events(build, directory, section, rows, *flags, preamble=""):
    mapping = f'{preamble}\n{STAYS}\n[events.rows]\nstay_id = "icu_no"\n{section}'
    dataset = build(
        *write_mapped_export(
            directory, mapping, make_hospital_tables() | {"rows": pd.DataFrame(rows).assign(icu_no=101)}
        ),
        *flags,
    )
    return read_events_table(dataset), read_json(dataset / "manifest.json")["ledger"]


@pytest.mark.parametrize("event_time", ["available", "chart"])
def test_interval_summary_is_available_at_interval_end(build, tmp_path, event_time):
    rows = {"start": [0, 3, 4, 53.5], "mean": [70, 80, None, 90], "low": [-1, 60, None, None]}
    section = 'time = { hours = "start" }\ninterval_hours = 1\ncolumns = ["mean", "low"]\nmissing = [-1]'
    events, row_counts = build_section_events(build, tmp_path, section, rows, "--event-time", event_time)
    assert events[["available", "name", "value"]].values.tolist() == [
        [3600, "mean", 70],
        [14400, "low", 60],
        [14400, "mean", 80],
    ]
    assert row_counts["rows.csv (values)"]["dropped"] == {
        "charted_outside_the_stay": 1,
        "marked_as_unknown": 1,
        "no_value": 1,
    }


def test_lookback_events_are_available_at_admission_or_store_time(build, tmp_path):
    rows = {"at": [-30, -20, -20, -9000], "entered": [-30, -19, 5, -9000], "kind": ["chart"] * 3 + ["History"]}
    section = """time = { hours = "at" }
        available_at = { hours = "entered" }
        source = { column = "kind" }
        name = { constant = "Finding" }"""
    preamble = 'lookback_hours = 24\nlookback_without_limit = ["history"]'
    events, _ = build_section_events(build, tmp_path, section, rows, preamble=preamble)
    assert (events[["available", "charted"]] // 3600).values.tolist() == [[0, -9000], [0, -20], [5, -20]]
    events, _ = build_section_events(build, tmp_path, section, rows, "--lookback-hours", 0, preamble=preamble)
    assert events.source.tolist() == ["history"]


def test_item_rules_rename_convert_and_merge_items(build, tmp_path):
    rows = {
        "name": ["TEMP", "temp", "Temp", "Temp", "Mass", "BP"],
        "unit": ["°F", "°C", "°F", "°F", "lb", "kPa"],
        "value": ["98.6", "38", "refused", "-999", "100", "16/10"],
        "at": range(6),
    }
    section = """time = { hours = "at" }
        name = "name"
        unit = "unit"
        value = "value"
        items.temp = [
          { from_unit = "°F", name = "Temperature", unit = "C", factor = 0.555555555556, shift = -17.7777777778 },
          { name = "Temperature", unit = "C" },
        ]
        items.mass = { role = "weight" }
        items.bp = { unit = "mmHg", factor = 7.5 }"""
    events, _ = build_section_events(build, tmp_path, section, rows, "--missing-codes", -999)
    assert events.assign(value=events.value.astype(object).fillna(events.text_value))[
        ["name", "unit", "value"]
    ].values.tolist() == [
        ["Temperature", "C", 37],
        ["Temperature", "C", 38],
        ["Temperature", "C", "refused"],
        ["Mass", "lb", 100],
        ["BP (first)", "mmHg", 120],
        ["BP (second)", "mmHg", 75],
    ]
    assert "-999 is far from" in get_error_message("build", "--input", tmp_path, "--mapping", tmp_path / "mapping.toml")


def test_corrections_are_scoped_to_their_table(build, tmp_path):
    rows = pd.DataFrame(
        {"id": [1, 1, 2, 2], "entered": [1, 1.5, 1, 1.5], "value": [7, 8, 5, None], "state": ["", "", "", "Deleted"]}
    )
    section = """stay_id = "icu_no"
        time = { hours = 1.25 }
        available_at = { hours = "entered" }
        name = { constant = "Score" }
        value = "value"
        event_id = "id"
        retracted = { state = "deleted" }"""
    monitor_section = '[events.monitor]\nstay_id = "icu_no"\ntime = { minutes = "since" }\ncolumns = "hr"'
    mapping = f"{STAYS}\n[events.first]\n{section}\n[events.second]\n{section}\n{monitor_section}"
    tables = {"first": rows.assign(icu_no=101), "second": rows[:1].assign(icu_no=101, value=3)}
    events = read_events_table(build(*write_mapped_export(tmp_path, mapping, make_hospital_tables() | tables)))
    assert sorted(events.query("name == 'Score'").value) == [3, 8]


def test_stay_input_columns_are_available_at_admission(build, tmp_path):
    tables = make_hospital_tables()
    tables["people"] = tables["people"][:-1]
    dataset = build(*write_mapped_export(tmp_path, STAYS + 'site = "kind"\ninputs = ["kind", "people.years"]', tables))
    assert read_json(dataset / "manifest.json")["notes"]["stays_not_found_in_people"] == 1
    events = read_events_table(dataset).query("stay_id == 101")
    assert events[["available", "name"]].values.tolist() == [[0, "kind"], [0, "people.years"]]
    assert set(read_stays_table(dataset).site) == {"ICU"}


def test_adjacent_rows_merge_into_one_stay_with_last_outcome(build, tmp_path):
    transfers = [(30, 40, 1), (0, 10, 0), (20, 30, 0)]
    rows = pd.DataFrame(
        [
            {"visit": 7, "mrn": 1, "came": get_time(start_hour), "went": get_time(end_hour), "died": died}
            for start_hour, end_hour, died in transfers
        ]
    )
    mapping = """[stays]
        visit_id = "visit"
        patient_id = "mrn"
        admitted_at = "came"
        discharged_at = "went"
        died_in_hospital = "died"
        join_within_minutes = 5
        inputs = ["mrn"]"""
    dataset = build(*write_mapped_export(tmp_path, mapping, {"stays": rows}))
    assert read_stays_table(dataset)[["hours", "mortality"]].T.to_dict("list") == {"7_1": [10, 0], "7_2": [20, 1]}
    assert read_events_table(dataset).query("stay_id == '7_2'").available.tolist() == [0, 36_000]


def test_date_only_items_are_available_at_end_of_day(build, tmp_path):
    days = [pd.Timestamp(get_time(24)).normalize()] * 6
    events, _ = build_section_events(
        build, tmp_path, 'time = "day"\ncolumns = ["n"]', {"day": [f"{day}" for day in days], "n": 1}
    )
    assert set(events.available) == {39.5 * 3600}


INVALID_MAPPING_CASES = [
    ('"since"', '"sinse"', "events.monitor.time: monitor.csv has no column sinse; the nearest is since"),
    ('"people.years"', '"people.yeras"', "stays.age: people.csv has no column yeras; the nearest is years"),
    (
        'status = "c',
        'state = "c',
        "events.results.unless.state: results.csv has no column state; the nearest is status",
    ),
    ('"lab/results"', '"lab/reslts"', "has no table lab/reslts; the nearest is results"),
    ("admitted_at =", "admited_at =", "stays.admited_at: is not a valid key; the nearest is admitted_at"),
    ("{ minutes =", "{ minute =", "events.monitor.time.minute: is not a valid key; the nearest is minutes"),
    ("items.hr", "items.hrr", "events.monitor.items.hrr: is not among the columns; the nearest is hr"),
    ('time = "drawn"', "", "events.results: has no time"),
    ('time = "drawn"', 'time = { days = "drawn" }', "has offsets from admission, so needs stay_id"),
    ('patient_id = "mrn"\nsource', 'visit_id = "mrn"\nsource', "has visit_id, and stays has none"),
    ('admitted_at = "came"', "", "stays.discharged_at: is a timestamp, so stays needs admitted_at"),
    ('"people.years"', '"people.years"\ninputs = ["fate"]', "stays.inputs: fate is an outcome"),
    (', unit = "bpm"', ", factor = 2", "has factor or shift, so needs the new unit"),
    ('"Encounters"', "3", "stays.table: must be a string"),
    ("[stays]", "[stays]\npublished = true", "stays.published: is not a valid key"),
    ("[stays]", "lookback_hours = -1\n[stays]", "mapping.toml, lookback_hours: must be a number from 0 to 876,600"),
    ("[stays]", 'extends = "mimic"\n[stays]', "extends: must be eicu or clif"),
    ('["number", "words"]', '"number"', "events.results.value.first: must be a list"),
    ('"words"]', '{ colum = "words" }]', "events.results.value.first.colum: is not a valid key; the nearest is column"),
    ('unit = "bpm"', 'role = "pulse"', "events.monitor.items.hr.role: must be weight or height"),
    ('"people.years"', '"people.years"\ninputs = []', "stays.inputs: is empty; name a column"),
    (", otherwise = false", "", "encounters.csv, line 3: died_in_hospital is not a boolean"),
    ('{ key = "code", by = "test" }', '{ key = "code", by = "tests.code" }', "list that first"),
    ('lookup.people = "mrn"', 'lookup.people = { key = "sex_code", by = "mrn" }', "people.csv, line 4: duplicate"),
    ("[diagnoses]", "[diagnoses", "is not valid UTF-8 TOML"),
]


@pytest.mark.parametrize(("valid_text", "invalid_text", "message"), INVALID_MAPPING_CASES)
def test_invalid_mapping_is_rejected_before_spark_starts(tmp_path, monkeypatch, valid_text, invalid_text, message):
    monkeypatch.delattr(pipeline, "open_spark_runner")
    assert valid_text in MAPPING
    assert message in get_error_message(
        "build", "--input", *write_mapped_export(tmp_path, MAPPING.replace(valid_text, invalid_text, 1))
    )


def iter_key_paths(table, path=()):
    for key, value in table.items():
        yield (*path, key)
        if isinstance(value, dict):
            yield from iter_key_paths(value, (*path, key))


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    return write_mapped_export(tmp_path_factory.mktemp("raw"))[0]


@given(
    st.sampled_from(list(iter_key_paths(tomllib.loads(MAPPING)))),
    st.sampled_from(
        [None, "", "mrn", "..", 0, -1.5, True, [], [[]], ["mrn", 3], {}, {"first": []}, {"hours": 1}, {"constant": 1}]
    ),
)
def test_fuzzed_mapping_is_parsed_or_raises_input_error(raw, path, value):
    content = tomllib.loads(MAPPING)
    table = content
    for key in path[:-1]:
        table = table[key]
    table[path[-1]] = value
    if value is None:
        del table[path[-1]]
    with pytest.MonkeyPatch.context() as patch, suppress(InputError):
        patch.setattr(schema.tomllib, "loads", lambda _: content)
        source_data = formats.extract_source_data(BuildConfig(input=raw, mapping=raw / "mapping.toml"))
        for event_source in source_data.event_sources:
            events = event_source.to_events(next(event_source.chunks[0].iter_blocks()).read())
            assert len(events.status) == len(events.item) == len(events.value) == len(events.charted)


def test_inspect_prints_only_column_names_and_drafts_usable_mapping(build, generic_dataset, tmp_path, capsys):
    tables = make_export()
    tables["stays"]["surname"] = "Quixote"
    directory = write_csvs(tmp_path / "raw", tables)
    (directory / "events.csv").write_text("Export of Tuesday\n\n" + (directory / "events.csv").read_text())
    (directory / "headless.csv").write_text("Quixote,2024-03-14,7\nPanza,2024-03-15,8\n")
    (directory / "parts").mkdir()
    tables["events"].to_parquet(directory / "parts/patient-4711.parquet")
    mapping_path = tmp_path / "mapping.toml"
    run_command("inspect", directory, "--out", mapping_path)
    output = read_output(capsys)
    assert "events stay_id, time, source, item, name, unit, value" in output
    assert "headless It seems to have no header" in output
    assert not re.search(
        "Quixote|Panza|2024|4711|Sinus|Tuesday", output.replace(str(tmp_path), "") + mapping_path.read_text()
    )
    assert "has no [events.NAME]" in get_error_message("build", "--input", directory, "--mapping", mapping_path)

    section = re.search(r"(?s)# \[events.events\].*?\n\n", mapping_path.read_text())[0]
    edited = mapping_path.read_text().replace(section, section.replace("# ", ""))
    mapping_path.write_text(edited)
    dataset = build(directory, "--mapping", mapping_path, "--lab-delay-minutes", 0)
    columns = ["stay_id", "charted", "name", "unit", "value", "text_value"]
    pd.testing.assert_frame_equal(
        *(
            read_events_table(path)[columns].sort_values(columns, ignore_index=True)
            for path in (dataset, generic_dataset)
        )
    )
    assert read_stays_table(dataset).death_hour.equals(read_stays_table(generic_dataset).death_hour)
    run_command("inspect", directory, "--out", mapping_path)
    assert mapping_path.read_text() == edited
