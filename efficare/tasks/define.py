"""`efficare task`: define, list and remove a dataset's tasks. A dataset rebuild reapplies their definitions."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

from efficare.data.dataset import Dataset
from efficare.io.dialect import Dialect
from efficare.io.sources import list_parts
from efficare.tasks import builtin, stored
from efficare.tasks.base import TaskSpec
from efficare.tasks.config import TaskConfig, TaskDefinition
from efficare.tasks.label_files import read_label_file, read_onset_file
from efficare.tasks.labels import resolve_label_file
from efficare.tasks.onsets import resolve_event_onsets, resolve_onset_file
from efficare.tasks.registry import load_dataset_tasks, print_sample_counts
from efficare.tasks.stored import TASK_FORMAT, TASKS_DIRECTORY, TaskData, list_stored_tasks, load_task_metadata
from efficare.tasks.types import Binary
from efficare.utils.config import convert_lists_to_tuples
from efficare.utils.console import log_info, print_table
from efficare.utils.errors import InputError, require
from efficare.utils.locations import is_url, remove_directory
from efficare.utils.outputs import lock_path

TASK_NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_-]{0,39}"
# A task name becomes a prediction column and a key of metrics.json and results.json, so these names are reserved.
RESERVED_COLUMNS = ("stay", "stay_id", "hour", "unknown_share", "hours_since_last_event")
RESERVED_KEYS = (
    "model",
    "dataset",
    "split",
    "stays",
    "synthetic",
    "unknown_event_share",
    "caveats",
    "shifts",
    "leak_findings",
    "against",
    "notes",
)


def run_task_command(config: TaskConfig) -> None:
    dataset = Dataset(config.dataset)
    if not config.name or not (config.definition.method or config.remove):
        list_tasks(dataset, [config.name] if config.name else [])
        return
    # A build holds the same lock, because it would lose a task that is defined while it runs.
    with nullcontext() if is_url(dataset.path) else lock_path(dataset.path):
        if config.remove:
            task_directory = get_custom_task_directory(dataset, config.name)
            TASK_FORMAT.check_replaceable(task_directory)
            remove_directory(task_directory)
            log_info(f"Removed the task {config.name}")
        else:
            define_task(config.name, dataset, config)


def list_tasks(dataset: Dataset, names: list[str]) -> None:
    tasks = load_dataset_tasks(dataset, names)
    rows = [[task.name, task.kind.name, task.definition or task.title] for task in tasks]
    print_table(["Task", "Kind", "Definition"], rows, 3)
    print_sample_counts(dataset, tasks)
    for name in list_stored_tasks(dataset.path):
        if error_message := stored.get_task_error(dataset, name):
            log_info(f"The task {name} has no labels: {error_message}")


def get_custom_task_directory(dataset: Dataset, name: str) -> Path:
    task_directory = dataset.path / TASKS_DIRECTORY / name
    is_custom = name in list_stored_tasks(dataset.path) and load_task_metadata(task_directory).origin
    require(is_custom, f"{dataset.path} has no custom task named {name}; `efficare task` lists its tasks")
    return task_directory


def validate_task_name(name: str, dataset: Dataset, may_replace: bool) -> None:
    is_valid = re.fullmatch(TASK_NAME_PATTERN, name)
    require(is_valid, "a task name must be a letter followed by up to 39 letters, digits, - or _; choose another")
    tasks = [*builtin.TASKS, builtin.FOLLOW_UP]
    # File systems may be case-insensitive, whereas column names are case-sensitive.
    is_reserved = name.lower() in (*RESERVED_KEYS, *(task.name for task in tasks))
    is_reserved |= name in (*RESERVED_COLUMNS, *(column for task in tasks for column in task.columns))
    require(not is_reserved, f"the name {name} is reserved; choose another")
    for other in list_stored_tasks(dataset.path):
        if other.lower() == name.lower():
            require(
                may_replace, f"task {other} already exists in {dataset.path}; choose another name, or pass --replace"
            )
            get_custom_task_directory(dataset, name)


def define_task(name: str, dataset: Dataset, config: TaskConfig) -> None:
    validate_task_name(name, dataset, config.replace)
    definition = config.definition
    data = resolve_definition(name, definition, dataset, config.dialect)
    with TASK_FORMAT.write_atomically(dataset.path / TASKS_DIRECTORY / name) as task_directory:
        flags = {flag: value for flag, value in asdict(definition).items() if value is not None}
        if definition.file:
            flags[definition.method] = f"{stored.SOURCE_DIRECTORY}/{definition.file.name}"
            if not is_url(task_directory):  # a dataset at a URL is never rebuilt
                copy_source_files(definition.file, task_directory / flags[definition.method])
        data.write(task_directory, dataset.fingerprint, stored.TaskOrigin(flags, config.dialect))
    for reason, row_count in data.skipped.items():
        log_info(f"Rows {reason}: {row_count:,}")
    for note in data.notes:
        log_info(note)
    task = data.to_task()
    print_sample_counts(dataset, [task])
    class_list = f" ({'; '.join(task.kind.class_names)})" if task.kind.class_names else ""
    log_info(f"Defined {name}: {task.definition}{class_list}. Train on it with: efficare train --tasks {name}")


def resolve_definition(name: str, definition: TaskDefinition, dataset: Dataset, dialect: Dialect) -> TaskData:
    if definition.labels:
        data = resolve_label_file(name, read_label_file(definition.labels, dataset, dialect), definition, dataset)
    elif definition.onsets:
        data = resolve_onset_file(name, read_onset_file(definition.onsets, dataset, dialect), definition, dataset)
    elif definition.event:
        data = resolve_event_onsets(name, definition, dataset)
    else:
        spec = TaskSpec(
            name=name,
            kind=Binary(),
            title=f"{name}: death in hospital",
            timing="some hours",
            hour=definition.hour,
            explained_at=definition.hour,
            definition=f"death, asked at hour {definition.hour}",  # part of the task's fingerprint
        )
        data = TaskData("death", spec, {})

    error_location = definition.file or dataset.path
    task = data.to_task()
    label = task.get_samples(dataset.get_stay_arrays("train")).label
    if not len(label):  # a test-only dataset has no training split
        label = task.get_samples(dataset.get_stay_arrays("all")).label
    require(len(label), f"{error_location} gives {name} no samples; check its hours")
    has_two_classes = (label != label[0]).any()
    require(has_two_classes, f"{error_location} gives {name} a single class in training; a task needs at least two")
    return data


def copy_source_files(source: Path, destination: Path) -> None:
    for part in list_parts(source) if source.is_dir() else [source]:
        target = destination / part.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(part, target)


def reapply_task_definitions(
    previous_path: Path, dataset: Dataset, names: Iterable[str] | None = None
) -> Iterator[str]:
    """Reapply the previous build's task definitions to `dataset`. Yield a message for each one that now fails."""
    for name in list_stored_tasks(previous_path) if names is None else names:
        previous_directory = previous_path / TASKS_DIRECTORY / name
        if not (origin := load_task_metadata(previous_directory).origin):
            continue
        task_directory = dataset.path / TASKS_DIRECTORY / name
        if task_directory.exists() and not load_task_metadata(task_directory).origin:
            raise InputError(f"the input format already defines task {name}; first run: efficare task {name} --remove")
        remove_directory(task_directory)
        shutil.copytree(previous_directory, task_directory)
        flags = convert_lists_to_tuples(origin.definition)
        for flag in {"labels", "onsets"} & set(flags):
            flags[flag] = previous_directory / flags[flag]
        definition = TaskDefinition(**flags)
        try:
            data = resolve_definition(name, definition, dataset, origin.dialect)
            data.write(task_directory, dataset.fingerprint, origin)
        except InputError as error:
            error_message = str(error).replace(str(dataset.path), "the dataset")
            (task_directory / stored.LABELS_FILE).unlink(missing_ok=True)
            TASK_FORMAT.write_metadata(task_directory, stored.TaskMetadata(origin=origin, error_message=error_message))
            yield f"The task {name} keeps its definition, but has no labels in this build: {error_message}"
