"""Alignment of charted rows to stays: each event's value, and the second of the stay at which it is available.

Both the build and the online scorer call `align_events`, so a model receives the same events from either.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data import events as parsing
from efficare.data.events import NEVER, NO_TEXT, ParsedValues, ceil_to_seconds, is_within_stay, splitmix64
from efficare.data.row_status import RowStatus
from efficare.data.rules import LAB_SOURCE, EventRules
from efficare.data.similarity import is_lab_test
from efficare.io.arrays import MISSING_TIME
from efficare.io.numbers import NumberFormat
from efficare.utils.jit import jit

# Bit flags of an event.
IS_INPUT = 1
QUALIFIES = 2  # as one of the benchmark's 17 variables
IS_COPY = 4
IS_TEXT = 8
IS_SECOND = 16  # of a pair
HAS_STORE_TIME = 32
RETRACTS = 64

DIGEST_BITS = 32
DIGEST_MASK = (1 << DIGEST_BITS) - 1
CONVERTED_DECIMALS = 8
PAIR_SUFFIXES = (" (first)", " (second)")


@dataclass(kw_only=True)
class RawEvents:
    """A block of event rows. Every array except `pairs` has one entry per row."""

    status: np.ndarray
    """KEPT, or the reason for which the row belongs to no stay."""
    pairs: tuple[np.ndarray, np.ndarray]
    """Ascending row indices, and for each the index of a stay that it belongs to, or -1 for one outside the cohort."""
    charted: np.ndarray
    """Microseconds since 1970, as are `stored` and `day_end`, which may be MISSING_TIME."""
    item: np.ndarray
    """Indices into `items`."""
    items: pa.Table
    """Has ITEM_SCHEMA, and optionally `has_source`, and `factor`, `shift` and `input_unit` for a unit conversion."""
    value: pa.DictionaryArray
    stored: np.ndarray | None = None
    day_end: np.ndarray | None = None
    """For a row that is charted at midnight, the end of that day."""
    has_draw_time: np.ndarray | None = None
    """False for a lab row whose chart time is not that of the blood draw, and so needs no delay."""
    flagged: np.ndarray | None = None
    qualifies: np.ndarray | None = None
    event_id: np.ndarray | None = None
    """A hash, or 0 for a row without an id."""
    retracts: np.ndarray | None = None
    unit_in_item_id: bool = False
    """Whether the unit is part of the item id. Unlike a public dataset, an export may use one key for kg and lb."""
    placeholder_store_time_count: int = 0
    filtered_row_count: int = 0
    """The rows that the reader dropped from the block, since their patient is not in the cohort."""
    number_format: NumberFormat = field(default_factory=NumberFormat)
    matched_rules: frozenset[str] = frozenset()
    """The labels of a mapping's item rules that matched a row."""

    def compute_item_ids(self, rules: EventRules) -> np.ndarray:
        return parsing.compute_item_ids(self.items, self.unit_in_item_id, rules.normalizes_text)


