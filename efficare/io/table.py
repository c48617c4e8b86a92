"""A named table in an input directory, stored as one file or as a directory of parts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import pyarrow as pa

from efficare.io.columns import Columns, ColumnType, match_header
from efficare.io.csv_file import CsvBlock, CsvFile, find_header, guess_header, read_head
from efficare.io.dialect import Dialect
from efficare.io.parquet_file import ParquetBlock, ParquetFile, open_parquet
from efficare.io.sources import find_table, is_parquet, list_parts, parse_partition_values
from efficare.io.timestamps import MIXED_ZONES_MESSAGE, DetectedTimes
from efficare.utils.errors import InputError, require

CHUNK_BYTES = 384 << 20

File = CsvFile | ParquetFile
Block = CsvBlock | ParquetBlock


@dataclass(frozen=True)
class FileChunk:
    """A range of a file that one task can read independently."""

    file: File
    start: int
    stop: int | None
    estimated_rows: int

    def iter_blocks(self) -> Iterator[Block]:
        return self.file.iter_blocks(self.start, self.stop)


class Table:
    def __init__(self, path: Path, columns: Columns, dialect: Dialect) -> None:
        self.path = path
        self.files: list[File] = []
        for part in list_parts(path) if path.is_dir() else [path]:
            partition = list(parse_partition_values(part, path).items()) if part != path else []
            matched_columns = match_header((raw_name for raw_name, _ in partition), columns)
            partition_columns = {name: partition[indices[-1]][1] for name, indices in matched_columns.items()}
            self.files.append((ParquetFile if is_parquet(part) else CsvFile)(part, columns, dialect, partition_columns))

    def has_column(self, column: str) -> bool:
        return any(column in file.column_indices or column in file.constants for file in self.files)

    def has_utc_offsets(self) -> bool:
        """Return whether the table's timestamps have UTC offsets."""
        return any(file.detected.times.has_utc_offset for file in self.files)

    def split_chunks(self) -> list[FileChunk]:
        chunks = []
        for file in self.files:
            ranges = file.split_ranges(CHUNK_BYTES)
            chunks += [FileChunk(file, start, stop, file.estimated_rows // len(ranges)) for start, stop in ranges]
        return chunks

    def iter_blocks(self) -> Iterator[Block]:
        return (block for chunk in self.split_chunks() for block in chunk.iter_blocks())

    def read_arrow(self) -> pa.Table:
        """Read the entire table into memory. Event tables may be too large for this."""
        table = pa.Table.from_batches([block.read() for block in self.iter_blocks()])
        decoded = [column.cast(pa.string()) if pa.types.is_dictionary(column.type) else column for column in table]
        return pa.table(decoded, names=table.column_names)

    def read(self, unique: str | None = None) -> pd.DataFrame:
        nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
        frame = self.read_arrow().to_pandas(types_mapper=nullable.get)
        if unique:
            self.raise_for_invalid_rows(frame[unique].duplicated(), f"duplicate {unique}; keep one row for each")
        return frame

    def raise_for_invalid_rows(self, invalid_mask: pd.Series, message: str) -> None:
        if invalid_mask.any():
            raise InputError(f"{self.locate_first_row(invalid_mask)}: {message}")

    def locate_first_row(self, mask: pd.Series) -> str:
        """Return the file and line of the first row in `mask`, which has the index of the frame from `read`."""
        row = int(mask.index[mask.fillna(False).astype(bool)].min())
        for block in self.iter_blocks():
            if row < (row_count := block.read().num_rows):
                return block.format_row_location(row)
            row -= row_count
        return str(self.path)


def read_column_names(path: Path, dialect: Dialect, expected: Columns) -> list[str]:
    """Return a table's column names as written, or an empty list if no header is detected."""
    part = list_parts(path)[0] if path.is_dir() else path
    partition_columns = list(parse_partition_values(part, path)) if part != path else []
    if is_parquet(part):
        with open_parquet(part) as file:
            return [*file.schema_arrow.names, *partition_columns]
    head = read_head(part, dialect)
    names = find_header(part, head, expected).fields or guess_header(part, head).fields
    return [name.strip() for name in names if name.strip()] + partition_columns


class InputDirectory:
    """The tables of one input, which have the same dialect.

    Values of a published format are already standardized and are read verbatim, unless a delimiter other than
    the comma indicates that a spreadsheet has rewritten them.
    """

    def __init__(self, path: Path, dialect: Dialect, *, published: bool = False) -> None:
        self.path = path
        self.dialect = dialect
        self.published = published
        self.opened_files: list[File] = []

    def open_table(self, name: str, columns: Columns, published: bool = False) -> Table:
        path = find_table(self.path, name)
        if path is None:
            raise InputError(f"{self.path} has no table {name}; add {name}.csv, {name}.csv.gz or {name}.parquet")
        table = Table(path, columns, self.dialect)
        value_names = [key for key, column in columns.items() if column.column_type is ColumnType.VALUE]
        verbatim_columns = {key: replace(columns[key], column_type=ColumnType.VERBATIM) for key in value_names}
        for file in table.files:
            if (self.published or published) and file.delimiter == ",":
                file.columns = {**columns, **verbatim_columns}
        self.opened_files += table.files
        return table

    def list_opened_paths(self) -> list[Path]:
        return list(dict.fromkeys(file.path for file in self.opened_files))

    def unify_time_formats(self) -> None:
        """Unify date order and UTC offset usage across the opened tables, since their timestamps are compared."""
        merged = DetectedTimes()
        for file in self.opened_files:
            merged = merged.merge(file.detected.times)
            require(len(merged.utc_offset_flags) < 2 or self.dialect.timezone, f"{file.path}: {MIXED_ZONES_MESSAGE}")
        for file in self.opened_files:
            file.detected = replace(file.detected, times=file.detected.times.resolve_with(merged))
