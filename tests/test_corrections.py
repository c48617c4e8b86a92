"""From the hour a correction becomes available, predictions equal those for a record without the error."""

import numpy as np
import pandas as pd
import pytest

from efficare import load_model
from tests.support.commands import read_history, read_json, run_evaluate, run_predict
from tests.support.exports import make_export, write_csvs
from tests.support.mimic import write_splits
from tests.support.online import HOUR, START, assert_matches_batch, make_concurrent_stays

LAST_HOUR = 50


def add_corrections(events, seed):
    """Add three rounds of corrections: changed values, changed items, value pairs, retractions and duplicates."""
    random = np.random.default_rng(seed)
    versions = [events.assign(retracted=False)]
    for fraction in (0.02, 0.4, 0.4):
        rows = versions[-1].sample(frac=fraction, random_state=random)
        replacements = events.sample(len(rows), random_state=random)
        correction_type = random.integers(0, 5, len(rows))
        rows["value"] = np.select(
            [correction_type <= 1, correction_type == 2], [replacements.value, "130/70"], rows.value
        )
        for column in ("source", "item", "name", "unit"):
            rows[column] = np.where(correction_type == 1, replacements[column], rows[column])
        rows["retracted"] = correction_type == 3
        rows["available_at"] += pd.to_timedelta(random.integers(1, 600, len(rows)), "min")
        versions.append(rows)
    return pd.concat(versions, ignore_index=True).sample(frac=1, random_state=random)


def resolve_events_as_of(events, now):
    available_events = events[events.available_at <= now].sort_values("available_at")
    first_available = available_events.groupby("event_id").available_at.transform("min")
    latest = available_events.assign(available_at=first_available).drop_duplicates("event_id", keep="last")
    return latest[~latest.retracted].drop(columns=["event_id", "retracted"])


@pytest.fixture(scope="module")
def export(small):
    """Stays with the same admission time, so that each hour maps to a single timestamp, and their events."""
    stays, events = make_concurrent_stays(small, minutes_apart=0)
    stays = stays[stays.discharged_at > START + LAST_HOUR * HOUR][:3]
    stays = stays.assign(discharged_at=START + LAST_HOUR * HOUR, died_in_hospital=[0, 1, 0])
    return stays, add_corrections(events[events.stay_id.isin(stays.stay_id) & (events.time < START + 50 * HOUR)], 0)


@pytest.fixture(scope="module")
def dataset(build, export, tmp_path_factory):
    return build(write_csvs(tmp_path_factory.mktemp("corrected"), dict(zip(("stays", "events"), export, strict=True))))


@pytest.fixture(scope="module")
def expected(model, export):
    stays, events = export
    loaded_model = load_model(model)
    hourly_predictions = []
    for hour in range(1, LAST_HOUR + 1):
        rows = loaded_model.predict(stays, resolve_events_as_of(events, START + hour * HOUR))
        hourly_predictions.append(rows[rows.hour == hour])
    return pd.concat(hourly_predictions).set_index(["stay_id", "hour"]).sort_index()


def test_dataset_predictions_apply_corrections(model, dataset, expected, tmp_path):
    assert_matches_batch(run_predict(model, dataset, tmp_path / "rows.parquet").reset_index(), expected)
    run_evaluate(model, dataset, tmp_path, "--split", "all")
    actual = pd.read_csv(tmp_path / "predictions/in-hospital-mortality.csv").set_index("stay").prediction
    np.testing.assert_allclose(actual, expected.mortality.xs(48, level="hour")[actual.index], rtol=1e-4)


def test_manifest_row_counts_include_corrections(export, dataset):
    (row_counts,) = read_json(dataset / "manifest.json")["ledger"].values()
    assert row_counts["rows"] == len(export[1])
    assert {"retracts_an_event", "repeats_an_event_id", "replaced_before_it_counted"} <= set(row_counts["dropped"])


def test_in_memory_predictions_apply_corrections(model, export, expected):
    stays, events = export
    assert_matches_batch(load_model(model).predict(stays, events), expected)
    uncorrected = load_model(model).predict(stays, events.drop(columns=["event_id", "retracted"]))
    assert not np.allclose(uncorrected.mortality, expected.mortality, rtol=1e-4)


