"""A reader for plain or compressed CSV files (RFC 4180), in blocks of complete records.

Arrow parses a block directly into typed columns. If that fails, or the row and line counts differ, the
block is validated strictly and parsed as text, which is slower but identifies the invalid line.
"""

import csv
import itertools
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from efficare.io.columns import (
    FILTERED_ROWS_KEY,
    Columns,
    ColumnType,
    DetectedDialect,
    Partition,
    TableFile,
    match_header,
)
from efficare.io.dialect import CellError, Dialect, locate_cell_errors
from efficare.io.sources import is_compressed, is_utf_8, is_workbook, open_as_utf_8
from efficare.io.text import MAX_FIELD_BYTES, TEXT, match_full_pattern
from efficare.utils.errors import InputError, require

BLOCK_BYTES = 24 << 20
MAX_RECORD_BYTES = 4 << 20
HEAD_BYTES = 1 << 18
# Arrow reads its tokenized input once per column, which is faster if it stays in the L2 cache.
ARROW_BLOCK_BYTES = 1 << 18
MAX_TITLE_LINES = 30
DELIMITERS = ",;\t|"
BYTE_ORDER_MARK = b"\xef\xbb\xbf"
NOT_UTF_8 = "is not UTF-8; save the file as UTF-8, or specify its encoding, as in --encoding cp1252"
# A number, a date, a time, or an id such as A-10234. A line with such a field is treated as data.
DATA_CELL_PATTERN = r"[\s<>+-]*\d[\d\s.,:/+TZeE-]*|\D{0,4}\d{4,}"


class HeaderCandidate(NamedTuple):
    delimiter: str
    fields: list[str]
    end: int
    """The byte offset of the end of the line."""


NO_HEADER = HeaderCandidate(",", [], 0)


def read_head(path: Path, dialect: Dialect) -> bytes:
    with open_as_utf_8(path, dialect.encoding) as (stream, _):
        return bytes(stream.read(HEAD_BYTES))


def iter_header_candidates(path: Path, head: bytes) -> Iterator[HeaderCandidate]:
    """Yield each leading line once per candidate delimiter, split into fields."""
    require(head.strip(), f"{path} is empty; it needs a header row")
    end = 0
    for line_number, line in enumerate(head.splitlines(keepends=True)[:MAX_TITLE_LINES], 1):
        end += len(line)
        try:
            decoded = line.removeprefix(BYTE_ORDER_MARK).decode()[:MAX_FIELD_BYTES]
        except UnicodeDecodeError:
            raise InputError(f"{path}, line {line_number}: {NOT_UTF_8}") from None
        for delimiter in DELIMITERS:
            yield HeaderCandidate(delimiter, next(csv.reader([decoded], delimiter=delimiter)), end)


def find_header(path: Path, head: bytes, columns: Columns) -> HeaderCandidate:
    """Return the first line that matches the largest number of `columns`. Title lines may precede it."""
    candidates = [NO_HEADER, *iter_header_candidates(path, head)]
    return max(candidates, key=lambda line: len(match_header(line.fields, columns)))


def guess_header(path: Path, head: bytes) -> HeaderCandidate:
    """Guess the header of an unknown table: the first mostly non-empty line of the modal width, unless it is data."""
    candidates = iter_header_candidates(path, head)
    lines = [line for line in candidates if 2 * sum(map(bool, line.fields)) > len(line.fields) > 1]
    shapes = Counter((line.delimiter, len(line.fields)) for line in lines)
    header = max(lines, key=lambda line: (shapes[line.delimiter, len(line.fields)], len(line.fields)), default=None)
    if header is None or match_full_pattern(pa.array(header.fields), DATA_CELL_PATTERN).true_count:
        return NO_HEADER
    return header


