"""Selects the tasks, the vocabulary and the recipe of a training run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from efficare.artifacts.provenance import DataSummary, Finding
from efficare.data.dataset import Dataset
from efficare.data.selection import get_item_name_mask, require_items, select_tokens
from efficare.data.stays import Stays
from efficare.data.vocabulary import Vocabulary
from efficare.models.base import InitialModel
from efficare.models.recipe import Recipe
from efficare.models.registry import get_model_entry
from efficare.tasks.base import Task
from efficare.tasks.registry import has_samples, load_dataset_tasks
from efficare.utils.errors import require
from trainer.config import TrainConfig
from trainer.embeddings import load_token_vectors
from trainer.finetune import FINETUNING_RECIPE, PretrainedModel, initialize_from_pretrained, merge_vocabularies
from trainer.migrations import refit_bins


@dataclass(frozen=True)
class TrainingData:
    config: TrainConfig
    dataset: Dataset
    tasks: list[Task]
    vocabulary: Vocabulary
    build_initial_model: Callable[[], InitialModel]
    """Only the main process of a new run calls it, since it may train FastText."""
    pretrained: PretrainedModel | None = None
    findings: Sequence[Finding] = ()
    """Leakage findings. Only the main process has them."""

    @property
    def training_stays(self) -> Stays:
        return self.dataset.get_stay_arrays("train")

    @property
    def task_names(self) -> list[str]:
        return [task.name for task in self.tasks]

    @property
    def recipe(self) -> Recipe:
        return FINETUNING_RECIPE if self.pretrained else get_model_entry(self.config.preset).recipe

    @property
    def batch_size(self) -> int:
        return self.config.batch_size or self.recipe.get_batch_size(len(self.training_stays))

    def get_provenance(self) -> DataSummary:
        """Return the description of the dataset that goes into the bundle and MLflow."""
        manifest = self.dataset.manifest
        return DataSummary(
            fingerprint=manifest.fingerprint,
            format=manifest.input.format,
            event_time=manifest.settings.event_time,
            split=manifest.split,
            synthetic=manifest.synthetic,
            training_stays=len(self.training_stays),
            training_hours=int(self.training_stays.bucket_counts.sum()),
        )


def load_training_data(
    dataset: Dataset, config: TrainConfig, task_names: Sequence[str], refits_bins: bool
) -> TrainingData:
    """Select tasks and tokens. An empty `task_names` selects every task that has training labels."""
    entry = get_model_entry(config.preset)
    path, training_stays = config.dataset, dataset.get_stay_arrays("train")
    tasks = [task for task in load_dataset_tasks(dataset, task_names) if has_samples(task, training_stays)]
    for name in config.tasks:
        has_labels = any(task.name == name for task in tasks)
        require(has_labels, f"{path} has no training labels for {name}; remove it from --tasks")
    require(tasks, f"{path} has no labelled stay in its training split; check its outcomes and --splits")

    local = dataset.read_vocabulary()
    pretrained = PretrainedModel.from_config(config)
    mask = select_tokens(local, config.min_count, pretrained.network.config.without if pretrained else config.without)
    require_items(local, config.exclude)
    # --allow may name a finding of the pretrained model, whose item this dataset lacks.
    allowed = list(config.allow)
    if pretrained:
        allowed = [name for name in allowed if not get_item_name_mask(pretrained.bundle.vocabulary, [name]).any()]
    require_items(local, allowed)
    is_excluded = get_item_name_mask(local, config.exclude)
    mask &= ~is_excluded
    tokens = refit_bins(local.table, dataset) if refits_bins else local.table
    if pretrained:
        inherited = pretrained.bundle.vocabulary
        require(
            not np.isin(dataset.build_item_id_mapper(inherited)(local.items[is_excluded]), inherited.items).any(),
            f"{pretrained.name} reads an item of --exclude; remove that item from the tables, or train without --from",
        )
        merged = merge_vocabularies(inherited, dataset, tokens, mask)
        require(
            merged.added_mask.sum() < mask.sum(),
            f"{pretrained.name} has no item in common with {path}; run `efficare match` for suggested renames",
        )
        initialize = partial(initialize_from_pretrained, pretrained, dataset, tasks, merged)
        return TrainingData(config, dataset, tasks, merged.vocabulary, initialize, pretrained)

    sources = local.sources
    if not entry.recipe.include_extra_sources:
        # The format's standard sources come first.
        sources = dataset.manifest.format_sources or sources
        mask &= local.source < len(sources)
    filters = f", after --min-count {config.min_count} and --without" if config.without else ""
    require(mask.any(), f"{path} has no item with at least five training patients{filters}; build from more patients")
    vocabulary = Vocabulary(tokens.filter(mask), sources, config.bins)

    def build_initial_model() -> InitialModel:
        vectors = torch.from_numpy(load_token_vectors(dataset, config)[mask])
        return entry.get_config_type().build_initial_model(
            dataset, vocabulary, tasks, vectors, without=config.without, seed=config.seed
        )

    return TrainingData(config, dataset, tasks, vocabulary, build_initial_model)
