"""The base classes of a task: an immutable name and type, and a method that generates its samples."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from efficare.data.events import MAX_STAY_HOURS, splitmix64
from efficare.data.stays import Stays
from efficare.tasks.types import TaskType, deserialize_task_type
from efficare.utils.errors import require


@dataclass(frozen=True)
class Samples:
    """Columns with one row per sample. Subclasses add columns, of which the last may be None."""

    stay_index: np.ndarray
    """Indices into the `stays` argument of `Task.get_samples`. Samples are sorted by stay and hour."""
    hour: np.ndarray
    """The prediction reads buckets 0 to hour - 1."""
    label: np.ndarray

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, **{name: column[rows] for name, column in vars(self).items() if column is not None})

    @classmethod
    def merge(cls, parts: Iterable[Iterable[Any]]) -> Self:
        """Concatenate the columns of `parts`, sorted by stay."""
        merged = cls(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True) if arrays[0] is not None))
        return merged.take(np.argsort(merged.stay_index, kind="stable"))


class Sampling(NamedTuple):
    """Subsampling for training: at most `max_hours` per stay, and for an hourly task one hour in every `stride`."""

    max_hours: int = MAX_STAY_HOURS
    stride: int | None = None
    seed: int = 0

    def get_first_hours(self, stays: Stays) -> np.ndarray:
        """Return each stay's first strided hour. It is the same for all tasks, so that they share model outputs."""
        random_bits = splitmix64((stays.stay + np.int64(self.seed << 32)).astype(np.uint64))
        return 1 + (random_bits % np.uint64(self.stride or 1)).astype(np.int64)

    def get_sample_hours(
        self, stays: Stays, first: np.ndarray | int, last: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (stay_index, hour) for an hourly task. With a stride, hours before `first` are included too."""
        start = self.get_first_hours(stays) if self.stride else first
        return expand_hour_ranges(start, np.minimum(last, self.max_hours), self.stride or 1)


NO_SUBSAMPLING = Sampling()


def expand_hour_ranges(first: np.ndarray | int, last: np.ndarray, stride: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return every (stay_index, hour) from each stay's `first` hour to its `last`, inclusive."""
    counts = np.maximum(0, (last - first) // stride + 1)
    stay_index = np.repeat(np.arange(len(counts)), counts)
    offsets = np.cumsum(counts) - counts
    return stay_index, stride * np.arange(len(stay_index)) - (stride * offsets - first)[stay_index]


@dataclass(frozen=True, kw_only=True, eq=False)
class TaskSpec:
    """A task's metadata, without labels. Bundles store it, so it must contain no patient data."""

    name: str
    kind: TaskType
    title: str
    timing: Literal["hourly", "some hours", "end"]
    """When predictions are made: at every hour, at selected hours, or at the end of the stay."""
    hour: int | None = None
    """The prediction hour, if it is the same for all samples."""
    explained_at: int | None = None
    """The default hour for attributions. None selects each stay's last hour."""
    column: str | None = None
    """The prediction column name, by default `name`. If it is empty, per-class columns have no prefix."""
    outcome: str | None = None
    """The name of the event, such as "death", for a task that predicts an event within `horizon` hours."""
    horizon: int | None = None
    training_only: bool = False
    """Whether this is an auxiliary task, which contributes to the loss but not to the predictions."""
    definition: str = ""
    """A human-readable definition of a custom task."""

    @property
    def columns(self) -> list[str]:
        """The names of the task's prediction columns."""
        prefix = self.name if self.column is None else self.column
        return [f"{prefix}/{name}" if prefix else name for name in self.kind.class_names] or [prefix]

    def to_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(TaskSpec)} | {"kind": self.kind.to_dict()}


def parse_spec_fields(serialized: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the output of `TaskSpec.to_dict` to keyword arguments for a TaskSpec or Task."""
    return {**serialized, "kind": deserialize_task_type(serialized["kind"])}


@dataclass(frozen=True, kw_only=True, eq=False)
class Task(TaskSpec):
    weight: float = 1.0
    """The task's loss weight in the default model."""
    paper_weight: float = 1.0
    head: str | None = None
    """The name of the task whose output head this task uses, if it has no separate head."""
    required_data: str = "samples"
    """The data that the task requires, for the message shown when a dataset has no samples."""
    listfile_has_hours: bool = True
    has_utility: bool = False
    """Whether the task implements `compute_alarm_gains`."""
    may_be_charted_state: bool = False
    """Whether the label may be a future value of a charted item. Leakage detection takes this into account."""
    fingerprint: str | None = None
    """A hash of the labels, if the dataset fingerprint does not cover them."""

    def get_samples(self, stays: Stays, sampling: Sampling = NO_SUBSAMPLING) -> Samples:
        raise NotImplementedError

    def get_hourly_variant(self) -> Task | None:
        """Return the hourly variant of a single-prediction task whose label is valid at any hour, or None."""
        return None

    def get_training_task(self) -> Task:
        """Return the task that the default model and gradient boosting train on. It may have soft labels in [0, 1]."""
        return self

    def get_auxiliary_tasks(self) -> list[Task]:
        """Return related tasks that the default model also trains on."""
        return []

    def get_onset_hours(self, stays: Stays) -> np.ndarray:
        """Return each stay's onset in hours since admission. Only a task with an `outcome` implements this."""
        raise NotImplementedError

    def compute_alarm_gains(self, stays: Stays, samples: Samples) -> np.ndarray:
        """Return the utility gained by an alarm at each sample. Only a task with `has_utility` implements this."""
        raise NotImplementedError

    def align_labels_to(self, spec: TaskSpec) -> Task:
        """Return this task with its labels encoded for `spec`, a model's task of the same name."""
        require(self.kind == spec.kind, self.format_mismatch_error(spec))
        return self

    def format_mismatch_error(self, spec: TaskSpec) -> str:
        hint = f"define it as {spec.kind.name}, as in training"
        return f"the dataset's task {self.name} differs from the model's in kind or classes; {hint}"


def add_hourly_variants(tasks: list[Task]) -> list[Task]:
    return [*tasks, *filter(None, (task.get_hourly_variant() for task in tasks))]
