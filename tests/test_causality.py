"""End-to-end causality, from raw tables to `predict`: data after an hour must not affect that hour's prediction."""

from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

from efficare.models import paper
from tests.support.commands import run_predict
from tests.support.reference_paper import LeakyModel

CUTOFF = pd.Timedelta(hours=20)


def truncate_stays(tables, later_masks):
    stays = tables["ICUSTAYS"]
    stays["LOS"] = np.minimum(stays.LOS.astype(float), CUTOFF / pd.Timedelta(days=1))
    for name, rows in later_masks.items():
        tables[name] = tables[name][~rows]


def change_later_events(tables, later_masks):
    for name, rows in later_masks.items():
        changed = tables[name][rows].assign(VALUE="55")
        tables[name] = pd.concat([tables[name][~rows], changed, changed.assign(ITEMID="763")])


def change_outcomes_and_cohort(tables, later_masks):
    admissions = tables["ADMISSIONS"]
    admissions["DEATHTIME"] = admissions.DISCHTIME.where(admissions.DEATHTIME == "", "")
    tables["DIAGNOSES_ICD"]["ICD9_CODE"] = "4280"
    tables["PATIENTS"] = tables["PATIENTS"][::2]


@pytest.fixture(scope="module")
def build_altered(build, small_raw, tmp_path_factory):
    """Return a function that builds `small_raw` after an alteration, once for each alteration."""
    originals = {path.stem: pd.read_csv(path, dtype=str, keep_default_na=False) for path in small_raw.glob("*.csv")}
    admission_times = pd.to_datetime(originals["ICUSTAYS"].groupby("HADM_ID").INTIME.first())
    later_masks = {
        name: rows.filter(like="TIME").apply(pd.to_datetime).max(axis=1) > rows.HADM_ID.map(admission_times) + CUTOFF
        for name, rows in originals.items()
        if name.endswith("EVENTS")
    }

    @cache
    def build_altered(alter):
        tables = {name: rows.copy() for name, rows in originals.items()}
        alter(tables, later_masks)
        raw = tmp_path_factory.mktemp("altered")
        for name, rows in tables.items():
            pyarrow.csv.write_csv(pa.Table.from_pandas(rows, preserve_index=False), raw / f"{name}.csv")
        return build(raw)

    return build_altered


@pytest.fixture(params=[truncate_stays, change_later_events, change_outcomes_and_cohort])
def alteration(request):
    return request.param


@pytest.fixture(scope="module")
def paper_model(train, small):
    return train(small, "--preset", "paper") / "model"


def has_changed_predictions_before_cutoff(model, original, altered, directory):
    after = run_predict(model, altered, directory / "after.parquet").query("hour <= 20")
    before = run_predict(model, original, directory / "before.parquet").loc[after.index]
    assert len(after) > 500
    return not np.allclose(after, before, rtol=1e-5, atol=1e-6)


def test_predictions_before_cutoff_are_unchanged(model, small, build_altered, alteration, tmp_path):
    assert not has_changed_predictions_before_cutoff(model, small, build_altered(alteration), tmp_path)


def test_causality_check_detects_leaky_paper_model(
    paper_model, small, build_altered, alteration, tmp_path, monkeypatch
):
    monkeypatch.setattr(paper, "PaperModel", LeakyModel)
    has_changed = has_changed_predictions_before_cutoff(paper_model, small, build_altered(alteration), tmp_path)
    assert has_changed == (alteration is truncate_stays)
