"""A self-contained trained model: weights, embeddings, vocabulary, bins and calibration, stored without pickle."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import structs
from safetensors import SafetensorError
lazy import safetensors.torch
lazy import torch

from efficare.artifacts import tracking
from efficare.artifacts.calibration import Calibration
from efficare.artifacts.migrations import upgrade_bundle_metadata
from efficare.artifacts.provenance import DataSummary, Hyperparameters, Provenance, TrainingSummary
from efficare.data.migrations import upgrade_vocabulary
from efficare.data.rules import EventRules
from efficare.data.vocabulary import Vocabulary
from efficare.models.registry import deserialize_model_config
from efficare.tasks.base import TaskSpec
from efficare.utils.errors import InputError
from efficare.utils.locations import get_arrow_arguments
from efficare.utils.outputs import DirectoryFormat, write_parquet
from efficare.utils.schemas import Schema
lazy from efficare.models.heads import Heads

if TYPE_CHECKING:  # a dataclass evaluates its annotations, which would trigger a lazy import
    from efficare.models.base import Network

WEIGHTS_FILE = "weights.safetensors"
VOCABULARY_FILE = "vocabulary.parquet"
BUNDLE_FORMAT = DirectoryFormat(
    name="model",
    version=3,
    metadata_file="model.json",
    file_patterns=(WEIGHTS_FILE, VOCABULARY_FILE),
    command="efficare train",
    private=False,
)
# The exceptions that loading raises for a corrupt or inconsistent bundle.
LOAD_ERRORS = (pa.ArrowException, SafetensorError, OSError, LookupError, TypeError, RuntimeError, ValueError)


class BundleMetadata(Schema):
    """The schema of model.json."""

    fingerprint: str
    tasks: list[str]
    sources: list[str]
    bins: Literal["quantile", "even"]
    settings: Hyperparameters
    data: DataSummary
    training: TrainingSummary
    rules: EventRules
    architecture: dict[str, Any]
    """The output of `ModelConfig.to_dict`, whose keys depend on the preset."""
    calibration: Calibration


@dataclass
class Bundle:
    network: Network
    vocabulary: Vocabulary
    tasks: list[TaskSpec]
    """The tasks that the model was trained on."""
    calibration: Calibration
    provenance: Provenance
    """The config, data and run metadata of training."""
    rules: EventRules
    """The event rules of the training data. They also apply to events passed as in-memory tables."""

    @property
    def heads(self) -> Heads:
        return self.network.config.heads

    @property
    def dataset_fingerprints(self) -> list[str]:
        """The fingerprints of the training dataset and of the pretrained model's datasets, if any."""
        parent = self.provenance.training.parent
        return [self.provenance.data.fingerprint, *(parent.datasets if parent else ())]

    @property
    def run_id(self) -> str:
        return self.provenance.training.run_id

    @property
    def excluded_items(self) -> list[str]:
        """The names of the items that were excluded from the inputs."""
        return self.provenance.settings.exclude

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that determines event encoding and raw outputs. It excludes the calibration."""
        config = self.network.config
        vocabulary = self.vocabulary
        digest = hashlib.sha256(repr((config.preset, list(config.without), list(config.slot_tokens))).encode())
        tensors = [tensor.cpu().numpy() for _, tensor in sorted(self.network.state_dict().items())]
        for array in (*tensors, np.nan_to_num(vocabulary.edges), vocabulary.items, vocabulary.table["text"].to_numpy()):
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]

    @property
    def columns(self) -> list[str]:
        """The names of the prediction columns."""
        return [column for task in self.tasks for column in task.columns]

    def compute_predictions(self, task: TaskSpec, outputs: np.ndarray) -> np.ndarray:
        """Convert the raw outputs of the task's head to calibrated predictions."""
        return task.kind.to_prediction(self.calibration.apply(outputs, self.heads.get_columns(task)))

    def get_metadata(self) -> BundleMetadata:
        return BundleMetadata(
            fingerprint=self.fingerprint,
            tasks=[task.name for task in self.tasks],
            sources=self.vocabulary.sources,
            bins=self.vocabulary.binning,
            **structs.asdict(self.provenance),
            rules=self.rules,
            architecture=self.network.config.to_dict(),
            calibration=self.calibration,
        )

    def save(self, path: Path) -> None:
        with BUNDLE_FORMAT.write_atomically(path) as directory:
            weights = {name: tensor.cpu().contiguous() for name, tensor in self.network.state_dict().items()}
            (directory / WEIGHTS_FILE).write_bytes(safetensors.torch.save(weights))
            write_parquet(directory / VOCABULARY_FILE, self.vocabulary.table)
            BUNDLE_FORMAT.write_metadata(directory, self.get_metadata())


def load_bundle_metadata(model: str | Path, tracking_uri: str | None = None) -> BundleMetadata:
    """Read model.json alone, which does not import PyTorch."""
    with tracking.open_bundle_directory(str(model), tracking_uri) as directory:
        return BUNDLE_FORMAT.load_metadata(directory, BundleMetadata, upgrade_bundle_metadata)


def load_bundle(model: str | Path, tracking_uri: str | None = None) -> Bundle:
    """Load a bundle from a directory or from an MLflow URI such as models:/efficare@champion."""
    with tracking.open_bundle_directory(str(model), tracking_uri) as directory:
        metadata = BUNDLE_FORMAT.load_metadata(directory, BundleMetadata, upgrade_bundle_metadata)
        try:
            table = pq.read_table(**get_arrow_arguments(directory / VOCABULARY_FILE), page_checksum_verification=True)
            vocabulary = Vocabulary(upgrade_vocabulary(table), metadata.sources, metadata.bins)
            weights = safetensors.torch.load((directory / WEIGHTS_FILE).read_bytes())
            config = deserialize_model_config(metadata.architecture)
            vectors = torch.empty(len(vocabulary), weights["events.vectors"].shape[1])
            network = config.build_model(vectors, vocabulary)
            network.load_state_dict(weights)
            provenance = Provenance(metadata.settings, metadata.data, metadata.training)
            tasks = list(map(config.heads.get_task, metadata.tasks))
            bundle = Bundle(network.eval(), vocabulary, tasks, metadata.calibration, provenance, metadata.rules)
            widths = {len(bundle.calibration.slope), len(bundle.calibration.intercept), config.heads.width}
            if bundle.fingerprint != metadata.fingerprint or len(widths) > 1:
                raise ValueError("its files are inconsistent with each other")
            return bundle
        except LOAD_ERRORS as error:
            raise InputError(f"{model} is damaged ({str(error).splitlines()[0]}); copy or train it again") from None
