"""Upgrades the metadata and rows of an earlier scorer state format."""

from typing import Any

import numpy as np
import pyarrow as pa

from efficare.data.alignment import HAS_STORE_TIME, IS_INPUT
from efficare.data.events import HOUR_MICROSECONDS
from efficare.inference.online.records import RECORD
from efficare.io.arrays import to_microseconds
from efficare.io.timestamps import ALL_DATE_ORDERS, TIME, local_to_utc

FORMAT_1_RECORD = np.dtype(RECORD.descr[:5])


def upgrade_state_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    return {"date_orders": sorted(ALL_DATE_ORDERS)} | metadata


def upgrade_state_row(row: dict[str, Any], version: int, timezone: str | None) -> dict[str, Any]:
    """Upgrade a row of format 1, which had no digest or flags and stored local times if a time zone was set."""
    if version != 1:
        return row

    def to_utc(since_admission: np.ndarray) -> np.ndarray:
        local_times = pa.array(row["admitted"] + since_admission.astype(np.int64), TIME)
        return to_microseconds(local_to_utc(local_times, timezone))

    def compute_elapsed(since_admission: np.ndarray) -> np.ndarray:
        return (to_utc(since_admission) - admitted).clip(0)

    admitted = int(to_utc(np.zeros(1))[0])
    old_records = np.frombuffer(row["log"], FORMAT_1_RECORD)
    records = np.zeros(len(old_records), RECORD)
    for name in ("token", "value", "event_id"):
        records[name] = old_records[name]
    for name in ("available", "charted"):
        records[name] = compute_elapsed(old_records[name] * 1e6) // 1_000_000
    records["flags"] = IS_INPUT | HAS_STORE_TIME * (old_records["available"] != old_records["charted"])
    hours = row["hours"]
    if not np.isnan(hours):
        hours = compute_elapsed(np.round([hours * HOUR_MICROSECONDS]))[0] / HOUR_MICROSECONDS
    return row | {"admitted": admitted, "hours": hours, "log": records.tobytes()}
