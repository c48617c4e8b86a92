"""The base classes of a model: its config and its network."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from efficare.data.collate import Batch
from efficare.data.vocabulary import Vocabulary
from efficare.models.events import EventLayer
from efficare.models.heads import EnsembleOutputs, Heads
from efficare.models.kernels.backends import Backend
from efficare.tasks.base import Task, TaskSpec, add_hourly_variants
lazy from efficare.data.dataset import Dataset

# The fields of a config that bundles and checkpoints store under another key.
STORED_KEYS = {"slot_tokens": "remembered", "long_half_life": "memory_half_life", "short_half_life": "quick_half_life"}


class InitialModel(NamedTuple):
    config: ModelConfig
    vectors: Tensor
    state_dict: dict[str, Tensor]
    """The network's tensors that are not randomly initialized."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    """Model hyperparameters. A bundle stores them, so changing a default never changes a saved model."""

    preset: ClassVar[str]
    """The model's name, which `register_model` sets."""
    trains_every_hour: ClassVar[bool] = False
    """Whether a single-prediction task, such as mortality at hour 48, is also trained and calibrated at other hours."""

    heads: Heads
    without: tuple[str, ...] = ()
    """The components that an ablation removes."""
    slot_tokens: tuple[int, ...] = ()
    """The token ID of each feature slot, if the model computes running statistics."""

    @abstractmethod
    def build_model(self, vectors: Tensor, vocabulary: Vocabulary) -> Network:
        """Build an untrained model from frozen token embeddings of shape (tokens, dimensions)."""

    @classmethod
    def build_initial_model(
        cls,
        dataset: Dataset,
        vocabulary: Vocabulary,
        tasks: list[Task],
        vectors: Tensor,
        *,
        without: tuple[str, ...],
        seed: int,
    ) -> InitialModel:
        """Return the initial values of a training run. Override this for data-dependent initialization."""
        return InitialModel(cls(heads=cls.build_heads(tasks), without=without), vectors, {})

    @classmethod
    def build_heads(cls, tasks: list[Task]) -> Heads:
        return Heads([task for task in cls.get_objectives(tasks) if task.head is None])

    @classmethod
    def get_calibration_tasks(cls, tasks: list[Task]) -> list[Task]:
        return add_hourly_variants(tasks) if cls.trains_every_hour else tasks

    @classmethod
    def get_objectives(cls, tasks: list[Task]) -> list[Task]:
        """Return all training objectives, including any hourly variants and auxiliary tasks."""
        if not cls.trains_every_hour:
            return tasks
        auxiliary_by_name = {auxiliary.name: auxiliary for task in tasks for auxiliary in task.get_auxiliary_tasks()}
        return [*(task.get_training_task() for task in cls.get_calibration_tasks(tasks)), *auxiliary_by_name.values()]

    def to_dict(self) -> dict[str, Any]:
        hyperparameters = {STORED_KEYS.get(field.name, field.name): getattr(self, field.name) for field in fields(self)}
        return {"preset": self.preset, **hyperparameters, "heads": [task.to_dict() for task in self.heads.tasks]}


class Network(nn.Module, ABC):
    """The interface that training and inference use. A subclass sets `config` and `events`, and defines `forward`."""

    config: ModelConfig
    events: EventLayer
    backend: Backend | None = None
    """The preferred kernel backend. None selects the device's default."""

    @abstractmethod
    def forward(self, batch: Batch, output_counts: np.ndarray, backend: Backend | None = None) -> Tensor:
        """Return shape (rows, outputs). Only the first `output_counts[row]` outputs of a row must be valid."""

    def forward_ensemble(self, batch: Batch, output_counts: np.ndarray) -> EnsembleOutputs:
        """Return the training outputs of each ensemble member. By default the ensemble size is 1."""
        return EnsembleOutputs.from_single_model(self(batch, output_counts))

    def init_output_bias(self, training_labels: Iterable[tuple[TaskSpec, np.ndarray]]) -> None:
        """Initialize the output layer from each task's labels. By default it keeps its random initialization."""

    @property
    def state_sizes(self) -> dict[str, int]:
        """The size per stay of each recurrent state array, keyed by its name in `Batch.get_state`."""
        return {"pools": self.events.state_size}

    @property
    def muon_parameters(self) -> list[Tensor]:
        """The weight matrices that Muon optimizes. AdamW optimizes all other parameters."""
        return []

    @property
    def cacheable_parameters(self) -> list[Tensor]:
        """The parameters of `compute_cacheable_features`, which `Recipe.caches_features` freezes in most epochs."""
        return []

    def compute_cacheable_features(self, batch: Batch, output_counts: np.ndarray) -> Tensor:
        """Return shape (rows, features). Once it is constant, training passes it as `Batch.cached_features`."""
        raise NotImplementedError
