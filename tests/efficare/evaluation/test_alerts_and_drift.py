"""Alert burden, drift detection and recalibration."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from efficare.artifacts.bundle import load_bundle
from efficare.data.dataset import Dataset
from efficare.data.encoded import EncodedEvents
from efficare.evaluation.decisions import compute_alert_burden
from efficare.evaluation.predictions import Predictions
from efficare.inference.context import InferenceContext
from efficare.tasks.builtin import DECOMPENSATION
from tests.support.commands import read_json, run_command, run_evaluate
from tests.support.dataset_export import export_dataset
from tests.support.exports import write_csvs
from tests.support.planted_drift import FAULTS, detect_feature_drift
from tests.support.stays import make_tiny_stays


def test_alert_burden_applies_snooze_and_24_hour_horizon():
    stays, _ = make_tiny_stays([52] * 12)  # odd stays end in death at hour 52
    stay, hour, label = DECOMPENSATION.get_samples(stays)
    is_above_threshold = np.where(stay == 1, hour == 10, np.where(stay % 2 == 1, hour >= 40, hour == 7))
    predictions = Predictions(stay, hour, label, is_above_threshold * 0.9)
    burden = compute_alert_burden(
        DECOMPENSATION, predictions, stays, 0.5, 6, count_patients=lambda stays: len(set(stays))
    )
    # Five deaths alert at hours 40, 46 and 52, one alerts before the 24-hour horizon, and six survivors alert once.
    assert (burden["alerts"], burden["deaths"], burden["median_lead_hours"]) == (22, 6, 12)
    assert burden["precision"] == pytest.approx(15 / 22)
    assert burden["deaths_warned"] == pytest.approx(5 / 6)
    assert burden["alerts_per_100_patient_days"] == pytest.approx(100 * 22 / 24)


def test_drift_detects_changed_unit_and_missing_item(build, model, small, tmp_path):
    assert run_evaluate(model, small, tmp_path / "same", "--split", "all")["shifts"] == []
    tables = export_dataset(small)
    events = tables["events"].query("name != 'SpO2'")
    is_celsius = events.name == "Temperature C"
    events.loc[is_celsius, "value"] = "99.1"
    changed = build(write_csvs(tmp_path / "raw", tables | {"events": events}))
    shifts = {
        row["feature"]: row["shift"]
        for row in run_evaluate(model, changed, tmp_path / "changed", "--split", "all")["shifts"]
    }
    assert shifts == {"SpO2": "never charted", "Temperature C": "above the training range for 100% of patients"}


def test_no_drift_on_training_source_with_one_outlier_stay(train, local_dataset):
    """Most text values have a dedicated token, so only rare values fall back to the item's token."""
    model = train(local_dataset, "--epochs", 1) / "model"
    context = InferenceContext(str(model), load_bundle(model), Dataset(local_dataset), "all")
    events = [stay for batch_events in context.map(lambda _, events: events) for stay in batch_events]
    heart_rate = list(context.bundle.vocabulary.display_names).index("Heart Rate")
    columns = {"hour": np.int32(0), "token": np.int32(heart_rate), "bin": np.uint8(11), "value": np.float32(400)}
    events[0] = EncodedEvents(*(np.full(1_000_000, value) for value in columns.values()))
    assert detect_feature_drift(context, events) == {}
    assert list(detect_feature_drift(context, [FAULTS["a renamed item"](stay, heart_rate) for stay in events])) == [
        "Heart Rate"
    ]


@pytest.fixture(scope="module")
def local_dataset(build, tmp_path_factory):
    """Return a dataset of different patients that is large enough for calibration."""
    raw = tmp_path_factory.mktemp("local") / "raw"
    run_command("synth", "--out", raw, "--patients", 250, "--seed", 3, "--no-gzip")
    return build(raw)


def test_recalibration_matches_local_rate_and_preserves_ranking(model, local_dataset, tmp_path, capsys):
    bundle = load_bundle(model)
    shifted = replace(bundle.calibration, intercept=[value + 2 for value in bundle.calibration.intercept])
    replace(bundle, calibration=shifted).save(tmp_path / "inflated")
    run_command(
        "calibrate",
        "--model",
        tmp_path / "inflated",
        "--dataset",
        local_dataset,
        "--split",
        "all",
        "--out",
        tmp_path / "local",
    )
    version = capsys.readouterr().out.split()[-1]
    before, after = (
        run_evaluate(name, local_dataset, tmp_path / "scores", "--split", "all")["decompensation"]
        for name in (tmp_path / "inflated", version)
    )
    assert abs(after["mean_risk"] - after["observed_rate"]) < abs(before["mean_risk"] - before["observed_rate"]) / 2
    assert after["auroc"] == pytest.approx(before["auroc"], abs=1e-4)
    risks = pd.read_csv(tmp_path / "scores/predictions/decompensation.csv").prediction
    assert (
        risks > read_json(tmp_path / "local/model.json")["calibration"]["alert_thresholds"]["decompensation"][-1]
    ).mean() == pytest.approx(0.1, abs=0.03)
