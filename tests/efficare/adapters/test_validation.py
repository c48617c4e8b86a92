"""Data quality problems of real exports: each yields the clean dataset or an error that names the failed check."""

import numpy as np
import pandas as pd
import pytest

from efficare import InputError, load_model
from efficare.adapters.config import BuildConfig
from efficare.adapters.formats import extract_source_data
from tests.support.commands import (
    get_error_message,
    read_events_table,
    read_fingerprint,
    read_json,
    read_output,
    read_stays_table,
    run_predict,
)
from tests.support.exports import START, get_time, make_export, write_csvs
from tests.support.online import HOUR, assert_matches_batch

DAY = 24 * HOUR
STAY_COUNT = 12
MAPPING = """
[stays]
stay_id = "stay_id"
patient_id = "patient_id"
admitted_at = "admitted_at"
discharged_at = "discharged_at"
died_at = "died_at"
{stays}

[events.events]
stay_id = "stay_id"
time = "time"
value = "value"
unit = "unit"
{events}
"""


def make_tables():
    """Return an export without item keys, so that items are identified by name."""
    tables = make_export(STAY_COUNT)
    extra = [("chart", "FiO2", "%", "40"), ("lab", "CRP", "mg/dL", "0.3"), ("lab", "Urea", "µmol/L", "1200.5")]
    rows = [
        {"stay_id": stay_id, "time": get_time(3), "source": source, "name": name, "unit": unit, "value": value}
        for stay_id in tables["stays"].stay_id
        for source, name, unit, value in extra
    ]
    tables["events"] = pd.concat([tables["events"].drop(columns="item"), pd.DataFrame(rows)], ignore_index=True)
    return tables


def write_mapped_export(directory, tables, stays="", events='name = "name"'):
    write_csvs(directory, tables)
    (directory / "mapping.toml").write_text(MAPPING.format(stays=stays, events=events))
    return directory, "--mapping", directory / "mapping.toml"


def run_adapter(directory, tables, **options):
    """Run only the adapter, which needs no Spark."""
    return extract_source_data(BuildConfig(input=write_csvs(directory, tables), **options))


@pytest.fixture(scope="module")
def clean_dataset(build, tmp_path_factory):
    return build(write_csvs(tmp_path_factory.mktemp("clean"), make_tables()))


@pytest.fixture(scope="module")
def clean_model(train, clean_dataset):
    return train(clean_dataset, "--min-count", 1) / "model"


def make_variant_events():
    """Return events with duplicate rows, and with alternative formatting in stays whose stay_id is odd."""
    events = make_tables()["events"]
    is_odd = events.stay_id % 2 == 1
    replacements = {
        "name": {"Heart Rate": "HEART  RATE", "Rhythm": "rhythm", "FiO2": "FiO₂"},
        "unit": {"bpm": "BPM", "mg/dL": "mg / dl", "µmol/L": "μmol/l"},
        "value": {"Sinus; regular": "SINUS;  Regular", "40": "40%", "0.3": "Less than 0.3", "1200.5": "1,200.5 µmol/L"},
    }
    events[is_odd] = events[is_odd].replace(replacements)
    return pd.concat([events, events[::3]])


