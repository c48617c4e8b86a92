"""The event encoder of all models: a linear layer, pooling within each hour, and cumulative pooling over hours."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from efficare.data.bins import BIN_COUNT
from efficare.data.collate import Batch
from efficare.models.kernels.backends import Backend, get_operations
from efficare.models.kernels.pool import POOLINGS, EventTables
from efficare.models.kernels.scan import ExponentialDecay
from efficare.models.kernels.simd import LANES

TIME_FEATURE_COUNT = 2
# Approximately the standard deviation of FastText's vector components.
RANDOM_VECTOR_STD = 0.3


def compute_time_features(hour: Tensor) -> Tensor:
    return torch.stack([torch.log1p(hour), torch.expm1(hour / 1000)], dim=-1)


class EventLayer(nn.Module):
    """A per-source linear layer on an event's token embedding, value bin and time. Each channel has a half-life."""

    vectors: Tensor

    def __init__(self, vectors: Tensor, source_count: int, half_lives: np.ndarray, without: Collection[str]) -> None:
        super().__init__()
        self.register_buffer("vectors", vectors)
        self.channels = len(half_lives)
        self.without = without
        self.width = POOLINGS * source_count * POOLINGS * self.channels
        self.state_size = source_count * POOLINGS * 2 * LANES
        self.exponential_decay = ExponentialDecay(np.pad(half_lives, (0, LANES - self.channels), "edge"))
        input_size = vectors.shape[1] + BIN_COUNT + TIME_FEATURE_COUNT
        bound = input_size**-0.5  # the default initialization of nn.Linear
        self.weight = nn.Parameter(torch.empty(source_count, input_size, self.channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(source_count, 1, self.channels).uniform_(-bound, bound))

    def encode_time(self, hour: Tensor) -> Tensor:
        return compute_time_features(hour * float("time" not in self.without))

    def build_tables(self, batch: Batch, backend: Backend) -> EventTables:
        padded = pad(torch.cat([self.weight, self.bias], dim=1), (0, LANES - self.channels))
        input_sizes = [self.vectors.shape[1], BIN_COUNT, TIME_FEATURE_COUNT, 1]
        embedding_weight, bin_weight, time_weight, bias = padded.split(input_sizes, dim=1)
        return EventTables(
            token=get_operations(backend).project(self.vectors, embedding_weight, batch),
            bin=pad(bin_weight, (0, 0, 0, 1)),
            time=torch.baddbmm(bias, self.encode_time(batch.distinct_hours).expand(len(bias), -1, -1), time_weight),
            bias=bias[:, 0],
        )

    def pool_hourly(self, batch: Batch, backend: Backend) -> Tensor:
        """Pool events within each hour to shape (sources * POOLINGS, rows, LANES). Padding lanes are zero."""
        return get_operations(backend).pool(self.build_tables(batch, backend), batch)

    def reshape_output_weight(self, weight: Tensor) -> Tensor:
        """Reshape (outputs, width) to (outputs, POOLINGS over hours, sources * POOLINGS within the hour, LANES)."""
        weight = pad(weight.view(len(weight), POOLINGS, -1, POOLINGS, self.channels), (0, LANES - self.channels))
        if "averages" in self.without:
            weight = pad(weight[:, :1, :, :1], (0, 0, 0, POOLINGS - 1, 0, 0, 0, POOLINGS - 1))
        return weight.flatten(2, 3)

    def forward(self, batch: Batch, weight: Tensor, output_counts: np.ndarray, backend: Backend) -> Tensor:
        """Project the cumulative pooled features by `weight` (outputs, width), giving shape (rows, outputs)."""
        hourly = self.pool_hourly(batch, backend)
        weight = self.reshape_output_weight(weight)
        return get_operations(backend).scan(hourly, weight, self.exponential_decay, batch, output_counts)
