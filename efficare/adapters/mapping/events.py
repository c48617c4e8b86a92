"""Converts the event tables of a mapping to canonical events: each row's stay, times and item, or its drop reason."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from efficare.adapters.base import EventSource, StayWindows
from efficare.adapters.mapping.fields import ColumnAccessor, match_conditions
from efficare.adapters.mapping.items import ItemRule, apply_item_rules, flatten_rules
from efficare.adapters.mapping.reader import BlockReader, OpenSection, open_sections
from efficare.adapters.mapping.schema import Mapping
from efficare.adapters.mapping.sections import EventSection
from efficare.data.alignment import RawEvents, get_row_stay_pairs
from efficare.data.events import HOUR_MICROSECONDS, hash_strings, parse_floats
from efficare.data.generic_schema import (
    ITEM_COLUMNS,
    MAX_STAY_DURATION,
    hash_event_ids,
    is_unidentified,
    resolve_event_times,
)
from efficare.data.ids import IdIndex
from efficare.data.row_status import RowStatus
from efficare.io.arrays import MISSING_TIME, factorize_rows, to_microseconds
from efficare.io.columns import ColumnType, make_blank_column
from efficare.io.numbers import NumberFormat
from efficare.io.table import FileChunk, InputDirectory
from efficare.io.text import replace_null_markers

UNKNOWN_KEY_STATUSES = {
    "stay_id": RowStatus.NAMES_AN_UNKNOWN_STAY,
    "visit_id": RowStatus.ADMISSION_NOT_IN_THE_COHORT,
    "patient_id": RowStatus.PATIENT_NOT_IN_THE_COHORT,
}


class EventTables:
    """The event tables of a mapping, opened and with their columns validated."""

    def __init__(self, directory: InputDirectory, mapping: Mapping) -> None:
        self.mapping = mapping
        self.open_sections = open_sections(directory, mapping.events)
        self.sections = [opened.section for opened in self.open_sections.values()]
        skipped_tables = (section.table for name, section in mapping.events.items() if name not in self.open_sections)
        self.skipped_tables = list(dict.fromkeys(skipped_tables))

    def list_item_rules(self) -> list[str]:
        """Return the labels of the user-defined item rules. A site may lack some items of a published format."""
        rules: list[ItemRule] = []
        for section in self.sections:
            rules += self.mapping.shared_rules + ([] if section.published else flatten_rules(section.items))
        return [rule.label for rule in rules]

    def build_event_sources(self, stays: pd.DataFrame, lookback_hours: float, is_subset: bool) -> list[EventSource]:
        """Build the event sources. `stays` has string ids. With `is_subset`, an unknown stay id is not a data error."""
        start = stays.admitted_at - pd.Timedelta(hours=lookback_hours)
        if self.mapping.lookback_without_limit:
            start = pd.Series(pd.Timestamp.min.ceil("D"), stays.index)
        end = stays.discharged_at.fillna(stays.admitted_at + MAX_STAY_DURATION)
        join_keys = {section.join_key for section in self.sections}
        windows = {join_key: StayWindows(stays[join_key], start, end) for join_key in join_keys - {"stay_id"}}
        indices = {join_key: IdIndex(key_windows.patient_ids) for join_key, key_windows in windows.items()}
        indices["stay_id"] = IdIndex(pa.array(stays.stay_id.tolist(), pa.string()))
        admitted = to_microseconds(pa.array(stays.admitted_at, pa.timestamp("us")))
        unknown_statuses = UNKNOWN_KEY_STATUSES | ({"stay_id": RowStatus.STAY_NOT_IN_THE_COHORT} if is_subset else {})
        tables = [section.table for section in self.sections]
        shared_rules = self.mapping.shared_rules
        event_sources = []
        for name, opened in self.open_sections.items():
            section = opened.section
            key = section.join_key
            to_events = MappedEventConverter(
                section, opened.reader, shared_rules, indices[key], admitted, windows.get(key), unknown_statuses[key]
            )
            display_name = opened.table.path.name + (f", {name}" if tables.count(section.table) > 1 else "")
            event_source = EventSource(
                display_name + (" (values)" if section.columns else ""),
                build_sized_chunks(opened),
                to_events,
                has_event_ids=section.event_id is not None,
                is_user_export=not section.published,
                distinct=bool(section.distinct),
                drops_duplicates=not section.published and section.distinct is None,
                has_clock_times=not section.interval_hours and not section.has_offsets(),
            )
            event_sources.append(event_source)
        return event_sources


def build_sized_chunks(opened: OpenSection[EventSection]) -> list[FileChunk]:
    """Return the chunks, with `estimated_rows` of a wide table scaled to events (from its first rows) for sharding."""
    chunks = opened.table.split_chunks()
    if not opened.section.columns:
        return chunks
    accessor = opened.reader(opened.table.files[0].read_first_rows())
    events_per_row = len(extract_wide_values(opened.section, accessor).item) / max(1, accessor.row_count)
    return [replace(chunk, estimated_rows=round(chunk.estimated_rows * max(1, events_per_row))) for chunk in chunks]


class EventValues(NamedTuple):
    """The items and values of a block's events. A long table has one event per row, a wide table possibly many."""

    row: np.ndarray | slice
    item: np.ndarray
    item_columns: list[pa.Array]
    """The ITEM_COLUMNS arrays, with one element per distinct item."""
    value: pa.DictionaryArray
    is_empty_row: np.ndarray | bool = False


