"""A block-wise reader for Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from efficare.io.columns import Columns, ColumnType, DetectedDialect, Partition, TableFile
from efficare.io.dialect import Dialect, locate_cell_errors
from efficare.utils.errors import InputError
from efficare.utils.locations import get_arrow_arguments

BLOCK_ROWS = 1 << 18
HEAD_ROWS = 4096
CSV_BYTES_PER_ROW = 80


@dataclass(frozen=True)
class ParquetBlock:
    file: ParquetFile
    first_row: int
    raw: pa.Table
    input_bytes: int

    def read(self) -> pa.RecordBatch:
        with locate_cell_errors(self.format_row_location):
            return self.file.convert(self.raw)

    def format_row_location(self, row: int) -> str:
        return f"{self.file.path}, row {self.first_row + row + 1}"


@contextmanager
def open_parquet(path: Path, dictionary_columns: list[str] | None = None) -> Iterator[pq.ParquetFile]:
    # In nanoseconds, Arrow's default for Spark's INT96 timestamps, the year 9999 overflows to 1816.
    options = {"buffer_size": 1 << 20, "read_dictionary": dictionary_columns, "coerce_int96_timestamp_unit": "us"}
    try:
        with pq.ParquetFile(**get_arrow_arguments(path), **options) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} cannot be read as a Parquet table ({cause}); export it again") from None


class ParquetFile(TableFile):
    def __init__(self, path: Path, columns: Columns, dialect: Dialect, partition: Partition) -> None:
        with open_parquet(path) as file:
            header = file.schema_arrow.names
            super().__init__(path, header, columns, dialect, partition)
            self.column_names = [header[index] for index in self.column_indices.values()]
            self.row_group_sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            self.estimated_rows = sum(self.row_group_sizes)
            head = next(self.iter_blocks(0, None, HEAD_ROWS))
            with locate_cell_errors(head.format_row_location, "a field "):
                self.detected = DetectedDialect.from_sample(head.raw, columns)

    def read_first_rows(self) -> pa.RecordBatch:
        return next(self.iter_blocks(0, None, HEAD_ROWS)).read()

    def split_ranges(self, range_bytes: int) -> list[tuple[int, int | None]]:
        """Return ranges of row groups, each equivalent to about `range_bytes` of CSV."""
        starts = [0]
        row_count = 0
        for group, group_row_count in enumerate(self.row_group_sizes):
            if row_count * CSV_BYTES_PER_ROW >= range_bytes:
                starts.append(group)
                row_count = 0
            row_count += group_row_count
        return list(zip(starts, [*starts[1:], None], strict=True))

    def iter_blocks(self, start: int, stop: int | None, batch_size: int = BLOCK_ROWS) -> Iterator[ParquetBlock]:
        first_row = sum(self.row_group_sizes[:start])
        groups = range(len(self.row_group_sizes))[start:stop]
        # Dictionary-encode only low-cardinality columns: a dictionary of values could grow without bound.
        dictionary_columns = [
            raw_name
            for raw_name, name in zip(self.column_names, self.column_indices, strict=True)
            if self.columns[name].column_type in (ColumnType.TEXT, ColumnType.NAME)
        ]
        with open_parquet(self.path, dictionary_columns) as file:
            batches = file.iter_batches(batch_size, groups, self.column_names, use_threads=False)
            if not self.estimated_rows:
                batches = [file.schema_arrow.empty_table()]
            for batch in batches:
                raw = pa.table([batch[raw_name] for raw_name in self.column_names], names=list(self.column_indices))
                yield ParquetBlock(self, first_row, raw, self.size * len(raw) // max(1, self.estimated_rows))
                first_row += len(raw)
