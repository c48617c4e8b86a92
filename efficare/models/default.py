"""The default model: the paper's event pooling with exponential decay, plus running statistics of selected tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, pad

from efficare.data.collate import DEMOGRAPHIC_FEATURE_COUNT, Batch
from efficare.data.vocabulary import Vocabulary
from efficare.models.base import InitialModel, ModelConfig, Network
from efficare.models.events import EventLayer
from efficare.models.heads import EnsembleOutputs
from efficare.models.kernels.backends import Backend, resolve_backend
from efficare.models.kernels.running_statistics import RunningStatistics
from efficare.models.kernels.simd import LANES
from efficare.models.kernels.slot_statistics import SEEN
from efficare.models.kernels.slots import apply_slot_layer_numba, apply_slot_layer_torch, sample_dropout_masks
from efficare.models.slot_layer import FEATURES, build_feature_matrix, compute_standardization
from efficare.tasks.base import Task, TaskSpec
from efficare.tasks.types import RemainingStay
from efficare.tasks.types.remaining_stay import LENGTH_CLASS_COUNT, compute_kappa_gains, to_length_class
lazy from efficare.data.dataset import Dataset
lazy from efficare.models.feature_selection import AssociationScores, assign_slots, compute_association_scores
lazy from efficare.models.slot_layer import add_identity_noise, compute_slot_scale, sample_slot_statistics

# Limit on projection width × source count. Each source is pooled separately, so over ten get a narrower projection.
MAX_POOLED_WIDTH = 320


@dataclass(frozen=True, kw_only=True)
class DefaultModelConfig(ModelConfig):
    preset = "default"
    trains_every_hour = True

    half_lives: tuple[float | None, ...] = (3, 12, 48, None)
    """Half-lives in hours, each for an equal fraction of the event channels. None disables decay."""
    pooled: int = 32
    """The output size of the linear projection of the pooled event features."""
    hidden: int = 128
    members: int = 8
    """The ensemble size. Each member predicts from one slice of the hidden layer, and the model returns their mean."""
    slot_features: tuple[str, ...] = tuple(name for name in FEATURES if name not in ("mean²", "fading mean²"))
    standardises_features: bool = True
    slot_channels: int = 8
    long_half_life: float = 12
    short_half_life: float = 3
    extreme_rank: float = 0.003
    extreme_score: float = 2.75
    hour_pieces: int = 24
    """The number of piecewise-linear features of log(hour), `pieces_per_doubling` for each doubling of the hour."""
    pieces_per_doubling: int = 3
    # The optimizer's step size is similar for all weights, so an input's scale sets its effective learning rate. It is
    # low for the many pooled features, which would otherwise overfit, and high for the few demographic features.
    pooled_scale: float = 0.1
    demographics_scale: float = 2
    typical_hours_left: float = 48
    pooled_dropout: float = 0.2
    slot_dropout: float = 0.2
    hidden_dropout: float = 0.3

    def build_model(self, vectors: Tensor, vocabulary: Vocabulary) -> DefaultModel:
        return DefaultModel(self, vectors, vocabulary)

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
        """Select and scale the feature slots by each token's association with the training labels."""
        associations = compute_association_scores(dataset, vocabulary, tasks)
        slot_tokens = tuple(sorted(assign_slots(vocabulary, associations)))
        config = cls(heads=cls.build_heads(tasks), without=without, slot_tokens=slot_tokens)
        config = replace(config, pooled=min(config.pooled, max(1, MAX_POOLED_WIDTH // len(vocabulary.sources))))
        vectors = add_identity_noise(vectors, associations.is_significant, seed)
        return InitialModel(config, vectors, config.compute_slot_tensors(dataset, vocabulary, associations))

    def compute_slot_tensors(
        self, dataset: Dataset, vocabulary: Vocabulary, associations: AssociationScores
    ) -> dict[str, Tensor]:
        """Return the `state_dict` entries that scale and standardize the feature slots."""
        if not self.slot_tokens:
            return {}
        tensors = {"slot_scale": compute_slot_scale(list(self.slot_tokens), vocabulary, associations)}
        if self.standardises_features:
            statistics = sample_slot_statistics(self.build_running_statistics(vocabulary), dataset, vocabulary)
            tensors["slot_centre"], tensors["slot_gain"] = compute_standardization(statistics, self.slot_features)
        return tensors

    def build_running_statistics(self, vocabulary: Vocabulary) -> RunningStatistics:
        half_lives = (self.long_half_life, self.short_half_life)
        return RunningStatistics(vocabulary, self.slot_tokens, half_lives, self.extreme_rank, self.extreme_score)


class DefaultModel(Network):
    config: DefaultModelConfig
    slot_scale: Tensor
    slot_centre: Tensor
    slot_gain: Tensor
    feature_matrix: Tensor
    class_gains: Tensor
    is_joint_output: Tensor

    def __init__(self, config: DefaultModelConfig, vectors: Tensor, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config = config
        half_lives = np.repeat([hours or np.inf for hours in config.half_lives], LANES // len(config.half_lives))
        self.events = EventLayer(vectors, len(vocabulary.sources), half_lives, config.without)
        self.pooled = nn.Linear(self.events.width, config.pooled, bias=False)
        self.running_statistics = config.build_running_statistics(vocabulary)
        shape = (len(config.slot_features), len(config.slot_tokens))
        self.slot_weight = nn.Parameter(1.5 * shape[0] ** -0.5 * torch.randn(config.slot_channels, *shape))
        self.register_buffer("feature_matrix", build_feature_matrix(config.slot_features), persistent=False)
        patient_fraction = vocabulary.patient_fraction[list(config.slot_tokens)]
        self.register_buffer("slot_scale", torch.from_numpy(patient_fraction).float())
        self.register_buffer("slot_centre", torch.zeros(shape), persistent=config.standardises_features)
        self.register_buffer("slot_gain", torch.ones(shape), persistent=config.standardises_features)
        other_input_count = config.pooled + DEMOGRAPHIC_FEATURE_COUNT + 1 + config.hour_pieces
        self.hidden = nn.Linear(config.slot_channels * len(config.slot_tokens) + other_input_count, config.hidden)
        self.heads = nn.Linear(config.hidden, config.heads.training_width)
        # Each ensemble member reads one slice of the hidden layer, so scale the initial weights to that fan-in.
        self.heads.weight.data *= config.members**0.5
        self.register_buffer("class_gains", torch.eye(LENGTH_CLASS_COUNT))
        # A member's outputs have rank at most its width, so the members fit a task with more outputs jointly.
        task_widths = torch.tensor([task.kind.output_count for task in config.heads.tasks])
        is_joint = task_widths.repeat_interleave(task_widths) > config.hidden // config.members
        self.register_buffer("is_joint_output", is_joint, persistent=False)
        self.remaining_stay_columns = [
            config.heads.get_columns(task) for task in config.heads.tasks if isinstance(task.kind, RemainingStay)
        ]

    @property
    def state_sizes(self) -> dict[str, int]:
        return super().state_sizes | {"statistics": self.running_statistics.state_size}

    @property
    def muon_parameters(self) -> list[Tensor]:
        return [self.pooled.weight, self.hidden.weight]

    def forward(self, batch: Batch, output_counts: np.ndarray, backend: Backend | None = None) -> Tensor:
        """Return shape (rows, outputs). The first `output_counts[row]` are valid; rows with count 0 are skipped."""
        config = self.config
        rows = batch.get_selected_rows(output_counts)
        hidden = self.compute_hidden(batch, rows, output_counts, backend or resolve_backend(batch, self.backend))
        outputs = self.convert_log_hours(linear(hidden, self.heads.weight / config.members, self.heads.bias))
        for columns in self.remaining_stay_columns:
            # Convert class logits to each class's expected contribution to linearly weighted kappa.
            before, classes, after = outputs.tensor_split([columns.start + 1, columns.stop], -1)
            outputs = torch.cat([before, classes.softmax(-1) @ self.class_gains, after], -1)
        width = config.heads.width
        return outputs.new_zeros(len(output_counts), width).index_copy(0, rows, outputs[:, :width])

    def forward_ensemble(self, batch: Batch, output_counts: np.ndarray) -> EnsembleOutputs:
        rows = batch.get_selected_rows(output_counts)
        hidden = self.compute_hidden(batch, rows, output_counts, resolve_backend(batch, self.backend))
        hidden = hidden.unflatten(1, (self.config.members, -1))
        weight = self.heads.weight.unflatten(1, (self.config.members, -1))
        outputs = torch.einsum("rmh,omh->rmo", hidden, weight) + self.heads.bias
        outputs = torch.where(self.is_joint_output, outputs.mean(1, keepdim=True), outputs)
        return EnsembleOutputs(self.convert_log_hours(outputs), batch.build_output_index(rows))

    @property
    def cacheable_parameters(self) -> list[Tensor]:
        return [*self.events.parameters(), self.pooled.weight]

    def compute_cacheable_features(
        self, batch: Batch, output_counts: np.ndarray, backend: Backend | None = None
    ) -> Tensor:
        """Return the projection of the pooled events, shape (rows, pooled)."""
        weight = self.pooled.weight * self.config.pooled_scale
        backend = backend or resolve_backend(batch, self.backend)
        return self.events(batch, weight, self.config.pooled * (output_counts > 0), backend)

    def compute_hidden(self, batch: Batch, rows: Tensor, output_counts: np.ndarray, backend: Backend) -> Tensor:
        """Return the hidden activations of `rows`, which have a nonzero output count, shape (len(rows), hidden)."""
        config = self.config
        pooled = batch.cached_features
        if pooled is None:
            pooled = self.compute_cacheable_features(batch, output_counts, backend)
        demographics = batch.demographics[batch.demographics_index[rows]] * ("demographics" not in config.without)
        other_inputs = [
            batch.dropout(pooled.index_select(0, rows), config.pooled_dropout * self.training),
            demographics * config.demographics_scale,
            self.encode_hour(batch.hour[rows]),
        ]
        slot_weight, other_weight = self.split_hidden_weight()
        hidden = linear(torch.cat(other_inputs, dim=1), other_weight, self.hidden.bias)
        if config.slot_tokens:
            hidden = hidden + linear(self.encode_slots(batch, rows, backend).flatten(1), slot_weight.flatten(1))
        return batch.dropout(gelu(hidden), config.hidden_dropout * self.training)

    def encode_hour(self, hour: Tensor) -> Tensor:
        """Encode the hour as log(1 + hour) and piecewise-linear features of it, shape (rows, 1 + hour_pieces)."""
        log_hour = self.events.encode_time(hour)[:, :1]
        piece = log_hour * (self.config.pieces_per_doubling / np.log(2))
        ramps = (piece - torch.arange(self.config.hour_pieces, device=hour.device)).clamp(0, 1)
        return torch.cat([log_hour / 4, ramps], dim=1)

    def split_hidden_weight(self) -> tuple[Tensor, Tensor]:
        """Split the hidden weight into slot inputs (hidden, slot_channels, slots) and other inputs (hidden, inputs)."""
        channel_count, _, slot_count = self.slot_weight.shape
        slot_weight, other_weight = self.hidden.weight.tensor_split([channel_count * slot_count], dim=1)
        return slot_weight.unflatten(1, (channel_count, slot_count)), other_weight

    def convert_log_hours(self, outputs: Tensor) -> Tensor:
        """Convert the remaining-stay outputs from log scale to hours."""
        for columns in self.remaining_stay_columns:
            before, log_hours, after = outputs.tensor_split([columns.start, columns.start + 1], -1)
            outputs = torch.cat([before, self.config.typical_hours_left * log_hours.clamp(max=5).exp(), after], -1)
        return outputs

    def init_output_bias(self, training_labels: Iterable[tuple[TaskSpec, np.ndarray]]) -> None:
        """Initialize each head's bias to its base rates, which a small dataset has too few steps to learn."""
        for task, label in training_labels:
            prior_outputs = task.kind.compute_prior_outputs(label)
            self.heads.bias.data[self.config.heads.get_columns(task)] = torch.from_numpy(prior_outputs)
            if isinstance(task.kind, RemainingStay):
                self.class_gains.copy_(torch.from_numpy(compute_kappa_gains(to_length_class(label))))

    def encode_slots(self, batch: Batch, rows: Tensor, backend: Backend) -> Tensor:
        """Apply the per-slot layer to the running statistics, giving shape (rows, slot_channels, slots)."""
        statistics = self.running_statistics(batch, rows, backend)
        feature_weight = self.slot_weight * (self.slot_gain * self.slot_scale)  # (slot_channels, features, slots)
        statistic_weight = self.feature_matrix.T @ feature_weight
        statistic_weight[:, SEEN] -= (feature_weight * self.slot_centre).sum(1)
        slot_count, padded_count = statistic_weight.shape[2], statistics.shape[2]
        weight = pad(statistic_weight, (0, padded_count - slot_count))
        mask_shape = (len(rows), self.config.slot_channels, padded_count // LANES)
        dropout = sample_dropout_masks(mask_shape, self.config.slot_dropout * self.training, batch)
        apply_layer = apply_slot_layer_numba if backend == "numba" and batch.gate is None else apply_slot_layer_torch
        return apply_layer(statistics, weight, *dropout)[:, :, :slot_count]
