"""Support for checkpoints and datasets of format 1.

A format 1 checkpoint stores no tasks, architecture or Muon momentum. Its feature slots are recovered by rerunning the
selection rule of that format, so the constants below must not change.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from scipy.special import ndtri

from efficare.artifacts.migrations import upgrade_architecture
from efficare.data.bins import BIN_COUNT, NO_BIN
from efficare.data.dataset import Dataset, encode_patient_ids
from efficare.data.encoded import EncodedEvents
from efficare.data.quantiles import (
    HISTOGRAM_SCHEMA,
    as_table,
    build_distribution_columns,
    build_histogram,
    fit_distributions,
    merge_histograms,
)
from efficare.data.reading import map_stays
from efficare.data.stays import Stays
from efficare.data.vocabulary import Vocabulary
from efficare.models.registry import deserialize_model_config
from efficare.tasks.registry import get_builtin_tasks
from trainer.config import TrainConfig

METADATA_DEFAULTS: dict[str, Any] = {"tasks": [], "architecture": {}, "refits_bins": False}
MAX_SLOTS = 128
MAX_CANDIDATES = 4 * MAX_SLOTS
MAX_STAYS = 10_000
SIGNIFICANCE_LEVEL = 0.005
# Two features of a value's bin are tested against the outcomes: its index, and its distance from the middle.
BIN_FEATURES = (np.arange(BIN_COUNT), np.abs(np.arange(BIN_COUNT) - (BIN_COUNT - 1) / 2))
ROW_GROUP_BATCH_SIZE = 64


def upgrade_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    """Fill in a checkpoint's JSON. Missing tasks and architecture stay empty, since they depend on the dataset."""
    metadata = METADATA_DEFAULTS | stored
    metadata["identity"].setdefault("--from model", None)
    metadata["identity"].setdefault("exclude", [])
    return metadata | {"architecture": metadata["architecture"] and upgrade_architecture(metadata["architecture"])}


def upgrade_tensors(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"momentum": torch.zeros_like(tensors["weights"])} | tensors if "weights" in tensors else tensors


def recover_task_names(dataset: Dataset) -> list[str]:
    return [task.name for task in get_builtin_tasks(dataset.get_stay_arrays("train"))]


def recover_architecture(config: TrainConfig, dataset: Dataset, vocabulary: Vocabulary) -> dict[str, Any]:
    token_ids = [] if config.preset == "paper" else select_format_1_slots(dataset, vocabulary)
    architecture = {"preset": config.preset, "without": config.without, "remembered": token_ids}
    return deserialize_model_config(upgrade_architecture(architecture)).to_dict()


def select_format_1_slots(dataset: Dataset, vocabulary: Vocabulary) -> list[int]:
    stays = dataset.get_stay_arrays("train")
    candidates = vocabulary.get_top_numeric_tokens(MAX_CANDIDATES)
    is_selected = vocabulary.table["events"].to_numpy()[candidates] >= len(stays)
    if not is_selected[:MAX_SLOTS].all():
        sample = stays.take(slice(MAX_STAYS))  # Stays are stored in hash order, so a prefix is a random sample.
        parts = map_stays(
            dataset, vocabulary, sample, lambda _, events: compute_mean_bin_features(events, candidates, vocabulary)
        )
        is_selected |= has_outcome_association(np.concatenate(list(parts)), build_outcome_matrix(sample))
    return sorted(candidates[is_selected][:MAX_SLOTS].tolist())


def compute_mean_bin_features(
    events: Sequence[EncodedEvents], tokens: np.ndarray, vocabulary: Vocabulary
) -> np.ndarray:
    """Return stays × tokens × BIN_FEATURES, with NaN where a stay has no value."""
    token_index = np.full(len(vocabulary), len(tokens))
    token_index[tokens] = np.arange(len(tokens))
    flat_indices = (token_index[stay.token] * (NO_BIN + 1) + stay.bin for stay in events)
    size = (len(tokens) + 1) * (NO_BIN + 1)
    counts = np.stack([np.bincount(indices, minlength=size) for indices in flat_indices])
    counts = counts.reshape(len(events), -1, NO_BIN + 1)[:, :-1, :BIN_COUNT]
    with np.errstate(invalid="ignore"):
        return counts @ np.transpose(BIN_FEATURES) / counts.sum(axis=2, keepdims=True)


def build_outcome_matrix(stays: Stays) -> np.ndarray:
    """Return stays × outcomes, with NaN where an outcome is unknown."""
    phenotypes = np.where(stays.phenotype_sample[:, None], stays.phenotypes, np.nan)
    lengths = np.log1p([stays.hours, stays.hospital_days, stays.survival_days.clip(0, 365)]).T
    return np.column_stack([stays.mortality, lengths, phenotypes])


def has_outcome_association(features: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Z-test each covariance with its empirical standard error, which is valid for rare outcomes and uneven counts."""
    frames = (pd.DataFrame(table.reshape(len(table), -1)) for table in (features, outcomes))
    x, y = ((frame - frame.mean()).round(6).fillna(0).to_numpy() for frame in frames)
    test_count = features.shape[2] * max(1, np.count_nonzero(y.any(axis=0)))
    is_significant = np.abs(x.T @ y) > -ndtri(SIGNIFICANCE_LEVEL / test_count / 2) * np.sqrt(x.T**2 @ y**2)
    return is_significant.reshape(features.shape[1], -1).any(axis=1)


def refit_bins(tokens: pa.Table, dataset: Dataset) -> pa.Table:
    """Return the token table with privacy-preserving bins, fitted on the training split."""
    stays = dataset.get_stays("train")
    stay_patients = encode_patient_ids(stays)
    parts = [HISTOGRAM_SCHEMA.empty_table()]
    for group in set(stays["row_group_id"].to_pylist()) & set(dataset.row_groups):
        events = dataset.read_row_group(group)
        is_numeric = ~np.isnan(events["value"])
        item_ids, item = np.unique(events["item"][is_numeric], return_inverse=True)
        patient = stay_patients[np.searchsorted(stays["stay"].to_numpy(), events["stay"][is_numeric])]
        parts.append(build_histogram(item, item_ids, events["value"][is_numeric], patient))
        if len(parts) > ROW_GROUP_BATCH_SIZE:
            parts = [as_table(*merge_histograms(pa.concat_tables(parts)))]
    refitted = build_distribution_columns(fit_distributions(pa.concat_tables(parts)), tokens)
    return pa.table({name: refitted.get(name, tokens[name]) for name in tokens.column_names})
