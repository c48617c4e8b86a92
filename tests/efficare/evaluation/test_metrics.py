from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from efficare.artifacts.calibration import Calibration, RawOutputs, fit_calibration
from efficare.models.heads import Heads
from efficare.tasks.builtin import LENGTH_OF_STAY, MORTALITY, PHENOTYPING
from efficare.tasks.types.remaining_stay import to_length_class
from tests.support.commands import read_json
from tests.support.stays import make_tiny_stays


def assert_matches_benchmark(actual, open_data, name):
    expected = read_json(open_data / "reference/metrics/expected.json")[name]
    for metric in expected.keys() - {"distinct_scores", "negative_predictions"}:
        assert actual[metric] == pytest.approx(expected[metric], rel=1e-6), metric


def read_reference_rows(open_data, task):
    return pd.read_csv(open_data / f"reference/metrics/{task}.csv.gz")


@pytest.mark.parametrize("task", ["in-hospital-mortality", "decompensation"])
def test_binary_metrics_match_benchmark(open_data, task):
    rows = read_reference_rows(open_data, task)
    assert_matches_benchmark(
        MORTALITY.kind.compute_metrics(rows.y_true.values, rows.prediction.values), open_data, task
    )


def test_length_of_stay_metrics_match_benchmark(open_data):
    rows = read_reference_rows(open_data, "length-of-stay")
    rows_with_empty_bins = rows[~(rows.y_true.between(48, 120, "left") | rows.prediction.between(48, 120, "left"))]
    empty_bins_case = "length-of-stay, rows with neither value in [48, 120) (empty bins)"
    for name, subset in {"length-of-stay": rows, empty_bins_case: rows_with_empty_bins}.items():
        prediction = np.stack([subset.prediction.clip(0), to_length_class(subset.prediction)], axis=1)
        actual = LENGTH_OF_STAY.kind.compute_metrics(subset.y_true.values, prediction)
        assert actual["kappa"] == actual["kappa_from_hours"]
        assert_matches_benchmark(actual, open_data, name)


def test_phenotype_metrics_match_benchmark(open_data):
    rows = read_reference_rows(open_data, "phenotyping")
    actual = PHENOTYPING.kind.compute_metrics(rows.filter(like="label_").values, rows.filter(like="pred_").values)
    assert_matches_benchmark(actual, open_data, "phenotyping")


def compute_calibrated_risk(logit, label, weight):
    raw_outputs = RawOutputs(np.arange(len(label)), np.full(len(label), 48), label, logit[:, None])
    heads = Heads([MORTALITY])
    initial_calibration = Calibration.from_class_weights(heads, np.array([weight]))
    stays = replace(make_tiny_stays([1])[0], stay=raw_outputs.stay_index)
    calibration, _ = fit_calibration(
        [MORTALITY], heads, {MORTALITY.name: raw_outputs}, initial_calibration, stays, raw_outputs.stay_index
    )
    return expit(calibration.apply(raw_outputs.outputs, slice(1)))[:, 0]


def test_calibration_recovers_risks_from_weighted_overconfident_logits():
    rng = np.random.default_rng(0)
    logit = rng.normal(-2.5, 1.2, 20_000)
    risk = compute_calibrated_risk(2 * logit + 5, (rng.random(len(logit)) < expit(logit)).astype(float), weight=10)
    assert np.abs(risk - expit(logit)).mean() < 0.005


def test_calibration_preserves_ranking_when_few_positives_contradict_it():
    risk = compute_calibrated_risk(np.arange(60.0) / 10, (np.arange(60) < 10).astype(float), weight=10)
    assert (np.diff(risk) > 0).all()


@pytest.mark.parametrize("labels", [[0] * 200, [1], [1] * 9 + [0] * 200, [1] * 200 + [0] * 9])
def test_insufficient_outcome_count_keeps_training_base_rates(labels):
    risk = compute_calibrated_risk(np.full(len(labels), np.log(0.19 / 0.81 * 10)), np.array(labels, float), weight=10)
    np.testing.assert_allclose(risk, 0.19)