def get_row_stay_pairs(status: np.ndarray, stay: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (row, stay) pairs of the kept rows, for a table with a stay id in each row."""
    row = np.flatnonzero(status == RowStatus.KEPT).astype(np.int32)
    return row, stay[row].astype(np.int32)


class AlignedEvents(NamedTuple):
    """Fields up to `version` have one entry per event. Non-input events qualify a sample or supersede another event."""

    stay: np.ndarray
    available: np.ndarray
    """Seconds since admission, as is `charted`. Both are negative before admission."""
    charted: np.ndarray
    item: np.ndarray
    """Indices into `items`."""
    value: np.ndarray
    """Indices into `values`."""
    flags: np.ndarray
    event_id: np.ndarray | None
    version: np.ndarray | None
    """The sort key among rows of one event_id: the second at which they were recorded, then their content digest."""
    at_midnight: np.ndarray | None
    """Shape items × 2: the number of rows at midnight, and the total number of rows."""
    delayed: np.ndarray | None
    """For each item, the number of its events to which the lab delay was applied."""
    items: pa.Table
    item_ids: np.ndarray
    values: ParsedValues
    status: np.ndarray
    """The RowStatus of each input row."""

    def get_content(self) -> np.ndarray:
        """Return each event's text id, or the bit pattern of its number after unit conversion."""
        content = self.values.content[self.value]
        if "factor" in self.items.column_names:
            factor = self.items["factor"].to_numpy()
            shift = self.items["shift"].to_numpy()
            (rows,) = np.nonzero(((factor != 1) | (shift != 0))[self.item] & (self.flags & IS_TEXT == 0))
            number = content[rows].view(np.float64) * factor[self.item[rows]] + shift[self.item[rows]]
            # Rounding makes a converted 98.6 °F equal to a charted 37 °C, and adding zero turns -0 into 0.
            content[rows] = (number.round(CONVERTED_DECIMALS) + 0.0).view(np.int64)
        return content


def align_events(
    events: RawEvents,
    admitted: np.ndarray,
    hours: np.ndarray,
    rules: EventRules,
    map_item_ids: Callable[[pa.Table, np.ndarray], np.ndarray] = lambda items, ids: ids,
) -> AlignedEvents:
    """Align `events` to stays, given each stay's `admitted` time and `hours`. `map_item_ids` gives a model's ids."""
    row_count = len(events.status)
    values = parsing.parse_values(events.value.dictionary, rules.limits_and_pairs, rules.normalizes_text)
    if rules.normalizes_text:
        index = events.value.indices.to_numpy()
        values, index = parsing.parse_embedded_numbers(values, index, events.item, events.items, events.number_format)
        events = replace(events, value=pa.DictionaryArray.from_arrays(index, values.text, safe=False))
    digest = None if events.event_id is None else compute_row_digests(events, values, rules)
    events, values, source_index = split_pairs(events, values)
    ids = map_item_ids(events.items, events.compute_item_ids(rules))
    value = events.value.indices.to_numpy()

    # `drop_reason` is the reason to drop a row regardless of its stay, or 0 if there is none.
    drop_reason = np.zeros(len(value), np.int8)
    flags = ((values.text_id != NO_TEXT) * np.uint8(IS_TEXT))[value]
    flags[row_count:] |= IS_SECOND
    if rules.missing_codes:
        drop_reason[np.isin(values.number, rules.missing_codes)[value]] = RowStatus.MARKED_AS_UNKNOWN
    if events.flagged is not None:
        drop_reason[events.flagged] = RowStatus.FLAGGED_AS_ERROR
    if events.retracts is not None:
        drop_reason[events.retracts] = RowStatus.RETRACTS_AN_EVENT
        flags[events.retracts] |= RETRACTS
    if events.qualifies is not None:
        flags |= events.qualifies * np.uint8(QUALIFIES)
    is_lab_draw = find_lab_draws(events, rules)
    if events.stored is not None and rules.event_time == "available":
        has_store_time = events.stored != MISSING_TIME
        if is_lab_draw is not None and rules.strict_lab_times:
            # No result is available at the time of the draw, so such a store time is a copy of the chart time.
            has_store_time &= ~is_lab_draw | (events.stored > events.charted) | (flags & RETRACTS != 0)
        flags |= has_store_time * np.uint8(HAS_STORE_TIME)

    charted, available = compute_event_times(events, ids, flags, is_lab_draw, admitted, rules)
    has_id = np.zeros(len(value), bool) if events.event_id is None else events.event_id != 0
    # A row has the status CHARTED_OUTSIDE_THE_STAY until `filter_to_stays` matches it to a stay.
    status = np.where(events.status == RowStatus.KEPT, np.int8(RowStatus.CHARTED_OUTSIDE_THE_STAY), events.status)
    lookback = get_lookback_hours(events.items, rules)
    row, stay, available_seconds, charted_seconds, flags = filter_to_stays(
        *events.pairs, charted, available, drop_reason, flags, has_id, events.item, lookback, admitted, hours, status
    )
    version = None
    if digest is not None:
        recorded = events.charted if events.stored is None else np.maximum(events.charted, events.stored)
        recorded_seconds = -(-(recorded[row] - admitted[stay]) // 1_000_000)
        event_digest = digest[row if source_index is None else source_index[row]]
        version = recorded_seconds.clip(-NEVER, NEVER) << DIGEST_BITS | event_digest
    delayed = None
    if is_lab_draw is not None:
        is_delayed = is_lab_draw[row] & (flags & (HAS_STORE_TIME | IS_INPUT) == IS_INPUT)
        delayed = np.bincount(events.item[row[is_delayed]], minlength=len(events.items))
    return AlignedEvents(
        stay=stay,
        available=available_seconds,
        charted=charted_seconds,
        item=events.item[row],
        value=value[row],
        flags=flags,
        event_id=None if events.event_id is None else events.event_id[row],
        version=version,
        at_midnight=None if events.day_end is None else count_at_midnight(events, events.day_end, admitted),
        delayed=delayed,
        items=events.items,
        item_ids=ids,
        values=values,
        status=status[:row_count],
    )


def find_lab_draws(events: RawEvents, rules: EventRules) -> np.ndarray | None:
    """Return a mask of the lab rows that are charted at their blood draw, or None if no delay applies to this block."""
    if not rules.lab_delay_minutes:
        return None
    items = events.items
    is_lab = np.array(pc.equal(items["source"], LAB_SOURCE), bool)
    if rules.strict_lab_times and "has_source" in items.column_names:
        (without_source,) = np.nonzero(~items["has_source"].to_numpy())
        is_lab[without_source] = list(map(is_lab_test, items["name"].take(without_source).to_pylist()))
    if not is_lab.any():
        return None
    return is_lab[events.item] if events.has_draw_time is None else is_lab[events.item] & events.has_draw_time


def get_lookback_hours(items: pa.Table, rules: EventRules) -> np.ndarray:
    """Return the lookback window of each item, in hours."""
    hours = np.full(len(items), float(rules.lookback_hours))
    for source in rules.lookback_without_limit:
        hours[pc.equal(items["source"], source).to_numpy()] = np.inf
    return hours


def compute_row_digests(events: RawEvents, values: ParsedValues, rules: EventRules) -> np.ndarray:
    """Return a content digest for each row. A retraction gets the maximum, so that it sorts last among ties."""
    value_hashes = splitmix64(splitmix64(values.content.view(np.uint64)) + values.second.view(np.uint64))
    ids = events.compute_item_ids(rules).view(np.uint64)
    content_hashes = splitmix64(value_hashes[events.value.indices.to_numpy()] + ids[events.item])
    digest = splitmix64(content_hashes + events.charted.view(np.uint64))
    digest = (digest % np.uint64(DIGEST_MASK)).astype(np.int64)
    return digest if events.retracts is None else np.where(events.retracts, DIGEST_MASK, digest)


def split_pairs(events: RawEvents, values: ParsedValues) -> tuple[RawEvents, ParsedValues, np.ndarray | None]:
    """Split values such as `120/80` into events of two items, appending the second. Also return their source rows."""
    is_pair = ~np.isnan(values.second)
    if not is_pair.any():
        return events, values, None
    value = events.value.indices.to_numpy()
    row_is_pair = is_pair[value]
    (paired_rows,) = np.nonzero(row_is_pair)
    source_index = np.concatenate([np.arange(len(value)), paired_rows])
    parents, parent = np.unique(events.item[paired_rows], return_inverse=True)
    item = np.concatenate([events.item, len(events.items) + len(parents) + parent])
    item[paired_rows] = len(events.items) + parent
    items = [events.items, *(add_item_suffix(events.items.take(parents), suffix) for suffix in PAIR_SUFFIXES)]

    numbers = values.second[is_pair]
    no_texts = np.full(len(numbers), NO_TEXT)
    second_values = ParsedValues(numbers, no_texts, pa.nulls(len(numbers)), np.full_like(numbers, np.nan))
    values = values._replace(second=np.full_like(values.second, np.nan)).concatenate(second_values)
    second_value_index = (len(is_pair) + np.cumsum(is_pair) - 1).astype(value.dtype)[value[paired_rows]]
    row, stay = events.pairs
    (repeated_pairs,) = np.nonzero(row_is_pair[row])
    second_row = (len(value) + np.searchsorted(paired_rows, row[repeated_pairs])).astype(row.dtype)
    row_columns = {name: column for name, column in vars(events).items() if isinstance(column, np.ndarray)}
    updates = {name: np.concatenate([column, column[paired_rows]]) for name, column in row_columns.items()} | {
        "item": item,
        "items": pa.concat_tables(items),
        "value": pa.DictionaryArray.from_arrays(np.concatenate([value, second_value_index]), values.text, safe=False),
        "pairs": (np.concatenate([row, second_row]), np.concatenate([stay, stay[repeated_pairs]])),
    }
    return replace(events, **updates), values, source_index  # type: ignore[arg-type]


def add_item_suffix(items: pa.Table, suffix: str) -> pa.Table:
    """Append `suffix` to item names and keys. In a key built from a name and a unit, it follows the name."""
    key = pc.replace_substring_regex(items["key"], "^([^\x1f]*)", rf"\1{suffix}", max_replacements=1)
    name = pc.binary_join_element_wise(items["name"], suffix, "")
    updates = {"key": key, "name": name, **dict.fromkeys(("role", "role_factor"), pa.nulls(len(items)))}
    return pa.table([updates.get(column, items[column]) for column in items.column_names], schema=items.schema)


def compute_event_times(
    events: RawEvents,
    ids: np.ndarray,
    flags: np.ndarray,
    is_lab_draw: np.ndarray | None,
    admitted: np.ndarray,
    rules: EventRules,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the chart time and the availability time of each row."""
    charted = available = events.charted
    if is_lab_draw is not None:
        available = charted + is_lab_draw * (rules.lab_delay_minutes * 60_000_000)
    if rules.date_only_items and events.day_end is not None:
        date_only = np.isin(ids, rules.date_only_items)[events.item] & (events.day_end != MISSING_TIME)
        available = np.where(date_only, np.maximum(available, events.day_end), available)
        # On the day of admission, midnight precedes the stay although the actual event may not.
        row, stay = get_cohort_pairs(events)
        first_day = date_only[row] & (charted[row] < admitted[stay]) & (admitted[stay] < events.day_end[row])
        charted = charted.copy()
        charted[row[first_day]] = admitted[stay[first_day]]
    if events.stored is not None:
        available = np.where(flags & HAS_STORE_TIME, np.maximum(charted, events.stored), available)
    return charted, available


def get_cohort_pairs(events: RawEvents) -> tuple[np.ndarray, np.ndarray]:
    row, stay = events.pairs
    return (row, stay) if stay.min(initial=0) >= 0 else (row[stay >= 0], stay[stay >= 0])


def count_at_midnight(events: RawEvents, day_end: np.ndarray, admitted: np.ndarray) -> np.ndarray:
    """Return each item's midnight and total row counts. A row at the admission time does not count as midnight."""
    row, stay = get_cohort_pairs(events)
    at_midnight = (day_end[row] != MISSING_TIME) & (events.charted[row] != admitted[stay])
    counts = [np.bincount(events.item[rows], minlength=len(events.items)) for rows in (row[at_midnight], row)]
    return np.stack(counts, axis=1)


@jit()
def filter_to_stays(
    rows: np.ndarray,
    stays: np.ndarray,
    charted: np.ndarray,
    available: np.ndarray,
    drop_reason: np.ndarray,
    row_flags: np.ndarray,
    has_id: np.ndarray,
    item: np.ndarray,
    item_lookback_hours: np.ndarray,
    admitted: np.ndarray,
    hours: np.ndarray,
    status: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the relevant (row, stay) pairs with times in seconds since admission, and update `status` in place."""
    columns = np.empty((4, len(rows)), np.int32)
    flags = np.empty(len(rows), np.uint8)
    event_count = 0
    for pair in range(len(rows)):
        row = rows[pair]
        stay = stays[pair]
        is_same_row = pair > 0 and rows[pair - 1] == row
        pair_status = RowStatus.STAY_NOT_IN_THE_COHORT.value
        if stay >= 0:
            chart_offset = charted[row] - admitted[stay]
            available_offset = available[row] - admitted[stay]
            is_in_stay = is_within_stay(chart_offset, hours[stay], item_lookback_hours[item[row]])
            is_available = is_within_stay(available_offset, hours[stay], np.inf)
            if not is_in_stay:
                pair_status = RowStatus.CHARTED_OUTSIDE_THE_STAY.value
            elif drop_reason[row]:
                pair_status = drop_reason[row]
            else:
                pair_status = RowStatus.KEPT.value if is_available else RowStatus.AVAILABLE_ONLY_AFTER_THE_STAY.value
            is_input = pair_status == RowStatus.KEPT.value
            # The lookback window adds inputs, but never changes which samples a stay has.
            qualifies = row_flags[row] & QUALIFIES != 0 and is_within_stay(chart_offset, hours[stay], 0.0)
            # A row with an event id supersedes the previous version, even if it is not an input itself.
            if is_input or qualifies or (has_id[row] and is_available):
                is_copy = is_same_row and status[row] == RowStatus.KEPT.value
                event_flags = is_input * IS_INPUT + qualifies * QUALIFIES + is_copy * IS_COPY
                flags[event_count] = row_flags[row] & ~QUALIFIES | event_flags
                columns[0, event_count] = row
                columns[1, event_count] = stay
                columns[2, event_count] = ceil_to_seconds(available_offset) if is_available else 0
                columns[3, event_count] = ceil_to_seconds(chart_offset)
                event_count += 1
        status[row] = min(status[row], pair_status) if is_same_row else pair_status
    return (
        columns[0, :event_count],
        columns[1, :event_count],
        columns[2, :event_count],
        columns[3, :event_count],
        flags[:event_count],
    )
