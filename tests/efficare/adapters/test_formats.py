"""The MIMIC-IV, MEDS and PhysioNet 2012 adapters, and their parity with the generic schema."""

import shutil
import tarfile

import meds
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.commands import (
    get_error_message,
    read_events_table,
    read_json,
    read_stays_table,
    run_evaluate,
    run_subprocess,
)
from tests.support.event_removal import compute_removal_risks
from tests.support.exports import ITEMS, START, get_time, make_export, write_csvs
from tests.support.mimic import write_splits


def convert_to_mimic_iv(tables):
    stays = tables["stays"].rename(columns={"patient_id": "subject_id"}).assign(hadm_id=lambda rows: rows.stay_id + 100)
    events = tables["events"].merge(stays).rename(columns={"time": "charttime", "item": "itemid", "unit": "valueuom"})
    events = events.assign(storetime=None, valuenum=pd.to_numeric(events.value, errors="coerce"))
    codes = tables["diagnoses"].merge(stays).assign(icd_code=lambda rows: rows.code.str.replace(".", ""))
    items = pd.DataFrame([{"itemid": item, "label": label} for item, (_, label, _) in ITEMS.items()])
    return {
        "icu/icustays": stays.assign(first_careunit="MICU", last_careunit="MICU", intime=START).assign(
            outtime=stays.discharged_at, los=(stays.discharged_at - START) / pd.Timedelta(days=1)
        ),
        "hosp/admissions": stays.assign(admittime=START, dischtime=stays.discharged_at, deathtime=stays.died_at),
        "hosp/patients": stays.assign(gender=stays.sex, anchor_age=stays.age - 4, anchor_year=2020, dod=None),
        "hosp/diagnoses_icd": codes,
        "hosp/d_icd_diagnoses": codes,
        "icu/chartevents": events.query("source == 'chart'"),
        "hosp/labevents": events.query("source == 'lab'").assign(hadm_id=None, value="___", comments="a remark"),
        "icu/outputevents": events[:0],
        "icu/d_items": items,
        "hosp/d_labitems": items,
    }


def write_meds(directory, tables):
    stays = tables["stays"]
    events = tables["events"].merge(stays).assign(number=lambda rows: pd.to_numeric(rows.value, errors="coerce"))
    codes = tables["diagnoses"].merge(stays)

    def make_rows(subjects, time, code, **values):
        return pd.DataFrame({"subject_id": subjects.patient_id, "time": time, "code": code, **values})

    parts = [
        make_rows(stays, pd.NaT, "GENDER//" + stays.sex),
        make_rows(stays, START - pd.to_timedelta(stays.age * 365, "D"), meds.birth_code),
        make_rows(stays, START, "ICU_ADMISSION//MICU"),
        make_rows(stays, get_time(-5), "LAB//220045", numeric_value=1),
        make_rows(stays, get_time(5), "MEDICATION//START//Morphine"),
        make_rows(
            events, events.time, "LAB//" + events.item.astype(str), numeric_value=events.number, text_value=events.value
        ),
        make_rows(codes, codes.discharged_at, "DIAGNOSIS//ICD//9//" + codes.code.str.replace(".", "")),
        make_rows(stays, stays.discharged_at, "ICU_DISCHARGE//MICU"),
        make_rows(stays, stays.discharged_at, "HOSPITAL_DISCHARGE//HOME"),
        make_rows(stays, stays.died_at.fillna(get_time(900)), meds.death_code),
    ]
    data = pd.concat(parts).sort_values(["subject_id", "time"], na_position="first")
    splits = pd.DataFrame({"subject_id": stays.patient_id, "split": "train"})
    splits.loc[8:, "split"] = meds.tuning_split
    splits.loc[10:, "split"] = meds.held_out_split
    names = pd.DataFrame([{"code": f"LAB//{item}", "description": name} for item, (_, name, _) in ITEMS.items()])
    for path, schema, frame in [
        ("data/train/0.parquet", meds.DataSchema, data.query("subject_id <= 8")),
        ("data/other/0.parquet", meds.DataSchema, data.query("subject_id > 8")),
        (meds.subject_splits_filepath, meds.SubjectSplitSchema, splits),
        (meds.code_metadata_filepath, meds.CodeMetadataSchema, names),
    ]:
        table = schema.align(pa.Table.from_pandas(frame, preserve_index=False))
        schema.validate(table)
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, directory / path)
    return directory


@pytest.fixture(scope="module")
def meds_raw(tmp_path_factory):
    return write_meds(tmp_path_factory.mktemp("meds"), make_export(14))


@pytest.fixture(scope="module")
def meds_dataset(build, meds_raw):
    return build(meds_raw)


