"""The inputs of the default model's per-slot layer, and their data-dependent initialization."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from efficare.data.collate import collate_stays
from efficare.data.dataset import Dataset
from efficare.data.encoded import EncodedEvents
from efficare.data.privacy import is_reportable
from efficare.data.reading import map_stays
from efficare.data.stays import Stays
from efficare.data.vocabulary import Vocabulary
from efficare.models.events import RANDOM_VECTOR_STD
from efficare.models.feature_selection import AssociationScores
from efficare.models.kernels import slot_statistics as statistic
from efficare.models.kernels.running_statistics import RunningStatistics
from efficare.models.kernels.slot_statistics import SEEN
from efficare.models.recipe import MAX_TRAINING_HOURS
from efficare.tasks.base import Sampling

# Each feature is a linear combination of statistics, so the layer's feature weights fold into statistic weights.
FEATURES: dict[str, dict[int, float]] = {
    "latest": {statistic.LATEST: 1},
    "mean": {statistic.MEAN: 1},
    "fading mean": {statistic.LONG_MEAN: 1},
    "latest²": {statistic.LATEST_SQUARED: 1.5, statistic.SEEN: -0.5},
    "mean²": {statistic.MEAN_SQUARED: 1.5, statistic.SEEN: -0.5},
    "fading mean²": {statistic.LONG_MEAN_SQUARED: 1.5, statistic.SEEN: -0.5},
    "count": {statistic.LOG_COUNT: 1 / 6},
    "recency": {statistic.LONG_RECENCY: 0.5},
    "seen": {statistic.SEEN: 0.5},
    "recent mean": {statistic.SHORT_MEAN: 1},
    "above lowest": {statistic.LATEST: 1, statistic.MINIMUM: -1},
    "below highest": {statistic.MAXIMUM: 1, statistic.LATEST: -1},
    "since first": {statistic.LATEST: 1, statistic.FIRST: -1},
    "last change": {statistic.CHANGE: 2},
    "variability": {statistic.VARIABILITY: 2},
    "rate": {statistic.LOG_COUNT: 1 / 3, statistic.LOG_HOUR: -1 / 3},
    "fading hours": {statistic.LONG_HOURS: 1 / 12},
    "recent hours": {statistic.SHORT_HOURS: 1 / 4},
    "just charted": {statistic.SHORT_RECENCY: 0.5},
    "age": {statistic.LOG_AGE: 1 / 4},
    "last gap": {statistic.LOG_GAP: 1 / 4},
}
# Features are standardized to about the std of a scaled normal score. The floor caps a near-constant feature's gain.
TARGET_STD = 0.36
VARIANCE_FLOOR = 0.03


def build_feature_matrix(names: Sequence[str]) -> Tensor:
    """Return the linear map from statistics to the named features, shape (features, STATISTIC_COUNT)."""
    indices = range(statistic.STATISTIC_COUNT)
    return torch.tensor([[FEATURES[name].get(index, 0.0) for index in indices] for name in names])


def compute_standardization(statistics: Tensor, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Return each feature's mean and gain, both of shape (features, slots), over the rows where the slot was observed.

    `statistics` has shape (rows, STATISTIC_COUNT, slots).
    """
    seen = statistics[:, statistic.SEEN, None]
    features = build_feature_matrix(names) @ statistics
    count = seen.sum(0).clamp(min=1)
    mean = features.sum(0) / count
    variance = ((features - mean) ** 2 * seen).sum(0) / count
    # The "seen" feature acts as the layer's bias and is not standardized.
    is_standardized = torch.tensor([name != "seen" for name in names])[:, None]
    return mean * is_standardized, torch.where(is_standardized, TARGET_STD * (variance + VARIANCE_FLOOR).rsqrt(), 1)


STANDARDIZATION_STAY_COUNT = 1500
STANDARDIZATION_HOUR_STRIDE = 16
# A slot with association strength at this quantile has scale 1, if every patient has its token.
UNIT_SCALE_QUANTILE = 0.9


def add_identity_noise(vectors: Tensor, mask: np.ndarray, seed: int) -> Tensor:
    """Add a random vector to each token in `mask`, the tokens that are associated with an outcome.

    FastText gives the text values of one item nearly identical vectors, as they have the same subwords and contexts.
    Adding noise to every token would let rare tokens identify training patients.
    """
    noise = np.random.default_rng([seed, 1]).normal(0, RANDOM_VECTOR_STD, vectors.shape)
    return vectors + torch.from_numpy(noise * mask[:, None]).float()


def compute_slot_scale(tokens: list[int], vocabulary: Vocabulary, associations: AssociationScores) -> Tensor:
    """Return each slot's scale. A weak association or few patients give a small scale, which slows learning."""
    strength = associations.strength.clip(1)
    strength /= np.quantile(strength[np.unique(tokens)], UNIT_SCALE_QUANTILE)
    scale = (strength * vocabulary.patient_fraction**0.5)[tokens]
    return torch.from_numpy(scale).float()


def sample_slot_statistics(running_statistics: RunningStatistics, dataset: Dataset, vocabulary: Vocabulary) -> Tensor:
    """Return shape (rows, statistics, slots). Bundles store its moments, so slots of too few patients are zeroed."""
    sampling = Sampling(MAX_TRAINING_HOURS, STANDARDIZATION_HOUR_STRIDE)

    def sample_batch(stays: Stays, events: Sequence[EncodedEvents]) -> tuple[np.ndarray, Tensor]:
        batch = collate_stays(stays, events, vocabulary, np.minimum(stays.bucket_counts, MAX_TRAINING_HOURS))
        stay_index, hour = sampling.get_sample_hours(stays, 1, stays.bucket_counts)
        statistics = running_statistics(batch, batch.stay_offsets[stay_index] + hour - 1, "numba")
        return stays.stay[stay_index], statistics[:, :, : running_statistics.slot_count]

    sample = dataset.get_stay_arrays("train").take(slice(STANDARDIZATION_STAY_COUNT))
    stay_numbers, parts = zip(*map_stays(dataset, vocabulary, sample, sample_batch), strict=True)
    statistics = torch.cat(parts)
    patient = dataset.patient_indices[np.concatenate(stay_numbers)]
    patient_counts = pd.DataFrame(statistics[:, SEEN].numpy()).groupby(patient).max().sum().to_numpy()
    return statistics.mul_(torch.from_numpy(is_reportable(patient_counts)))
