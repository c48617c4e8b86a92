"""Stage 2: sort one shard's events, write its Parquet file, and compute the counts for the vocabulary."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from efficare.data import quality_checks
from efficare.data.alignment import IS_COPY, IS_INPUT, IS_SECOND, IS_TEXT, QUALIFIES
from efficare.data.corrections import resolve_corrections
from efficare.data.dataset import CORRECTION_COLUMNS, as_arrays
from efficare.data.event_order import SortKeys, compute_dense_ranks
from efficare.data.events import NEVER, NO_TEXT, compute_last_event_hours, splitmix64, to_hour_bucket
from efficare.data.row_status import RowStatus
from efficare.utils.jit import jit
from efficare.utils.outputs import write_file_atomically
from spark_jobs import aggregate, row_counts
from spark_jobs.layout import Layout
from spark_jobs.parse import (
    ITEM_VARIANT_SCHEMA,
    SOURCE_COUNT_SCHEMA,
    TEXT_SCHEMA,
    deduplicate_texts,
    get_event_schema,
    merge_items,
)
from spark_jobs.shuffle import PartitionInput, ShuffleBlock, serialize_block

STORED_EVENT_SCHEMA = pa.schema(
    pa.field(name, data_type, nullable=False)
    for name, data_type in {
        "stay": pa.int32(),
        "hour": pa.int32(),
        "available": pa.int32(),
        "charted": pa.int32(),
        "item": pa.int64(),
        "text": pa.int64(),
        "value": pa.float64(),
        **dict.fromkeys(CORRECTION_COLUMNS, pa.int32()),  # only where the export has event ids
    }.items()
)
STAY_STATISTICS_SCHEMA = pa.schema(
    {
        "stay": pa.int32(),
        "events": pa.int64(),
        "first_qualifying_hour": pa.float64(),
        "last_event_hour": pa.int64(),
        "row_group": pa.int64(),
        "checksum": pa.uint64(),
        "corrected": pa.int64(),
    }
)
# The other columns have long runs, which LZ4 compresses in half the time of an encoding.
DICTIONARY_ENCODED = ["item", "text", "value"]
ALREADY_COUNTED = -1

Arrays = dict[str, np.ndarray]


def bucket_shard(layout: Layout, shard: int, partition: PartitionInput) -> Iterator[ShuffleBlock]:
    events = as_arrays(partition.take("events", get_event_schema(layout)))
    first, stop = np.searchsorted(layout.shard, [shard, shard + 1])
    first_qualifying, status = apply_cohort_filter(
        events["stay"] - first, events["charted"], events["flags"], layout.needs_qualifying_event[first:stop]
    )
    if "event_id" in events:
        resolved = resolve_corrections(events["stay"], events)
        events |= {"counts_from": resolved.effective_at, "replaced": resolved.superseded_at}
        version_status = np.where(status == RowStatus.KEPT, resolved.status, ALREADY_COUNTED)
        status = np.where(resolved.status == RowStatus.KEPT, status, version_status)
    is_stored = (status == RowStatus.KEPT) | (status == RowStatus.COPY) | (status == RowStatus.SECOND_OF_A_PAIR)
    item, item_ids = compute_dense_ranks(events["item"])
    keys = SortKeys(events["stay"], events["available"], item, events["charted"], events["content"])
    order = keys.argsort(np.flatnonzero(is_stored))
    if any(source.distinct or source.drops_duplicates for source in layout.sources):
        drops_duplicates = np.array([source.drops_duplicates for source in layout.sources])[events["source_index"]]
        is_eligible = np.array([source.distinct for source in layout.sources])[events["source_index"]]
        is_eligible |= drops_duplicates & (events.get("event_id", 0) == 0)
        duplicate_indices = find_duplicate_events(order, is_eligible, *keys)
        is_row = status[order[duplicate_indices]] == RowStatus.KEPT
        status[order[duplicate_indices]] = np.where(is_row, RowStatus.REPEATS_ANOTHER_ROW, ALREADY_COUNTED)
        order = np.delete(order, duplicate_indices)
    needs_counting = status != ALREADY_COUNTED
    status_counts = row_counts.count_row_statuses(events["source_index"][needs_counting], status[needs_counting])

    item = item[order]
    stored = build_stored_columns(events, order, item_ids[item])
    if "replaced" in events:
        stored |= {name: events[name][order] for name in ("counts_from", "replaced")}
        stored["rank"] = keys.compute_backdated_ranks(order, events["counts_from"])
    del events, keys
    offsets = np.searchsorted(stored["stay"], np.arange(first, stop + 1))
    row_group = write_events(layout, shard, stored, offsets, layout.row_group_id[first:stop])
    last_hour = compute_last_event_hours(stored["hour"], offsets)
    timing = stored["available"]
    corrected = np.zeros(stop - first, np.int64)
    if "replaced" in stored:
        # Zero for an event without corrections, so that ids alone do not change a dataset's fingerprint.
        correction = (NEVER - stored["replaced"].astype(np.int64) << 32) + (timing - stored["counts_from"])
        corrected = np.bincount(stored["stay"][correction != 0] - first, minlength=stop - first)
        timing = timing + splitmix64(correction.view(np.uint64)).view(np.int64)
    checksums = compute_stay_checksums(offsets, timing, stored["item"], stored["text"], stored["value"])
    stay = np.arange(first, stop)
    statistics = [stay, np.diff(offsets), first_qualifying, last_hour, row_group, checksums, corrected]

    yield serialize_block("stays", pa.table(statistics, STAY_STATISTICS_SCHEMA))
    parse_status_counts = partition.take("status counts", row_counts.SCHEMA)
    yield serialize_block("status counts", pa.concat_tables([status_counts, parse_status_counts]))
    yield serialize_block("items", merge_items(partition.take("items", ITEM_VARIANT_SCHEMA)))
    quality_counts = partition.take("quality counts", quality_checks.SCHEMA)
    yield serialize_block("quality counts", quality_checks.sum_item_counts(quality_counts))
    yield serialize_block("source counts", partition.take("source counts", SOURCE_COUNT_SCHEMA))
    yield serialize_block("texts", deduplicate_texts(partition.take("texts", TEXT_SCHEMA)), shard)
    if layout.is_training_shard(shard):
        yield from aggregate.count_shard(layout, stored, item, item_ids)


@jit()
def apply_cohort_filter(
    stay: np.ndarray, charted: np.ndarray, flags: np.ndarray, needs_qualifying_event: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each stay's first qualifying hour and each event's status, ALREADY_COUNTED if stage 1 counted it."""
    first_hour = np.full(len(needs_qualifying_event), np.inf)
    for event in range(len(stay)):
        if flags[event] & QUALIFIES:
            first_hour[stay[event]] = min(first_hour[stay[event]], charted[event] / 3600)
    status = np.full(len(stay), ALREADY_COUNTED, np.int8)
    for event in range(len(stay)):
        dropped = needs_qualifying_event[stay[event]] and first_hour[stay[event]] == np.inf
        if not flags[event] & IS_INPUT:
            continue
        if not flags[event] & (IS_COPY | IS_SECOND):
            status[event] = RowStatus.STAY_NOT_IN_THE_COHORT.value if dropped else RowStatus.KEPT.value
        elif not dropped:
            status[event] = RowStatus.COPY.value if flags[event] & IS_COPY else RowStatus.SECOND_OF_A_PAIR.value
    return first_hour, status


