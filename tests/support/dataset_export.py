"""Converts a built dataset back to stays and events tables in the generic input schema."""

from pathlib import Path

import pandas as pd


def export_dataset(dataset: Path, split: str | None = None) -> dict[str, pd.DataFrame]:
    filters = [("split", "=", split)] if split else None
    stays, events = (pd.read_parquet(dataset / name, filters=filters) for name in ("stays.parquet", "events"))
    events = events.merge(stays[["stay", "stay_id", "admitted_at"]]).merge(pd.read_parquet(dataset / "items.parquet"))
    events = events.merge(pd.read_parquet(dataset / "texts"), how="left")
    events = events.assign(
        time=events.admitted_at + pd.to_timedelta(events.charted, "s"),
        available_at=events.admitted_at + pd.to_timedelta(events.available, "s"),
        value=events.value.astype("string").fillna(events.text_value),
        item=events.key,
    )
    stays = stays.assign(
        discharged_at=stays.admitted_at + pd.to_timedelta(stays.hours, "h").dt.round("ms"),
        died_in_hospital=stays.mortality,
    )
    return {
        "stays": stays[["stay_id", "patient_id", "admitted_at", "discharged_at", "age", "sex", "died_in_hospital"]],
        "events": events[["stay_id", "time", "available_at", "source", "item", "name", "unit", "value"]],
    }
