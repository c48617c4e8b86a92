"""Compute the fields of a dataset's manifest, and print a summary of it."""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data.dataset import SPLITS, Dataset, compute_death_rate, encode_patient_ids
from efficare.data.manifest import SplitSummary
from efficare.data.privacy import suppress_small_cell
from efficare.data.stays import Stays
from efficare.tasks import builtin
from efficare.tasks.base import Task
from efficare.tasks.registry import load_dataset_tasks, print_sample_counts
from efficare.tasks.types.base import count_distinct
from efficare.utils.console import log_info, print_table
from efficare.utils.schemas import serialize
from spark_jobs.row_counts import OTHER_COUNTS

HASHED_BYTES_PER_END = 1 << 20


def describe_inputs(root: Path, files: list[Path]) -> tuple[str, dict[str, int]]:
    """Return a hash of each file's head and tail, and the sizes. The dataset fingerprint covers every kept event."""
    root = root if root.is_dir() else root.parent
    digest = hashlib.sha256()
    sizes = {}
    for path in sorted(files):
        size = sizes[path.relative_to(root).as_posix()] = path.stat().st_size
        with path.open("rb") as file:
            digest.update(f"{path.name} {size}".encode() + file.read(HASHED_BYTES_PER_END))
            file.seek(max(0, size - HASHED_BYTES_PER_END))
            digest.update(file.read())
    return digest.hexdigest()[:16], sizes


def compute_content_fingerprint(stays: pa.Table, vocabulary: pa.Table) -> str:
    """Hash the stays, labels, events and vocabulary, independently of the input's storage format."""
    content = [stays.drop_columns(["file", "row_group", "admitted_at"]).to_pydict(), vocabulary["word"].to_pylist()]
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def describe_splits(table: pa.Table, tasks: list[Task]) -> dict[str, SplitSummary]:
    summaries = {}
    for split in SPLITS:
        split_table = table.filter(pc.field("split") == split)
        stays = Stays.from_table(split_table)
        samples = {task.name: task.get_samples(stays) for task in tasks}
        patient_index = encode_patient_ids(split_table)
        summaries[split] = SplitSummary(
            stays=len(stays),
            patients=pc.count_distinct(split_table["patient_id"]).as_py() if len(stays) else 0,
            events=int(stays.events.sum()),
            death_rate=compute_death_rate(split_table),
            samples={name: len(label) for name, (_, _, label) in samples.items()},
            mean_label={
                name: suppress_small_cell(float(label.mean()), count_distinct(patient_index[stay_index]))
                for name, (stay_index, _, label) in samples.items()
                if len(label)
            },
        )
    return summaries


def count_outcome_anomalies(table: pa.Table) -> dict[str, int]:
    stays = Stays.from_table(table)
    return {
        "deaths_without_a_time": int(((stays.mortality == 1) & ~np.isfinite(stays.death_hour)).sum()),
        "deaths_before_leaving_the_unit": int((stays.death_hour < stays.hours - 0.01).sum()),
        "deaths_before_entering_the_unit": int((stays.death_hour < 0).sum()),
        "stays_with_an_unknown_outcome": int(np.isnan(stays.mortality).sum()),
    }


def print_dataset_summary(dataset: Dataset) -> None:
    manifest = dataset.manifest
    print_table(["Cohort", "Stays left"], [[step, f"{stay_count:,}"] for step, stay_count in manifest.cohort.items()])
    row_count_table = [
        [name if status == "kept" else "", status.replace("_", " "), f"{row_count:,}"]
        for name, table in manifest.row_counts.items()
        for status, row_count in {"kept": table.kept, **table.dropped}.items()
    ]
    print_table(["Table", "Rows", "Count"], row_count_table, text_columns=2)
    sizes = []
    for split, summary in manifest.splits.items():
        death_rate = "–" if summary.death_rate is None else f"{summary.death_rate:.1%}"
        sizes.append([split, f"{summary.stays:,}", f"{summary.events:,}", death_rate])
    print_table(["Split", "Stays", "Events", "Died"], sizes)
    print_sample_counts(dataset, load_dataset_tasks(dataset))
    for name, table in manifest.row_counts.items():
        counts = serialize(table)
        for key in filter(counts.get, OTHER_COUNTS.values()):
            log_info(f"Rows of {name} {key.replace('_', ' ')}: {counts[key]:,}")
    if skipped := manifest.input.skipped_tables:
        log_info(f"Missing tables that were skipped: {', '.join(skipped)}")
    for note, count in manifest.notes.items():
        log_info(f"{note.replace('_', ' ').capitalize()}: {count:,}")
    for task in builtin.TASKS:
        if task.name not in manifest.tasks:
            log_info(f"The task {task.name} is omitted: the data has no {task.required_data}.")
