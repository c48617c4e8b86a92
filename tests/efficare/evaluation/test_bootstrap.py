from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from efficare.evaluation import subgroups
from efficare.evaluation.bootstrap import PatientBootstrap, compute_paired_differences, summarize_replicates
from efficare.evaluation.predictions import Predictions
from efficare.tasks.builtin import DECOMPENSATION, LENGTH_OF_STAY, PHENOTYPING

STAYS = pa.table({"patient_id": np.arange(120) // 2})


def make_predictions(task, noise=1.0, hours=5):
    rng = np.random.default_rng(0)
    stay = np.repeat(np.arange(120), hours)
    if task == LENGTH_OF_STAY:
        label = rng.uniform(0, 400, len(stay))
        prediction = np.stack([label + rng.uniform(0, 50, len(stay)), rng.integers(0, 10, len(stay))], axis=1)
    else:
        label = (rng.random((len(stay), 25) if task == PHENOTYPING else len(stay)) < 0.3).astype(float)
        prediction = np.round(1 / (1 + np.exp(-label + noise * rng.normal(size=label.shape))), 1)  # with ties
    return Predictions(stay, np.ones(len(stay), int), label, prediction)


@pytest.mark.parametrize("task", [DECOMPENSATION, LENGTH_OF_STAY, PHENOTYPING])
def test_replicate_equals_metrics_of_resampled_patients(task):
    bootstrap = PatientBootstrap(STAYS)
    predictions = make_predictions(task)
    replicates = bootstrap.compute_replicates(task, predictions)
    for replicate_index in (0, 1, 500):
        repeats = bootstrap.weights[bootstrap.patient_of_stay[predictions.stay_index], replicate_index]
        resampled = predictions.take(np.repeat(np.arange(len(repeats)), repeats))
        expected = task.kind.compute_metrics(resampled.label, resampled.prediction)
        assert {name: values[replicate_index] for name, values in replicates.items()} == pytest.approx(
            {name: expected[name] for name in replicates}, abs=1e-4
        )


def test_duplicating_patient_samples_does_not_narrow_interval():
    bootstrap = PatientBootstrap(STAYS)
    predictions = make_predictions(DECOMPENSATION, hours=1)
    original, repeated = (
        bootstrap.compute_replicates(DECOMPENSATION, predictions.take(np.repeat(np.arange(120), copies)))["auroc"]
        for copies in (1, 50)
    )
    assert summarize_replicates(repeated)["interval"] == pytest.approx(summarize_replicates(original)["interval"])


def test_comparison_verdict_follows_paired_interval():
    low_noise, high_noise = (
        PatientBootstrap(STAYS).compute_replicates(DECOMPENSATION, make_predictions(DECOMPENSATION, noise))
        for noise in (0.5, 2)
    )
    assert {difference["verdict"] for difference in compute_paired_differences(low_noise, high_noise).values()} == {
        "better"
    }
    assert {difference["verdict"] for difference in compute_paired_differences(high_noise, low_noise).values()} == {
        "worse"
    }
    assert compute_paired_differences(low_noise, low_noise)["auroc"] == {
        "value": 0,
        "interval": [0, 0],
        "verdict": "not shown to differ",
    }


def test_small_subgroup_metrics_and_name_are_suppressed():
    columns = {"sex": ["F", "M"] * 60, "age": [np.nan] * 120, "ethnicity": ["rare"] * 6 + ["common"] * 114}
    columns["site"] = pa.nulls(120, pa.string())
    subgroup_metrics = subgroups.compute_metrics_by_subgroup(
        DECOMPENSATION, make_predictions(DECOMPENSATION), pa.table(columns), PatientBootstrap(STAYS)
    )
    assert {name: (list(result["groups"]), result["withheld"]) for name, result in subgroup_metrics.items()} == {
        "sex": (["F", "M"], 0),
        "ethnicity": (["common"], 1),
    }


def test_single_positive_gives_point_estimate_without_interval():
    predictions = make_predictions(DECOMPENSATION, hours=1)
    predictions = replace(
        predictions, label=1.0 * (predictions.stay_index == 0), prediction=1.0 * (predictions.stay_index == 0)
    )
    assert summarize_replicates(PatientBootstrap(STAYS).compute_replicates(DECOMPENSATION, predictions)["auroc"]) == {
        "value": 1,
        "interval": None,
    }
