"""The mapping from tasks to output columns, and the number of outputs that each batch row requires."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from efficare.data.stays import Stays
from efficare.tasks.base import Samples, Task, TaskSpec


class Target(NamedTuple):
    """A task's samples in a batch."""

    task: Task
    samples: Samples
    row: np.ndarray
    """The batch row index of each sample."""

    @classmethod
    def locate(cls, task: Task, samples: Samples, stay_offsets: np.ndarray) -> Target:
        return cls(task, samples, stay_offsets[samples.stay_index] + samples.hour - 1)


class EnsembleOutputs(NamedTuple):
    """A network's training outputs, kept per ensemble member because each member has a separate loss."""

    outputs: torch.Tensor
    """Shape (selected rows, ensemble size, outputs)."""
    output_index: torch.Tensor
    """For each batch row with a nonzero output count, its index into `outputs`."""

    @classmethod
    def from_single_model(cls, outputs: torch.Tensor) -> EnsembleOutputs:
        """Wrap the outputs of a single model, shape (rows, outputs), as an ensemble of size 1."""
        return cls(outputs[:, None], torch.arange(len(outputs), device=outputs.device))


def find_targets(tasks: Iterable[Task], stays: Stays, stay_offsets: np.ndarray) -> list[Target]:
    return [Target.locate(task, task.get_samples(stays), stay_offsets) for task in tasks]


class Heads:
    """The layout of the output columns. Kernels compute a prefix of each row, so hourly tasks come first."""

    def __init__(self, tasks: Sequence[TaskSpec]) -> None:
        self.tasks = sorted(tasks, key=lambda task: (task.training_only, task.timing != "hourly"))
        self.columns: dict[str, slice] = {}
        self.training_width = 0
        for task in self.tasks:
            self.columns[task.name] = slice(self.training_width, self.training_width + task.kind.output_count)
            self.training_width += task.kind.output_count
        self.width = sum(task.kind.output_count for task in self.tasks if not task.training_only)
        """The number of outputs at inference, which excludes training-only tasks."""

    def get_columns(self, task: TaskSpec) -> slice:
        """Return the output columns of `task`."""
        return self.columns[task.head or task.name if isinstance(task, Task) else task.name]

    def get_task(self, name: str) -> TaskSpec:
        return {task.name: task for task in self.tasks}[name]

    def compute_output_counts(self, targets: Iterable[Target], row_count: int) -> np.ndarray:
        """Return the number of leading outputs to compute for each row, shape (row_count,)."""
        output_counts = np.zeros(row_count, np.int64)
        for target in sorted(targets, key=lambda target: self.get_columns(target.task).stop):
            output_counts[target.row] = self.get_columns(target.task).stop
        return output_counts
