"""Model performance and attributions on held-out synthetic patients."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from efficare import load_model
from efficare.data.synthetic.catalog import NAMED_NUMERIC_ITEMS, NAMED_TEXT_ITEMS
from tests.support.commands import read_stays_table, run_command, run_evaluate


@pytest.fixture(scope="module")
def cohort(build, tmp_path_factory):
    raw = tmp_path_factory.mktemp("cohort") / "raw"
    run_command("synth", "--out", raw, "--patients", 4000)
    return build(raw)


@pytest.fixture(scope="module")
def trained_model(train, cohort, preset):
    return train(cohort, "--preset", preset, "--epochs", 14, "--patience", 0) / "model"


# The few items, among thousands, that the generator correlates strongly with the latent severity.
PLANTED_ITEMS = {item[1] for items in NAMED_NUMERIC_ITEMS.values() for item in items if abs(item[-1]) >= 0.3}
PLANTED_ITEMS |= {item[1] for items in NAMED_TEXT_ITEMS.values() for item in items}


def are_planted_items_ranked_highest(model, cohort):
    """Return whether the planted items rank highest by the covariance of their attribution with the stay's total.

    This is each item's contribution to the prediction variance. Per-item variance is unsuitable: one large
    attribution to an item that was charted once would dominate it.
    """
    stay_ids = read_stays_table(cohort).query("split == 'test' and mortality_sample").index
    rows, _ = load_model(model).explain(cohort, list(stay_ids), "decompensation")
    totals = rows.dropna(subset="token").pivot_table("attribution", "stay_id", "name", "sum", fill_value=0)
    centred = totals - totals.mean()
    covariance = centred.T @ centred.sum(axis=1)
    assert len(covariance) > 1000
    return covariance.idxmax() in PLANTED_ITEMS and len(PLANTED_ITEMS & set(covariance.nlargest(10).index)) >= 3


def test_planted_items_have_highest_attribution(trained_model, cohort):
    assert are_planted_items_ranked_highest(trained_model, cohort)


@pytest.fixture(scope="module")
def external_cohort(build, tmp_path_factory):
    """A larger test set: its AUROC confidence interval is ±0.035, against ±0.09 on the test split of `cohort`."""
    raw = tmp_path_factory.mktemp("external") / "raw"
    run_command("synth", "--out", raw, "--patients", 5000, "--seed", 7)
    return build(raw)


def test_all_four_tasks_are_learned_and_calibrated(trained_model, external_cohort, tmp_path):
    metrics = run_evaluate(trained_model, external_cohort, tmp_path, "--split", "all", "--unrelated-ids")
    for task in ("in-hospital-mortality", "decompensation"):
        low, high = metrics[task]["intervals"]["auroc"]
        assert 0.6 < low < high < 0.99
        assert metrics[task]["mean_risk"] == pytest.approx(metrics[task]["observed_rate"], rel=0.5)
    assert metrics["length-of-stay"]["kappa"] > 0.08
    assert metrics["phenotyping"]["ave_auc_macro"] > 0.6


def test_shuffled_labels_give_null_model_performance(train, cohort, preset, tmp_path):
    shuffled = shutil.copytree(cohort, tmp_path / "shuffled")
    stays = pq.read_table(cohort / "stays.parquet")
    random = np.random.default_rng(0)
    permuted_stays = stays.take(random.permutation(len(stays)))
    # Diagnoses correlate with length of stay, which the model observes at discharge, so permute them separately.
    diagnoses = stays["phenotypes"].take(random.permutation(len(stays)))
    stays = stays.set_column(stays.column_names.index("phenotypes"), "phenotypes", diagnoses)
    for column_index, name in enumerate(stays.column_names):
        if "hour" in name or name in ("mortality", "mortality_sample"):
            stays = stays.set_column(column_index, name, permuted_stays[name])
    pq.write_table(stays, shuffled / "stays.parquet")

    model = train(shuffled, "--preset", preset, "--epochs", 6) / "model"
    assert not are_planted_items_ranked_highest(model, cohort)
    metrics = run_evaluate(model, shuffled, tmp_path / "scores")
    for task in ("in-hospital-mortality", "decompensation"):
        low, high = metrics[task]["intervals"]["auroc"]
        assert abs(metrics[task]["auroc"] - 0.5) < 0.75 * (high - low), "three standard errors"
    assert metrics["phenotyping"]["ave_auc_macro"] == pytest.approx(0.5, abs=0.03)
