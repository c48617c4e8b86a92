"""Configs of the evaluation commands. CLI flags and help derive from them, so this module avoids heavy imports."""

from dataclasses import dataclass, field
from pathlib import Path

from efficare.inference.config import DeviceConfig
from efficare.io.dialect import Dialect
from efficare.utils.config import DEFAULT_RUN, AllowConfig, ExcludeConfig, Split, require_at_least
from efficare.utils.errors import require
from efficare.utils.locations import Location


@dataclass(frozen=True, kw_only=True)
class HeldOutConfig(DeviceConfig):
    trained_on: Location | None = None
    """The model's training dataset, to detect patient overlap. Needed only for a model outside its run directory."""
    unrelated_ids: bool = False
    """Treat the dataset's patient ids as unrelated to the training data's, so that equal ids are different people."""


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(HeldOutConfig):
    split: Split = "test"
    """The split to evaluate on."""
    snooze_hours: int = 6
    """The number of hours for which further alerts for a stay are suppressed after an alert."""

    def __post_init__(self) -> None:
        require_at_least(self, 0, "snooze_hours")


@dataclass(frozen=True, kw_only=True)
class ScoreScopeConfig:
    score_task: str | None = None
    """The task that the --against scores predict. The default for a score without times is in-hospital mortality."""
    score_hour: int | None = None
    """The first hour at which the --against scores are available. The default for a score without times is 24."""


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(EvaluationConfig, ScoreScopeConfig):
    """Evaluate a model with the benchmark's metrics."""

    out: Path = DEFAULT_RUN / "evaluation"
    """The output directory for metrics.json and predictions/."""
    against: tuple[str, ...] = ()
    """Comparators for paired differences: another model, `logistic`, `boosting`, a score from the dataset's mapping, or
    a table with stay_id, optionally hour, and one column per score."""
    dialect: Dialect = field(default_factory=Dialect)
    """Parsing options for a table of scores whose format is ambiguous."""


@dataclass(frozen=True, kw_only=True)
class AuditConfig(HeldOutConfig, ExcludeConfig, AllowConfig):
    """Check the data for leakage, and check that a model's prediction for an hour does not depend on later data."""

    split: Split = "all"
    """The split on which the model is checked for look-ahead. Leakage detection uses the training split."""
    stays: int = 1000
    """The maximum number of stays to check for look-ahead."""
    out: Path | None = None
    """A JSON file for the result."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "stays")


@dataclass(frozen=True, kw_only=True)
class CalibrateConfig(HeldOutConfig):
    """Recalibrate a model's risks and alert thresholds on local data, and register it as a new version."""

    out: Path = Path("runs/calibrated/model")
    """The output directory for the new bundle."""
    split: Split = "val"
    """The split to calibrate on. It should not contain the stays that you will evaluate on."""


@dataclass(frozen=True, kw_only=True)
class ReportConfig(EvaluationConfig, AllowConfig):
    """Write one HTML file with a model's performance, audit and diagnostics. It contains no patient-level data."""

    out: Path = DEFAULT_RUN / "report.html"
    """The file to write."""
    baselines: tuple[str, ...] | None = None
    """The tasks to fit logistic regression and boosting to (default: the model's first). Hourly tasks are slowest."""
    threshold: float | None = None
    """The risk above which a patient is flagged, such as 0.2. The default is twice each outcome's training rate."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.threshold is None or 0 < self.threshold < 1, "--threshold is a risk between 0 and 1, such as 0.2")
