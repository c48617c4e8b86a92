"""The model of the EffiCare paper (Rethmeier et al., 2020), without its look-ahead."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import linear

from efficare.data.collate import DEMOGRAPHIC_FEATURE_COUNT, Batch
from efficare.data.vocabulary import Vocabulary
from efficare.models.base import ModelConfig, Network
from efficare.models.events import EventLayer
from efficare.models.kernels.backends import Backend, resolve_backend


@dataclass(frozen=True, kw_only=True)
class PaperModelConfig(ModelConfig):
    preset = "paper"

    channels: int = 50
    demographics_widths: tuple[int, int] = (40, 20)
    dropout: float = 0.3

    def build_model(self, vectors: Tensor, vocabulary: Vocabulary) -> PaperModel:
        return PaperModel(self, vectors, len(vocabulary.sources))


class PaperModel(Network):
    config: PaperModelConfig

    def __init__(self, config: PaperModelConfig, vectors: Tensor, source_count: int) -> None:
        super().__init__()
        self.config = config
        self.events = EventLayer(vectors, source_count, np.full(config.channels, np.inf), config.without)
        hidden_size, output_size = config.demographics_widths
        self.demographics = nn.Sequential(
            *(nn.Linear(DEMOGRAPHIC_FEATURE_COUNT, hidden_size), nn.ReLU(), nn.Dropout(config.dropout)),
            *(nn.Linear(hidden_size, output_size), nn.ReLU(), nn.Dropout(config.dropout)),
        )
        self.heads = nn.Linear(self.events.width + output_size, config.heads.width)

    def forward(self, batch: Batch, output_counts: np.ndarray, backend: Backend | None = None) -> Tensor:
        """Return shape (rows, outputs). Only the first `output_counts[row]` outputs of a row are valid."""
        pool_weight, demographics_weight = self.heads.weight.tensor_split([self.events.width], dim=1)
        demographics = batch.demographics * ("demographics" not in self.config.without)
        for layer in self.demographics:
            if isinstance(layer, nn.Dropout):
                demographics = batch.dropout(demographics, layer.p * layer.training)
            else:
                demographics = layer(demographics)
        demographics_outputs = linear(demographics, demographics_weight, self.heads.bias)
        event_outputs = self.events(batch, pool_weight, output_counts, backend or resolve_backend(batch, self.backend))
        return event_outputs + demographics_outputs.index_select(0, batch.demographics_index)
