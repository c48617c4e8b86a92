"""Leakage detection, and how `train`, `audit`, `report` and `promote` handle its findings."""

import shutil

import numpy as np
import pandas as pd
import pytest

from efficare.artifacts import tracking
from tests.support.commands import get_error_message, read_json, read_output, run_command, run_evaluate, run_predict
from tests.support.exports import START, get_time, write_csvs
from tests.support.planted_leaks import ACCEPTED_EXPORT_CHECKS, export_with_leaks

LEAK = "Discharge <b>disposition"


def make_tables(has_leak=True):
    """Return an export with random outcomes, in which only the planted items predict mortality."""
    rng = np.random.default_rng(0)
    died = rng.random(300) < 0.3
    discharge_times = [get_time(hours) for hours in rng.integers(50, 90, 300).tolist()]
    stays = pd.DataFrame(
        {"stay_id": range(300), "patient_id": range(300), "admitted_at": START, "discharged_at": discharge_times}
    )
    stays = stays.assign(died_in_hospital=died * 1)

    def make_events(name, time, value, mask=slice(None)):
        return stays[["stay_id"]].assign(name=name, time=time, value=value)[mask]

    events = [make_events("Heart Rate", get_time(hour), rng.integers(60, 120, 300)) for hour in (1, 9, 30)]
    events.append(make_events("Unit", START, rng.choice(["Medical", "Surgical"], 300)))
    events.append(make_events("Code status", get_time(20), "Comfort care", died))
    if has_leak:
        events.append(make_events(LEAK, START, np.where(died, "Expired", rng.choice(["Home", "Hospice"], 300))))
    return {"stays": stays, "events": pd.concat(events)}


@pytest.fixture(scope="module")
def leaky_dataset(build, tmp_path_factory):
    return build(write_csvs(tmp_path_factory.mktemp("leaky"), make_tables()))


@pytest.fixture(scope="module")
def clean_dataset(build, tmp_path_factory):
    return build(write_csvs(tmp_path_factory.mktemp("clean"), make_tables(has_leak=False)))


def make_tables_with_shuffled_leak():
    export = make_tables()
    is_leak = export["events"].name == LEAK
    export["events"].loc[is_leak, "value"] = np.random.default_rng(1).permutation(export["events"].value[is_leak])
    return export


def get_latest_version():
    with tracking.connect_to_mlflow(None) as mlflow:
        client = mlflow.MlflowClient()
        return client.search_model_versions("name = 'efficare'", order_by=["version_number DESC"])[0]


def read_finding_statuses(path):
    return {finding["item"]: finding["status"] for finding in read_json(path)["findings"]}


