"""Regression tests for bugs reported against similar MIMIC-III pipelines."""

from datetime import datetime, timedelta

import pandas as pd
import pytest

from tests.support.commands import read_events_table, read_json, read_stays_table, run_subprocess
from tests.support.mimic import ADMITTED, MimicBuilder, write_splits

TEXT_WITH_SPECIAL_CHARACTERS = 'Left, then "right" \\'


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    mimic = MimicBuilder().add_item(1, "Note").add_item(2, "Level").add_item(3, "Level")
    for age in (17, 18, 60, 300):
        mimic.add_stay(age, born=ADMITTED - timedelta(days=365 * age))
    mimic.add_event(18, 2, 1, TEXT_WITH_SPECIAL_CHARACTERS).add_event(18, 3, 1, "flagged", ERROR=1).add_event(
        18, 4, 1, "unflagged", ERROR=None
    )
    mimic.add_event(60, 2, 1, "late", stored=7.5).add_event(60, 9, 1, "early", stored=8).add_event(
        60, 59, 1, "after", stored=61
    )
    mimic.add_event(60, 24 * 365, 1, "a year off")
    mimic.add_stay(1, codes=["042"]).add_stay(2, codes=["0042"]).add_stay(3, codes=["0389", "389"]).add_stay(4, died=30)
    for stay_id in range(101, 107):
        mimic.add_stay(stay_id).add_event(stay_id, 1, 2, "1", VALUEUOM="g").add_event(
            stay_id, 1, 3, "1000", VALUEUOM="mg"
        )
    mimic.add_stay(200).add_event(200, 1, 2, "50").add_event(200, 1, 1, "held out")
    directory = mimic.write(tmp_path_factory.mktemp("regressions"))
    write_splits(directory / "splits.csv", train=[1, 2, 3, 4, 17, 18, 60, 300, *range(101, 107)], test=[200])
    return directory


@pytest.fixture(scope="module")
def dataset(build, raw):
    return build(raw, "--splits", raw / "splits.csv")


def read_note_hours(dataset, stay):
    return (
        read_events_table(dataset).query(f"stay_id == {stay} and name == 'Note'").set_index("text_value").hour.to_dict()
    )


def test_minors_are_excluded_and_age_is_capped_at_90(dataset):
    assert read_stays_table(dataset).age.reindex([17, 18, 60, 300]).fillna(-1).tolist() == [-1, 18, 60, 90]


def test_quotes_are_preserved_and_only_error_rows_are_dropped(dataset):
    assert read_note_hours(dataset, 18) == {TEXT_WITH_SPECIAL_CHARACTERS: 1, "unflagged": 3}


def test_event_is_available_at_max_of_chart_and_store_time(dataset):
    assert read_note_hours(dataset, 60) == {"late": 7, "early": 8}


def test_event_time_chart_ignores_store_time(build, raw):
    assert read_note_hours(build(raw, "--event-time", "chart"), 60) == {"late": 1, "early": 8, "after": 58}


def test_diagnosis_codes_keep_leading_zeros(dataset):
    stays = read_stays_table(dataset)
    assert 2 not in stays.index
    assert [list(stays.phenotypes[stay]) for stay in (1, 3)] == [[], [23]]
    assert read_json(dataset / "manifest.json")["notes"]["diagnoses_not_in_the_dictionary"] == 2


def test_icu_death_truncates_decompensation_but_not_length_of_stay(dataset):
    stay = read_stays_table(dataset).loc[4]
    assert (stay.last_decompensation_hour, stay.last_length_of_stay_hour) == (30, 60)
    assert read_json(dataset / "manifest.json")["notes"]["deaths_before_leaving_the_unit"] == 1


def test_quantile_edges_are_per_item_and_fitted_on_training_split(dataset):
    levels = pd.read_parquet(dataset / "vocabulary.parquet").query("name == 'Level'")
    assert {row.unit: set(row.quantile_edges) for row in levels.itertuples()} == {"g": {1}, "mg": {1000}}


@pytest.mark.slow
def test_daylight_saving_gap_does_not_shift_events(tmp_path):
    mimic = MimicBuilder().add_stay(1, admitted=datetime(2021, 3, 14, 0, 0), born=datetime(1960, 1, 1))
    raw = mimic.add_event(1, 2.5, 211, "81").add_event(1, 5.5, 211, "82").write(tmp_path / "raw")
    run_subprocess("efficare", "build", "--input", raw, "--dataset", tmp_path / "built", TZ="America/New_York")
    assert read_events_table(tmp_path / "built").hour.tolist() == [0, 2, 5]