def extract_long_values(section: EventSection, accessor: ColumnAccessor) -> EventValues:
    fields = section.text_fields
    blank = make_blank_column(accessor.row_count)
    texts = {name: fields[name].read_text(accessor) if name in fields else blank for name in (*ITEM_COLUMNS, "value")}
    item, item_cells = factorize_rows(*(texts[name] for name in ITEM_COLUMNS))
    return EventValues(slice(None), item, item_cells, texts["value"])


def extract_wide_values(section: EventSection, accessor: ColumnAccessor) -> EventValues:
    """Return one event per non-blank cell. An all-blank row yields a placeholder, so that row counts include it."""
    columns = [accessor.get_column(name, ColumnType.VALUE) for name in section.columns]
    is_empty = np.ones(accessor.row_count, bool)
    rows = []
    values = []
    dictionary_offset = 0
    for column in columns:
        indices = column.indices.to_numpy()
        (non_blank_rows,) = np.nonzero(np.asarray(replace_null_markers(column.dictionary).is_valid())[indices])
        is_empty[non_blank_rows] = False
        rows.append(non_blank_rows)
        values.append(indices[non_blank_rows] + np.int32(dictionary_offset))
        dictionary_offset += len(column.dictionary)
    column_index = np.repeat(np.arange(len(columns), dtype=np.int32), list(map(len, rows)))
    (empty_rows,) = np.nonzero(is_empty)
    zeros = np.zeros(len(empty_rows), np.int32)
    row = np.concatenate([*rows, empty_rows])
    unique_strings = pa.concat_arrays([column.dictionary for column in columns])

    # The items are the cross product of the block's sources (nearly always one) and the columns.
    source = section.source.read_text(accessor)
    item = np.concatenate([column_index, zeros])
    if len(source.dictionary) > 1:
        item += source.indices.to_numpy()[row] * len(columns)
    names = pa.array(section.columns * len(source.dictionary), pa.string())
    blank = pa.repeat("", len(names))
    sources = source.dictionary.take(np.arange(len(names)) // len(columns))
    return EventValues(
        row=row,
        item=item,
        item_columns=[{"source": sources, "name": names}.get(name, blank) for name in ITEM_COLUMNS],
        value=pa.DictionaryArray.from_arrays(np.concatenate([*values, zeros]), unique_strings, safe=False),
        is_empty_row=np.arange(len(row)) >= len(column_index),
    )


@dataclass(frozen=True)
class MappedEventConverter:
    section: EventSection
    reader: BlockReader
    shared_rules: list[ItemRule]
    id_index: IdIndex
    admitted: np.ndarray
    """The admission time of each stay in microseconds. Meaningful only if the join key is `stay_id`."""
    windows: StayWindows | None
    """Assigns rows to stays by time if the join key is `visit_id` or `patient_id`, else None."""
    unknown_key_status: RowStatus

    def __call__(self, block: pa.RecordBatch) -> RawEvents:
        section = self.section
        accessor = self.reader(block)
        key_values = section.text_fields[section.join_key].read_text(accessor)
        key_index = self.id_index.find(key_values)
        admitted = self.admitted[key_index]
        retracts = match_conditions(accessor, section.retracted, {}) & bool(section.retracted)
        charted, stored, placeholder_count = resolve_event_times(*self.read_times(accessor, admitted), retracts)
        status = np.zeros(accessor.row_count, np.int8)
        status[charted == MISSING_TIME] = RowStatus.NO_TIME
        self.id_index.set_unknown_status(status, key_values, key_index, self.unknown_key_status)
        status[~section.compute_filter_mask(accessor)] = RowStatus.LEFT_OUT_BY_A_FILTER

        event_values = (extract_wide_values if section.columns else extract_long_values)(section, accessor)
        row = event_values.row
        rules = flatten_rules(section.items)
        items, matched_rules = apply_item_rules(event_values.item_columns, rules, self.shared_rules)
        status = self.flag_invalid_values(status[row], event_values, items, retracts[row])
        charted = charted[row]
        if self.windows is None:
            pairs = get_row_stay_pairs(status, key_index[row])
        else:
            pairs = self.windows.find_row_stay_pairs(np.where(status == RowStatus.KEPT, key_index[row], -1), charted)
        has_draw_time = self.find_draw_times(accessor, admitted)
        return RawEvents(
            status=status,
            pairs=pairs,
            charted=charted,
            stored=stored[row] if section.available_at else None,
            day_end=section.time.read_day_end(accessor, admitted)[row] if section.detects_dates else None,
            has_draw_time=None if has_draw_time is None else has_draw_time[row],
            item=event_values.item,
            items=items,
            value=event_values.value,
            event_id=self.compute_event_ids(accessor),
            retracts=retracts if section.retracted else None,
            unit_in_item_id=True,
            placeholder_store_time_count=placeholder_count,
            number_format=NumberFormat() if section.published else NumberFormat.from_block(block),
            matched_rules=matched_rules,
        )

    def find_draw_times(self, accessor: ColumnAccessor, admitted: np.ndarray) -> np.ndarray | None:
        """Return False for the rows whose `time` is read from a column of `available_at`; None if there is none."""
        if self.section.available_at is None:
            return None
        result_columns = {leaf.request.column for leaf in self.section.available_at.iter_leaves() if leaf.request}
        leaves = list(self.section.time.iter_leaves())
        draw_times = [leaf for leaf in leaves if not leaf.request or leaf.request.column not in result_columns]
        if len(draw_times) == len(leaves):
            return None
        is_recorded = [leaf.read_time(accessor, admitted) != MISSING_TIME for leaf in draw_times]
        return np.any([np.zeros(accessor.row_count, bool), *is_recorded], axis=0)

    def read_times(self, accessor: ColumnAccessor, admitted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        charted = self.section.time.read_time(accessor, admitted)
        if interval := round(self.section.interval_hours * HOUR_MICROSECONDS):
            # Shift the chart time itself, so that an interval summary is not available early with --event-time chart.
            charted = np.where(charted == MISSING_TIME, charted, charted + interval)
        if self.section.available_at is None:
            return charted, np.full(accessor.row_count, MISSING_TIME)
        return charted, self.section.available_at.read_time(accessor, admitted)

    def flag_invalid_values(
        self, status: np.ndarray, event_values: EventValues, items: pa.Table, retracts: np.ndarray
    ) -> np.ndarray:
        drop_masks = {RowStatus.NO_VALUE: event_values.is_empty_row}
        is_unnamed = is_unidentified(items)
        if is_unnamed.any():
            drop_masks[RowStatus.NO_NAME] = is_unnamed[event_values.item] & ~retracts
        if self.section.missing:
            numbers = parse_floats(replace_null_markers(event_values.value.dictionary))
            is_missing_code = np.isin(numbers, self.section.missing)
            drop_masks[RowStatus.MARKED_AS_UNKNOWN] = is_missing_code[event_values.value.indices.to_numpy()]
        for reason, mask in drop_masks.items():
            status[mask & (status == RowStatus.KEPT)] = reason
        return status

    def compute_event_ids(self, accessor: ColumnAccessor) -> np.ndarray | None:
        """Return the event ids hashed with the section key, because ids are unique only within a table."""
        if self.section.event_id is None:
            return None
        ids = hash_event_ids(self.section.event_id.read_text(accessor))
        return np.where(ids == 0, 0, ids ^ hash_strings(pa.array([self.section.node.key]))[0])
