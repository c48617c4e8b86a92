"""Builds a dataset from raw tables.

    parse ─shuffle by stay→ bucket ─shuffle by feature→ aggregate → vocabulary → corpus

The driver holds a row for each stay, item and frequent feature, but no events. Executors share only the input and
output locations with it.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from efficare.adapters import formats
from efficare.adapters.base import SourceData
from efficare.adapters.config import BuildConfig
from efficare.data import quality_checks, validation
from efficare.data.dataset import DATASET_FORMAT, SCORES_FILE, Dataset
from efficare.data.events import MAX_STAY_HOURS
from efficare.data.manifest import BuildSettings, DelayedLabs, InputSummary, Manifest, RowCounts, ScoreScope
from efficare.data.rules import LAB_SOURCE, EventRules
from efficare.data.synthetic.write import SYNTHETIC_FORMAT
from efficare.tasks.define import reapply_task_definitions
from efficare.utils.console import log_info
from efficare.utils.errors import InputError, require
from efficare.utils.locations import get_arrow_arguments, is_url, remove_directory
from efficare.utils.outputs import write_parquet
from efficare.utils.workers import get_cpu_count
from spark_jobs import aggregate, manifest, row_counts, shuffle
from spark_jobs.bucket import STAY_STATISTICS_SCHEMA, bucket_shard
from spark_jobs.fitting import build_stays_table, fit_to_training
from spark_jobs.layout import Layout, build_layout
from spark_jobs.parse import ITEM_VARIANT_SCHEMA, SOURCE_COUNT_SCHEMA, merge_items, parse_chunk
from spark_jobs.session import SparkRunner, launch_jvm_async, open_spark_runner
from spark_jobs.splits import assign_splits

MIN_ROWS_FOR_THREADS = 10_000_000


def build_dataset(config: BuildConfig) -> None:
    start_time = time.perf_counter()
    config = replace(config, input=config.input.resolve())
    with DATASET_FORMAT.write_atomically(config.dataset) as directory:
        description = write_dataset(directory, config)
        DATASET_FORMAT.write_metadata(directory, description)
        problems = [] if is_url(directory) else list(reapply_task_definitions(config.dataset, Dataset(directory)))
    dataset = Dataset(config.dataset)
    manifest.print_dataset_summary(dataset)
    for line in (*problems, *dataset.list_caveats()):
        log_info(line)
    log_info(f"Built {config.dataset} from {description.input.format} in {time.perf_counter() - start_time:.0f} s")


def write_dataset(directory: Path, config: BuildConfig) -> Manifest:
    launch_jvm_async()
    source_data = exclude_invalid_stays(formats.extract_source_data(config))
    split, split_kind = assign_splits(source_data, config)
    input_rows = sum(chunk.estimated_rows for source in source_data.event_sources for chunk in source.chunks)
    rules = create_event_rules(config, source_data)
    sorted_stays, layout = build_layout(source_data.stays, split, input_rows, directory, rules, config.seed)
    layout.sources = source_data.event_sources
    empty_message = f"{config.input}: the cohort is empty"
    require(len(sorted_stays), f"{empty_message}, as none of its patients has a split; correct --splits")
    input_fingerprint, file_sizes = manifest.describe_inputs(config.input, source_data.files)
    input_bytes = sum(file_sizes.values())

    with open_spark_runner(config.master, get_cpu_count(), directory) as runner:
        results, items, item_counts = bucket_events(runner, layout, input_bytes)
        if date_only := check_items(config, item_counts, items):
            # These items are known only after a full pass, so the events are aligned again.
            layout = replace(layout, rules=replace(layout.rules, date_only_items=date_only))
            results, items, item_counts = bucket_events(runner, layout, input_bytes)
        stay_summary = results.take("stays", STAY_STATISTICS_SCHEMA)
        stays = build_stays_table(sorted_stays, stay_summary)
        cause = "no stay has one of the benchmark's 17 variables"
        require(len(stays), f"{empty_message}, as {cause}; check the event tables")
        source_names = [source.name for source in layout.sources]
        counts_by_table = row_counts.summarize_row_counts(
            results.take("status counts", row_counts.SCHEMA), source_names
        )
        source_counts = results.take("source counts", SOURCE_COUNT_SCHEMA)
        violations = check_events(source_data, counts_by_table, source_counts, item_counts, items)
        accepted_checks = source_data.accepted_checks | validation.enforce_checks(violations, config.accept)
        require_events(config.input, counts_by_table)
        fitted = fit_to_training(runner, layout, results, stays, items, source_data.sources, source_data.tasks)

    if source_data.scores is not None:
        write_parquet(directory / SCORES_FILE, pa.Table.from_pandas(source_data.scores, preserve_index=False))
    cohort_size = len(split) - sum(source_data.stays.get("excluded", ()))
    cohort_counts = dict(source_data.cohort_counts)
    for step, stay_count in {"with a valid time span": cohort_size, "with a split": len(sorted_stays)}.items():
        if stay_count < min(cohort_counts.values()):
            cohort_counts[step] = stay_count
    cohort_counts |= {"with one of the 17 variables": len(stays)} if layout.needs_qualifying_event.any() else {}
    vocabulary = pq.read_table(**get_arrow_arguments(directory / "vocabulary.parquet"))
    notes = source_data.notes | manifest.count_outcome_anomalies(stays)
    return Manifest(
        format_version=DATASET_FORMAT.version,
        efficare_version=version("efficare"),
        input=InputSummary(source_data.format, input_fingerprint, file_sizes, source_data.skipped_tables),
        synthetic=(config.input / SYNTHETIC_FORMAT.metadata_file).exists(),
        settings=BuildSettings(config.event_time, config.seed, **vars(config.dialect), **source_data.format_options),
        rules=layout.rules,
        delayed_labs=describe_delayed_labs(item_counts, vocabulary),
        accepted_checks=accepted_checks,
        score_scopes=msgspec.convert(source_data.score_scopes, dict[str, ScoreScope]),
        corrected_events=pc.sum(stay_summary["corrected"]).as_py(),
        split=split_kind,
        cohort=cohort_counts,
        row_counts=counts_by_table,
        notes={note: count for note, count in notes.items() if count},
        **fitted,
    )


def exclude_invalid_stays(source_data: SourceData) -> SourceData:
    """Drop the stays of impossible length that a published format has. In a user's export they raise earlier."""
    stays = source_data.stays
    is_invalid = (stays.hours < 0) | (stays.hours > MAX_STAY_HOURS)
    return replace(
        source_data,
        stays=stays.assign(excluded=is_invalid | stays.get("excluded", False)),
        notes=source_data.notes | {"stays_dropped_for_a_negative_or_excessive_length": int(is_invalid.sum())},
    )


