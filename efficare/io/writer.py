"""A writer for result tables that selects the format from the file suffix."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from efficare.utils.errors import require
from efficare.utils.outputs import write_file_atomically

DELIMITERS = {".csv": ",", ".tsv": "\t"}
ARCHIVE_SUFFIXES = (".zip", ".bz2", ".xz", ".zst", ".gz")
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".json", ".jsonl", ".txt", ".feather", ".arrow", *ARCHIVE_SUFFIXES)


def escape_formulas(cells: pa.Array) -> pa.Array:
    """Prefix formula-like cells with an apostrophe, so that spreadsheets treat them as text."""
    return pc.replace_substring_regex(cells, r"^([=+\-@\t\r])", r"'\1")


@contextmanager
def open_table_writer(path: Path, schema: pa.Schema, **parquet_options: object) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends rows. The file is written atomically."""
    delimiter = DELIMITERS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    is_supported = delimiter or path.suffix.lower() not in UNSUPPORTED_SUFFIXES
    require(is_supported, f"{path} has an unsupported output format; use the suffix .parquet, .csv, .tsv or .csv.gz")
    with write_file_atomically(path) as temporary:
        if not delimiter:
            with pq.ParquetWriter(temporary, schema, **parquet_options) as writer:
                yield writer.write_table
            return
        options = pyarrow.csv.WriteOptions(delimiter=delimiter)
        with (
            pa.output_stream(temporary, "gzip" if path.suffix.lower() == ".gz" else None) as file,
            pyarrow.csv.CSVWriter(file, schema, write_options=options) as writer,
        ):
            yield lambda table: writer.write_table(escape_string_columns(table))


def escape_string_columns(table: pa.Table) -> pa.Table:
    return pa.table([escape_formulas(cells) if cells.type == pa.string() else cells for cells in table], table.schema)
