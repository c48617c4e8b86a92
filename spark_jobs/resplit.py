"""Creates a dataset with other splits from a built one, by repartitioning its events. No raw file is read.

The result equals a build with those splits: the vocabulary, bins and corpus are fitted to the new training split.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from efficare.adapters.base import FormatTask
from efficare.data.dataset import CORRECTION_COLUMNS, DATASET_FORMAT, Dataset, as_arrays, open_event_file
from efficare.data.event_order import compute_dense_ranks
from efficare.tasks.define import reapply_task_definitions
from efficare.tasks.stored import TASKS_DIRECTORY, list_stored_tasks, load_task, load_task_metadata
from efficare.utils.locations import get_arrow_arguments
from spark_jobs import aggregate, shuffle
from spark_jobs.bucket import STORED_EVENT_SCHEMA, write_events
from spark_jobs.fitting import fit_to_training
from spark_jobs.layout import Layout, build_layout
from spark_jobs.parse import TEXT_SCHEMA, get_shard_index
from spark_jobs.session import SparkRunner
from spark_jobs.shuffle import PartitionInput, ShuffleBlock, partition_table, serialize_block

ROW_GROUP_SCHEMA = pa.schema({"stay": pa.int32(), "row_group": pa.int64()})


def resplit_dataset(runner: SparkRunner, source: Dataset, split: pd.Series, split_kind: str, path: Path) -> None:
    """Write the dataset to `path`. `split` has an entry for each stay of `source`, and a null drops the stay."""
    table = source.all_stays
    rows = table.select(["stay_id", "patient_id", "admitted_at", "hours"]).to_pandas()
    event_count, seed = int(table["events"].to_numpy().sum()), source.manifest.settings.seed
    with DATASET_FORMAT.write_atomically(path) as directory:
        sorted_stays, layout = build_layout(rows, split, event_count, directory, source.rules, seed)
        layout.scratch_directory.mkdir()
        results = repartition_events(runner, source, layout)
        changed = {name: sorted_stays[name] for name in ("stay", "split", "row_group_id", "file")}
        changed["row_group"] = results.take("stays", ROW_GROUP_SCHEMA).sort_by("stay")["row_group"]
        table = table.take(sorted_stays.index.to_numpy())
        stays = pa.table([changed.get(name, table[name]) for name in table.column_names], table.schema)
        format_sources = source.manifest.format_sources
        items = source.read_table("items.parquet")
        fitted = fit_to_training(runner, layout, results, stays, items, format_sources, list(load_format_tasks(source)))
        cohort = source.manifest.cohort | {"with a split": len(stays)}
        DATASET_FORMAT.write_metadata(directory, replace(source.manifest, split=split_kind, cohort=cohort, **fitted))
        list(reapply_task_definitions(source.path, Dataset(directory)))  # an invalid task raises when it is loaded


def load_format_tasks(source: Dataset) -> Iterator[FormatTask]:
    """Yield the tasks of the input format. Custom tasks are reapplied, since they depend on the training split."""
    for name in list_stored_tasks(source.path):
        metadata = load_task_metadata(source.path / TASKS_DIRECTORY / name)
        if not metadata.origin:
            samples = load_task(source, name).get_samples(source.get_stay_arrays("all"))
            yield FormatTask(*metadata.parse_task(), samples)


def repartition_events(runner: SparkRunner, source: Dataset, layout: Layout) -> PartitionInput:
    stay_numbers = source.get_stay_arrays("all").stay
    new_stay_numbers = np.full(stay_numbers.max() + 1, -1, np.int32)
    new_stay_numbers[stay_numbers] = layout.stay_by_input_index
    event_files = sorted(source.path.glob("events/*/*.parquet"))
    readers = [partial(read_events, path, new_stay_numbers) for path in event_files]
    readers += [partial(read_texts, path) for path in sorted(source.path.glob("texts/*.parquet"))]
    with open_event_file(event_files[0]) as file:
        has_ids = CORRECTION_COLUMNS[0] in file.schema_arrow.names
    schema = pa.schema(column for column in STORED_EVENT_SCHEMA if has_ids or column.name not in CORRECTION_COLUMNS)

    job = shuffle.Job(
        title="Repartitioning events",
        context=layout,
        inputs=readers,
        mapper=lambda layout, read: read(layout),
        reducers=[partial(store_shard, schema), aggregate.aggregate_shard],
        shard_count=len(layout.files),
    )
    return runner.run_job(job)


def read_events(path: Path, new_stay_numbers: np.ndarray, layout: Layout) -> Iterator[ShuffleBlock]:
    with open_event_file(path) as file:
        events = file.read(use_threads=False)
    stay = new_stay_numbers[events["stay"].to_numpy()]
    events = events.set_column(0, STORED_EVENT_SCHEMA.field("stay"), [stay]).filter(stay >= 0)
    yield from partition_table("events", events, layout.shard[stay[stay >= 0]])


def read_texts(path: Path, layout: Layout) -> Iterator[ShuffleBlock]:
    texts = pq.read_table(**get_arrow_arguments(path), schema=TEXT_SCHEMA)
    yield from partition_table("texts", texts, get_shard_index(texts["text"].to_numpy(), layout))


def store_shard(schema: pa.Schema, layout: Layout, shard: int, blocks: PartitionInput) -> Iterator[ShuffleBlock]:
    events = blocks.take("events", schema)
    # A stay's events arrive sorted in one block, and a stable sort preserves their order.
    stored = as_arrays(events.take(np.argsort(events["stay"].to_numpy(), kind="stable")))
    first, stop = np.searchsorted(layout.shard, [shard, shard + 1])
    offsets = np.searchsorted(stored["stay"], np.arange(first, stop + 1))
    row_group = write_events(layout, shard, stored, offsets, layout.row_group_id[first:stop])
    yield serialize_block("stays", pa.table([np.arange(first, stop), row_group], ROW_GROUP_SCHEMA))
    yield serialize_block("texts", blocks.take("texts", TEXT_SCHEMA), shard)
    if layout.is_training_shard(shard):
        yield from aggregate.count_shard(layout, stored, *compute_dense_ranks(stored["item"]))
