"""Finds a model's training patients, so that none of them is evaluated as held out.

Their ids are stored next to the bundle and never inside it, because a bundle may be shared outside the hospital.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from efficare.artifacts import tracking
from efficare.artifacts.bundle import Bundle
from efficare.data.dataset import Dataset
from efficare.utils.config import DEFAULT_RUN
from efficare.utils.outputs import write_parquet

TRAINING_PATIENTS_FILE = "training-patients.parquet"
PREVIOUS_RUNS_DIRECTORY = "earlier"


class TrainingCohort(NamedTuple):
    """The known training patients of a model."""

    patients: pa.Array
    dataset_fingerprints: frozenset[str]
    """The fingerprints of the datasets that the patients come from. A fingerprint also covers the split."""
    is_complete: bool

    @classmethod
    def empty(cls) -> TrainingCohort:
        return cls(pa.array([], pa.string()), frozenset(), True)

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> TrainingCohort:
        return cls(get_patient_ids(dataset.get_stays("train")), frozenset([dataset.fingerprint]), True)

    def union(self, other: TrainingCohort) -> TrainingCohort:
        patients = pa.concat_arrays([self.patients, other.patients]).unique()
        fingerprints = self.dataset_fingerprints | other.dataset_fingerprints
        return TrainingCohort(patients, fingerprints, self.is_complete and other.is_complete)

    def count_overlap(self, stays: pa.Table) -> int | None:
        """Count the training patients in `stays`. Return None if none is found but the cohort is incomplete."""
        overlap_count = len(get_patient_ids(stays.filter(get_patient_mask(stays, self.patients))))
        return overlap_count if overlap_count or self.is_complete else None

    def save(self, path: Path) -> None:
        metadata = {"dataset": " ".join(sorted(self.dataset_fingerprints))}
        write_parquet(path, pa.table({"patient_id": self.patients}, metadata=metadata))


def get_patient_ids(stays: pa.Table) -> pa.Array:
    return pc.unique(stays["patient_id"].cast(pa.string()))


def get_patient_mask(stays: pa.Table, patients: pa.Array) -> np.ndarray:
    return pc.is_in(stays["patient_id"].cast(pa.string()), patients).to_numpy()


def find_training_cohort(
    model: str, bundle: Bundle, datasets: Sequence[Dataset], tracking_uri: str | None
) -> TrainingCohort:
    """Collect the cohort from `datasets` and from run directories, including a pretrained model's patients."""
    expected_fingerprints = set(bundle.dataset_fingerprints)
    training_datasets = (dataset for dataset in datasets if dataset.fingerprint in expected_fingerprints)
    saved_cohorts = read_saved_cohorts(find_run_directories(model, bundle, tracking_uri), expected_fingerprints)
    merged = TrainingCohort.empty()
    for cohort in chain(map(TrainingCohort.from_dataset, training_datasets), saved_cohorts):
        merged = merged.union(cohort)
        if merged.dataset_fingerprints == expected_fingerprints:
            return merged
    return merged._replace(is_complete=False)


def read_saved_cohorts(run_directories: Iterable[Path], expected_fingerprints: set[str]) -> Iterator[TrainingCohort]:
    """Yield the saved cohorts whose datasets are all in `expected_fingerprints`."""
    for directory in run_directories:
        archived_paths = directory.glob(f"{PREVIOUS_RUNS_DIRECTORY}/*/{TRAINING_PATIENTS_FILE}")
        for path in chain(directory.glob(f"*{TRAINING_PATIENTS_FILE}"), archived_paths):
            # Another user's run may be unreadable.
            with suppress(OSError, pa.ArrowException):
                fingerprints = frozenset((pq.read_schema(path).metadata or {}).get(b"dataset", b"").decode().split())
                if fingerprints and fingerprints <= expected_fingerprints:
                    yield TrainingCohort(get_patient_ids(pq.read_table(path)), fingerprints, True)


def find_run_directories(model: str, bundle: Bundle, tracking_uri: str | None) -> Iterator[Path]:
    """Yield the directories in which the model may have been trained. MLflow is slow, so it is queried last."""
    is_registered = model.startswith(tracking.URI_SCHEMES)
    if not is_registered:
        yield Path(model).resolve().parent
    yield from DEFAULT_RUN.parent.glob("*/")
    if is_registered and (directory := tracking.get_run_directory(bundle.run_id, tracking_uri)):
        yield directory


def format_overlap_message(patient_count: int | None) -> str:
    if patient_count is None:
        return "Whether the model was trained on these patients is unknown; pass --trained-on with its dataset."
    if patient_count:
        return f"{patient_count:,} held-out patients share an id with the model's training patients and are excluded."
    return "No held-out patient is among the model's training patients."
