"""Checkpoints and the run directory.

The checkpoint is one file that is replaced atomically after each epoch. A new run never overwrites the previous run
in its directory, but moves it to an archive subdirectory.
"""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch

from efficare.artifacts.training_cohort import PREVIOUS_RUNS_DIRECTORY, TRAINING_PATIENTS_FILE
from efficare.utils.console import log_info
from efficare.utils.errors import InputError, require
from efficare.utils.outputs import get_permission_bits, inherit_permissions, write_file_atomically
from efficare.utils.schemas import SCHEMA_ERRORS, require_supported_version, serialize
from trainer.config import TrainConfig
from trainer.migrations import upgrade_metadata

FORMAT_VERSION = 2
INITIAL_STATE_PREFIX = "given/"
PRETRAINED_MODEL_KEY = "--from model"
RESUME_MUTABLE_FIELDS = (
    "dataset",
    "run",
    "from_",
    "unrelated_ids",
    "allow",
    "epochs",
    "patience",
    "resume",
    "threads",
    "cache_gb",
    "device",
    "backend",
    "tracking_uri",
)

CHECKPOINT_FILE = "checkpoint.safetensors"
HISTORY_FILE = "history.jsonl"
MODEL_DIRECTORY = "model"
# In archiving order. The checkpoint moves first: without it even --resume starts a new run, which completes an
# interrupted move.
RUN_FILES = (CHECKPOINT_FILE, HISTORY_FILE, MODEL_DIRECTORY, TRAINING_PATIENTS_FILE)
# Default outputs of other commands. They are archived too, so that they are not attributed to the next model.
DERIVED_FILES = ("evaluation", "explanation", "explanation-stays", "predictions.parquet", "report.html")


def get_hyperparameters(config: TrainConfig) -> dict[str, Any]:
    """Return the config fields that determine the model, as JSON values. Paths and URIs are excluded."""
    values = {name: value for name, value in asdict(config).items() if name not in RESUME_MUTABLE_FIELDS}
    return json.loads(json.dumps(values.pop("fasttext") | values))


@dataclass(frozen=True)
class RunSpec:
    """The constants of a run, which the main process determines before the first epoch and broadcasts."""

    resume_config: dict[str, Any]
    """Fingerprints and hyperparameters that must not change on resume."""
    run_id: str
    task_names: list[str]
    architecture: dict[str, Any]
    refits_bins: bool
    vectors: torch.Tensor
    initial_state_dict: dict[str, torch.Tensor]
    """The network's tensors that are not randomly initialized."""


@dataclass
class TrainingState:
    """The progress of a run, which changes after each epoch."""

    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """The optimizer's state dict and, under "best", the best epoch's weights. Only the main process updates it."""


class Checkpoint(msgspec.Struct):
    """The stored form of a RunSpec and a TrainingState. All fields but `tensors` are the file's JSON metadata."""

    identity: dict[str, Any]
    run_id: str
    tasks: list[str]
    architecture: dict[str, Any]
    history: list[dict[str, Any]]
    best_epoch: int
    tensors: dict[str, torch.Tensor]
    refits_bins: bool

    @classmethod
    def from_run(cls, spec: RunSpec, state: TrainingState) -> Checkpoint:
        initial_tensors = {INITIAL_STATE_PREFIX + name: tensor for name, tensor in spec.initial_state_dict.items()}
        return cls(
            identity=spec.resume_config,
            run_id=spec.run_id,
            tasks=spec.task_names,
            architecture=spec.architecture,
            history=state.history,
            best_epoch=state.best_epoch,
            tensors={"vectors": spec.vectors} | initial_tensors | state.tensors,
            refits_bins=spec.refits_bins,
        )

    def to_run(self) -> tuple[RunSpec, TrainingState]:
        tensors = dict(self.tensors)
        vectors = tensors.pop("vectors")
        names = [name for name in tensors if name.startswith(INITIAL_STATE_PREFIX)]
        initial = {name.removeprefix(INITIAL_STATE_PREFIX): tensors.pop(name) for name in names}
        spec = RunSpec(self.identity, self.run_id, self.tasks, self.architecture, self.refits_bins, vectors, initial)
        return spec, TrainingState(self.history, self.best_epoch, tensors)

    def save(self, path: Path) -> None:
        values = serialize(msgspec.structs.replace(self, tensors={}))
        metadata = {"format_version": FORMAT_VERSION, **values, "tensors": None}
        with write_file_atomically(path, durable=True) as temporary:
            temporary.write_bytes(safetensors.torch.save(self.tensors, {"efficare": json.dumps(metadata)}))

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        try:
            with safetensors.safe_open(path, "pt") as file:
                values = json.loads(file.metadata()["efficare"])
            require_supported_version(path, values["format_version"], FORMAT_VERSION)
            checkpoint = msgspec.convert(upgrade_metadata(values) | {"tensors": {}}, cls)
            checkpoint.tensors = safetensors.torch.load(path.read_bytes())
            return checkpoint
        except (safetensors.SafetensorError, *SCHEMA_ERRORS):
            raise InputError(f"{path} is damaged; train without --resume") from None

    def require_resumable(self, resume_config: dict[str, Any], path: Path) -> None:
        changed = [name for name, value in self.identity.items() if resume_config.get(name) != value]
        actual, expected = (
            ", ".join(f"{name}={values.get(name)}" for name in changed) for values in (resume_config, self.identity)
        )
        require(not changed, f"cannot resume: {actual}, but {path} has {expected}; use those values, or omit --resume")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint_path = path / CHECKPOINT_FILE
        self.archive_path: Path | None = None

    def archive_previous_run(self) -> None:
        staging = self.path / PREVIOUS_RUNS_DIRECTORY / "moving"
        if not staging.exists() and not any((self.path / name).exists() for name in RUN_FILES):
            return
        staging.mkdir(parents=True, exist_ok=True)
        for name in (*RUN_FILES, *DERIVED_FILES):
            if (self.path / name).exists():
                (self.path / name).rename(staging / name)
        last_modified = max((entry.stat().st_mtime for entry in staging.iterdir()), default=None)
        timestamp = time.strftime("%Y-%m-%d-%H%M%S", time.localtime(last_modified))
        names = itertools.chain([timestamp], (f"{timestamp}-{number}" for number in itertools.count(2)))
        self.archive_path = staging.rename(next(path for path in map(staging.with_name, names) if not path.exists()))
        log_info(f"Moved the previous run to {self.archive_path}")

    @contextmanager
    def write_entry(self, name: str) -> Iterator[Path]:
        """Yield the path to write. A new entry inherits the permissions of its counterpart in the archived run."""
        path = self.path / name
        is_new = not path.exists()
        yield path
        if is_new and self.archive_path:
            for entry in (path, *path.rglob("*")):
                inherit_permissions(entry, self.archive_path / entry.relative_to(self.path), get_permission_bits(entry))

    def write_history(self, history: list[dict[str, Any]]) -> None:
        with self.write_entry(HISTORY_FILE) as path, write_file_atomically(path, private=False) as temporary:
            temporary.write_text("".join(json.dumps(record) + "\n" for record in history), "utf-8")


@dataclass(frozen=True)
class Checkpointer:
    directory: RunDirectory
    run_spec: RunSpec

    def save(self, state: TrainingState) -> None:
        with self.directory.write_entry(CHECKPOINT_FILE) as path:
            Checkpoint.from_run(self.run_spec, state).save(path)
        self.directory.write_history(state.history)