def check_events(
    source_data: SourceData,
    counts_by_table: dict[str, RowCounts],
    source_counts: pa.Table,
    item_counts: pa.Table,
    items: pa.Table,
) -> Iterator[validation.Violation]:
    counts = source_counts.to_pandas()
    for source in source_data.event_sources:
        if source.is_user_export:
            yield from validation.check_row_counts(source.name, counts_by_table[source.name])
    for (source_index, column), rows in counts.dropna().groupby(["source_index", "name"]):
        hour_counts = rows.groupby("hour").rows.sum().to_numpy()
        yield from validation.check_clock(f"{column} in {source_data.event_sources[source_index].name}", hour_counts)
    yield from validation.check_item_rules(source_data.item_rules, set(counts.name))
    yield from validation.check_scales(item_counts, items)


def describe_delayed_labs(item_counts: pa.Table, vocabulary: pa.Table) -> DelayedLabs:
    """Return the number of delayed events, and the names of the vocabulary's items that are labs only by name."""
    delayed = item_counts.filter(pc.field("delayed") > 0)
    inferred = vocabulary.filter(pc.field("item").isin(delayed["item"]) & (pc.field("source") != LAB_SOURCE))
    return DelayedLabs(sum(delayed["delayed"].to_pylist()), sorted(set(inferred["name"].to_pylist())))


