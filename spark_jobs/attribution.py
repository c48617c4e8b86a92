"""Run Captum's integrated gradients over many stays in an Arrow UDF.

Executors read the dataset and a copy of the model in the staging directory of the output, and write their part files
there. Only one summary row per stay is collected through Spark.
"""

import time
import uuid
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from efficare.artifacts.bundle import Bundle, load_bundle
from efficare.data.dataset import Dataset
from efficare.inference.attribution.gradients import AttributionTarget, Explainer, select_stays, select_target
from efficare.inference.attribution.tables import explain_stays
from efficare.inference.context import InferenceContext
from efficare.report.stay import INDEX, write_stay_pages
from efficare.utils.console import log_info, track_progress
from efficare.utils.locations import get_arrow_arguments, remove_directory
from efficare.utils.outputs import DirectoryFormat, write_file_atomically, write_parquet
from efficare.utils.workers import get_cpu_count
from spark_jobs import shuffle
from spark_jobs.config import ExplainConfig, is_spark_submit
lazy from spark_jobs.session import open_spark_runner

EXPLANATION_TABLES = ("attributions.parquet", "stays.parquet")
EXPLANATION_FORMAT = DirectoryFormat(
    name="explanation",
    version=1,
    metadata_file="explanation.json",
    file_patterns=(*EXPLANATION_TABLES, INDEX, "pages/*.html"),
    command="efficare explain",
)
DEFAULT_PAGE_COUNT = 5
EVENTS_PER_TASK = 1_000_000
STAY_OVERHEAD_EVENTS = 3000
# One core attributes this many events in less time than Spark takes to start.
MAX_EVENTS_WITHOUT_SPARK = 1_200_000
PROGRESS_INTERVAL_SECONDS = 2


def explain_predictions(config: ExplainConfig) -> None:
    start_time = time.perf_counter()
    dataset = Dataset(config.dataset)
    bundle = load_bundle(config.model, config.tracking_uri)
    context = InferenceContext(config.model, bundle, dataset, "all" if config.stays else config.split)
    target = select_target(bundle, config.task, config.phenotype)
    rows, hours, skipped_count = select_stays(context.table, config.stays, config.hour, target.task)
    context = context.select_rows(rows)
    output_directory = choose_output_directory(config)
    page_count = len(config.stays) or DEFAULT_PAGE_COUNT if config.pages is None else config.pages
    with EXPLANATION_FORMAT.write_atomically(output_directory) as staging_directory:
        stays = write_attributions(config.master, context, target, hours, staging_directory)
        write_parquet(staging_directory / "stays.parquet", stays)
        pages = write_stay_pages(staging_directory, context, target, stays.to_pandas(), page_count)
        incomplete_count = len(stays) - stays["complete"].combine_chunks().true_count
        metadata = {"model": config.model, "dataset": dataset.fingerprint, "output": target.column, "stays": len(stays)}
        metadata["split"] = None if config.stays else config.split
        metadata |= {"skipped": skipped_count, "incomplete": incomplete_count}
        metadata["files"] = [*EXPLANATION_TABLES, *map(str, pages)]
        EXPLANATION_FORMAT.write_metadata(staging_directory, metadata)
    elapsed = time.perf_counter() - start_time
    log_info(f"Stays explained: {len(stays):,}, in {elapsed:.0f} s. Skipped as too short: {skipped_count:,}.")
    if incomplete_count:
        log_info(f"{incomplete_count:,} stays fail the completeness check; see the column `complete` in stays.parquet.")
    log_info(f"Wrote {output_directory}" + (f"; its pages start at {output_directory / INDEX}" if pages else ""))


def choose_output_directory(config: ExplainConfig) -> Path:
    """Return the output directory. A --stays run must not overwrite the costlier output of a whole split."""
    directory = config.out.resolve() if config.out.name in ("", "..") else config.out
    has_explanation = config.stays and (directory / EXPLANATION_FORMAT.metadata_file).exists()
    # Output from an earlier release has no "split" key, and is treated as that of a whole split.
    if has_explanation and EXPLANATION_FORMAT.read_metadata(directory).get("split", "unknown"):
        return directory.with_name(f"{directory.name}-stays")
    return directory


