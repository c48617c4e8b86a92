"""Stage 1: parse a chunk of an event table, and partition its events by the shard of their stay."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from efficare.adapters.base import Block, Chunk
from efficare.data import quality_checks
from efficare.data.alignment import IS_INPUT, AlignedEvents, RawEvents, align_events
from efficare.data.events import ITEM_SCHEMA, NO_TEXT, hash_strings
from efficare.data.privacy import MIN_PATIENTS, merge_patient_sets
from efficare.data.row_status import RowStatus
from efficare.data.validation import count_clock_hours
from efficare.io.arrays import MISSING_TIME, factorize_rows
from efficare.utils.workers import get_cpu_count, map_in_threads
from spark_jobs import row_counts
from spark_jobs.layout import Layout
from spark_jobs.shuffle import ShuffleBlock, partition_table, report_progress, serialize_block

SHUFFLED_EVENT_SCHEMA = pa.schema(
    {
        "stay": pa.int32(),
        "available": pa.int32(),
        "charted": pa.int32(),
        "item": pa.int64(),
        "content": pa.int64(),  # the text's id, or the number's bits
        "flags": pa.uint8(),
        "source_index": pa.uint8(),
    }
)
SHUFFLED_EVENT_SCHEMA_WITH_IDS = pa.schema([*SHUFFLED_EVENT_SCHEMA, ("event_id", pa.int64()), ("version", pa.int64())])
TEXT_SCHEMA = pa.schema({"text": pa.int64(), "text_value": pa.string()})
# One row per variant of an item, with its row count and up to MIN_PATIENTS of its patients.
ITEM_VARIANT_COLUMNS = [*ITEM_SCHEMA.names, "item"]
ITEM_VARIANT_SCHEMA = pa.schema(
    [*ITEM_SCHEMA, ("item", pa.int64()), ("rows", pa.int64()), ("patients", pa.list_(pa.int32(), MIN_PATIENTS))]
)
# Counts for input validation. `name` is a time column, counted by `hour` of day, or the label of a matched rule.
SOURCE_COUNT_SCHEMA = pa.schema(
    {"source_index": pa.int64(), "name": pa.string(), "hour": pa.int64(), "rows": pa.int64()}
)

ROWS_PER_SHUFFLE_BLOCK = 12_000
MAX_BUFFERED_ROWS = 4_000_000
# One decompression thread can feed about four parser threads.
MAX_THREADS = 4


class ParsedBlock(NamedTuple):
    events: pa.Table
    texts: pa.Table
    items: pa.Table
    status_counts: pa.Table
    item_counts: pa.Table
    source_counts: pa.Table


def get_event_schema(layout: Layout) -> pa.Schema:
    has_event_ids = any(source.has_event_ids for source in layout.sources)
    return SHUFFLED_EVENT_SCHEMA_WITH_IDS if has_event_ids else SHUFFLED_EVENT_SCHEMA


def parse_chunk(
    layout: Layout, source_index: int, chunk: Chunk, task_index: int, long_chunk_rows: float
) -> Iterator[ShuffleBlock]:
    # A gzip stream cannot be split over tasks, so its blocks are split over threads.
    thread_count = min(get_cpu_count(), MAX_THREADS) if chunk.estimated_rows > long_chunk_rows else 1
    flush_row_count = min(ROWS_PER_SHUFFLE_BLOCK * len(layout.files), MAX_BUFFERED_ROWS)
    buffer: list[ParsedBlock] = []
    previous_text_ids = np.empty(0, np.int64)
    input_bytes = 0
    blocks = map_in_threads(partial(parse_block, layout, source_index), chunk.iter_blocks(), thread_count)
    for block_bytes, parsed in blocks:
        # Most of a block's texts also occur in the previous block, and need not be shuffled again.
        text_ids = hash_strings(parsed.texts["text_value"].combine_chunks())
        buffer.append(parsed._replace(texts=parsed.texts.filter(~np.isin(text_ids, previous_text_ids))))
        previous_text_ids = text_ids
        input_bytes += block_bytes
        if sum(block.events.num_rows for block in buffer) >= flush_row_count:
            yield from partition_by_shard(layout, buffer)
            buffer = []
            report_progress(layout.scratch_directory, task_index, input_bytes)
    if buffer:
        yield from partition_by_shard(layout, buffer)
    report_progress(layout.scratch_directory, task_index, input_bytes)


def partition_by_shard(layout: Layout, blocks: list[ParsedBlock]) -> Iterator[ShuffleBlock]:
    events, texts, items, status_counts, item_counts, source_counts = map(pa.concat_tables, zip(*blocks, strict=True))
    yield from partition_table("events", events, layout.shard[events["stay"].to_numpy()])
    texts = deduplicate_texts(texts)
    yield from partition_table("texts", texts, get_shard_index(texts["text"].to_numpy(), layout))
    yield serialize_block("items", merge_items(items))
    yield serialize_block("status counts", status_counts)
    yield serialize_block("quality counts", quality_checks.sum_item_counts(item_counts))
    yield serialize_block("source counts", source_counts)


def get_shard_index(ids: np.ndarray, layout: Layout) -> np.ndarray:
    return ids % len(layout.files)


def deduplicate_texts(texts: pa.Table) -> pa.Table:
    """Keep one row per text id: the last variant in sort order, so that the result is independent of input order."""
    unique = texts.group_by("text", use_threads=False).aggregate([("text_value", "max")])
    return unique.rename_columns({"text_value_max": "text_value"}).select(TEXT_SCHEMA.names).sort_by("text")


def merge_items(items: pa.Table) -> pa.Table:
    """Merge identical item variants, summing their row counts and merging their patient sets."""
    group, unique = factorize_rows(*(items[name].combine_chunks() for name in ITEM_VARIANT_COLUMNS))
    row_counts = np.bincount(group, items["rows"].to_numpy(), len(unique[0])).astype(np.int64)
    patient_sets = merge_patient_sets(group, len(row_counts), get_patient_sets(items))
    return pa.table([*unique, row_counts, as_patient_lists(patient_sets)], ITEM_VARIANT_SCHEMA)


def get_patient_sets(items: pa.Table) -> np.ndarray:
    return items["patients"].combine_chunks().flatten().to_numpy().reshape(-1, MIN_PATIENTS)


def as_patient_lists(patient_sets: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(patient_sets.ravel(), MIN_PATIENTS)


def count_items(layout: Layout, aligned: AlignedEvents, is_input: np.ndarray) -> pa.Table:
    item = aligned.item[is_input].astype(np.int64)
    row_counts = np.bincount(item, minlength=len(aligned.items))
    patients = layout.patient[aligned.stay[is_input]][:, None]
    patient_sets = as_patient_lists(merge_patient_sets(item, len(aligned.items), patients))
    columns = [*aligned.items.select(ITEM_SCHEMA.names).columns, aligned.item_ids, row_counts, patient_sets]
    return pa.table(columns, ITEM_VARIANT_SCHEMA).filter(row_counts > 0)


def count_for_validation(layout: Layout, source_index: int, events: RawEvents) -> pa.Table:
    source = layout.sources[source_index]
    rows: list[tuple[str, int | None, int]] = [(label, None, 1) for label in events.matched_rules]
    if source.is_user_export and source.has_clock_times:
        for name, times in {"time": events.charted, "available_at": events.stored}.items():
            if times is not None:
                counts = count_clock_hours(times[times != MISSING_TIME], layout.rules.timezone).tolist()
                rows += [(name, hour, count) for hour, count in enumerate(counts)]
    records = [{"source_index": source_index, "name": name, "hour": hour, "rows": count} for name, hour, count in rows]
    return pa.Table.from_pylist(records, SOURCE_COUNT_SCHEMA)


def parse_block(layout: Layout, source_index: int, block: Block) -> tuple[int, ParsedBlock]:
    events = layout.sources[source_index].to_events(block.read())
    row, input_index = events.pairs
    events = replace(events, pairs=(row, layout.stay_by_input_index[input_index]))
    aligned = align_events(events, layout.admitted, layout.hours, layout.rules)
    values = aligned.values
    columns = [
        aligned.stay,
        np.maximum(aligned.available, 0),
        aligned.charted,
        aligned.item_ids[aligned.item],
        aligned.get_content(),
        aligned.flags,
        np.full(len(aligned.stay), source_index, np.uint8),
    ]
    if get_event_schema(layout) == SHUFFLED_EVENT_SCHEMA_WITH_IDS:
        no_ids = np.zeros(len(aligned.stay), np.int64)
        columns += [no_ids, no_ids] if aligned.event_id is None else [aligned.event_id, aligned.version]

    is_input = aligned.flags & IS_INPUT != 0
    value_row_counts = np.bincount(aligned.value[is_input], minlength=len(values.text))
    is_input_text = (values.text_id != NO_TEXT) & (value_row_counts > 0)
    # Kept rows are counted in the next stage, which may still drop their stay.
    dropped = aligned.status[aligned.status != RowStatus.KEPT]
    placeholders = np.full(events.placeholder_store_time_count, RowStatus.PLACEHOLDER_STORE_TIME, np.int8)
    filtered = np.full(events.filtered_row_count, RowStatus.PATIENT_NOT_IN_THE_COHORT, np.int8)
    return block.input_bytes, ParsedBlock(
        events=pa.table(columns, get_event_schema(layout)),
        texts=pa.table([values.text_id, values.text], TEXT_SCHEMA).filter(is_input_text),
        items=count_items(layout, aligned, is_input),
        status_counts=row_counts.count_row_statuses(source_index, np.concatenate([dropped, placeholders, filtered])),
        item_counts=quality_checks.count_rows(aligned, layout.sources[source_index].is_user_export),
        source_counts=count_for_validation(layout, source_index, events),
    )
