"""Parses in-memory `stays` and `events` tables with the same rules that `efficare build` applies to files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data.collate import encode_demographics
from efficare.data.generic_schema import EVENT_COLUMNS, STAY_COLUMNS, validate_stays
from efficare.io.arrays import to_microseconds
from efficare.io.columns import (
    NON_NULL_TIME_OF_DAY,
    NUMBER_COLUMN_TYPES,
    Columns,
    ColumnType,
    DetectedDialect,
    convert_table,
    locate_columns,
)
from efficare.io.dialect import CellError, Dialect
from efficare.io.timestamps import MIXED_ZONES_MESSAGE, DetectedTimes
from efficare.utils.errors import InputError, require

type Table = pd.DataFrame | pa.Table | pa.RecordBatch
TimestampLike = str | datetime | np.datetime64


class Admissions(NamedTuple):
    key: list[str]
    stay_id: list[object]
    """The id as passed by the caller."""
    admitted: np.ndarray
    """Microseconds since the Unix epoch, like event times."""
    hours: np.ndarray
    """The length of stay, or NaN if the stay is still open."""
    demographics: np.ndarray


def raise_for_invalid_rows(table_name: str, is_invalid: np.ndarray | pd.Series, message: str) -> None:
    if is_invalid.any():
        raise InputError(f"{table_name}, row {np.argmax(np.asarray(is_invalid == 1)) + 1}: {message}")


def has_event_ids(events: pa.RecordBatch) -> bool:
    return bool(pc.any(pc.not_equal(events["event_id"].dictionary, "")).as_py())


def as_arrow(column: pd.Series, column_type: ColumnType) -> pa.Array:
    """Convert a column to Arrow. An object column that mixes numbers, strings and times becomes strings."""
    try:
        return pa.array(column, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError, OverflowError:
        cells = column.astype(object).map(format_without_decimal_mark) if column_type in NUMBER_COLUMN_TYPES else column
        return pa.array(cells.astype("string"))


def format_without_decimal_mark(cell: object) -> object:
    """Format 7.405 as `7405e-3`, which parses the same whichever decimal mark the column's strings use."""
    if not isinstance(cell, float | np.floating | Decimal) or not math.isfinite(cell):
        return cell
    mantissa, _, exponent = str(cell).lower().partition("e")
    integer_part, _, decimals = mantissa.partition(".")
    return f"{integer_part}{decimals}e{int(exponent or 0) - len(decimals)}"


@dataclass
class InputParser:
    """Parses input tables. It stores the detected time formats, since later tables must be consistent with them."""

    dialect: Dialect
    times: DetectedTimes = field(default_factory=DetectedTimes)

    def parse_table(self, table_name: str, table: Table, columns: Columns) -> tuple[pa.Table, pa.RecordBatch]:
        """Return the requested columns, both raw and converted."""
        require(isinstance(table, Table.__value__), f"{table_name} must be a pandas or Arrow table")
        is_pandas = isinstance(table, pd.DataFrame)
        header = map(str, table.columns) if is_pandas else table.column_names
        arrays = {}
        for name, index in locate_columns(table_name, header, columns).items():
            arrays[name] = as_arrow(table.iloc[:, index], columns[name].column_type) if is_pandas else table[index]
            is_nested = pa.types.is_nested(arrays[name].type)
            require(not is_nested, f"{table_name}: {name} contains lists or objects, not scalars")
        raw = pa.table(arrays)
        try:
            detected = DetectedDialect.from_sample(raw, columns)
            merged_times = detected.times.merge(self.times)
            mixed_zones_message = f"{table_name}: {MIXED_ZONES_MESSAGE.replace('--timezone', 'timezone=')}"
            require(len(merged_times.utc_offset_flags) < 2 or self.dialect.timezone, mixed_zones_message)
            detected = replace(detected, times=detected.times.resolve_with(merged_times))
            converted = convert_table(raw, columns, self.dialect, detected, ",")
        except CellError as error:
            raise InputError(f"{table_name}, row {error.row + 1}: {error}") from None
        self.times = merged_times
        return raw, converted

    def update_dialect(self, options: Mapping[str, Any], has_stays: bool) -> None:
        """Replace the fields of the dialect that `options` names."""
        dialect = replace(self.dialect, **options)
        # Times without an offset are stored as written if there is no time zone, and otherwise in UTC.
        toggles_timezone = bool(dialect.timezone) != bool(self.dialect.timezone)
        require(
            not (has_stays and toggles_timezone and False in self.times.utc_offset_flags),
            f"cannot restore with timezone={dialect.timezone!r}: the state's times were read with "
            f"timezone={self.dialect.timezone!r}; omit the argument, or start with model.scorer()",
        )
        self.dialect = dialect

    def parse_timestamp(self, now: TimestampLike) -> int:
        _, converted = self.parse_table("score", pd.DataFrame({"now": [now]}), {"now": NON_NULL_TIME_OF_DAY})
        return int(to_microseconds(converted["now"])[0])

    def parse_stays(self, table: Table) -> Admissions:
        raw, converted = self.parse_table("stays", table, STAY_COLUMNS)
        stays = converted.to_pandas().astype({"stay_id": str, "sex": str})
        stays = validate_stays(stays, self.dialect, partial(raise_for_invalid_rows, "stays"))
        return Admissions(
            key=stays.stay_id.tolist(),
            stay_id=raw["stay_id"].to_pylist(),
            admitted=to_microseconds(converted["admitted_at"]),
            hours=stays.hours.to_numpy(),
            demographics=encode_demographics(stays.age.to_numpy(), stays.sex.map({"F": 1, "M": 0}).to_numpy(float)),
        )

    def parse_events(self, table: Table) -> pa.RecordBatch:
        raw, converted = self.parse_table("events", table, EVENT_COLUMNS)
        require({"name", "item"} & set(raw.column_names), "events has no column name; add it, or correct the header")
        return converted
