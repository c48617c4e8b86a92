"""Mapping fields. Each reads one attribute, such as event time, from a column, a constant or a combination."""

from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import field

from efficare.adapters.base import coalesce_values
from efficare.adapters.mapping.config_node import CellText, ConfigNode, TomlTable
from efficare.io.arrays import MISSING_TIME, factorize_rows, to_microseconds
from efficare.io.columns import ColumnType, make_blank_column
from efficare.io.text import TRAILING_ZEROS, normalize_text, replace_dictionary

MICROSECONDS_PER_UNIT = {"seconds": 1e6, "minutes": 6e7, "hours": 3.6e9, "days": 8.64e10}
# About 300 years. A larger offset is a placeholder, and would overflow.
MAX_OFFSET_MICROSECONDS = 1e16
NAME_SEPARATOR = ": "

Conditions = dict[str, tuple[CellText, ...]]
"""The values to match, by column name."""


class ColumnRequest(NamedTuple):
    """A column to read, its type, and the location in the mapping file that references it."""

    column: str
    column_type: ColumnType
    location: str


class ColumnAccessor(NamedTuple):
    """Access to the columns of a block by name and type."""

    row_count: int
    get_column: Callable[[str, ColumnType], pa.Array]


def normalize_for_matching(strings: pa.Array) -> pa.Array:
    """Normalize strings so that mapping values match cells case-insensitively, and 1 matches 1.0."""
    return pc.replace_substring_regex(normalize_text(strings), TRAILING_ZEROS, r"\1\3")


def find_match_indices(strings: pa.Array, candidates: list[str]) -> pa.Array:
    return pc.index_in(normalize_for_matching(strings), normalize_for_matching(pa.array(candidates, pa.string())))


def list_condition_requests(node: ConfigNode, key: str) -> list[ColumnRequest]:
    """Return the columns of the Conditions at `key`, which may be absent."""
    return [ColumnRequest(column, ColumnType.NAME, node[key][column].location) for column in node.value.get(key, ())]


def match_conditions(accessor: ColumnAccessor, where: Conditions, unless: Conditions) -> np.ndarray:
    """Return a mask of the rows that match every condition of `where` and none of `unless`."""
    mask = np.ones(accessor.row_count, bool)
    for conditions, should_match in ((where, True), (unless, False)):
        for name, values in conditions.items():
            column = accessor.get_column(name, ColumnType.NAME)
            is_listed = np.asarray(find_match_indices(column.dictionary, list(values)).is_valid())
            mask &= (is_listed == should_match)[column.indices.to_numpy()]
    return mask


class FilteredTable(TomlTable, kw_only=True):
    where: Conditions = field(default_factory=dict)
    unless: Conditions = field(default_factory=dict)

    @property
    def has_filter(self) -> bool:
        return bool(self.where or self.unless)

    def list_column_requests(self) -> list[ColumnRequest]:
        return list_condition_requests(self.node, "where") + list_condition_requests(self.node, "unless")

    def compute_filter_mask(self, accessor: ColumnAccessor) -> np.ndarray:
        return match_conditions(accessor, self.where, self.unless)


class Field(FilteredTable, kw_only=True):
    shorthand_key = "column"
    form_keys: ClassVar[tuple[str, ...]]
    """The keys of which exactly one must be present."""
    column_type: ClassVar[ColumnType]
    """The type that the field's columns are parsed as."""
    column: str | None = None
    first: list[Self] = field(default_factory=list)

    def __post_init__(self) -> None:
        form_node = self.node[self.node.require_one_of(*self.form_keys)]
        form_node.require(form_node.value != [], "is empty; name a column")

    @property
    def parts(self) -> list[Self]:
        return self.first

    @property
    def request(self) -> ColumnRequest | None:
        """The column that the field reads, or None if it is a constant or has `parts`."""
        return None if self.column is None else ColumnRequest(self.column, self.column_type, self.node.location)

    def iter_leaves(self) -> Iterator[Self]:
        """Yield the column and constant fields that this field is composed of."""
        return (leaf for part in self.parts for leaf in part.iter_leaves()) if self.parts else iter([self])

    def list_column_requests(self) -> list[ColumnRequest]:
        part_requests = (request for part in self.parts for request in part.list_column_requests())
        return [*filter(None, [self.request]), *super().list_column_requests(), *part_requests]


