"""Column types, header matching, and conversion of each column type to its Arrow type, for any file format."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efficare.io import numbers, text, timestamps
from efficare.io.dialect import CellError, Dialect
from efficare.io.numbers import NumberFormat
from efficare.io.timestamps import DetectedTimes
from efficare.utils.errors import require
lazy from efficare.io.id_filter import IdFilter


class ColumnType(Enum):
    TEXT = auto()  # trimmed, dictionary-encoded, empty string if missing
    NAME = auto()  # like TEXT, but NA is not null
    VERBATIM = auto()  # unmodified text
    ID = auto()  # text, with 17.0 normalized to 17
    KEY = auto()  # an id in an item catalog, where NA is not null
    VALUE = auto()  # a charted number or text, dictionary-encoded
    INTEGER = auto()
    NUMBER = auto()
    AGE = auto()  # a number, with "> 89" parsed as 90
    OFFSET = auto()  # a number, unless the file stores it as a duration
    FLAG = auto()
    TIME = auto()
    TIME_OF_DAY = auto()  # date-only values are rejected, since assuming midnight would leak future information
    TIME_OR_DURATION = auto()  # like TIME_OF_DAY, unless the file stores it as a duration
    DAY_END = auto()  # the end of the day, for rows whose source column is exactly midnight


@dataclass(frozen=True)
class Column:
    column_type: ColumnType
    optional: bool = False
    """The file may lack the column."""
    non_nullable: bool = False
    """Every row must have a value."""
    derived_from: str | None = None
    """The source column that this one is computed from. Derived columns are not read from the file."""

    def as_optional(self) -> Column:
        return replace(self, optional=True)


TIME_COLUMN_TYPES = (ColumnType.TIME, ColumnType.TIME_OF_DAY, ColumnType.TIME_OR_DURATION)
NUMBER_COLUMN_TYPES = (ColumnType.VALUE, ColumnType.NUMBER, ColumnType.AGE, ColumnType.OFFSET)
FILTERED_ROWS_KEY = b"filtered rows"  # in a block's schema metadata
Columns = Mapping[str, Column]
Partition = Mapping[str, str | None]  # the values of the Hive partition columns in a file's path
TEXT = Column(ColumnType.TEXT)
NAME = Column(ColumnType.NAME)
VERBATIM = Column(ColumnType.VERBATIM)
ID = Column(ColumnType.ID)
KEY = Column(ColumnType.KEY)
VALUE = Column(ColumnType.VALUE)
INTEGER = Column(ColumnType.INTEGER)
NUMBER = Column(ColumnType.NUMBER)
AGE = Column(ColumnType.AGE)
FLAG = Column(ColumnType.FLAG)
TIME = Column(ColumnType.TIME)
TIME_OF_DAY = Column(ColumnType.TIME_OF_DAY)
DAY_END = Column(ColumnType.DAY_END, optional=True, derived_from="time")
NON_NULL_ID, NON_NULL_TEXT, NON_NULL_INTEGER = (replace(column, non_nullable=True) for column in (ID, TEXT, INTEGER))
NON_NULL_TIME, NON_NULL_TIME_OF_DAY = (replace(column, non_nullable=True) for column in (TIME, TIME_OF_DAY))


def normalize_column_name(raw_name: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFC", raw_name).strip().strip('"').lower())


def match_header(header: Iterable[str], columns: Columns) -> dict[str, list[int]]:
    """Return the header indices of each requested column, ignoring letter case and separators."""
    column_indices: dict[str, list[int]] = {}
    for index, raw_name in enumerate(header):
        name = normalize_column_name(raw_name)
        if name in columns and not columns[name].derived_from:
            column_indices.setdefault(name, []).append(index)
    return column_indices


def locate_columns(
    file: object, header: Iterable[str], columns: Columns, partition_columns: Collection[str] = ()
) -> dict[str, int]:
    """Return the index of each column. `partition_columns` come from the file's path and may be absent."""
    column_indices = match_header(header, columns)
    present = {*column_indices, *partition_columns}
    missing = [name for name, column in columns.items() if not column.optional and name not in present]
    require(not missing, f"{file} has no column {', '.join(missing)}; add it, or correct the header")
    for name, indices in column_indices.items():
        require(len(indices) == 1, f"{file} has more than one column {name}; remove or rename the others")
    return {name: indices[0] for name, indices in column_indices.items()}