def write_attributions(
    master: str | None, context: InferenceContext, target: AttributionTarget, hours: np.ndarray, directory: Path
) -> pa.Table:
    """Write attributions.parquet to `directory`, and return one summary row per stay."""
    event_count = int(context.stays.events.sum())
    log_info(f"Stays to explain: {len(hours):,}, with {event_count:,} events")
    if master or is_spark_submit() or event_count + STAY_OVERHEAD_EVENTS * len(hours) > MAX_EVENTS_WITHOUT_SPARK:
        return attribute_on_spark(master, context, target, hours, directory)
    torch.set_num_threads(1)
    context.bundle.network.requires_grad_(False)
    explainer = Explainer(context.bundle, target)
    with track_progress("Explaining", max(1, event_count)) as advance:
        attributions, stays = explain_stays(explainer, context.dataset, context.table, hours, advance)
    write_parquet(directory / "attributions.parquet", attributions)
    return stays


def attribute_on_spark(
    master: str | None, context: InferenceContext, target: AttributionTarget, hours: np.ndarray, directory: Path
) -> pa.Table:
    scratch_directory = directory / f"parts-{uuid.uuid4().hex}"
    context.bundle.save(scratch_directory / "model")
    cumulative_cost = np.cumsum(context.stays.events + STAY_OVERHEAD_EVENTS)
    event_count = max(1, context.stays.events.sum())
    with open_spark_runner(master, get_cpu_count(), directory) as runner:
        task_count = max(cumulative_cost[-1] // EVENTS_PER_TASK, runner.parallelism)
        task_indices = (cumulative_cost - 1) * task_count // cumulative_cost[-1]
        tasks = np.split(np.arange(len(cumulative_cost)), np.flatnonzero(np.diff(task_indices)) + 1)
        job = shuffle.Job(
            title="Explaining",
            context=partial(attribute_partition, context.dataset.path, scratch_directory, target),
            inputs=[(index, context.stays.stay[rows], hours[rows]) for index, rows in enumerate(tasks)],
            mapper=lambda run_task, arguments: run_task(*arguments),
            get_progress=lambda: shuffle.read_total_progress(scratch_directory) / event_count,
            runs_as_udf=True,
        )
        results = runner.run_job(job)
    part_paths = [scratch_directory / f"{task_index}.parquet" for task_index in range(len(tasks))]
    parts = (pq.read_table(**get_arrow_arguments(part_path)) for part_path in part_paths)
    first_part = next(parts)
    with (
        write_file_atomically(directory / "attributions.parquet") as path,
        pq.ParquetWriter(path, first_part.schema) as writer,
    ):
        for part in chain([first_part], parts):
            writer.write_table(part)
    remove_directory(scratch_directory)
    return results.take("stays", pa.schema({}))


@lru_cache(1)
def load_worker_inputs(dataset_path: Path, model_path: Path) -> tuple[Dataset, Bundle]:
    """Load the dataset and model once per worker. Each job has a unique `model_path`, so the cache is never stale."""
    torch.set_num_threads(1)
    bundle = load_bundle(model_path)
    bundle.network.requires_grad_(False)
    return Dataset(dataset_path), bundle


def attribute_partition(
    dataset_path: Path,
    scratch_directory: Path,
    target: AttributionTarget,
    task_index: int,
    stays: np.ndarray,
    hours: np.ndarray,
) -> Iterator[shuffle.ShuffleBlock]:
    dataset, bundle = load_worker_inputs(dataset_path, scratch_directory / "model")
    table = dataset.all_stays.take(np.searchsorted(dataset.all_stays["stay"].to_numpy(), stays))
    last_report_time = time.monotonic()

    def report_throttled(event_count: int) -> None:
        nonlocal last_report_time
        if time.monotonic() - last_report_time > PROGRESS_INTERVAL_SECONDS:
            last_report_time = time.monotonic()
            shuffle.report_progress(scratch_directory, task_index, event_count)

    attributions, summaries = explain_stays(Explainer(bundle, target), dataset, table, hours, report_throttled)
    shuffle.report_progress(scratch_directory, task_index, int(table["events"].to_numpy().sum()))
    write_parquet(scratch_directory / f"{task_index}.parquet", attributions)
    yield shuffle.serialize_block("stays", summaries)