class TextField(Field, kw_only=True):
    form_keys = ("column", "constant", "first", "join")
    column_type = ColumnType.TEXT
    constant: CellText | None = None
    join: list[Self] = field(default_factory=list)
    values: dict[str, CellText] = field(default_factory=dict)
    otherwise: CellText | None = None
    without_prefix: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.node.require(self.values or self.otherwise is None, "has otherwise, but no values; add them")

    @property
    def parts(self) -> list[Self]:
        return self.first or self.join

    def read_text(self, accessor: ColumnAccessor) -> pa.DictionaryArray:
        """Return the field's string for each row, or an empty string if it is missing."""
        if self.first:
            column = reduce(coalesce_values, (part.read_text(accessor) for part in self.first))
        elif self.join:
            column = join_text_parts([part.read_text(accessor) for part in self.join])
        elif self.column is None:
            column = replace_dictionary(make_blank_column(accessor.row_count), pa.array([self.constant]))
        else:
            column = accessor.get_column(self.column, self.column_type)
        column = replace_dictionary(column, self.transform_strings(column.dictionary))
        if not self.has_filter:
            return column
        blank_index = np.int32(len(column.dictionary))
        indices = np.where(self.compute_filter_mask(accessor), column.indices.to_numpy(), blank_index)
        return pa.DictionaryArray.from_arrays(indices, pa.concat_arrays([column.dictionary, pa.array([""])]))

    def transform_strings(self, strings: pa.Array) -> pa.Array:
        if self.without_prefix:
            suffixes = pc.utf8_slice_codeunits(strings, len(self.without_prefix))
            strings = pc.if_else(pc.starts_with(strings, self.without_prefix), suffixes, strings)
        if not self.values:
            return strings
        mapped = pa.array(list(self.values.values())).take(find_match_indices(strings, list(self.values)))
        fallback = strings if self.otherwise is None else pc.if_else(pc.equal(strings, ""), "", self.otherwise)
        return pc.coalesce(mapped, fallback)


class IdField(TextField):
    column_type = ColumnType.ID


class KeyField(TextField):
    column_type = ColumnType.KEY


class NameField(TextField):
    column_type = ColumnType.NAME


class ValueField(TextField):
    column_type = ColumnType.VALUE


class TimeField(Field, kw_only=True):
    """A column of timestamps, or an offset from admission that is a column or a constant."""

    form_keys = ("column", "first", *MICROSECONDS_PER_UNIT)
    column_type = ColumnType.TIME
    seconds: str | float | None = None
    minutes: str | float | None = None
    hours: str | float | None = None
    days: str | float | None = None

    @cached_property
    def offset_unit(self) -> str | None:
        return next((unit for unit in MICROSECONDS_PER_UNIT if unit in self.node), None)

    @property
    def request(self) -> ColumnRequest | None:
        if self.offset_unit and isinstance(column := getattr(self, self.offset_unit), str):
            return ColumnRequest(column, ColumnType.OFFSET, self.node.location)
        return super().request

    def list_day_end_requests(self) -> list[ColumnRequest]:
        leaves = self.iter_leaves()
        return [ColumnRequest(leaf.column, ColumnType.DAY_END, leaf.node.location) for leaf in leaves if leaf.column]

    def read_time(self, accessor: ColumnAccessor, admitted: np.ndarray) -> np.ndarray:
        """Return each row's time, or MISSING_TIME. The result and `admitted` are microseconds since the Unix epoch."""
        if self.first:
            times = (part.read_time(accessor, admitted) for part in self.first)
            time = reduce(lambda preferred, other: np.where(preferred == MISSING_TIME, other, preferred), times)
        elif self.offset_unit is None:
            time = to_microseconds(accessor.get_column(self.column or "", self.column_type))
        else:
            offset = self.read_offset(accessor, self.offset_unit)
            with np.errstate(invalid="ignore"):
                time = admitted + offset.round().astype(np.int64)
            time[~(np.abs(offset) < MAX_OFFSET_MICROSECONDS)] = MISSING_TIME
        return self.apply_filter(accessor, time)

    def read_day_end(self, accessor: ColumnAccessor, admitted: np.ndarray) -> np.ndarray:
        """Return the end of the day for each row whose time is a midnight, and MISSING_TIME for the others."""
        day_end = np.full(accessor.row_count, MISSING_TIME)
        for part in reversed(self.first):
            is_missing = part.read_time(accessor, admitted) == MISSING_TIME
            day_end = np.where(is_missing, day_end, part.read_day_end(accessor, admitted))
        if self.column:
            day_end = to_microseconds(accessor.get_column(self.column, ColumnType.DAY_END))
        return self.apply_filter(accessor, day_end)

    def read_offset(self, accessor: ColumnAccessor, unit: str) -> np.ndarray:
        """Return each row's offset in microseconds, or NaN. A duration column has its own unit."""
        offset = getattr(self, unit)
        if not isinstance(offset, str):
            return np.full(accessor.row_count, offset * MICROSECONDS_PER_UNIT[unit])
        column = accessor.get_column(offset, ColumnType.OFFSET)
        if pa.types.is_duration(column.type):
            return column.cast(pa.int64()).to_numpy(zero_copy_only=False).astype(float)
        return column.to_numpy(zero_copy_only=False) * MICROSECONDS_PER_UNIT[unit]

    def apply_filter(self, accessor: ColumnAccessor, time: np.ndarray) -> np.ndarray:
        return np.where(self.compute_filter_mask(accessor), time, MISSING_TIME) if self.has_filter else time


class TimeOfDayField(TimeField):
    column_type = ColumnType.TIME_OF_DAY


def join_text_parts(parts: list[pa.DictionaryArray]) -> pa.DictionaryArray:
    """Join the parts of each row with NAME_SEPARATOR, skipping empty and repeated parts."""
    code, columns = factorize_rows(*parts)
    rows = zip(*(column.to_pylist() for column in columns), strict=True)
    texts = [NAME_SEPARATOR.join(dict.fromkeys(filter(None, row))) for row in rows]
    return pa.DictionaryArray.from_arrays(code.astype(np.int32), pa.array(texts, pa.string()))
