import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from efficare import InputError, load_model
from tests.support.commands import run_predict, run_subprocess
from tests.support.online import HOUR, START, assert_matches_batch, make_concurrent_stays


@pytest.fixture(scope="module")
def cohort(model, small, tmp_path_factory):
    return (
        load_model(model),
        *make_concurrent_stays(small),
        run_predict(model, small, tmp_path_factory.mktemp("batch") / "rows.parquet"),
    )


def replay_and_compare(model, stays, events, batch, arrival_times, hours):
    """Score hourly, and compare each stay that has no overdue event with `batch`. Return the scorer."""
    scorer = model.scorer()
    scorer.admit(stays)
    compared_row_count = 0
    for hour in range(hours):
        now = START + hour * HOUR
        scorer.add(events[(arrival_times <= now) & (arrival_times > now - HOUR)].sample(frac=1, random_state=0))
        rows = scorer.score(now)
        overdue = events.stay_id[(events.available_at <= now) & (arrival_times > now)]
        comparable_rows = rows[~rows.stay_id.isin(overdue) & (rows.hour > 0)]
        if len(comparable_rows):
            assert_matches_batch(comparable_rows, batch)
            compared_row_count += len(comparable_rows)
    # Staggered admissions and overdue events exclude some stay-hours, but at least a third must remain.
    assert compared_row_count >= len(stays) * hours // 3
    return scorer


def test_model_predict_matches_predict_command(cohort):
    model, stays, events, batch = cohort
    for tables in (
        (stays, events.sample(frac=1, random_state=0)),
        map(pa.Table.from_pandas, (stays, events.astype(str))),
    ):
        rows = model.predict(*tables)
        assert list(rows.columns) == ["stay_id", "hour", *batch.columns]
        assert len(rows) == len(batch.loc[stays.stay_id])
        assert_matches_batch(rows, batch)


@pytest.mark.parametrize("late_fraction", [0, 0.003])
def test_replay_matches_batch_for_stays_without_overdue_events(cohort, late_fraction):
    _, _, events, _ = cohort
    replay_and_compare(
        *cohort, events.available_at + (np.random.default_rng(0).random(len(events)) < late_fraction) * 3 * HOUR, 60
    )


def test_replay_matches_batch_on_mimic_demo(train, demo_iii, preset, tmp_path):
    model = train(demo_iii, "--preset", preset) / "model"
    stays, events = make_concurrent_stays(demo_iii)
    arrival_times = events.available_at + (np.random.default_rng(0).random(len(events)) < 0.003) * 3 * HOUR
    replay_and_compare(
        load_model(model), stays, events, run_predict(model, demo_iii, tmp_path / "rows.parquet"), arrival_times, 50
    )


def test_scores_match_batch_with_duplicate_events_and_non_monotonic_now(cohort):
    model, stays, events, batch = cohort
    scorer = model.scorer()
    scorer.admit(stays)
    scorer.add(events.assign(available_at=events.available_at + 2 * HOUR))
    scorer.score(START + 40 * HOUR)
    for event_subset in (events[::2], events, events[:100]):
        scorer.add(event_subset)
    for hours in (40, 20, 45):
        assert_matches_batch(scorer.score(START + hours * HOUR), batch)


def test_saved_state_restores_and_rejects_other_model_or_truncated_file(cohort, train, small, tmp_path):
    model, _, events, batch = cohort
    scorer = replay_and_compare(*cohort, events.available_at, 30)
    path = tmp_path / "state.parquet"
    now = START + 29 * HOUR
    scorer.save(path)
    restored = model.scorer(path)
    pd.testing.assert_frame_equal(restored.score(now), scorer.score(now), rtol=1e-5)
    restored.add(events)
    assert_matches_batch(restored.score(now + 9 * HOUR), batch)
    with pytest.raises(InputError, match="another model"):
        load_model(train(small, "--epochs", 1, "--seed", 5) / "model").scorer(path)
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(InputError, match="damaged"):
        model.scorer(path)


def test_monitoring_columns_detect_renamed_items_and_stopped_feed(cohort, small):
    model, stays, events, _ = cohort
    stays = stays[stays.discharged_at > START + 50 * HOUR][:3]
    healthy, renamed, stopped = stays.stay_id
    events, is_after_cutoff = events[events.stay_id.isin(stays.stay_id)], events.available_at > START + 30 * HOUR
    events = events.assign(item=events["item"].mask(is_after_cutoff & (events.stay_id == renamed), "new"))
    scorer = model.scorer()
    scorer.admit(stays)
    scorer.add(events[~(is_after_cutoff[events.index] & (events.stay_id == stopped))])
    rows = scorer.score(START + 50 * HOUR).set_index("stay_id")
    assert rows.unknown_share[healthy] < 0.4 < 0.8 < rows.unknown_share[renamed]
    assert rows.hours_since_last_event[healthy] < 3 < 20 <= rows.hours_since_last_event[stopped]