@dataclass(frozen=True)
class DetectedDialect:
    """Number and timestamp formats detected from the first rows of a file."""

    decimal_marks: frozenset[str] = frozenset()
    times: DetectedTimes = field(default_factory=DetectedTimes)

    @classmethod
    def from_sample(cls, sample: pa.Table, columns: Columns) -> DetectedDialect:
        decimal_marks: frozenset[str] = frozenset()
        detected_times = DetectedTimes()
        time_strings = [pa.array([""])]
        for name in sample.column_names:
            cells = sample[name].combine_chunks()
            column_type = columns[name].column_type
            if pa.types.is_duration(cells.type):
                continue
            if column_type in NUMBER_COLUMN_TYPES:
                decimal_marks |= numbers.detect_decimal_marks(cells)
            elif column_type in TIME_COLUMN_TYPES and pa.types.is_timestamp(cells.type):
                detected_times = detected_times.merge(DetectedTimes.from_cells(cells))
            elif column_type in TIME_COLUMN_TYPES:
                time_strings.append(text.to_verbatim_strings(cells).dictionary)
        return cls(decimal_marks, detected_times.merge(DetectedTimes.from_cells(pa.concat_arrays(time_strings))))


def convert_table(
    raw: pa.Table, columns: Columns, dialect: Dialect, detected: DetectedDialect, delimiter: str
) -> pa.RecordBatch:
    """Convert each requested column to its type. Columns that are absent from the file are filled as missing."""
    number_format = NumberFormat(dialect.decimal, detected.decimal_marks, delimiter)
    converted: dict[str, pa.Array] = {}
    for name, column in columns.items():
        source = column.derived_from or name
        is_present = source in raw.column_names
        try:
            cells = to_single_array(raw[source]) if is_present else make_blank_column(raw.num_rows)
            if column.column_type is ColumnType.DAY_END:
                converted[name] = timestamps.compute_day_ends(cells, converted[source], dialect.timezone)
                continue
            converted[name] = convert_cells(cells, column.column_type, dialect, detected.times, number_format)
            if column.non_nullable and is_present:
                reject_empty_cells(converted[name])
        except CellError as error:
            raise CellError(error.row, f"{source} {error}") from None
    return pa.record_batch(converted, metadata=number_format.to_metadata())


def to_single_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def make_blank_column(row_count: int) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int32), [""], safe=False)


def convert_cells(
    cells: pa.Array, column_type: ColumnType, dialect: Dialect, times: DetectedTimes, number_format: NumberFormat
) -> pa.Array:
    if pa.types.is_duration(cells.type) and column_type in (ColumnType.OFFSET, ColumnType.TIME_OR_DURATION):
        return cells.cast(pa.duration("us"), safe=False)
    if pa.types.is_integer(cells.type) and column_type is ColumnType.OFFSET:
        return cells.cast(pa.float64(), safe=False)
    match column_type:
        case ColumnType.TEXT:
            return text.parse_text(cells)
        case ColumnType.NAME:
            return text.parse_text(cells, text.DATABASE_NULLS)
        case ColumnType.VERBATIM:
            return text.to_verbatim_strings(cells)
        case ColumnType.INTEGER:
            return numbers.parse_integers(cells)
        case ColumnType.FLAG:
            return numbers.parse_booleans(cells)
        case ColumnType.ID | ColumnType.KEY:
            return text.parse_ids(cells, keep_na=column_type is ColumnType.KEY)
        case ColumnType.TIME | ColumnType.TIME_OF_DAY | ColumnType.TIME_OR_DURATION:
            return timestamps.parse_times(cells, dialect, times, require_time_of_day=column_type is not ColumnType.TIME)
    if pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type):
        number_format = number_format._replace(decimal="point")
    values = numbers.normalize_values(cells, number_format)
    if column_type is ColumnType.VALUE:
        return values
    return numbers.parse_ages(values) if column_type is ColumnType.AGE else numbers.parse_numbers(values)


def reject_empty_cells(cells: pa.Array) -> None:
    message = "is empty; fill it in, or remove the row"
    if pa.types.is_dictionary(cells.type):
        text.raise_for_invalid_cells(cells, pc.equal(cells.dictionary, ""), message)
    elif cells.null_count:
        raise CellError(pc.index(cells.is_null(), True).as_py(), message)


class TableFile:
    """The base class of the file readers. It locates the requested columns in `header`, and converts their cells."""

    delimiter = ","  # the string columns of a Parquet file are parsed like those of a standard CSV file
    detected: DetectedDialect
    id_filter: IdFilter | None = None
    """A reader may drop the rows that this excludes. It stores their count under FILTERED_ROWS_KEY."""

    def __init__(self, path: Path, header: list[str], columns: Columns, dialect: Dialect, partition: Partition) -> None:
        self.path = path
        self.columns = columns
        self.dialect = dialect
        self.size = path.stat().st_size
        self.column_indices = locate_columns(path, header, columns, partition)
        self.constants = {name: value for name, value in partition.items() if name not in self.column_indices}

    def convert(self, raw: pa.Table) -> pa.RecordBatch:
        for name, value in self.constants.items():
            raw = raw.append_column(name, text.replace_dictionary(make_blank_column(len(raw)), pa.array([value or ""])))
        return convert_table(raw, self.columns, self.dialect, self.detected, self.delimiter)
