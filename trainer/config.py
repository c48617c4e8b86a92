"""Configs for embedding, training and experiments. The CLI derives its flags from them, so imports are light."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

from efficare.adapters.config import ReadingConfig
from efficare.evaluation.config import ScoreScopeConfig
from efficare.utils.config import (
    DEFAULT_DATASET,
    DEFAULT_RUN,
    AllowConfig,
    BackendOption,
    Device,
    ExcludeConfig,
    require_at_least,
)
from efficare.utils.errors import require
from efficare.utils.locations import Location


@dataclass(frozen=True, kw_only=True)
class FastTextConfig:
    token_budget: int = 1_500_000
    """Approximate number of corpus tokens to train on, favoring hours with rare tokens. 0 uses the whole corpus."""
    subword_buckets: int = 100_000
    """Number of hash buckets for subwords. The paper uses 2,000,000."""

    def __post_init__(self) -> None:
        require_at_least(self, 0, "token_budget")
        require_at_least(self, 1, "subword_buckets")


@dataclass(frozen=True, kw_only=True)
class CorpusConfig:
    dataset: Location = DEFAULT_DATASET
    """The built dataset."""
    fasttext: FastTextConfig = field(default_factory=FastTextConfig)
    """FastText training options."""


@dataclass(frozen=True, kw_only=True)
class EmbedConfig(CorpusConfig):
    """Learn FastText vectors from the training split. They are cached in the dataset."""

    preset: str = "default"
    """The model and its training recipe, including FastText's epochs: default, paper or another registered name."""


@dataclass(frozen=True, kw_only=True)
class LearningConfig(EmbedConfig, ExcludeConfig, AllowConfig):
    """Tasks, inputs and hyperparameters of a training run."""

    from_: Annotated[str | None, tyro.conf.arg(name="from")] = None
    """Fine-tune this model: a bundle directory, or an MLflow URI such as models:/efficare/1."""
    unrelated_ids: bool = False
    """With --from: treat matching patient ids in this dataset and in that model's training data as unrelated."""
    embeddings: Literal["fasttext", "random", "retrofit"] = "fasttext"
    """The frozen token vectors."""
    bins: Literal["quantile", "even"] = "quantile"
    """Spacing of the ten value bins. The paper uses even spacing."""
    min_count: int = 10
    """Minimum token count. Rarer tokens fall back to their item, or are ignored."""
    tasks: tuple[str, ...] = ()
    """The tasks to learn; by default all that the dataset has labels for. `efficare task` lists them."""
    without: tuple[Literal["code-status", "other-variables", "demographics", "time", "averages"], ...] = ()
    """Inputs to remove: code-status and comfort-care items, all but the benchmark's 17 variables, demographics, time
    features, or all pooling but max pooling."""
    epochs: int = 30
    """Maximum number of epochs."""
    patience: int = 4
    """Stop after this many epochs without a better validation score; 0 never stops early."""
    batch_size: int | None = None
    """Stays per step, over all ranks. By default 64 to 256 depending on dataset size, or 16 for the paper's preset."""
    learning_rate: float = 0.001
    """Adam's learning rate in the paper's preset. The default preset's learning rates are multiples of it."""
    seed: int = 0
    """Random seed. It reproduces a run, given the same vectors, rank count and thread count."""
    threads: int | None = None
    """CPU threads per rank. By default the cores are divided among the ranks, up to 4 per rank."""
    cache_gb: float = 1.0
    """Memory for each rank's encoded events, in gigabytes. The rest is streamed from a temporary file in TMPDIR."""
    device: Device = "auto"
    """By default a GPU, if one is usable."""
    backend: BackendOption = "auto"
    """The kernel backend. By default Numba on a CPU, and on a GPU Triton if it matches the PyTorch reference."""
    tracking_uri: str | None = None
    """MLflow tracking URI. By default MLFLOW_TRACKING_URI, or else mlflow.db in the working directory."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "epochs", "batch_size", "threads")
        require_at_least(self, 0, "patience", "seed", "min_count", "cache_gb")
        require(self.learning_rate > 0, "--learning-rate must be above 0")
        if self.from_:
            for name in ("preset", "bins", "without"):
                is_set = getattr(self, name) != getattr(LearningConfig, name)
                require(not is_set, f"--{name} is determined by the --from model; remove --{name} or --from")
            require(self.embeddings != "retrofit", "--embeddings retrofit cannot be used with --from; remove one")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(LearningConfig):
    """Train a model, in one process or under horovodrun or torchrun, and register it in MLflow."""

    run: Path = DEFAULT_RUN
    """Output directory for the history, the checkpoint and the model."""
    resume: bool = False
    """Continue from the run's checkpoint, if it has one."""


AblationRow = Literal[
    "default",
    "no-code-status",
    "fasttext",
    "random",
    "retrofit",
    "count-over-100",
    "17-variables",
    "no-demographics",
    "no-time",
    "max-pooling",
    "single-task",
    "logistic",
    "boosting",
]


@dataclass(frozen=True, kw_only=True)
class AblateConfig(CorpusConfig, ExcludeConfig):
    """Reproduce the paper's results table, with the default model and baselines. Run it again to resume."""

    out: Path = Path("runs/ablation")
    """Output directory for the runs, results.md and results.json."""
    rows: tuple[AblationRow, ...] = ()
    """The table rows to compute; by default all."""
    tasks: tuple[str, ...] = ()
    """The tasks to learn and score; by default all that have samples in every split."""
    seeds: int = 3
    """Number of seeds per row."""
    epochs: int = 30
    """Maximum number of epochs."""
    tracking_uri: str | None = None
    """MLflow tracking URI. By default MLFLOW_TRACKING_URI, or else mlflow.db in the working directory."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "seeds", "epochs")


@dataclass(frozen=True, kw_only=True)
class CrossvalConfig(LearningConfig, ReadingConfig, ScoreScopeConfig):
    """Cross-validate the model and both baselines, refitting everything in each fold. Run it again to resume."""

    input: Location | None = None
    """A directory of raw tables, which is built once. By default the stays come from --dataset. Custom tasks always
    come from --dataset."""
    out: Path = Path("runs/crossval")
    """Output directory for the folds, the pooled predictions, metrics.json and results.md."""
    folds: int = 5
    """Number of folds. Each stay is scored in one fold, by models trained on the others."""
    by: Literal["patient", "site"] = "patient"
    """The grouping unit: all stays of a patient or site are in the same fold."""
    baselines: tuple[Literal["logistic", "boosting"], ...] = ("logistic", "boosting")
    """The baselines to fit in each fold."""
    against: tuple[str, ...] = ()
    """Scores to compare with: the mapping's, by name, or a table with stay_id, optionally hour, and a column each."""

    def __post_init__(self) -> None:
        LearningConfig.__post_init__(self)
        ReadingConfig.__post_init__(self)
        require_at_least(self, 2, "folds")
        for name in ("mapping", "lookback_hours", "event_time", "lab_delay_minutes", "accept"):
            is_set = getattr(self, name) != getattr(ReadingConfig, name)
            require(self.input or not is_set, f"--{name.replace('_', '-')} is for raw tables; pass them with --input")