def test_events_and_labels_match_across_formats(build, meds_dataset, tmp_path):
    generic = build(write_csvs(tmp_path / "a", make_export(14)))
    mimic = build(write_csvs(tmp_path / "b", convert_to_mimic_iv(make_export(14))))

    def read_events_and_stays(dataset):
        stays = read_stays_table(dataset).assign(phenotypes=lambda rows: rows.phenotypes.map(tuple))
        events = (
            read_events_table(dataset).merge(stays.patient_id.reset_index()).drop(columns=["stay_id", "source", "unit"])
        )
        stay_summary = stays.set_index("patient_id").sort_index().loc[:, "admitted_at":"last_length_of_stay_hour"]
        return events.sort_values(["patient_id", "available", "name"], ignore_index=True), stay_summary

    for other in (mimic, meds_dataset):
        for actual, expected in zip(read_events_and_stays(other), read_events_and_stays(generic), strict=True):
            pd.testing.assert_frame_equal(actual, expected)
    # In the generic schema, the item id also depends on the unit.
    tokens = (pq.read_table(dataset / "vocabulary.parquet").drop_columns("item") for dataset in (mimic, generic))
    assert next(tokens) == next(tokens)


def test_meds_accepts_discharge_only_deaths_and_split_aliases(build, meds_raw, meds_dataset, tmp_path):
    raw = shutil.copytree(meds_raw, tmp_path / "raw")
    for path in raw.glob("data/*/*.parquet"):
        rows = pd.read_parquet(path)
        rows.loc[(rows.code == "HOSPITAL_DISCHARGE//HOME") & (rows.subject_id % 2 == 1), "code"] = (
            "HOSPITAL_DISCHARGE//DIED"
        )
        rows[rows.code != meds.death_code].to_parquet(path)
        (path.parent / "index.html").write_text("<html></html>")
    splits = pd.read_parquet(raw / meds.subject_splits_filepath)
    splits.loc[splits.subject_id == 14, "split"] = "pilot"
    splits.replace({"tuning": "validation", "held_out": "Test"}).to_parquet(raw / meds.subject_splits_filepath)
    actual, expected = (
        read_stays_table(dataset).set_index("patient_id").sort_index() for dataset in (build(raw), meds_dataset)
    )
    pd.testing.assert_frame_equal(*(rows[["mortality", "death_hour", "split"]] for rows in (actual, expected.drop(14))))


def replace_meds_codes(source, target, replacements):
    shutil.copytree(source, target)
    for path in [*target.glob("data/*/*.parquet"), target / meds.code_metadata_filepath]:
        rows = pd.read_parquet(path)
        rows.assign(code=rows.code.replace(replacements, regex=True)).to_parquet(path)
    return target


def test_current_meds_conversion_has_chart_events_and_diagnoses_and_no_lab_delay(
    build, meds_raw, meds_dataset, tmp_path
):
    current_codes = {"^LAB//22": "ICU_CHART//22", "^LAB//5": "LAB//RESULT//5", "ICD//9//": "ICD//9CM//"}
    dataset = build(replace_meds_codes(meds_raw, tmp_path / "raw", current_codes))
    actual, expected = (
        read_events_table(path).sort_values(["stay_id", "charted", "name"]) for path in (dataset, meds_dataset)
    )
    columns = ["stay_id", "charted", "source", "name", "value"]
    pd.testing.assert_frame_equal(*(rows[columns].reset_index(drop=True) for rows in (actual, expected)))
    assert (actual.available == actual.charted).all()
    assert (
        read_stays_table(dataset).phenotypes.map(list).tolist()
        == read_stays_table(meds_dataset).phenotypes.map(list).tolist()
    )


def test_meds_unread_codes_error_lists_prefixes(meds_raw, tmp_path):
    raw = replace_meds_codes(meds_raw, tmp_path / "raw", {"^LAB//": "OBSERVATION//"})
    assert "codes are not: OBSERVATION// (140), MEDICATION// (14); list" in get_error_message("build", "--input", raw)


def test_meds_demo_builds_unmodified(build, open_data):
    stays = read_stays_table(build(open_data / "data/meds-demo"))
    assert (len(stays), stays.patient_id.nunique(), stays.query("mortality == 1").patient_id.nunique()) == (27, 20, 3)


def test_mimic_iv_flag_only_death_uses_hospital_discharge_time(build, tmp_path):
    tables = convert_to_mimic_iv(make_export(3))
    admissions = tables["hosp/admissions"]
    tables["hosp/admissions"] = admissions.assign(hospital_expire_flag=admissions.died_in_hospital, deathtime=None)
    dataset = build(write_csvs(tmp_path, tables))
    assert read_stays_table(dataset).mortality.tolist() == [1, 0, 1]
    assert read_stays_table(dataset).death_hour[[101, 103]].tolist() == [54, 66]
    assert read_json(dataset / "manifest.json")["notes"]["deaths_without_a_time_placed_at_hospital_discharge"] == 2


def test_meds_inputs_never_include_outcomes_or_billing_codes(build, meds_raw):
    names = set(read_events_table(build(meds_raw, "--meds-inputs", "M", "DIAGNOSIS", "HOSPITAL", "ICU_D")).name)
    assert names == {"MEDICATION//START//Morphine"}
    assert "--meds-admission" in get_error_message("build", "--input", meds_raw, "--meds-admission", "WARD")