def test_variant_formats_and_duplicates_yield_clean_events(build, clean_dataset, tmp_path):
    dataset = build(write_csvs(tmp_path, make_tables() | {"events": make_variant_events()}))
    actual, expected = (pd.read_parquet(path / "events") for path in (dataset, clean_dataset))
    pd.testing.assert_frame_equal(actual, expected)
    row_counts = read_json(dataset / "manifest.json")["ledger"]["events.csv"]
    assert row_counts["dropped"] == {"repeats_another_row": len(expected) // 3}


def test_variant_formats_and_duplicates_yield_clean_online_predictions(clean_dataset, clean_model, tmp_path):
    expected = run_predict(clean_model, clean_dataset, tmp_path / "rows.parquet")
    model = load_model(clean_model)
    stays, events = make_tables()["stays"], make_variant_events()
    assert_matches_batch(model.predict(stays, events), expected)
    scorer = model.scorer()
    scorer.admit(stays)
    for hour in (20, 45):  # all rows are sent again
        scorer.add(events)
        assert_matches_batch(scorer.score(get_time(hour)), expected)


def test_identical_rows_with_different_event_ids_are_retained(build, tmp_path):
    tables = make_tables()
    events = pd.concat([tables["events"]] * 2).assign(event_id=lambda rows: range(len(rows)))
    assert len(read_events_table(build(write_csvs(tmp_path, tables | {"events": events})))) == len(events)


def test_number_is_extracted_only_when_suffix_matches_unit(build, tmp_path):
    cases = {
        ("1,5 mg", "mg"): 1.5,
        ("1.200 mg", "mg"): 1200,
        ("GREATER THAN 90", ""): 90,
        ("21 %", ""): 21,
        ("5 g", "mg"): "5 g",
        ("<50%", ""): "<50%",
        ("2 assistants", ""): "2 assistants",
    }
    events = pd.DataFrame(list(cases), columns=["value", "unit"]).assign(stay_id=101, name="Dose")
    tables = {
        "stays": make_export(1)["stays"],
        "events": events.assign(time=[get_time(hour) for hour in range(len(cases))]),
    }
    actual = read_events_table(build(write_csvs(tmp_path, tables, sep=";"), "--decimal", "comma"))
    assert actual.value.astype(object).fillna(actual.text_value).tolist() == list(cases.values())


def test_workbooks_build_clean_dataset(build, clean_dataset, tmp_path):
    for name, rows in make_tables().items():
        if name == "events":
            rows["value"] = [float(value) if value[0].isdigit() else value for value in rows.value]
        rows.to_excel(tmp_path / f"{name}.xlsx", index=False, startrow=2)
    assert read_fingerprint(build(tmp_path)) == read_fingerprint(clean_dataset)
    with pd.ExcelWriter(tmp_path / "events.xlsx", mode="a") as writer:
        make_tables()["events"].to_excel(writer, sheet_name="continued")
    assert "2 sheets with data" in get_error_message("build", "--input", tmp_path)
    (tmp_path / "events.xlsx").write_bytes(b"PK not a workbook")
    assert "cannot be read as a workbook" in get_error_message("build", "--input", tmp_path)


@pytest.mark.parametrize("time_format", ["%Y-%m-%d 24:00", "%d%b%Y:24:00:00"])
def test_hour_24_parses_as_end_of_day(build, tmp_path, time_format):
    stays = make_export(8)["stays"]
    events = stays[["stay_id"]].assign(time=START.strftime(time_format), name="Fluid balance", value=400)
    assert set(read_events_table(build(write_csvs(tmp_path, {"stays": stays, "events": events}))).available) == {
        15.5 * 3600
    }


def test_na_string_is_valid_lookup_key(build, tmp_path):
    tables = make_tables()
    tables["events"] = tables["events"].replace({"name": {"Urea": "NA"}})
    tables["catalog"] = pd.DataFrame({"name": tables["events"].name.unique()}).assign(
        label=lambda rows: rows.name.replace("NA", "Sodium")
    )
    export = write_mapped_export(tmp_path, tables, events='lookup.catalog = "name"\nname = "catalog.label"')
    assert (read_events_table(build(*export)).name == "Sodium").sum() == STAY_COUNT


LONG_IDS = np.random.default_rng(0).integers(2**62, 2**63, STAY_COUNT)
INVALID_STAY_CASES = [
    ("id-formats", {"patient_id": ["0071", "71", *range(10)]}),
    ("id-formats", {"patient_id": ["mrn7", "MRN7", *range(10)]}),
    ("rounded-ids", {"patient_id": LONG_IDS.astype(float)}),
    ("rounded-ids", {"patient_id": LONG_IDS.astype(float).astype(np.int64)}),
    ("rounded-ids", {"patient_id": LONG_IDS // 10_000 * 10_000}),
    ("age-units", {"age": np.arange(STAY_COUNT) + 600}),
    ("sex-values", {"sex": ["H", "M"] * 6}),
    ("late-deaths", {"died_in_hospital": None, "died_at": [get_time(54), get_time(9000), *[None] * 10]}),
    ("overlapping-stays", {"patient_id": [1, 1, *range(2, 12)]}),
    ("twelve-hour-clock", {"admitted_at": [get_time(hour - 31) for hour in range(STAY_COUNT)]}),
]


@pytest.mark.parametrize(("check", "columns"), INVALID_STAY_CASES)
def test_invalid_stays_fail_check_unless_accepted(tmp_path, check, columns):
    tables = make_tables()
    tables["stays"] = tables["stays"].assign(**columns)
    with pytest.raises(InputError, match=f"^the check {check} failed: .* or pass --accept {check}$"):
        run_adapter(tmp_path, tables)
    assert list(run_adapter(tmp_path, tables, accept=(check,)).accepted_checks) == [check]


@pytest.mark.parametrize(
    "columns",
    [
        {"patient_id": LONG_IDS},
        {"age": [300, 300, *range(10)]},
        {"sex": ["Unknown", "other", "", "Not specified"] * 3},
        {"died_at": [get_time(54), get_time(9000), *[None] * 10]},
        {"patient_id": [1, 1, *range(2, 12)], "admitted_at": [START, get_time(53.5), *[START] * 10]},
    ],
)
def test_unusual_but_valid_stays_pass(tmp_path, columns):
    tables = make_tables()
    tables["stays"] = tables["stays"].assign(**columns)
    assert not run_adapter(tmp_path, tables).stays.excluded.any()


def test_death_after_hospital_discharge_is_not_in_hospital_mortality(tmp_path):
    tables = make_tables()
    tables["stays"] = tables["stays"].drop(columns="died_in_hospital")[:3]
    tables["stays"] = tables["stays"].assign(
        died_at=[get_time(100.2), get_time(9000), None], hospital_discharged_at=get_time(100.2)
    )
    assert run_adapter(tmp_path, tables).stays.mortality.tolist() == [1, 0, 0]


def test_two_digit_birth_year_is_rejected(tmp_path):
    tables = make_tables()
    tables["stays"]["born"] = "30-MAR-55"
    export = write_mapped_export(tmp_path, tables, stays='born_at = "born"')
    assert "birth-years failed: born_at is after admitted_at in 12 stays" in get_error_message(
        "build", "--input", *export
    )


def test_rare_overlapping_stays_are_dropped_and_counted(build, tmp_path):
    tables = make_export(60)
    tables["stays"].loc[0, "patient_id"] = 2
    dataset = build(write_csvs(tmp_path, tables))
    manifest = read_json(dataset / "manifest.json")
    assert read_stays_table(dataset).index.tolist() == list(range(102, 161))
    assert manifest["notes"]["stays_dropped_for_overlapping_another_of_their_patient"] == 1
    assert manifest["cohort"] == {"all stays": 60, "with a valid time span": 59}


def test_error_lists_all_failed_checks_and_manifest_records_accepted_checks(build, tmp_path, capsys):
    tables = make_tables()
    events = pd.DataFrame({"hour": np.arange(120) % 12 + 1, "stay_id": np.repeat(np.arange(101, 111), 12)})
    events = events.assign(time=pd.Timestamp("2024-03-15") + events.hour * HOUR, name="Body temp", unit="°C")
    events["value"] = np.where(events.stay_id < 104, 99.1, 37.2)
    events["stay_id"] = events.stay_id.astype(str).replace("110", "0110").mask(events.hour > 7, "")
    raw = write_csvs(tmp_path, tables | {"events": events})
    checks = ["id-formats", "empty-cells", "twelve-hour-clock", "mixed-scales"]
    message = get_error_message("build", "--input", raw)
    assert [check for check in checks if f"--accept {check}" in message] == checks
    assert "Body temp has 42 and 21 values on the Celsius and Fahrenheit scales" in message
    assert "--accept id-formats" not in get_error_message("build", "--input", raw, "--accept", "id-formats")
    manifest = read_json(build(raw, "--accept", *checks[:2], "--accept", *checks[2:]) / "manifest.json")
    assert list(manifest["accepted_checks"]) == checks
    assert "The check mixed-scales failed, and was accepted." in read_output(capsys)


def test_diagnosis_stay_ids_without_leading_zeros_are_rejected(tmp_path):
    tables = make_tables()
    tables["stays"]["stay_id"] = "00" + tables["stays"].stay_id.astype(str)
    with pytest.raises(InputError, match=r"id-formats failed: 12 values of stay_id \(.*diagnoses.csv, line 2\)"):
        run_adapter(tmp_path, tables)


def get_delays(dataset):
    events = read_events_table(dataset)
    return ((events.available - events.charted) // 60).groupby(events.name).max().to_dict()


def test_labs_without_source_are_identified_by_name_and_delayed(build, train, tmp_path, capsys):
    tables = make_tables()
    tables["events"] = tables["events"].drop(columns="source")
    dataset = build(write_csvs(tmp_path / "labs", tables))
    assert get_delays(dataset) == {"CRP": 120, "Urea": 120, "pH": 120, "FiO2": 0, "Heart Rate": 0, "Rhythm": 0}
    assert "are identified as labs by name: CRP; Urea; pH." in read_output(capsys)
    model = train(dataset, "--min-count", 1) / "model"
    expected = run_predict(model, dataset, tmp_path / "rows.parquet")
    assert_matches_batch(load_model(model).predict(tables["stays"], tables["events"]), expected)

    capsys.readouterr()
    build(write_csvs(tmp_path / "vitals", tables | {"events": tables["events"].query("name == 'Heart Rate'")}))
    assert "A lab without a store time" not in read_output(capsys)


def test_top_level_item_rule_applies_after_section_rename(build, tmp_path):
    section_rule = 'name = "name"\nitems.Urea = { name = "BUN", unit = "mmol/L", factor = 0.001 }\n[items]\n'
    rule = 'BUN = { from_unit = "mmol / l", unit = "mg/dL", factor = 2.8 }'
    dataset = build(*write_mapped_export(tmp_path, make_tables(), events=section_rule + rule))
    converted = read_events_table(dataset).query("name == 'BUN'")
    assert (set(converted.unit), converted.value.tolist()) == ({"mg/dL"}, [pytest.approx(3.3614)] * STAY_COUNT)
    export = write_mapped_export(tmp_path, make_tables(), events=section_rule + rule.replace("mmol / l", "mol"))
    assert "unmatched-rules failed: 1 item rules match no row (items.BUN, from_unit mol)" in get_error_message(
        "build", "--input", *export
    )


def test_single_patient_label_is_not_used_as_item_name(build, tmp_path):
    tables = make_export(STAY_COUNT)
    events = tables["events"].query("name == 'Heart Rate'")
    free_text = events.query("stay_id == 101").assign(name="CANARY, Mr", unit="")
    free_text = pd.concat([free_text.assign(time=get_time(hour), value=hour) for hour in range(2, 50)])
    tables["events"] = pd.concat(
        [
            free_text.assign(item=1),
            events.assign(item=1, name="", unit=""),
            free_text.assign(item=2),
            events.assign(item=2, unit=""),
        ]
    )
    assert set(read_events_table(build(write_csvs(tmp_path, tables))).name) == {"Item 1", "Heart Rate"}


@pytest.mark.parametrize(
    ("time_format", "utc_offset"),
    [
        ("%Y-%m-%d %H:%M", 0),
        ("%Y-%m-%dT%H:%MZ", -5),
        ("%Y-%m-%dT%H:%MZ", 5.5),
        ("%Y-%m-%d %H:%M", -6),
        ("%Y-%m-%dT%H:%M+09:00", 0),
    ],
)
def test_date_only_death_is_not_imputed_too_early(tmp_path, time_format, utc_offset):
    """Half of the patients die in the ICU, the rest at an unknown time on the second day after ICU discharge."""
    tables = make_tables()
    stays = tables["stays"].assign(died_in_hospital=1)
    stays["discharged_at"] += pd.Timedelta(minutes=7)
    died_in_icu = stays.index % 2 == 0
    death_date = (stays.discharged_at + ~died_in_icu * 2 * DAY).dt.floor("D")
    expected = stays.discharged_at.where(died_in_icu, death_date + DAY)
    stays["died_at"] = death_date
    for name in ("admitted_at", "discharged_at", "died_at"):
        stays[name] = (stays[name] - utc_offset * HOUR).dt.strftime(time_format)
    tables["events"]["time"] = tables["events"].time.dt.strftime(time_format)
    actual = run_adapter(tmp_path, tables | {"stays": stays}).stays
    np.testing.assert_allclose(actual.death_hour, (expected - START) / HOUR)


def test_deaths_at_varying_whole_hours_keep_timestamps(tmp_path):
    tables = make_export(40)
    died_at = tables["stays"].discharged_at.dt.ceil("h") + np.random.default_rng(0).integers(0, 200, 40) * HOUR
    died_at = died_at.mask(died_at.dt.hour == 0, died_at + HOUR)
    tables["stays"] = tables["stays"].assign(died_at=died_at, died_in_hospital=1)
    np.testing.assert_allclose(run_adapter(tmp_path, tables).stays.death_hour, (died_at - START) / HOUR)
