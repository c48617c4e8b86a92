"""The last steps of a build: the stays table, and the vocabulary and FastText corpus of the training split.

A sentence of the corpus is the shuffled unique tokens of one stay, hour and source.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from efficare.adapters.base import FormatTask
from efficare.data.dataset import MODEL_COLUMNS, as_arrays, open_event_file
from efficare.data.events import splitmix64
from efficare.data.manifest import CorpusSize
from efficare.data.vocabulary import UNKNOWN, Vocabulary
from efficare.tasks import builtin
from efficare.tasks.stored import TASKS_DIRECTORY, TaskData
from efficare.utils.errors import require
from efficare.utils.jit import jit
from efficare.utils.locations import remove_directory
from efficare.utils.outputs import write_file_atomically, write_parquet
from spark_jobs import aggregate, manifest, shuffle
from spark_jobs.layout import Layout
from spark_jobs.session import SparkRunner
from spark_jobs.shuffle import ShuffleBlock, serialize_block

MAX_SOURCES = 32
STAY_COLUMNS = {
    "name": pa.string(),
    "split": pa.string(),
    "admitted_at": pa.timestamp("us"),
    "hours": pa.float64(),
    "ended": pa.bool_(),
    "age": pa.float64(),
    "sex": pa.string(),
    "ethnicity": pa.string(),
    "site": pa.string(),
    "mortality": pa.int8(),
    "death_hour": pa.float64(),
    "survival_days": pa.float64(),
    "hospital_days": pa.float64(),
    "phenotypes": pa.list_(pa.int8()),
    "mortality_sample": pa.bool_(),
    "first_sample_hour": pa.int64(),
    "last_decompensation_hour": pa.int64(),
    "last_length_of_stay_hour": pa.int64(),
    "events": pa.int64(),
    "checksum": pa.uint64(),
    "row_group_id": pa.int64(),
    "file": pa.string(),
    "row_group": pa.int64(),
}


def build_stays_table(stays: pd.DataFrame, statistics: pa.Table) -> pa.Table:
    """Join the adapter's columns, the per-stay event `statistics` and each task's sample mask."""
    stays = stays.merge(statistics.to_pandas(), on="stay", how="inner")
    stays["first_event_hour"] = stays.first_event_hour.fillna(stays.first_qualifying_hour)
    stays = stays[np.isfinite(stays.first_event_hour)]
    stays = stays.assign(
        ended=stays.ended & stays.hours.notna(),
        hours=stays.hours.fillna(stays.last_event_hour),
        name=stays.name.fillna(stays.stay_id.astype(str)),
    )
    inputs = (stays[name].to_numpy() for name in ("hours", "ended", "first_event_hour", "mortality", "death_hour"))
    stays = stays.assign(**builtin.compute_sample_masks(*inputs))
    ids = {name: pa.array(stays[name].tolist()) for name in ("stay_id", "patient_id")}
    columns = {name: pa.array(stays[name], arrow_type, from_pandas=True) for name, arrow_type in STAY_COLUMNS.items()}
    return pa.table({"stay": pa.array(stays.stay, pa.int32()), **ids, **columns})


def fit_to_training(
    runner: SparkRunner,
    layout: Layout,
    results: shuffle.PartitionInput,
    stays: pa.Table,
    items: pa.Table,
    format_sources: list[str],
    format_tasks: Sequence[FormatTask],
) -> dict[str, Any]:
    """Write the vocabulary, corpus, stays and tasks, and return their fields of `Manifest`."""
    frequent = results.take("features", aggregate.FEATURE_SCHEMA)
    item_sources = items.filter(pc.is_in(items["item"], frequent["item"]))["source"].to_pylist()
    sources = format_sources + sorted(set(item_sources) - set(format_sources))
    message = f"events name {len(sources)} sources, over the limit of {MAX_SOURCES}; merge some"
    require(len(sources) <= MAX_SOURCES, message)
    vocabulary = aggregate.build_vocabulary(frequent, items, sources)
    corpus_size = run_corpus_job(runner, layout, Vocabulary(vocabulary, sources))
    for name, table in {"stays": stays, "items": items, "vocabulary": vocabulary}.items():
        write_parquet(layout.directory / f"{name}.parquet", table)
    remove_directory(layout.scratch_directory)

    fingerprint = manifest.compute_content_fingerprint(stays, vocabulary)
    tasks = list(builtin.TASKS)
    for task in format_tasks:
        data = sort_task_samples(task, layout)
        data.write(layout.directory / TASKS_DIRECTORY / task.spec.name, fingerprint, origin=None)
        tasks.append(data.to_task())
    splits = manifest.describe_splits(stays, tasks)
    return {
        "fingerprint": fingerprint,
        "sources": sources,
        "format_sources": format_sources,
        "tasks": [task.name for task in tasks if any(summary.samples[task.name] for summary in splits.values())],
        "splits": splits,
        "corpus": CorpusSize(**corpus_size),
    }


def sort_task_samples(task: FormatTask, layout: Layout) -> TaskData:
    stay = layout.stay_by_input_index[task.samples.stay_index]
    order = np.argsort(stay, kind="stable")[np.count_nonzero(stay < 0) :]
    arrays = {"stay": stay[order], "sample_hour": task.samples.hour[order], "label": task.samples.label[order]}
    return TaskData(task.type, task.spec, arrays)


def run_corpus_job(runner: SparkRunner, layout: Layout, vocabulary: Vocabulary) -> dict[str, int]:
    shard_count = sum(map(layout.is_training_shard, range(len(layout.files))))  # the training shards come first
    if not shard_count:
        return dict.fromkeys(CORPUS_SIZE_SCHEMA.names, 0)
    job = shuffle.Job(
        title="Writing the corpus",
        context=(replace(layout, sources=()), vocabulary),
        inputs=range(shard_count),
        mapper=lambda context, shard: write_corpus(context[0], context[1], shard),
    )
    sizes = runner.run_job(job).take("size", CORPUS_SIZE_SCHEMA)
    return {name: pc.sum(sizes[name]).as_py() for name in sizes.column_names}


CORPUS_SIZE_SCHEMA = pa.schema({"sentences": pa.int64(), "tokens": pa.int64()})


def write_corpus(layout: Layout, vocabulary: Vocabulary, shard: int) -> Iterator[ShuffleBlock]:
    with open_event_file(layout.directory / layout.files[shard]) as file:
        events = as_arrays(file.read(MODEL_COLUMNS, use_threads=False))
    token = vocabulary.encode(events).token
    offsets, tokens = build_sentences(events["stay"], events["hour"], token, vocabulary.source, layout.seed)
    with write_file_atomically(
        layout.directory / "corpus" / f"part-{shard:05d}.parquet", layout.scratch_directory
    ) as path:
        table = pa.table({"tokens": pa.ListArray.from_arrays(offsets, tokens)})
        pq.write_table(table, path, compression="lz4", use_dictionary=False, write_statistics=False)
    yield serialize_block("size", pa.table([[len(offsets) - 1], [len(tokens)]], CORPUS_SIZE_SCHEMA))


@jit()
def build_sentences(
    stay: np.ndarray, hour: np.ndarray, token: np.ndarray, source_of_token: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.empty(len(token), np.int32)
    offsets = np.zeros(len(token) + 1, np.int32)
    last_seen = np.full(len(source_of_token), -1)
    source_count = source_of_token[-1] + 1 if len(source_of_token) else 0
    is_present = np.zeros(source_count, np.bool_)
    token_count = sentence_count = start = 0
    for stop in range(1, len(token) + 1):
        if stop < len(token) and stay[stop] == stay[start] and hour[stop] == hour[start]:
            continue
        random_state = np.uint64((seed << 48) ^ (stay[start] << 16) ^ hour[start])
        is_present[:] = False
        for token_id in token[start:stop]:
            if token_id != UNKNOWN:
                is_present[source_of_token[token_id]] = True
        for source in range(source_count):
            if not is_present[source]:
                continue
            sentence_start = token_count
            for token_id in token[start:stop]:
                if token_id != UNKNOWN and source_of_token[token_id] == source and last_seen[token_id] != start:
                    last_seen[token_id] = start
                    random_state = splitmix64(random_state + np.uint64(1))
                    swap_index = sentence_start + np.int64(
                        ((random_state >> np.uint64(32)) * np.uint64(token_count - sentence_start + 1)) >> np.uint64(32)
                    )
                    tokens[token_count] = tokens[swap_index]
                    tokens[swap_index] = token_id
                    token_count += 1
            if token_count > sentence_start:
                sentence_count += 1
                offsets[sentence_count] = token_count
        start = stop
    return offsets[: sentence_count + 1], tokens[:token_count]