def test_audit_detects_leakage_without_model(leaky_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert LEAK in get_error_message("audit", "--dataset", leaky_dataset, "--out", "audit.json")
    assert read_finding_statuses(tmp_path / "audit.json") == {
        LEAK: "unsettled",
        "Code status": "listed",
        "Unit": "listed",
    }
    for flag, status in (("--exclude", "excluded"), ("--allow", "allowed")):
        run_command("audit", "--dataset", leaky_dataset, "--out", "audit.json", flag, f" {LEAK.upper()}")
        assert read_finding_statuses(tmp_path / "audit.json")[LEAK] == status
    assert f"the closest are: {LEAK}" in get_error_message(
        "audit", "--dataset", leaky_dataset, "--exclude", "Discharge disposition"
    )


def test_promotion_is_blocked_until_leak_finding_is_resolved(train, leaky_dataset, clean_dataset, tmp_path, capsys):
    model = train(leaky_dataset, register=True) / "model"
    assert "will reject it" in read_output(capsys)
    flags = ["--model", model, "--dataset", leaky_dataset]
    assert LEAK in get_error_message("promote")
    assert "train it again" in get_error_message("audit", *flags, "--exclude", LEAK)
    # Neither an audit on another dataset nor recalibration clears the finding.
    assert LEAK in get_error_message("audit", "--model", model, "--dataset", clean_dataset, "--stays", 5)
    run_command("report", *flags, "--out", tmp_path / "report.html", "--baselines")
    report = (tmp_path / "report.html").read_text()
    assert report.index("The audit failed") < report.index("&lt;b&gt;disposition") < report.index("This model makes")
    assert "Audit: passed" not in report
    assert "\\<b>disposition" in get_latest_version().description
    run_command("calibrate", *flags, "--split", "all", "--out", tmp_path / "calibrated")
    assert LEAK in get_error_message("promote")

    flags = ["--model", tmp_path / "calibrated", "--dataset", leaky_dataset, "--stays", 5]
    run_command("audit", *flags, "--allow", LEAK)
    run_command("audit", *flags)
    assert get_latest_version().tags["audit"] == "passed"
    run_command("promote", "--alias", "audited")


def test_leak_in_another_dataset_blocks_promotion(build, train, leaky_dataset, tmp_path):
    training_dataset = build(write_csvs(tmp_path, make_tables_with_shuffled_leak()))
    model = train(training_dataset, register=True) / "model"
    run_command("promote", "--alias", "audited")
    assert LEAK in get_error_message("audit", "--model", model, "--dataset", leaky_dataset, "--stays", 5)
    assert LEAK in get_error_message("audit", "--model", model, "--dataset", training_dataset, "--stays", 5)
    assert LEAK in get_error_message("promote")
    assert "reads an item of --exclude" in get_error_message(
        "train", "--from", model, "--dataset", leaky_dataset, "--run", tmp_path / "child", "--exclude", LEAK
    )


def test_fine_tuned_model_inherits_unresolved_leak(train, leaky_dataset, clean_dataset):
    parent = train(leaky_dataset, "--seed", 11, register=True) / "model"
    child = train(clean_dataset, "--from", parent, register=True) / "model"
    assert LEAK in get_error_message("promote")
    assert LEAK in get_error_message("audit", "--model", child, "--dataset", clean_dataset, "--stays", 5)
    train(clean_dataset, "--from", parent, "--allow", LEAK, "--seed", 1, register=True)
    run_command("promote", "--alias", "audited")


def register_untagged_version(version, delete_original):
    """Register a new version without tags, as the Register button in MLflow's UI does."""
    with tracking.connect_to_mlflow(None) as mlflow:
        client = mlflow.MlflowClient()
        client.create_model_version("efficare", version.source, version.run_id)
        if delete_original:
            client.delete_model_version("efficare", version.version)


def test_audit_result_applies_to_untagged_version_with_same_weights(build, train, leaky_dataset, tmp_path):
    train(leaky_dataset, "--seed", 12, register=True)
    register_untagged_version(get_latest_version(), delete_original=False)
    assert LEAK in get_error_message("promote")
    # These weights fail only a later audit, which their bundle does not record.
    model = train(build(write_csvs(tmp_path, make_tables_with_shuffled_leak())), "--seed", 12, register=True) / "model"
    get_error_message("audit", "--model", model, "--dataset", leaky_dataset, "--stays", 5)
    register_untagged_version(get_latest_version(), delete_original=True)
    assert LEAK in get_error_message("promote")
    assert get_latest_version().tags["audit"].startswith("failed")


def test_crossval_reports_leaks_of_folds(leaky_dataset, tmp_path):
    command = ["crossval", "--dataset", leaky_dataset, "--out", tmp_path, "--folds", 2, "--baselines"]
    command += ["--embeddings", "random", "--epochs", 1, "--tasks", "in-hospital-mortality"]
    for flags, status, heading in (([], "unsettled", "may not be valid"), (["--allow", LEAK], "allowed", "allowed")):
        run_command(*command, *flags)
        findings = read_json(tmp_path / "metrics.json")["leak_findings"]
        assert [(finding["item"], finding["status"]) for finding in findings] == [(LEAK, status)]
        assert f"{heading}: Discharge \\<b>disposition" in (tmp_path / "results.md").read_text().splitlines()[0]


def test_custom_task_audit_rejects_backdated_or_copied_label_and_accepts_prior_values(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    export = make_tables(has_leak=False)
    stays = export["stays"][["stay_id"]]
    level = rng.normal(0, 1, len(stays))
    label = level + rng.normal(0, 0.2, len(stays)) > 0.5
    events = [
        stays.assign(name="Creatinine", time=get_time(hour), value=level + rng.normal(0, 0.2, 300)) for hour in (2, 9)
    ]
    events.append(stays.assign(name="Billing code", time=get_time(5))[label & (rng.random(300) < 0.5)])
    events += [stays.assign(name="Copy", time=get_time(hour), value=value) for hour, value in ((2, 0), (9, label * 1))]
    dataset = build(write_csvs(tmp_path / "raw", export | {"events": pd.concat(events)}))
    stays.assign(hour=24, label=label).to_csv("labels.csv", index=False)
    run_command("task", "aki", "--labels", "labels.csv", "--dataset", dataset)
    get_error_message("audit", "--dataset", dataset, "--out", "audit.json")
    expected = {"Creatinine": "listed", "Billing code": "unsettled", "Copy": "unsettled"}
    assert read_finding_statuses(tmp_path / "audit.json") == expected


def test_extreme_measurement_before_minority_of_deaths_is_listed(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export = make_tables(has_leak=False)
    stays = export["stays"]
    rng = np.random.default_rng(1)
    events = [export["events"]]
    for name, fraction in {"Lactate": 0.35, "Outcome score": 0.9}.items():
        is_extreme = (stays.died_in_hospital == 1) & (rng.random(len(stays)) < fraction)
        value = np.where(is_extreme, 15, rng.integers(1, 4, len(stays)))
        events += [stays[["stay_id"]].assign(name=name, time=get_time(hour), value=value) for hour in (2, 9)]
    dataset = build(write_csvs(tmp_path / "raw", export | {"events": pd.concat(events)}))
    get_error_message("audit", "--dataset", dataset, "--out", "audit.json")
    actual = read_finding_statuses(tmp_path / "audit.json")
    assert (actual["Lactate"], actual["Outcome score"]) == ("listed", "unsettled")


@pytest.mark.slow
def test_custom_tasks_on_real_data_pass_audit(physionet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = shutil.copytree(physionet, tmp_path / "dataset")
    items = pd.read_parquet(dataset / "items.parquet").set_index("name")["item"]
    creatinine = pd.read_parquet(dataset / "events", filters=[("item", "=", items["Creatinine"]), ("hour", ">=", 24)])
    labels = pd.read_parquet(dataset / "stays.parquet").merge(creatinine.groupby("stay").value.last().reset_index())
    labels[["stay_id"]].assign(hour=24, label=labels.value).to_csv("labels.csv", index=False)
    for name, flags in {
        "kidney": "--event Creatinine --above 2 --horizon 24",
        "coma": "--event GCS --below 9 --horizon 24",
        "ventilation": "--event MechVent --horizon 6",
        "tomorrow": "--labels labels.csv",
    }.items():
        run_command("task", name, "--dataset", dataset, *flags.split())
    run_command("audit", "--dataset", dataset, "--out", "audit.json")
    assert read_finding_statuses(tmp_path / "audit.json")["Creatinine"] == "listed"


def test_excluded_item_is_hidden_from_model_and_baselines(train, leaky_dataset, clean_dataset, preset, tmp_path):
    model = train(leaky_dataset, "--preset", preset, "--exclude", LEAK, "code status") / "model"
    run_command("audit", "--model", model, "--dataset", leaky_dataset, "--stays", 5)
    run_command("promote", "--alias", "audited")
    leaky_predictions, clean_predictions = (
        run_predict(model, dataset, tmp_path / "rows.parquet") for dataset in (leaky_dataset, clean_dataset)
    )
    pd.testing.assert_frame_equal(leaky_predictions, clean_predictions, atol=1e-5)
    result = run_evaluate(model, leaky_dataset, tmp_path, "--against", "logistic")["in-hospital-mortality"]
    assert result["comparisons"]["logistic"]["theirs"]["auroc"]["value"] < 0.75


@pytest.mark.slow
def test_audit_passes_real_data_and_detects_every_planted_leak(build, open_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real_dataset = build(open_data / "data/eicu-demo")
    run_command("audit", "--dataset", real_dataset)
    planted_tables, leaks = export_with_leaks(real_dataset, seed=1)
    for name, table in planted_tables.items():
        table.to_parquet(tmp_path / f"{name}.parquet", index=False)
    dataset = build(tmp_path, "--true-values", 999, 9999, "--accept", *ACCEPTED_EXPORT_CHECKS)
    get_error_message("audit", "--dataset", dataset, "--out", "audit.json")
    unresolved_items = {
        item for item, status in read_finding_statuses(tmp_path / "audit.json").items() if status == "unsettled"
    }
    assert unresolved_items == set(leaks)