def create_event_rules(config: BuildConfig, source_data: SourceData) -> EventRules:
    is_delayed = source_data.labs_are_delayed and config.event_time == "available"
    return EventRules(
        event_time=config.event_time,
        lab_delay_minutes=config.lab_delay_minutes if is_delayed else 0,
        drops_duplicates=any(source.drops_duplicates for source in source_data.event_sources),
        timezone=config.dialect.timezone,
        missing_codes=config.dialect.missing_codes,
        true_values=config.dialect.true_values,
        lookback_hours=source_data.lookback_hours if config.lookback_hours is None else config.lookback_hours,
        lookback_without_limit=source_data.lookback_without_limit,
    )


def check_items(config: BuildConfig, counts: pa.Table, items: pa.Table) -> tuple[int, ...]:
    """Raise for a possible missing-value sentinel, and return the items that have dates but no times of day."""
    names = dict(zip(items["item"].to_pylist(), items["name"].to_pylist(), strict=True))
    if sentinel := quality_checks.find_sentinel_value(counts, config.dialect.true_values):
        item, code = sentinel
        raise InputError(
            f"{config.input}: {quality_checks.describe_sentinel(names[item], code)}; "
            f"pass --missing-codes {code:g} if it is, or --true-values {code:g} if it was measured"
        )
    return quality_checks.find_date_only_items(counts, items["item"].to_numpy(), items["source"])


def bucket_events(
    runner: SparkRunner, layout: Layout, input_bytes: int
) -> tuple[shuffle.PartitionInput, pa.Table, pa.Table]:
    """Parse, bucket and aggregate the events. Return the job's results, the items, and their quality counts."""
    for directory in (layout.scratch_directory, layout.directory / "events"):
        remove_directory(directory)
    layout.scratch_directory.mkdir()

    def get_progress() -> float:
        parsed_fraction = min(1, shuffle.read_total_progress(layout.scratch_directory) / input_bytes)
        file_count = len(list(layout.directory.glob("events/*/*.parquet")))
        return 0.7 * parsed_fraction + 0.28 * file_count / len(layout.files)

    chunks = [(index, chunk) for index, source in enumerate(layout.sources) for chunk in source.chunks]
    chunks.sort(key=lambda entry: -entry[1].estimated_rows)
    # Only a chunk with more rows than the mean per core is a straggler, and is parsed on several threads.
    rows_per_core = sum(chunk.estimated_rows for _, chunk in chunks) / runner.parallelism
    long_chunk_rows = max(MIN_ROWS_FOR_THREADS, rows_per_core)
    job = shuffle.Job(
        title="Bucketing events",
        context=layout,
        inputs=[(index, chunk, task, long_chunk_rows) for task, (index, chunk) in enumerate(chunks)],
        mapper=lambda layout, arguments: parse_chunk(layout, *arguments),
        reducers=[bucket_shard, aggregate.aggregate_shard],
        shard_count=len(layout.files),
        get_progress=get_progress,
    )
    results = runner.run_job(job)
    items = aggregate.select_item_names(merge_items(results.take("items", ITEM_VARIANT_SCHEMA)))
    return results, items, quality_checks.sum_item_counts(results.take("quality counts", quality_checks.SCHEMA))


def require_events(path: Path, counts_by_table: dict[str, RowCounts]) -> None:
    reasons = [
        f"{name}: {reason.replace('_', ' ')}" for name, table in counts_by_table.items() for reason in table.dropped
    ]
    message = f"{path}: no event falls within a stay ({'; '.join(reasons) or 'no rows'}); check ids and times"
    require(any(table.kept for table in counts_by_table.values()), message)