@dataclass(frozen=True)
class CsvBlock:
    file: CsvFile
    offset: int
    data: memoryview | bytes
    input_bytes: int
    """The number of on-disk bytes that this block covers."""

    def read(self) -> pa.RecordBatch:
        with suppress(pa.ArrowInvalid, CellError):
            data, newline_count, dropped_count = self.filter_lines()
            raw = self.parse(self.file.get_arrow_types(), data, ARROW_BLOCK_BYTES)
            if raw.num_rows == newline_count and self.ends_in_record():
                batch = self.file.convert(raw)
                return batch.replace_schema_metadata(batch.schema.metadata | {FILTERED_ROWS_KEY: str(dropped_count)})
        with locate_cell_errors(self.format_row_location):
            return self.file.convert(self.parse_strictly())

    def filter_lines(self) -> tuple[np.ndarray, int, int]:
        """Return the bytes to parse, their newline count, and the number of lines that `id_filter` dropped."""
        data, file = np.frombuffer(self.data, np.uint8), self.file
        if file.id_filter and file.id_filter.column in file.column_indices:
            column_index = file.column_indices[file.id_filter.column]
            return file.id_filter.apply(data, column_index, file.column_count, file.delimiter)
        return data, int(np.count_nonzero(data == ord("\n"))), 0

    def ends_in_record(self) -> bool:
        """Check that the last line is a complete record. Arrow silently accepts an unclosed quote at end of input."""
        tail = bytes(self.data[-HEAD_BYTES:]).removesuffix(b"\n")
        return self.file.is_record(tail[tail.rfind(b"\n") + 1 :])

    def parse(
        self, types: dict[str, pa.DataType], data: memoryview | bytes | np.ndarray, block_size: int = 0
    ) -> pa.Table:
        """With a `block_size`, a record of several lines may raise."""
        if not len(data):
            return pa.schema(types).empty_table()
        name_by_index = {index: name for name, index in self.file.column_indices.items()}
        names = [name_by_index.get(index, "") for index in range(self.file.column_count)]
        return pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=block_size or len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=self.file.delimiter),
            # As nulls, the many empty cells of a wide table are not looked up in its dictionaries.
            pyarrow.csv.ConvertOptions(
                column_types=types, include_columns=list(types), null_values=[""], strings_can_be_null=True
            ),
        )

    def parse_strictly(self) -> pa.Table:
        data = b"".join(record for _, record in self.iter_records())
        return self.parse(dict.fromkeys(self.file.column_indices, TEXT), data)

    def iter_records(self) -> Iterator[tuple[int, bytes]]:
        """Yield each non-blank record with its line index in the block. Raise for a malformed record."""
        lines = bytes(self.data).splitlines(keepends=True)
        reader = csv.reader(map(bytes.decode, lines), delimiter=self.file.delimiter, strict=True)
        column_count = self.file.column_count
        start = 0
        try:
            for fields in reader:
                if "".join(fields).strip():
                    message = f"has {len(fields)} fields, and the header {column_count}; fix or remove the row"
                    require(len(fields) == column_count, message)
                    yield start, b"".join(lines[start : reader.line_num])
                start = reader.line_num
        except (csv.Error, UnicodeDecodeError, InputError) as error:
            raise InputError(f"{self.format_line_location(start)}: {format_parse_error(error)}") from None

    def format_row_location(self, row: int) -> str:
        return self.format_line_location(next(itertools.islice(self.iter_records(), row, None))[0])

    def format_line_location(self, line_in_block: int) -> str:
        lines_before = 0
        with open_as_utf_8(self.file.path, self.file.dialect.encoding) as (stream, _):
            for start in range(0, self.offset, BLOCK_BYTES):
                lines_before += stream.read(min(BLOCK_BYTES, self.offset - start)).count(b"\n")
        return f"{self.file.path}, line {lines_before + line_in_block + 1}"


