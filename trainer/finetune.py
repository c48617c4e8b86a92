"""Fine-tuning (`--from`): extends a pretrained model to the tokens and tasks of the local dataset.

Pretrained items keep their weights, and the input weights of new slots and sources are zero-initialized.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from efficare.artifacts.bundle import Bundle, load_bundle
from efficare.artifacts.provenance import ParentModel
from efficare.artifacts.training_cohort import TrainingCohort, find_training_cohort
from efficare.data.dataset import Dataset
from efficare.data.events import NO_TEXT
from efficare.data.reading import map_stays
from efficare.data.vocabulary import Vocabulary
from efficare.inference.forward import concatenate_raw_outputs, score_samples
from efficare.models.base import InitialModel
from efficare.models.default import DefaultModel, DefaultModelConfig
from efficare.models.feature_selection import MAX_SLOTS, assign_slots, compute_association_scores
from efficare.models.kernels.pool import POOLINGS
from efficare.models.recipe import TRAINING_SAMPLING
from efficare.models.registry import get_model_entry
from efficare.models.slot_layer import add_identity_noise
from efficare.tasks.base import Task
from efficare.tasks.metrics import BootstrapMetrics, get_point_estimate
from efficare.tasks.types import Binary
from efficare.utils.console import log_info
from efficare.utils.errors import InputError, require
from trainer.config import TrainConfig
from trainer.embeddings import load_token_vectors

# Without EMA warmup or weight decay, the model stays close to the pretrained weights when there are few steps.
FINETUNING_RECIPE = replace(
    get_model_entry("default").recipe, adam_lr_multiplier=4, muon_lr_multiplier=40, weight_decay=0.0, ema_warmup_steps=0
)
# The extra slots leave room for local items when the pretrained model already has MAX_SLOTS.
MAX_FINETUNED_SLOTS = MAX_SLOTS + 64
HEAD_SELECTION_STAY_COUNT = 2000


@dataclass(frozen=True)
class PretrainedModel:
    name: str
    bundle: Bundle
    network: DefaultModel
    config: TrainConfig
    """The config of the fine-tuning run."""

    @classmethod
    def from_config(cls, config: TrainConfig) -> PretrainedModel | None:
        if config.from_ is None:
            return None
        bundle = load_bundle(config.from_, config.tracking_uri)
        if not isinstance(bundle.network, DefaultModel):
            preset = bundle.network.config.preset
            description = "the paper's model" if preset == "paper" else f"a model with preset={preset!r}"
            raise InputError(f"{config.from_} is {description}, which cannot be fine-tuned; pass a default model")
        return cls(config.from_, bundle, bundle.network, config)

    def get_provenance(self) -> ParentModel:
        """Return the record for the fine-tuned bundle, which must not contain paths."""
        return ParentModel(self.bundle.fingerprint, self.bundle.run_id, self.bundle.dataset_fingerprints)

    @cached_property
    def training_cohort(self) -> TrainingCohort:
        """The model's training patients. Raises InputError if the local dataset holds out any of them."""
        if self.config.unrelated_ids:
            return TrainingCohort.empty()
        dataset = Dataset(self.config.dataset)
        cohort = find_training_cohort(self.name, self.bundle, [dataset], self.config.tracking_uri)
        overlap_count = cohort.count_overlap(dataset.all_stays.filter(pc.field("split") != "train"))
        require(
            not overlap_count,
            f"{self.name} was trained on {overlap_count or 0:,} patients whom {dataset.path} holds out; rebuild with "
            "them in the training split. If they are different patients with the same ids, pass --unrelated-ids",
        )
        return cohort


class MergedVocabulary(NamedTuple):
    vocabulary: Vocabulary
    added_mask: np.ndarray
    """Mask over the dataset's tokens: those that were added to the pretrained vocabulary."""
    source_index: np.ndarray
    """For each token, its index in the concatenation of the pretrained and the added tokens."""


def merge_vocabularies(pretrained: Vocabulary, dataset: Dataset, local: pa.Table, mask: np.ndarray) -> MergedVocabulary:
    """Add the new tokens among `local[mask]`. Pretrained tokens keep their ids and bins, but take local counts."""
    item = dataset.build_item_id_mapper(pretrained)(local["item"].to_numpy())
    local = local.set_column(local.column_names.index("item"), "item", pa.array(item))
    # The pretrained vocabulary may have the same text under the id of another dataset format.
    token = pretrained.find_tokens(item, local["text"].to_numpy())
    text = np.append(pretrained.texts, NO_TEXT)[token]
    text = np.where(text == NO_TEXT, local["text"].to_numpy(), text)
    local = local.set_column(local.column_names.index("text"), "text", pa.array(text))
    keys = ["item", "text"]
    local_counts = local.select([*keys, "events", "patients"]).to_pandas().set_index(keys)
    counts = local_counts.groupby(keys).agg({"events": "sum", "patients": "max"})
    table = pretrained.table
    pretrained_keys = table.select(keys).to_pandas().set_index(keys).index
    for name, column in counts.reindex(pretrained_keys, fill_value=0).items():
        table = table.set_column(table.column_names.index(name), name, pa.array(column))

    added_mask = mask & ~local_counts.index.isin(pretrained_keys) & ~local_counts.index.duplicated()
    added = local.filter(added_mask)
    table = pa.concat_tables([table, added.select(table.column_names).cast(table.schema)])
    sources = list(dict.fromkeys([*pretrained.sources, *added["source"].to_pylist()]))
    source_index = np.argsort(pc.index_in(table["source"], pa.array(sources)).to_numpy(), kind="stable")
    return MergedVocabulary(Vocabulary(table.take(source_index), sources, pretrained.binning), added_mask, source_index)


