"""Selects the held-out stays of a split by excluding the model's training patients."""

import numpy as np

from efficare.artifacts.bundle import Bundle
from efficare.artifacts.training_cohort import (
    TrainingCohort,
    find_training_cohort,
    format_overlap_message,
    get_patient_mask,
)
from efficare.data.dataset import Dataset
from efficare.evaluation.config import HeldOutConfig
from efficare.inference.context import InferenceContext
from efficare.utils.errors import require

HELD_OUT_SPLITS = ("val", "test")
UNRELATED_IDS_HINT = "If they are other people with the same ids, pass --unrelated-ids."


def load_training_cohorts(
    context: InferenceContext, config: HeldOutConfig, *other_models: tuple[str, Bundle]
) -> TrainingCohort:
    """Return the union of the training patients of all models, so that they are compared on the same stays."""
    models = [(context.model, context.bundle), *other_models]
    datasets = [context.dataset]
    if config.trained_on:
        datasets.append(Dataset(config.trained_on))
        is_training_dataset = any(datasets[-1].fingerprint in bundle.dataset_fingerprints for _, bundle in models)
        require(is_training_dataset, f"{context.model} was not trained on {config.trained_on}; correct --trained-on")
    cohort = TrainingCohort.empty()
    for model, bundle in models:
        if not config.unrelated_ids:
            cohort = cohort.union(find_training_cohort(model, bundle, datasets, config.tracking_uri))
        elif context.dataset.fingerprint in bundle.dataset_fingerprints:
            cohort = cohort.union(TrainingCohort.from_dataset(context.dataset))
    return cohort


def select_held_out(context: InferenceContext, training_cohort: TrainingCohort) -> InferenceContext:
    overlap_count = training_cohort.count_overlap(context.table)
    notes = [] if training_cohort.is_complete else [format_overlap_message(None)]
    rows = np.arange(len(context.stays))
    if overlap_count and context.split in HELD_OUT_SPLITS:
        rows = np.flatnonzero(~get_patient_mask(context.table, training_cohort.patients))
        message = f"every patient in the {context.split} split of {context.dataset.path} is among the training patients"
        require(len(rows), f"{message}; rebuild it with the training dataset's splits. {UNRELATED_IDS_HINT}")
        notes.append(f"{format_overlap_message(overlap_count)} {UNRELATED_IDS_HINT}")
    elif overlap_count:
        notes.append(
            f"These stays are not held out: {overlap_count:,} of their patients are among the training patients."
        )
    context = context.select_rows(rows)
    context.notes = [*context.notes, *notes]
    return context
