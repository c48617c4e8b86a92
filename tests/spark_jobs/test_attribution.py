import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import efficare as library
from spark_jobs import attribution
from tests.support.commands import (
    get_error_message,
    read_directory,
    read_events_table,
    read_json,
    read_stays_table,
    run_command,
    run_predict,
)


def run_explain(model, dataset, output_directory, *flags):
    run_command("explain", "--model", model, "--dataset", dataset, "--out", output_directory, "--pages", 1, *flags)
    stays = pd.read_parquet(output_directory / "stays.parquet").set_index("stay_id")
    return pd.read_parquet(output_directory / "attributions.parquet"), stays


def test_attributions_sum_to_predicted_logit_difference(spark, model, small, tmp_path):
    rows, stays = run_explain(model, small, tmp_path / "out", "--split", "all", "--master", "local[2]")
    risks = run_predict(model, small, tmp_path / "rows.parquet").mortality.xs(48, level="hour")
    np.testing.assert_allclose(expit(stays.logit.sort_index()), risks, rtol=1e-4)
    assert read_json(tmp_path / "out/explanation.json")["skipped"] == len(read_stays_table(small)) - len(risks) > 0
    residuals = rows.groupby("stay_id").attribution.sum() - (stays.logit - stays.baseline_logit)
    np.testing.assert_allclose(residuals[stays.index], stays.completeness_error, atol=1e-6)
    assert stays.complete.all()
    assert rows.hour.max() == 47
    assert {"age", "sex", "weight"} <= set(rows.query("source == 'demographics'").name)
    charted = (
        read_events_table(small)
        .query(f"stay_id == {stays.index[0]} and name == 'Heart Rate' and hour < 48")
        .dropna(subset="value")
    )
    assert {f"{value:g} bpm" for value in charted.value} <= set(rows[rows.stay_id == stays.index[0]].value)


@pytest.mark.parametrize(
    ("flags", "column", "link"),
    [(["--phenotype", "shock"], "Shock", expit), (["--task", "length-of-stay", "--hour", 3], "remaining_hours", float)],
)
def test_explained_output_matches_prediction_for_selected_stay(model, small, tmp_path, flags, column, link):
    stay = read_stays_table(small).hours.between(30, 60).idxmax()
    _, stays = run_explain(model, small, tmp_path / "out", "--stays", stay, *flags)
    assert link(stays.logit[stay]) == pytest.approx(
        run_predict(model, small, tmp_path / "rows.parquet")[column][stay, stays.hour[stay]], rel=1e-4
    )
    assert [path.name for path in (tmp_path / "out/pages").iterdir()] == [f"stay-{stay}.html"]


def test_small_cohort_runs_without_spark_and_matches_spark(spark, model, small, tmp_path, monkeypatch):
    spark_results = run_explain(model, small, tmp_path / "spark", "--master", "local[2]")
    monkeypatch.setattr(attribution, "open_spark_runner", None)
    for actual, expected in zip(run_explain(model, small, tmp_path / "in_process"), spark_results, strict=True):
        # The completeness error is a difference of float32 logits, so rounding dominates it: use an absolute tolerance.
        pd.testing.assert_frame_equal(actual, expected, atol=1e-6)


def test_unknown_stay_id_is_rejected(model, small):
    assert "check its stay_id" in get_error_message(
        "explain", "--model", model, "--dataset", small, "--stays", "unknown"
    )


def test_global_attribution_tables_are_consistent_with_model(model, small):
    loaded_model = library.load_model(model)
    filters = loaded_model.filters(small)
    relevance = loaded_model.relevance(small)
    assert len(filters) == 3 * loaded_model.bundle.network.events.channels
    assert ((filters.activation == 0) == (filters.tokens.map(len) == 0)).all()
    assert set(relevance.task) == set(loaded_model.tasks)
    assert (relevance.raising >= 0).all() and (relevance.lowering < 0).any()
    assert loaded_model.neighbours("heart rate").similarity.is_monotonic_decreasing
    with pytest.raises(library.InputError, match="Heart Rate"):
        loaded_model.neighbours("Hart Rate")


def test_selected_stays_each_get_page_and_preserve_split_output(train, small, tmp_path):
    command = ["explain", "--model", train(small, "--epochs", 1) / "model", "--dataset", small, "--hour", 2]
    run_command(*command, "--out", tmp_path / "out", "--pages", 0)
    before = read_directory(tmp_path / "out")
    stay_ids = read_stays_table(small).query("hours > 2").index[:6]
    run_command(*command, "--out", tmp_path / "out", "--stays", *stay_ids)
    assert read_directory(tmp_path / "out") == before
    assert {path.stem for path in (tmp_path / "out-stays/pages").iterdir()} == {f"stay-{stay}" for stay in stay_ids}
