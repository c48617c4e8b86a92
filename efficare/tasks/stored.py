"""Read and write the tasks stored in a dataset's tasks/NAME directories. docs/formats.md describes the files."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from efficare.data.dataset import Dataset
from efficare.io.dialect import Dialect
from efficare.tasks.base import Task, TaskSpec, parse_spec_fields
from efficare.tasks.builtin import InHospitalMortality
from efficare.tasks.custom import LabelledTask, OnsetTask, Sepsis
from efficare.tasks.migrations import upgrade_task_metadata
from efficare.utils.errors import require
from efficare.utils.outputs import DirectoryFormat, write_parquet
from efficare.utils.schemas import Schema

TASKS_DIRECTORY = "tasks"
LABELS_FILE = "labels.parquet"
SOURCE_DIRECTORY = "source"
TASK_FORMAT = DirectoryFormat(
    name="task",
    version=2,
    metadata_file="task.json",
    file_patterns=(LABELS_FILE, *(SOURCE_DIRECTORY + "/*" * depth for depth in range(1, 5))),
    command="efficare task",
)
TASK_CLASSES: dict[str, type[Task]] = {
    "samples": LabelledTask,
    "onsets": OnsetTask,
    "death": InHospitalMortality,
    "sepsis": Sepsis,
}


class TaskOrigin(Schema):
    """The flags of `efficare task`, which a rebuild reapplies."""

    definition: dict[str, Any]
    dialect: Dialect


class TaskMetadata(Schema, kw_only=True):
    """The schema of task.json. A task whose definition failed in a rebuild has only `origin` and `error_message`."""

    type: str | None = None
    spec: dict[str, Any] | None = None
    skipped: dict[str, int] | None = None
    origin: TaskOrigin | None
    dataset_fingerprint: str | None = msgspec.field(default=None, name="dataset")
    error_message: str | None = msgspec.field(default=None, name="problem")

    def parse_task(self) -> tuple[str, TaskSpec]:
        if self.type is None or self.spec is None:
            raise ValueError("task.json has no type or no spec")
        return self.type, TaskSpec(**parse_spec_fields(self.spec))


def load_task_metadata(task_directory: Path) -> TaskMetadata:
    return TASK_FORMAT.load_metadata(task_directory, TaskMetadata, upgrade_task_metadata)


@dataclass(frozen=True)
class TaskData:
    """A task definition, resolved against one build of a dataset."""

    type: str
    """A key of TASK_CLASSES."""
    spec: TaskSpec
    arrays: Mapping[str, np.ndarray]
    """The array fields of the task class, all of the same length."""
    skipped: Mapping[str, int] = field(default_factory=dict)
    """The number of skipped input rows, by reason."""
    notes: Sequence[str] = ()
    """Messages to print when the task is defined."""

    def to_task(self) -> Task:
        digest = hashlib.sha256(repr(self.spec.to_dict()).encode())
        for array in self.arrays.values():
            digest.update(array.tobytes())
        arguments: dict[str, Any] = parse_spec_fields(self.spec.to_dict()) | dict(self.arrays)
        if "label" in arguments and arguments["label"].dtype == bool:  # multilabel targets are stored as booleans
            arguments["label"] = arguments["label"].astype(np.float32)
        return TASK_CLASSES[self.type](**arguments, fingerprint=digest.hexdigest()[:16])

    def write(self, task_directory: Path, dataset_fingerprint: str, origin: TaskOrigin | None) -> None:
        """Write the task. `origin` is the definition to reapply on a rebuild, or None if the input format sets it."""
        columns = {
            name: array if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1])
            for name, array in self.arrays.items()
        }
        write_parquet(task_directory / LABELS_FILE, pa.table(columns))
        metadata = TaskMetadata(
            type=self.type,
            spec=self.spec.to_dict(),
            skipped=dict(self.skipped),
            origin=origin,
            dataset_fingerprint=dataset_fingerprint,
        )
        TASK_FORMAT.write_metadata(task_directory, metadata)


def list_stored_tasks(dataset_path: Path) -> list[str]:
    metadata_paths = (dataset_path / TASKS_DIRECTORY).glob(f"[!.]*/{TASK_FORMAT.metadata_file}")
    return sorted(path.parent.name for path in metadata_paths)


def get_task_error(dataset: Dataset, name: str) -> str | None:
    """Return the reason why a stored task has no labels for this build, or None if it has labels."""
    metadata = load_task_metadata(dataset.path / TASKS_DIRECTORY / name)
    if metadata.dataset_fingerprint == dataset.fingerprint:
        return None
    return metadata.error_message or "it was defined on another dataset"


def load_task(dataset: Dataset, name: str) -> Task:
    error_message = get_task_error(dataset, name)
    hint = "define it again with --replace"
    require(not error_message, f"the task {name} is not valid for {dataset.path} ({error_message}); {hint}")
    metadata = load_task_metadata(dataset.path / TASKS_DIRECTORY / name)
    table = dataset.read_table(f"{TASKS_DIRECTORY}/{name}/{LABELS_FILE}")
    with dataset.wrap_read_errors():
        arrays = {column: arrow_to_numpy(table[column].combine_chunks()) for column in table.column_names}
        return TaskData(*metadata.parse_task(), arrays).to_task()


def arrow_to_numpy(column: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(column.type):
        return arrow_to_numpy(column.flatten()).reshape(len(column), column.type.list_size)
    return column.to_numpy(zero_copy_only=False)
