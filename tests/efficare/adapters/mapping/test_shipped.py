"""Built-in mappings for eICU, CLIF and MIMIC treatments: event availability times and absence of leakage."""

import shutil

import numpy as np
import pandas as pd
import pytest

from efficare import load_model
from tests.support.commands import (
    read_events_table,
    read_fingerprint,
    read_json,
    read_output,
    read_stays_table,
    run_command,
    run_predict,
)
from tests.support.exports import write_csvs
from tests.support.mimic import ADMITTED, MimicBuilder
from tests.support.processes import REPOSITORY

PERIODIC_VITAL_COLUMNS = ["temperature", "saO2", "heartRate", "respiration", "cvp", "etCo2", "st1", "st2", "st3", "ICP"]
PERIODIC_VITAL_COLUMNS += [
    artery + value for artery in ("systemic", "pa") for value in ("Systolic", "Diastolic", "Mean")
]


def make_table(header, *rows, **constants):
    return pd.DataFrame(rows, columns=header.split()).assign(**constants)


def get_timeline(events):
    values = events.value.astype(object).fillna(events.text_value).fillna("")
    return [
        [minute, name, value] for minute, name, value in zip(events.available // 60, events.name, values, strict=True)
    ]


def test_synthetic_eicu_rows_yield_expected_stays_and_events(build, tmp_path, capsys):
    null_columns = dict.fromkeys(
        ["admissionheight", "unittype", "unitstaytype", "unitadmitsource", "hospitaladmitsource"]
    )
    stay = {"patientUnitStayID": 1}
    tables = {
        "patient": make_table(
            "patientunitstayid age unitdischargestatus hospitaldischargestatus hospitaldischargeoffset",
            (1, "> 89", "Expired", "Expired", 3030),
            (2, "50", "Alive", "Expired", 6000),
            (3, "", "Alive", "", 6000),
            (4, "50", "Alive", "Alive", 2000),
            **{"uniquepid": list("abcd"), "hospitalid": 73, "unitdischargeoffset": 3000, "gender": "Female"},
            **{"ethnicity": "", "admissionweight": 80, "dischargeweight": 70, **null_columns},
        ),
        "vitalPeriodic": make_table(
            "observationOffset", (-1500,), (5,), **stay, **dict.fromkeys(PERIODIC_VITAL_COLUMNS)
        ).assign(heartRate=90),
        "nurseCharting": make_table(
            "nursingChartOffset nursingChartEntryOffset nursingChartCellTypeValLabel nursingChartCellTypeValName",
            (10, 200, "Glasgow coma score", "Eyes"),
            (20, 15, "Heart Rate", "Heart Rate"),
            **{"nursingChartValue": 3, **stay},
        ),
        "lab": make_table(
            "labresultoffset labresultrevisedoffset labname labresult labresulttext labmeasurenamesystem",
            (-300, -240, "BUN", 31, "31", "mg/dL"),
            (30, 95, "troponin - I", None, "<0.02", "ng/mL"),
            (40, None, "pH", 7.3, "7.3", ""),
            (50, 50, "sodium", 140, "140", "mmol/L"),
            **stay,
        ),
        "medication": make_table(
            "drugorderoffset drugstartoffset drugordercancelled drugname drughiclseqno",
            (300, 250, "No", "", 182),
            (1, 310, "No", "", 182),
            (1, 320, "No", "DILTIAZEM", 182),
            (1, 330, "Yes", "HEPARIN", 2810),
            (1, 340, "No", "", 99),
            **{"dosage": "", "drugstopoffset": 2999, **stay},
        ),
        "pastHistory": make_table(
            "pasthistoryoffset pasthistoryenteredoffset pasthistorypath", (-90000, -80000, "Asthma"), **stay
        ),
        "microLab": make_table(
            "culturetakenoffset culturesite organism", (400, "Blood", "E. coli"), (400, "Blood", "MRSA"), **stay
        ),
    }
    tables["patient"].loc[4] = tables["patient"].loc[3].to_dict() | {"patientunitstayid": 5, "unitdischargeoffset": -7}
    dataset = build(write_csvs(tmp_path, tables))
    assert read_json(dataset / "manifest.json")["notes"]["stays_dropped_for_a_negative_or_excessive_length"] == 1
    assert "Missing tables that were skipped: vitalAperiodic, nurseAssessment" in read_output(capsys)
    stays = read_stays_table(dataset)
    np.testing.assert_equal(
        stays[["age", "mortality", "death_hour"]].to_numpy(float),
        [[90, 1, 50], [50, 1, 100], [np.nan] * 3, [50, 0, np.inf]],
    )
    assert set(stays.site) == {"73"}
    assert get_timeline(read_events_table(dataset).query("stay_id == 1")) == [
        [0, "Asthma", ""],
        [0, "BUN", 31],
        [0, "Weight", 80],
        [5, "heartrate", 90],
        [20, "Heart Rate", 3],
        [95, "troponin - I", 0.02],
        [160, "pH", 7.3],
        [170, "sodium", 140],
        [200, "Glasgow coma score: Eyes", 3],
        [300, "DILTIAZEM", ""],
        [310, "DILTIAZEM", ""],
        [320, "DILTIAZEM", ""],
        [340, "Item 99", ""],
        [400, "Culture taken", "Blood"],
    ]


def copy_with_shuffled_columns(source, target, columns_by_table):
    """Copy `source` to `target` and shuffle the given columns. `*` selects all but the two leading id columns."""
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    rng = np.random.default_rng(0)
    for pattern, columns in columns_by_table.items():
        (path,) = target.glob(f"{pattern}.*")
        is_parquet = path.suffix == ".parquet"
        rows = pd.read_parquet(path) if is_parquet else pd.read_csv(path, dtype=str, keep_default_na=False)
        for column in rows.columns[2:] if columns == "*" else columns.split():
            rows[column] = rows[column].take(rng.permutation(len(rows))).set_axis(rows.index)
        (rows.to_parquet if is_parquet else rows.to_csv)(path, index=False)
    return target


def assert_same_predictions(model, dataset, other_dataset, directory, until_hour=np.inf):
    """Assert that predictions match before `until_hour`, and return whether any later prediction differs."""
    expected, actual = (run_predict(model, path, directory / "rows.parquet") for path in (dataset, other_dataset))
    assert expected.index.equals(actual.index)
    is_before_cutoff = expected.index.get_level_values("hour") < until_hour
    np.testing.assert_allclose(actual[is_before_cutoff], expected[is_before_cutoff], rtol=1e-5)
    return not np.allclose(actual, expected, rtol=1e-5)


EICU_RETROSPECTIVE_COLUMNS = {
    "patient": "apacheadmissiondx dischargeweight hospitaldischargeyear hospitaldischargetime24 unitdischargetime24 "
    "hospitaldischargeoffset hospitaldischargelocation hospitaldischargestatus unitdischargelocation "
    "unitdischargestatus",
    **dict.fromkeys(["treatment", "carePlanGeneral", "carePlanEOL", "carePlanCareProvider"], "activeupondischarge"),
    "carePlanInfectiousDisease": "activeupondischarge responsetotherapy",
    "carePlanGoal": "activeupondischarge cplgoalstatus",
    "diagnosis": "activeupondischarge diagnosispriority",
    "medication": "drugstopoffset",
    "respiratoryCare": "ventendoffset priorventendoffset",
    "microLab": "organism antibiotic sensitivitylevel",
    "apachePredVar": "diedinhospital dischargelocation var03hspxlos activetx",
    "apachePatientResult": "apachescore actualicumortality actualhospitalmortality actualiculos unabridgedhosplos",
}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_eicu_retrospective_columns_do_not_affect_predictions(build, train, open_data, tmp_path):
    demo = shutil.copytree(open_data / "data/eicu-demo", tmp_path / "demo", copy_function=shutil.copyfile)
    shutil.copyfile(open_data / "data/eicu-demo-extras/lab.csv.gz", demo / "lab.csv.gz")
    dataset = build(demo)
    stays = read_stays_table(dataset)
    assert (len(stays), stays.site.nunique(), stays.mortality.sum(), stays.mortality.isna().sum()) == (
        2520,
        186,
        212,
        28,
    )
    row_counts = read_json(dataset / "manifest.json")["ledger"]
    assert (row_counts["lab.csv.gz"]["rows"], row_counts["medication.csv.gz"]["dropped"]["left_out_by_a_filter"]) == (
        29_961,
        2636,
    )
    model = train(dataset, "--epochs", 1) / "model"
    shuffled = copy_with_shuffled_columns(demo, tmp_path / "a", EICU_RETROSPECTIVE_COLUMNS)
    assert not assert_same_predictions(model, dataset, build(shuffled), tmp_path)
    # The first-day APACHE summaries affect predictions, but only from hour 34.
    shuffled = copy_with_shuffled_columns(demo, tmp_path / "b", {"apacheApsVar": "*", "apachePredVar": "*"})
    assert assert_same_predictions(model, dataset, build(shuffled), tmp_path, until_hour=34)


def test_clif_demo_builds_without_leakage(build, train, open_data, tmp_path):
    demo = open_data / "data/clif-demo"
    dataset = build(demo)
    stays = read_stays_table(dataset)
    adt = pd.read_parquet(demo / "clif_adt.parquet").query("location_category == 'icu'")
    assert (
        len(stays)
        == len(
            adt.merge(
                adt, left_on=["hospitalization_id", "in_dttm"], right_on=["hospitalization_id", "out_dttm"], how="left"
            ).query("in_dttm_y != in_dttm_y")
        )
        == 145
    )
    assert stays.hours.sum() == pytest.approx((adt.out_dttm - adt.in_dttm).sum() / pd.Timedelta(hours=1))
    assert stays.phenotypes.notna().all()
    labs = pd.read_parquet(demo / "clif_labs.parquet").query(
        "hospitalization_id == '20044587' and lab_category == 'lactate'"
    )
    stay = stays.loc["20044587_1"]
    offset_seconds = labs[["lab_collect_dttm", "lab_result_dttm"]].apply(
        lambda time: (time.dt.tz_localize(None) - stay.admitted_at).dt.total_seconds()
    )
    lactate = read_events_table(dataset).query("stay_id == '20044587_1' and name == 'lactate'")
    assert (
        sorted(lactate.available) == sorted(offset_seconds.lab_result_dttm[offset_seconds.lab_collect_dttm >= 0]) != []
    )

    retrospective_columns = {
        "clif_hospitalization": "discharge_dttm discharge_name discharge_category",
        "clif_patient": "death_dttm",
        "clif_hospital_diagnosis": "diagnosis_code diagnosis_primary",
        "clif_patient_procedures": "procedure_code",
    }
    shuffled = build(copy_with_shuffled_columns(demo, tmp_path / "shuffled", retrospective_columns))
    assert read_fingerprint(shuffled) != read_fingerprint(dataset)
    assert not assert_same_predictions(train(dataset, "--epochs", 1) / "model", dataset, shuffled, tmp_path)
    run_command("inspect", demo, "--out", tmp_path / "copy.toml")
    assert read_fingerprint(build(demo, "--mapping", tmp_path / "copy.toml")) == read_fingerprint(dataset)


def test_clif_3_unknown_outcomes_renamed_table_optional_columns_and_death_dates(build, open_data, tmp_path):
    expected = build(open_data / "data/clif-3-demo")
    raw = shutil.copytree(open_data / "data/clif-3-demo", tmp_path / "raw", copy_function=shutil.copyfile)
    raw.chmod(0o700)
    (raw / "clif_crrt_therapy.parquet").rename(raw / "clif_renal_replacement_therapy.parquet")

    def update_table(name, function):
        function(pd.read_parquet(raw / f"clif_{name}.parquet")).to_parquet(raw / f"clif_{name}.parquet")

    categories = {"home": "still_admitted", "snf": "unlisted"}
    visits = pd.read_parquet(raw / "clif_hospitalization.parquet").set_index("hospitalization_id")
    update_table("hospitalization", lambda rows: rows.replace({"discharge_category": categories}))
    update_table("labs", lambda rows: rows.drop(columns="lab_value_numeric"))
    update_table("respiratory_support", lambda rows: rows.drop(columns=["plateau_pressure_obs", "minute_vent_obs"]))
    offset = pd.Timedelta(hours=5)  # the demo's local time zone is UTC-5
    update_table("patient", lambda rows: rows.assign(death_dttm=(rows.death_dttm - offset).dt.floor("D") + offset))
    dataset = build(raw)

    stays, original = read_stays_table(dataset), read_stays_table(expected)
    category = visits.discharge_category[stays.index.str.partition("_").get_level_values(0)].to_numpy()
    assert (stays.mortality.isna() == np.isin(category, ["missing", *categories])).all()
    assert (original.mortality.isna() == (category == "missing")).all()
    death_errors = (stays.death_hour - original.death_hour)[stays.mortality == 1]
    assert len(death_errors) > 10
    # The demo records this death two hours after its hospital discharge.
    assert death_errors[death_errors < 0].to_dict() == {"25133749_1": pytest.approx(-2)}
    assert death_errors.median() < 2
    actual_count, expected_count = (
        (read_events_table(path).name == "blood_flow_rate").sum() for path in (dataset, expected)
    )
    assert actual_count == expected_count > 0


def get_timestamps(*times):
    return [None if time is None else ADMITTED + pd.Timedelta(hours=time) for time in times]


def test_synthetic_mimic_iii_treatments_yield_expected_events(build, tmp_path):
    directory = MimicBuilder().add_stay(1).add_item(7, "Noradrenaline").add_item(8, "Ventilation").write(tmp_path)
    ids = {"subject_id": 1, "icustay_id": 1}
    tables = {
        "INPUTEVENTS_MV": make_table(
            "starttime endtime storetime rate statusdescription",
            (*get_timestamps(2, 10, 3), 0.2, "Changed"),
            (*get_timestamps(11, 12, 11), 9, "Rewritten"),
            **{"itemid": 7, "amount": 4, "amountuom": "mg", "rateuom": "mcg/min", **ids},
        ),
        "PROCEDUREEVENTS_MV": make_table(
            "starttime endtime storetime",
            get_timestamps(20, 30, 19),
            itemid=8,
            value=600,
            valueuom="min",
            statusdescription="",
            **ids,
        ),
        "MICROBIOLOGYEVENTS": make_table(
            "charttime org_name ab_name",
            *((*get_timestamps(40), "E. coli", drug) for drug in "abc"),
            spec_type_desc="URINE",
            **ids,
        ),
    }
    assert get_timeline(read_events_table(build(write_csvs(directory, tables))).query("source != 'chart'")) == [
        [180, "Noradrenaline", 0.2],
        [600, "Noradrenaline", 4],
        [1200, "Ventilation", ""],
        [1800, "Ventilation", 600],
        [2400, "Sample taken", "URINE"],
    ]


def test_treatments_feed_default_model_without_affecting_paper_model_or_labels(build, train, open_data, tmp_path):
    demo = open_data / "data/mimic-iv-demo"
    ignored = shutil.ignore_patterns("inputevents*", "procedureevents*", "microbiologyevents*")
    datasets = [build(demo), build(shutil.copytree(demo, tmp_path / "without", ignore=ignored))]
    for dataset_index, dataset in enumerate(datasets):
        run_command("labels", "--dataset", dataset, "--out", tmp_path / f"labels-{dataset_index}")
    for listfile in (tmp_path / "labels-0").iterdir():
        assert listfile.read_text() == (tmp_path / "labels-1" / listfile.name).read_text()
    default_bundle = load_model(train(datasets[0], "--epochs", 1) / "model").bundle
    assert default_bundle.vocabulary.sources == ["chart", "lab", "output", "input", "microbiology", "procedure"]
    paper_models = [train(dataset, "--epochs", 1, "--preset", "paper") / "model" for dataset in datasets]
    assert sum(weight.numel() for weight in load_model(paper_models[0]).bundle.network.parameters()) == 70_528
    assert not assert_same_predictions(paper_models[1], *datasets, tmp_path)

    results = read_events_table(datasets[0]).query("source == 'microbiology' and name != 'Sample taken'")
    store_times = pd.read_csv(demo / "hosp/microbiologyevents.csv.gz", parse_dates=["storetime"]).storetime
    available_at = results.stay_id.map(read_stays_table(datasets[0]).admitted_at) + pd.to_timedelta(
        results.available, "s"
    )
    assert len(results) > 500
    assert available_at.isin(store_times).all()


def test_documented_eicu_extension_makes_hourly_rows_available_at_hour_end(build, open_data):
    dataset = build(open_data / "data/eicu-demo", "--mapping", REPOSITORY / "docs/eicu-hourly.toml")
    hourly = pd.read_parquet(open_data / "data/eicu-demo-extras/hourly.parquet").query("stay_id == 141765")
    rate = read_events_table(dataset).query("stay_id == 141765 and name == 'hr'")
    assert rate.value.tolist() == hourly.hr.dropna().tolist()[: len(rate)] != []
    assert rate.available.tolist() == (hourly.time[hourly.hr.notna()].dt.total_seconds() + 3600).tolist()[: len(rate)]
    apache = pd.read_parquet(dataset / "scores.parquet").set_index("stay_id")["apache-iva"]
    assert read_json(dataset / "manifest.json")["scores"] == {
        "apache-iva": {"task": "in-hospital-mortality", "first_hour": 34}
    }
    assert (apache[141765], apache.count()) == (3.5813944311032138e-2, 1683)