@pytest.mark.slow
def test_meds_evaluation_cli_reproduces_auroc(build, train, tmp_path):
    dataset = build(write_meds(tmp_path / "raw", make_export(16)))
    assert read_stays_table(dataset).split.value_counts().to_dict() == {"train": 8, "test": 6, "val": 2}
    metrics = run_evaluate(train(dataset) / "model", dataset, tmp_path)
    path = tmp_path / "meds/decompensation.parquet"
    run_subprocess(
        "meds-evaluation-cli", f"predictions_path={path}", f"output_file={tmp_path / 'reference.json'}", cwd=tmp_path
    )
    reference_metrics = read_json(tmp_path / "reference.json")["samples_equally_weighted"]
    assert reference_metrics["roc_auc_score"] == pytest.approx(metrics["decompensation"]["auroc"], abs=1e-4)
    assert pd.read_parquet(path).prediction_time.min() == get_time(5)


def test_icd_versions_are_distinct_and_unknown_codes_match_by_prefix(build, tmp_path):
    tables = convert_to_mimic_iv(make_export(3))
    codes = pd.DataFrame(
        {"hadm_id": [201, 202, 203], "icd_code": ["N1830", "E892", "E892"], "icd_version": [10, 9, 10]}
    )
    dataset = build(write_csvs(tmp_path, tables | {"hosp/diagnoses_icd": codes, "hosp/d_icd_diagnoses": codes}))
    assert read_stays_table(dataset).phenotypes.map(list).tolist() == [[4], [], [6]]
    assert read_json(dataset / "manifest.json")["notes"]["diagnoses_matched_by_prefix"] == 1


def test_mimic_iii_model_evaluates_on_mimic_iv(build, train, open_data, demo_iii, tmp_path):
    demo_iv = build(open_data / "data/mimic-iv-demo")
    assert "___" not in set(pd.read_parquet(demo_iv / "texts").text_value)
    internal, external = (run_evaluate(train(source) / "model", demo_iv, tmp_path) for source in (demo_iv, demo_iii))
    assert 0 < internal["unknown_event_share"] < external["unknown_event_share"] < 0.5
    assert internal["phenotyping"]["rows"] == external["phenotyping"]["rows"] > 0


@pytest.mark.slow
def test_physionet_2012_cohort_auroc_and_attribution_faithfulness(physionet, train, tmp_path):
    manifest = read_json(physionet / "manifest.json")
    stays = read_stays_table(physionet)
    assert (len(stays), stays.mortality.sum(), stays.mortality_sample.all()) == (12_000, 1707, True)
    assert manifest["tasks"] == ["in-hospital-mortality"]
    assert manifest["rules"]["lab_delay_minutes"] == 0
    assert manifest["ledger"]["records"]["dropped"]["no_name"] == 2403
    model = train(physionet) / "model"
    assert run_evaluate(model, physionet, tmp_path)["in-hospital-mortality"]["auroc"] > 0.8
    baseline_risk, top_removed_risk, random_removed_risk = compute_removal_risks(model, physionet, 30)
    assert baseline_risk - top_removed_risk > 5 * abs(baseline_risk - random_removed_risk)


def test_physionet_2012_descriptors_parse_from_directory_and_archive(build, tmp_path):
    (tmp_path / "a/set-a").mkdir(parents=True)
    rows = (
        "RecordID,7\n00:00,Age,54\n00:00,Gender,0\n00:00,Height,-1\n00:00,ICUType,4\n00:00,Weight,80\n48:00, HR ,73\n"
    )
    (tmp_path / "a/set-a/7.txt").write_text("Time,Parameter,Value\n00:00," + rows, newline="\r\n")
    (tmp_path / "a/Outcomes-a.txt").write_text("RecordID,SOFA,In-hospital_death\n7,3,1\n")
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=lambda *_: ["set-a"])
    with tarfile.open(tmp_path / "b/set-a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "a/set-a", "set-a")
    for directory in "ab":
        dataset = build(tmp_path / directory, "--splits", write_splits(tmp_path / "splits.csv", test=[7]))
        assert read_stays_table(dataset).loc[7, ["patient_id", "age", "sex", "mortality"]].tolist() == [7, 54, "F", 1]
        events = read_events_table(dataset).assign(value=lambda rows: rows.value.astype(object).fillna(rows.text_value))
        assert events[["hour", "name", "value"]].values.tolist() == [
            [0, "ICUType", "Surgical"],
            [0, "Weight", 80],
            [47, "HR", 73],
        ]
    (tmp_path / "a/set-a/8.txt").write_text("Time,Parameter,Value\n00:00,RecordID,8\nnoon,HR,1\n")
    assert "8.txt, line 3" in get_error_message("build", "--input", tmp_path / "a")