@jit()
def find_duplicate_events(
    order: np.ndarray,
    is_eligible: np.ndarray,
    stay: np.ndarray,
    available: np.ndarray,
    item: np.ndarray,
    charted: np.ndarray,
    content: np.ndarray,
) -> np.ndarray:
    """Return the indices into `order` of the eligible events that equal the previous eligible one."""
    is_duplicate = np.zeros(len(order), np.bool_)
    previous = -1
    for index, event in enumerate(order):
        if is_eligible[event]:
            is_duplicate[index] = (
                previous >= 0
                and item[event] == item[previous]
                and charted[event] == charted[previous]
                and content[event] == content[previous]
                and available[event] == available[previous]
                and stay[event] == stay[previous]
            )
            previous = event
    return np.flatnonzero(is_duplicate)


def build_stored_columns(events: Arrays, order: np.ndarray, item: np.ndarray) -> Arrays:
    available = events["available"][order]
    content = events["content"][order]
    is_text = events["flags"][order] & IS_TEXT != 0
    return {
        "stay": events["stay"][order],
        "hour": to_hour_bucket(available),
        "available": available,
        "charted": events["charted"][order],
        "item": item,
        "text": np.where(is_text, content, NO_TEXT),
        "value": np.where(is_text, np.nan, content.view(np.float64)),
    }


def write_events(
    layout: Layout, shard: int, stored: Arrays, offsets: np.ndarray, row_group_ids: np.ndarray
) -> np.ndarray:
    """Write the shard's file and return each stay's row group index. A retried task writes identical bytes."""
    schema = pa.schema(map(STORED_EVENT_SCHEMA.field, stored))
    table = pa.table(stored, schema)
    row_group_index = np.full(len(row_group_ids), -1)
    _, first_stays = np.unique(row_group_ids, return_index=True)
    with (
        write_file_atomically(layout.directory / layout.files[shard], layout.scratch_directory) as path,
        pq.ParquetWriter(
            path,
            schema,
            compression="lz4",
            write_statistics=["stay"],
            use_dictionary=DICTIONARY_ENCODED,
            write_page_checksum=True,
        ) as writer,
    ):
        row_group_count = 0
        for first, stop in zip(first_stays, [*first_stays[1:], len(row_group_ids)], strict=False):
            if row_count := offsets[stop] - offsets[first]:
                writer.write_table(table.slice(offsets[first], row_count), row_group_size=row_count)
                row_group_index[first:stop] = row_group_count
                row_group_count += 1
    return row_group_index


@jit()
def compute_stay_checksums(
    offsets: np.ndarray, available: np.ndarray, item: np.ndarray, text: np.ndarray, value: np.ndarray
) -> np.ndarray:
    bits = value.view(np.int64)
    sums = np.zeros(len(offsets) - 1, np.uint64)
    for stay in range(len(sums)):
        for event in range(offsets[stay], offsets[stay + 1]):
            content = splitmix64(np.uint64(text[event] ^ bits[event]))
            sums[stay] += splitmix64(content ^ np.uint64(item[event] + available[event]))
    return sums