def initialize_from_pretrained(
    pretrained: PretrainedModel, dataset: Dataset, tasks: list[Task], merged: MergedVocabulary
) -> InitialModel:
    vocabulary, added_mask, source_index = merged
    config, source = pretrained.config, pretrained.network
    associations = compute_association_scores(dataset, vocabulary, tasks)
    added = torch.from_numpy(load_token_vectors(dataset, config)[added_mask])
    vectors = torch.cat([source.events.vectors, added])[source_index]
    is_added = source_index >= len(pretrained.bundle.vocabulary)
    vectors = add_identity_noise(vectors, associations.is_significant & is_added, config.seed)

    old_slots = np.argsort(source_index)[list(source.config.slot_tokens)]
    is_charted = vocabulary.table["events"].to_numpy()[old_slots] > 0
    new_slots = [token for token in assign_slots(vocabulary, associations) if token not in old_slots]
    # Priority: pretrained slots that are charted locally, then new slots, then the other pretrained slots.
    new_slots = new_slots[: MAX_FINETUNED_SLOTS - is_charted.sum()]
    slot_indices = np.argsort(~is_charted, kind="stable")[: MAX_FINETUNED_SLOTS - len(new_slots)]
    token_ids = (*old_slots[slot_indices].tolist(), *new_slots)
    spec = replace(source.config, heads=DefaultModelConfig.build_heads(tasks), slot_tokens=token_ids)
    slot_summary = f"{is_charted.sum()} of {len(old_slots)} pretrained slots occur in the dataset"
    log_info(f"{slot_summary}. {len(added):,} tokens are new")

    torch.manual_seed(config.seed)
    network = spec.build_model(vectors, vocabulary)
    network.load_state_dict(spec.compute_slot_tensors(dataset, vocabulary, associations), strict=False)
    stays = dataset.get_stay_arrays("train")
    network.init_output_bias((task, task.get_samples(stays, TRAINING_SAMPLING).label) for task in tasks)
    with torch.no_grad():
        copy_backbone_weights(source, network, slot_indices)
        copy_head_weights(pretrained, network, dataset)
    state_dict = {name: tensor for name, tensor in network.state_dict().items() if name != "events.vectors"}
    return InitialModel(spec, vectors, state_dict)


def copy_backbone_weights(source: DefaultModel, target: DefaultModel, slot_indices: np.ndarray) -> None:
    """Copy all but the heads. The event sources and the slots `slot_indices` of `source` come first in `target`."""
    width = target.config.pooled
    source_count = len(source.events.weight)
    target.events.weight[:source_count] = source.events.weight
    target.events.bias[:source_count] = source.events.bias
    pool_weights = source.pooled.weight.view(width, POOLINGS, -1)
    target.pooled.weight.zero_().view(width, POOLINGS, -1)[:, :, : pool_weights.shape[2]] = pool_weights

    slot_count = len(slot_indices)
    for name in ("slot_weight", "slot_scale", "slot_centre", "slot_gain"):
        getattr(target, name)[..., :slot_count] = getattr(source, name)[..., slot_indices]
    source_slot_weights, source_other_weights = source.split_hidden_weight()
    slot_weights, other_weights = target.split_hidden_weight()
    slot_weights.zero_()[..., :slot_count] = source_slot_weights[..., slot_indices]
    other_weights.copy_(source_other_weights)
    target.hidden.bias.copy_(source.hidden.bias)


def copy_head_weights(pretrained: PretrainedModel, network: DefaultModel, dataset: Dataset) -> None:
    """Copy the heads of pretrained tasks. A new binary task starts from the pretrained head that predicts it best."""
    source_heads = pretrained.network.config.heads
    task_types = {task.name: task.kind for task in source_heads.tasks}
    for task in network.config.heads.tasks:
        assert isinstance(task, Task)
        columns = network.config.heads.get_columns(task)
        name, slope, intercept = task.name, 1.0, 0.0
        if task_types.get(task.name) != task.kind:
            if not isinstance(task.kind, Binary) or not (head := select_initial_head(pretrained, task, dataset)):
                network.heads.weight[columns] = 0
                continue
            name, slope, intercept = head
            log_info(f"Initializing {task.name} from the pretrained head for {name}")
        network.heads.weight[columns] = slope * pretrained.network.heads.weight[source_heads.columns[name]]
        network.heads.bias[columns] = slope * pretrained.network.heads.bias[source_heads.columns[name]] + intercept


def select_initial_head(pretrained: PretrainedModel, task: Task, dataset: Dataset) -> tuple[str, float, float] | None:
    """Return the binary head with the best training AUROC on `task`, and its calibration slope and intercept."""
    bundle = pretrained.bundle
    candidates = [replace(task, name=old.name, head=old.name) for old in bundle.tasks if isinstance(old.kind, Binary)]
    if not candidates:
        return None
    stays = dataset.get_stay_arrays("train").take(slice(HEAD_SELECTION_STAY_COUNT))
    run_forward = partial(score_samples, pretrained.network, bundle.vocabulary, candidates)
    head_outputs = concatenate_raw_outputs(list(map_stays(dataset, bundle.vocabulary, stays, run_forward)))
    aurocs = {}
    for name, (_, _, label, outputs) in head_outputs.items():
        metrics = BootstrapMetrics.unweighted(len(label)).compute_ranking_metrics(label, outputs[:, 0])
        aurocs[name] = get_point_estimate(metrics["auroc"]) or 0
    name = max(aurocs, key=aurocs.__getitem__)
    if aurocs[name] <= 0.5:
        return None
    stay, _, label, outputs = head_outputs[name]
    calibration = task.kind.fit_calibration(outputs, label, stay, dataset.patient_indices[stay])
    return name, float(calibration.slope[0]), float(calibration.intercept[0])
