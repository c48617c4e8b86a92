"""Configs of the inference commands. CLI flags and help are generated from them, so this module avoids slow imports."""

from dataclasses import dataclass
from pathlib import Path

from efficare.utils.config import DEFAULT_DATASET, DEFAULT_RUN, BackendOption, Device, Split
from efficare.utils.locations import Location


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    model: str = str(DEFAULT_RUN / "model")
    """A bundle directory, or an MLflow URI such as models:/efficare/1."""
    dataset: Location = DEFAULT_DATASET
    """The built dataset."""
    tracking_uri: str | None = None
    """The MLflow tracking URI. Defaults to MLFLOW_TRACKING_URI, or else mlflow.db in the working directory."""


@dataclass(frozen=True, kw_only=True)
class DeviceConfig(ScoringConfig):
    device: Device = "auto"
    """The compute device. Defaults to a GPU if one is usable."""
    backend: BackendOption = "auto"
    """The kernel backend. Defaults to Numba on the CPU, and to Triton on a GPU if its results match PyTorch's."""


@dataclass(frozen=True, kw_only=True)
class PredictConfig(DeviceConfig):
    """Predict every task for each stay and whole hour."""

    out: Path = DEFAULT_RUN / "predictions.parquet"
    """The file to write: Parquet, or text if its name ends in .csv or .tsv, with or without .gz."""
    split: Split = "all"
    """The stays to score."""


@dataclass(frozen=True, kw_only=True)
class MatchConfig(ScoringConfig):
    """Propose matches between a dataset's items and a model's vocabulary, as entries of a mapping file."""

    out: Path | None = None
    """The file to write. Defaults to standard output."""