def format_parse_error(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return NOT_UTF_8
    if "field limit" in str(error):
        return f"has an unclosed quote, or a field over the limit of {MAX_FIELD_BYTES:,} bytes; fix the row"
    if isinstance(error, csv.Error):
        return "has a stray or unclosed quote; a quote inside a quoted field is written twice"
    return str(error)


class CsvFile(TableFile):
    def __init__(self, path: Path, columns: Columns, dialect: Dialect, partition: Partition) -> None:
        if is_workbook(path):  # its numbers are converted with a decimal point, whatever the locale of the other files
            dialect = replace(dialect, decimal=None)
        head = read_head(path, dialect)
        self.delimiter, header, self.body_start = find_header(path, head, columns)
        super().__init__(path, header, columns, dialect, partition)
        self.column_count = len(header)
        self.is_compressed = is_compressed(path) or is_workbook(path)
        self.is_seekable = not self.is_compressed and is_utf_8(dialect.encoding)
        sample = self.make_head_block(head)
        with locate_cell_errors(sample.format_row_location, "a field "):
            self.detected = DetectedDialect.from_sample(sample.parse_strictly(), columns)
        self.estimated_rows = self.estimate_row_count(bytes(sample.data))
        self.use_typed_parsing = True
        try:
            sample.parse(self.get_arrow_types(), sample.data)
        except pa.ArrowInvalid:
            self.use_typed_parsing = False

    def estimate_row_count(self, sample: bytes) -> int:
        """Estimate the row count for job sizing. The compression ratio is estimated from the sample under gzip."""
        sample_bytes = len(zlib.compress(sample)) if self.is_compressed else len(sample)
        return self.size * max(1, sample.count(b"\n")) // max(1, sample_bytes) if sample else 0

    def make_head_block(self, head: bytes) -> CsvBlock:
        body = head[self.body_start :]
        end = len(body) if len(head) < HEAD_BYTES else self.find_record_boundary(body)
        return CsvBlock(self, self.body_start, body[:end], 0)

    def read_first_rows(self) -> pa.RecordBatch:
        return self.make_head_block(read_head(self.path, self.dialect)).read()

    def get_arrow_types(self) -> dict[str, pa.DataType]:
        if not self.use_typed_parsing:
            return dict.fromkeys(self.column_indices, TEXT)
        timestamp_type = pa.timestamp("us", "UTC" if self.detected.times.has_utc_offset else None)
        arrow_types = {ColumnType.INTEGER: pa.int64(), ColumnType.OFFSET: pa.int64(), ColumnType.TIME: timestamp_type}
        return {name: arrow_types.get(self.columns[name].column_type, TEXT) for name in self.column_indices}

    def is_record(self, line: bytes) -> bool:
        try:
            fields = next(csv.reader([line.decode("latin-1")], delimiter=self.delimiter, strict=True))
        except csv.Error:
            return False
        return len(fields) == self.column_count and any(field.strip() for field in fields)

    def find_record_boundary(self, data: bytes | bytearray) -> int:
        """Return the end offset of the last line that is a complete record, or 0 if there is none.

        If that line is in fact inside a quoted field, strict parsing fails on the unclosed quote.
        """
        end = data.rfind(b"\n")
        while end > max(0, len(data) - MAX_RECORD_BYTES):
            start = data.rfind(b"\n", 0, end)
            if self.is_record(bytes(data[start + 1 : end])):
                return end + 1
            end = start
        return 0

    def split_ranges(self, range_bytes: int) -> list[tuple[int, int | None]]:
        """Return byte ranges that can be read independently. A compressed or transcoded file is a single range."""
        starts = [self.body_start]
        if self.is_seekable:
            with self.path.open("rb") as file:
                for offset in range(self.body_start + range_bytes, self.size, range_bytes):
                    file.seek(offset)
                    file.readline(MAX_RECORD_BYTES)
                    position = file.tell()
                    if (boundary := self.find_record_boundary(file.read(1 << 14))) and position + boundary > starts[-1]:
                        starts.append(position + boundary)
        return list(zip(starts, [*starts[1:], None], strict=True))

    def iter_blocks(self, start: int, stop: int | None) -> Iterator[CsvBlock]:
        with open_as_utf_8(self.path, self.dialect.encoding) as (stream, raw_file):
            if self.is_seekable:
                disk_position = stream.seek(start)
            else:
                stream.read(start)
                disk_position = 0
            remainder = b""
            while True:
                read_size = BLOCK_BYTES if stop is None else min(BLOCK_BYTES, stop - start - len(remainder))
                data = bytearray(len(remainder) + read_size)
                data[: len(remainder)] = remainder
                byte_count = len(remainder) + stream.readinto(memoryview(data)[len(remainder) :])
                is_last = byte_count < len(data) or read_size < BLOCK_BYTES
                end = byte_count
                if not is_last:  # if no record ends in this block, yield it anyway, so the parser reports the cause
                    end = self.find_record_boundary(data) or data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1 or end
                yield CsvBlock(self, start, memoryview(data)[:end], raw_file.tell() - disk_position)
                if is_last:
                    return
                start += end
                remainder = bytes(data[end:])
                disk_position = raw_file.tell()
