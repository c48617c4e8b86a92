"""Stores a scorer's state as a Parquet file, one row per stay. Recurrent states are recomputed from the event logs."""

import json
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from efficare.artifacts.bundle import Bundle
from efficare.data.collate import DEMOGRAPHIC_FEATURE_COUNT
from efficare.data.vocabulary import UNKNOWN
from efficare.inference.online.event_log import EventLog
from efficare.inference.online.inputs import InputParser
from efficare.inference.online.migrations import upgrade_state_metadata, upgrade_state_row
from efficare.inference.online.stay_state import StayState
from efficare.io.dialect import Dialect
from efficare.io.timestamps import DetectedTimes
from efficare.utils.errors import InputError, require
from efficare.utils.outputs import write_file_atomically
from efficare.utils.schemas import SCHEMA_ERRORS, Schema, require_supported_version, serialize

FORMAT_VERSION = 2
STAYS_PER_ROW_GROUP = 100
SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "is_number": pa.bool_(),
        "admitted": pa.int64(),
        "hours": pa.float64(),
        "reported_hour": pa.int64(),
        "demographics": pa.list_(pa.float32(), DEMOGRAPHIC_FEATURE_COUNT),
        "log": pa.large_binary(),
    }
)


class StateMetadata(Schema):
    format_version: int
    model_fingerprint: str = msgspec.field(name="model")
    dialect: Dialect = msgspec.field(name="style")
    date_orders: list[str]
    utc_offset_flags: list[bool] = msgspec.field(name="zone_uses")


def write_state(path: Path, bundle: Bundle, parser: InputParser, states: dict[str, StayState]) -> None:
    date_orders, utc_offset_flags = sorted(parser.times.date_orders), sorted(parser.times.utc_offset_flags)
    metadata = StateMetadata(FORMAT_VERSION, bundle.fingerprint, parser.dialect, date_orders, utc_offset_flags)
    schema = SCHEMA.with_metadata({"efficare scorer": json.dumps(serialize(metadata))})
    options = {"write_page_checksum": True, "use_dictionary": False, "write_statistics": False, "compression": "lz4"}
    with (
        write_file_atomically(path, durable=True) as temporary_path,
        pq.ParquetWriter(temporary_path, schema, **options) as writer,
    ):
        for group in batched(states.items(), STAYS_PER_ROW_GROUP, strict=False):
            writer.write_table(pa.Table.from_pylist([serialize_stay(key, state) for key, state in group], schema))


def serialize_stay(key: str, state: StayState) -> dict[str, Any]:
    row = {"key": key, "is_number": isinstance(state.stay_id, int), "admitted": state.admitted, "hours": state.hours}
    row |= {"reported_hour": state.reported_hour, "demographics": state.initial_demographics}
    return row | {"log": state.log.packed}


def deserialize_stay(row: dict[str, Any], vocabulary_size: int) -> StayState:
    log = EventLog(row["log"])
    token = log.get_records()["token"]
    if ((token < UNKNOWN) | (token >= vocabulary_size)).any():
        raise ValueError("a token is out of range")
    stay_id = int(row["key"]) if row["is_number"] else row["key"]
    demographics = np.array(row["demographics"], np.float32)
    return StayState(stay_id, row["admitted"], row["hours"], demographics, log, row["reported_hour"])


def read_state(path: Path, bundle: Bundle) -> tuple[InputParser, dict[str, StayState]]:
    states = {}
    require(path.is_file(), f"{path} does not exist; start with model.scorer()")
    try:
        with pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False) as file:
            values = json.loads(file.schema_arrow.metadata[b"efficare scorer"])
            require_supported_version(path, values["format_version"], FORMAT_VERSION)
            metadata = msgspec.convert(upgrade_state_metadata(values), StateMetadata)
            require(
                metadata.model_fingerprint == bundle.fingerprint,
                f"{path} is the state of another model; load that model, or start with model.scorer()",
            )
            for row in (row for group in range(file.num_row_groups) for row in file.read_row_group(group).to_pylist()):
                row = upgrade_state_row(row, metadata.format_version, metadata.dialect.timezone)
                states[row["key"]] = deserialize_stay(row, len(bundle.vocabulary))
            times = DetectedTimes(frozenset(metadata.date_orders), frozenset(metadata.utc_offset_flags))
            return InputParser(metadata.dialect, times), states
    except (pa.ArrowException, OSError, *SCHEMA_ERRORS):
        raise InputError(f"{path} is damaged or is not a scorer state file; start with model.scorer()") from None