@pytest.mark.parametrize("arrival", ["when available", "all at once"])
def test_online_scorer_applies_corrections_across_restart(model, export, expected, tmp_path, arrival):
    stays, events = export
    loaded_model = load_model(model)
    arrival_times = events.available_at.dt.ceil("h") if arrival == "when available" else START
    scorer = loaded_model.scorer()
    scorer.admit(stays)
    for hour in range(LAST_HOUR + 1):
        scorer.add(events[pd.Series(arrival_times, events.index) == START + hour * HOUR])
        if hour:
            assert_matches_batch(scorer.score(START + hour * HOUR), expected)
        if hour == 20:
            scorer.save(tmp_path / "state.parquet")
            scorer = loaded_model.scorer(tmp_path / "state.parquet")
    assert_matches_batch(scorer.score(START + 9 * HOUR), expected)


def test_attributions_apply_corrections(model, export, dataset):
    stays, events = export
    loaded_model = load_model(model)
    hour = 14
    stay = stays.stay_id.iloc[0]
    attributions = [loaded_model.explain(dataset, str(stay), hour=hour)[0]]
    for record in (events, resolve_events_as_of(events, START + hour * HOUR)):
        scorer = loaded_model.scorer()
        scorer.admit(stays)
        scorer.add(record)
        scorer.score(START + hour * HOUR)
        attributions.append(scorer.explain(stay))
    *actual_totals, expected_totals = (
        rows.groupby(["name", "hour"]).attribution.agg(["size", "sum"]) for rows in attributions
    )
    for totals in actual_totals:
        pd.testing.assert_frame_equal(totals, expected_totals, atol=1e-4)


@pytest.mark.parametrize("has_store_times", [True, False])
def test_tied_versions_resolve_identically_in_batch_and_online(model, export, build, tmp_path, has_store_times):
    stays, events = export
    events = events.drop_duplicates("event_id").query("not retracted")
    tied_versions = events.sample(frac=0.3, random_state=0)
    tied_versions = tied_versions.assign(
        value=np.roll(tied_versions.value, 1), retracted=np.arange(len(tied_versions)) % 4 == 0
    )
    if not has_store_times:
        events, tied_versions = (rows.drop(columns="available_at") for rows in (events, tied_versions))
    dataset = build(write_csvs(tmp_path, {"stays": stays, "events": pd.concat([tied_versions, events])}))
    batch = run_predict(model, dataset, tmp_path / "rows.parquet")
    loaded_model = load_model(model)
    for parts in ((events, tied_versions), (tied_versions, events)):
        assert_matches_batch(loaded_model.predict(stays, pd.concat(parts)), batch)
        scorer = loaded_model.scorer()
        scorer.admit(stays)
        for part in parts:
            scorer.add(part)
            rows = scorer.score(START + 30 * HOUR)
        assert_matches_batch(rows, batch)


def test_validation_and_calibration_ignore_retracted_events(build, train, tmp_path):
    """Only validation stays have events that are retracted, so both datasets train the same weights."""
    tables = make_export(80)
    splits = write_splits(tmp_path / "splits.csv", train=range(1, 41), val=range(41, 81))
    erroneous_events = tables["events"].query("stay_id > 140 and stay_id % 3 == 0 and name == 'Heart Rate'")
    erroneous_events = erroneous_events.assign(
        time=erroneous_events.time + HOUR, value=20, event_id=range(len(erroneous_events))
    )
    retractions = erroneous_events.assign(retracted=True, available_at=erroneous_events.time + 2 * HOUR)
    results = []
    for name, events in {"clean": [], "retracted": [erroneous_events, retractions]}.items():
        raw = write_csvs(tmp_path / name, tables | {"events": pd.concat([tables["events"], *events])})
        dataset = build(raw, "--splits", splits)
        run = train(dataset, "--tasks", "in-hospital-mortality", "--preset", "paper")
        calibration = read_json(run / "model/model.json")["calibration"]
        results.append(
            [*(epoch["val/score"] for epoch in read_history(run)), *calibration["slope"], *calibration["intercept"]]
        )
    np.testing.assert_allclose(*results, rtol=1e-4)
