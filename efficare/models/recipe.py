"""Training hyperparameters. Each registered model has one recipe."""

import math
from dataclasses import dataclass

import numpy as np

from efficare.tasks.base import Sampling, Task

TARGET_STEPS_PER_EPOCH = 110
MAX_TRAINING_HOURS = 720
SAMPLED_HOURS_PER_STAY = 4
MIN_HOURS_PER_EPOCH = 30_000
MIN_HOUR_STRIDE, MAX_HOUR_STRIDE = 6, 24
TRAINING_SAMPLING = Sampling(MAX_TRAINING_HOURS)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    batch_size_range: tuple[int, int]
    """Minimum and maximum stays per step. Within this range, an epoch has about TARGET_STEPS_PER_EPOCH steps."""
    hours_weight: float
    """Weight of the regression loss on remaining hours, relative to the classification loss."""
    balance_classes: bool
    hour_dropout: float
    event_dropout: float
    adam_lr_multiplier: float = 1.0
    muon_lr_multiplier: float = 0.0
    weight_decay: float = 0.0
    ema_decay: float = 0.0
    ema_warmup_steps: int = 5
    """EMA decay is min(ema_decay, step / (step + ema_warmup_steps)), which limits the EMA's lag in a short run."""
    subsamples_hours: bool = False
    """Whether to train on every n-th hour, with a different offset in each epoch, rather than on every sample."""
    caches_features: bool = False
    """Whether a CPU freezes `Network.cacheable_parameters` in most epochs. It requires that input dropout is 0."""
    min_steps: int = 0
    """An epoch that ends before this step is selected only if it is the last: small validation splits are noisy."""
    use_paper_weights: bool = False
    shrink_to_training_rates: bool = False
    """Whether calibration shrinks the mean predicted risk toward the outcome rate of the training split."""
    include_auroc_in_score: bool = False
    """Whether the validation score includes AUROC. With few positives, average precision alone is too noisy."""
    use_fast_embeddings: bool = True
    """Whether FastText trains for one epoch on subwords of one length, rather than with its slower defaults."""
    include_extra_sources: bool = True
    """Whether the model reads sources other than the input format's standard ones, such as MIMIC's treatments."""

    def get_batch_size(self, stay_count: int) -> int:
        minimum, maximum = self.batch_size_range
        return min(maximum, max(minimum, stay_count // TARGET_STEPS_PER_EPOCH))

    def get_hour_stride(self, hour_counts: np.ndarray) -> int | None:
        """Return the stride for training stays of these lengths. Adjacent hours are similar, so few are needed."""
        if not self.subsamples_hours:
            return None
        sample_count = max(MIN_HOURS_PER_EPOCH, SAMPLED_HOURS_PER_STAY * len(hour_counts))
        return int(np.clip(round(hour_counts.sum() / sample_count), MIN_HOUR_STRIDE, MAX_HOUR_STRIDE))

    def is_frozen_epoch(self, epoch: int, step_count: int) -> bool:
        """The cacheable layers learn in epochs 1, 2, 4, 8 and so on. Short epochs of `step_count` steps are grouped."""
        period = math.ceil(epoch / max(1, round(TARGET_STEPS_PER_EPOCH / step_count)))
        return self.caches_features and period.bit_count() > 1

    def get_task_weight(self, task: Task) -> float:
        return task.paper_weight if self.use_paper_weights else task.weight
