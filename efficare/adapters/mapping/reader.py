"""Opens a section's table with only the mapped columns, and joins its lookup tables."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from efficare.adapters.mapping.config_node import find_nearest_name
from efficare.adapters.mapping.fields import ColumnAccessor, ColumnRequest
from efficare.adapters.mapping.sections import Lookup, Section, split_lookup
from efficare.io.arrays import find_indices
from efficare.io.columns import Column, ColumnType, normalize_column_name
from efficare.io.sources import find_table, get_table_name
from efficare.io.table import InputDirectory, Table, read_column_names
from efficare.io.text import NA_KEY, replace_dictionary
from efficare.utils.errors import InputError, require

BlockColumnNames = dict[tuple[str, ColumnType], str]
"""Maps (column name, column type) to the name of that column in a block."""


def locate_table(directory: Path, table: str, error_location: str) -> Path:
    if path := find_table(directory, table):
        return path
    parent = (directory / table).parent
    names = [get_table_name(path) or path.name for path in parent.iterdir()] if parent.is_dir() else []
    hint = f"the nearest is {find_nearest_name(Path(table).name, names)}" if names else "correct its path"
    raise InputError(f"{error_location}: {directory} has no table {table}; {hint}")


def open_columns(
    directory: InputDirectory, section: Section, table: str, requests: list[ColumnRequest]
) -> tuple[Table, BlockColumnNames]:
    path = locate_table(directory.path, table, section.node.location)
    optional = set(map(normalize_column_name, section.optional_columns))
    columns: dict[str, Column] = {}
    block_column_names: BlockColumnNames = {}
    for request in requests:
        name = normalize_column_name(request.column)
        # A column that is requested with a second type, such as id and name, is derived from the first request.
        derived_from = name if name in columns else None
        block_name = f"{name} as {request.column_type.name}" if derived_from else name
        if (name, request.column_type) not in block_column_names:
            block_column_names[name, request.column_type] = block_name
            is_optional = bool(derived_from) or name in optional
            columns[block_name] = Column(request.column_type, is_optional, derived_from=derived_from)
    header = read_column_names(path, directory.dialect, columns)
    require(header, f"{section.node.location}: {path} seems to have no header; add a row of column names")
    present = {*map(normalize_column_name, header), *optional}
    for request in (request for request in requests if normalize_column_name(request.column) not in present):
        hint = f"the nearest is {find_nearest_name(request.column, header)}"
        raise InputError(f"{request.location}: {path.name} has no column {request.column}; {hint}")
    return directory.open_table(table, columns, section.published), block_column_names


@dataclass(frozen=True)
class LookupTable:
    by_column: str
    keys: pa.Array
    columns: dict[tuple[str, ColumnType], pa.Array]


@dataclass(frozen=True)
class BlockReader:
    """Wraps a block in a ColumnAccessor that resolves lookup columns. It is pickled to Spark executors."""

    block_column_names: BlockColumnNames
    lookups: dict[str, LookupTable]

    def __call__(self, block: pa.RecordBatch) -> ColumnAccessor:
        return ColumnAccessor(block.num_rows, partial(self.get_column, block))

    def get_column(self, block: pa.RecordBatch, column: str, column_type: ColumnType) -> pa.Array:
        table, name = split_lookup(column, self.lookups)
        if table is None:
            return block[self.block_column_names[normalize_column_name(name), column_type]]
        lookup = self.lookups[table]
        by = self.get_column(block, lookup.by_column, ColumnType.KEY)
        values = lookup.columns[normalize_column_name(name), column_type].take(pc.index_in(by.dictionary, lookup.keys))
        return replace_dictionary(by, values.fill_null("")) if values.type == pa.string() else values.take(by.indices)


class OpenSection[S: Section]:
    """A section's opened table. Columns are validated on opening; rows are read once time formats are resolved."""

    def __init__(self, directory: InputDirectory, section: S) -> None:
        self.section = section
        requests: dict[str | None, list[ColumnRequest]] = {None: []}
        requests |= {table: [lookup.build_key_request(lookup.key)] for table, lookup in section.lookup.items()}
        for request in section.list_column_requests():
            table, name = split_lookup(request.column, section.lookup)
            requests[table].append(request._replace(column=name))
        self.table, self.block_column_names = open_columns(directory, section, section.table, requests[None])
        self.lookup_tables = {name: open_columns(directory, section, name, requests[name]) for name in section.lookup}

    @cached_property
    def reader(self) -> BlockReader:
        lookups = {name: read_lookup(lookup, *self.lookup_tables[name]) for name, lookup in self.section.lookup.items()}
        return BlockReader(self.block_column_names, lookups)

    def count_unmatched_keys(self) -> dict[str, int]:
        """Return, per lookup table, the number of rows that pass the filter but have no matching key."""
        counts = dict.fromkeys(self.reader.lookups, 0)
        for accessor in self.iter_blocks() if counts else ():
            filter_mask = self.section.compute_filter_mask(accessor)
            for name, lookup in self.reader.lookups.items():
                has_match = find_indices(accessor.get_column(lookup.by_column, ColumnType.KEY), lookup.keys) >= 0
                counts[name] += int((filter_mask & ~has_match).sum())
        return counts

    def iter_blocks(self) -> Iterator[ColumnAccessor]:
        return (self.reader(block.read()) for block in self.table.iter_blocks())

    def read_text_fields(self) -> pd.DataFrame:
        """Return the fields as strings for the rows that pass the filter, indexed by row number in the table."""
        parts = [pd.DataFrame(read_text_columns(self.section, accessor)) for accessor in self.iter_blocks()]
        return pd.concat(parts, ignore_index=True).query("passes")


def open_sections[S: Section](directory: InputDirectory, sections: Mapping[str, S]) -> dict[str, OpenSection[S]]:
    """Open the sections, except optional ones whose table is missing."""
    return {
        name: OpenSection(directory, section)
        for name, section in sections.items()
        if not section.optional or find_table(directory.path, section.table)
    }


def read_text_columns(section: Section, accessor: ColumnAccessor) -> dict[str, object]:
    """Return a Series for each of a block's text fields, and the section's filter mask as `passes`."""
    texts = {name: field.read_text(accessor) for name, field in section.text_fields.items()}
    columns = {name: cells.dictionary_decode().to_pandas() for name, cells in texts.items()}
    return columns | {"passes": section.compute_filter_mask(accessor)}


def read_lookup(lookup: Lookup, table: Table, block_column_names: BlockColumnNames) -> LookupTable:
    rows = table.read_arrow()
    key_column = (normalize_column_name(lookup.key), ColumnType.KEY)
    keys = rows[block_column_names[key_column]].to_pandas()
    # R writes NA for every missing key, so it is a key only if it occurs once.
    has_key = ~keys.isin(["", NA_KEY] if (keys == NA_KEY).sum() > 1 else [""])
    # Rows that are identical in all the columns read are not ambiguous.
    is_ambiguous = keys.duplicated() & ~rows.to_pandas().duplicated() & has_key
    message = f"duplicate {lookup.key}, so it cannot be looked up; keep one row for each"
    table.raise_for_invalid_rows(is_ambiguous, message)
    rows = rows.filter(has_key.to_numpy())
    columns = {column: rows[block_name].combine_chunks() for column, block_name in block_column_names.items()}
    return LookupTable(lookup.by_column, columns[key_column], columns)
