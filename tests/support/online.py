"""Helpers for online scoring tests: concurrent stays from a dataset, and comparison with batch predictions."""

import numpy as np
import pandas as pd

from tests.support.dataset_export import export_dataset

START = pd.Timestamp("2030-01-01 01:00")
HOUR = pd.Timedelta(hours=1)


def make_concurrent_stays(dataset, count=12, minutes_apart=97):
    """Return `count` stays shifted to start `minutes_apart` apart. They overlap, so each gets a distinct patient_id."""
    tables = export_dataset(dataset)
    stays = tables["stays"][:count].set_index("stay_id")
    shift = START + np.arange(count) * pd.Timedelta(minutes=minutes_apart) - stays.admitted_at
    events = tables["events"][tables["events"].stay_id.isin(stays.index)].reset_index(drop=True)
    events = events.assign(**{name: events[name] + events.stay_id.map(shift) for name in ("time", "available_at")})
    stays = stays.assign(**{name: stays[name] + shift for name in ("admitted_at", "discharged_at")})
    return stays.assign(patient_id=stays.index).reset_index(), events.assign(event_id=events.index)


def assert_matches_batch(rows, batch):
    rows = rows[rows.hour > 0].set_index(["stay_id", "hour"])[batch.columns]
    assert len(rows)
    np.testing.assert_allclose(rows, batch.loc[rows.index], rtol=1e-5)