def test_scorer_attributions_match_dataset_attributions(cohort, small):
    model, stays, events, _ = cohort
    scorer = model.scorer()
    stay = stays[stays.discharged_at > START + 50 * HOUR].stay_id.iloc[0]
    scorer.admit(stays)
    scorer.add(events)
    hour = scorer.score(START + 40 * HOUR).set_index("stay_id").hour[stay]
    actual = scorer.explain(stay)
    expected, _ = model.explain(small, str(stay), hour=hour)
    pd.testing.assert_series_equal(*(rows.groupby("name").attribution.sum() for rows in (actual, expected)), atol=1e-4)
    scorer.discharge(stay)
    assert stay not in scorer.score(START + 41 * HOUR).stay_id.values


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"stay_id": "unknown"}, "row 1: stay_id is not admitted"),
        ({"time": "noon"}, "row 1: time is not a time"),
        ({"time": "2030-01-01T10:00:00Z"}, "timezone="),
        ({"time": None}, "time is empty"),
        ({"value": [[1], [2]]}, "value contains lists or objects"),
    ],
)
def test_invalid_event_raises_and_leaves_state_unchanged(cohort, overrides, expected):
    model, stays, events, _ = cohort
    scorer = model.scorer()
    scorer.admit(stays)
    with pytest.raises(InputError, match=expected):
        scorer.add(events[:2].assign(**overrides))
    assert scorer.score(START + 30 * HOUR).unknown_share.isna().all()


@pytest.mark.slow
def test_scoring_requires_no_optional_dependencies(model):
    script = f"""
import sys
sys.modules |= dict.fromkeys(["pyspark", "petastorm", "horovod", "fasttext", "mlflow", "lightgbm", "upath"])
import efficare, pandas
scorer = efficare.load_model({str(model)!r}).scorer()
scorer.admit(pandas.DataFrame({{"stay_id": ["a"], "admitted_at": "2030-01-01 08:00", "age": 70}}))
print(scorer.score("2030-01-01 10:30").hour[0], scorer.explain("a").name[0])
"""
    assert run_subprocess(sys.executable, "-c", script).split() == ["2", "age"]


def make_one_stay_scorer(model, **overrides):
    scorer = model.scorer()
    scorer.admit(pd.DataFrame({"stay_id": ["a"], "admitted_at": START, "age": 83, "sex": "F"} | overrides))
    return scorer


def test_timestamps_beyond_max_stay_hours_are_rejected(cohort):
    model, _, events, _ = cohort
    with pytest.raises(InputError, match="limit of 20,000 hours"):
        make_one_stay_scorer(model).score("2203-01-01 10:00")
    with pytest.raises(InputError, match="limit of 20,000 hours"):
        make_one_stay_scorer(model, admitted_at="1930-01-01 10:00").score(START)
    with pytest.raises(InputError, match="limit of 20,000 hours"):
        make_one_stay_scorer(model).add(events[:1].assign(stay_id="a", time="2203-01-01 10:00", available_at=None))


@pytest.mark.parametrize("now", [pd.NaT, None, np.datetime64("NaT", "us"), ""])
def test_null_or_empty_now_is_rejected(cohort, now):
    with pytest.raises(InputError, match="now"):
        make_one_stay_scorer(cohort[0]).score(now)


def test_stay_admitted_after_now_has_nan_outputs(cohort):
    row = make_one_stay_scorer(cohort[0]).score(START - 5 * HOUR).iloc[0]
    assert row[["mortality", "unknown_share", "hours_since_last_event"]].isna().all()


def test_rejected_admit_does_not_set_timezone_mode(cohort):
    model, stays, _, _ = cohort
    scorer = model.scorer()
    stay_with_offset = stays[:1].assign(admitted_at="2030-01-01T00:00Z", discharged_at=None)
    with pytest.raises(InputError, match="age is negative"):
        scorer.admit(stay_with_offset.assign(age=-3))
    scorer.admit(stays)
    assert len(scorer.score(START + 5 * HOUR)) == len(stays)


def test_adding_discharge_time_preserves_age_and_sex(cohort):
    scorer = make_one_stay_scorer(cohort[0])
    before = scorer.score(START + 5 * HOUR)
    scorer.admit(pd.DataFrame({"stay_id": ["a"], "admitted_at": START, "discharged_at": START + 5 * HOUR}))
    pd.testing.assert_series_equal(scorer.score(START + 9 * HOUR).mortality, before.mortality)


def test_repeated_admit_with_null_discharge_preserves_discharge_time(cohort):
    model, stays, _, _ = cohort
    scorer = model.scorer()
    scorer.admit(stays[:1].assign(discharged_at=START + 5 * HOUR))
    scorer.admit(stays[:1].assign(discharged_at=None))
    assert scorer.score(START + 9 * HOUR).hour.tolist() == [5]


def test_name_column_is_optional_with_item_column(cohort):
    model, stays, events, batch = cohort
    scorer = model.scorer()
    scorer.admit(stays)
    scorer.add(events.drop(columns="name"))
    assert_matches_batch(scorer.score(START + 30 * HOUR), batch)


def test_restored_scorer_applies_its_arguments(cohort, tmp_path):
    model, stays, events, _ = cohort
    scorer = model.scorer(decimal="point")
    scorer.admit(stays)
    scorer.save(tmp_path / "state.parquet")
    restored = model.scorer(tmp_path / "state.parquet", missing_codes=[-999])
    restored.add(events.query("name == 'Heart Rate'").assign(value=-999))
    pd.testing.assert_frame_equal(restored.score(START + 30 * HOUR), scorer.score(START + 30 * HOUR))
    assert restored.parser.dialect.decimal == "point"
    with pytest.raises(InputError, match="cannot restore with timezone='Europe/Berlin'"):
        model.scorer(tmp_path / "state.parquet", timezone="Europe/Berlin")
