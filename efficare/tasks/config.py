"""Configuration of the task commands. CLI flags and help derive from it, so this module has no heavy imports."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tyro.conf import DisallowNone, Positional

from efficare.io.dialect import Dialect
from efficare.utils.config import DEFAULT_DATASET, require_at_least
from efficare.utils.errors import require
from efficare.utils.locations import Location

KindName = Literal["binary", "multiclass", "regression", "multilabel"]
# The required and the optional flags of each method of defining a task.
FLAGS_BY_METHOD = {
    "labels": ((), ("kind",)),
    "onsets": (("horizon",), ()),
    "event": (("horizon",), ("above", "below", "equals", "source", "unit")),
    "outcome": (("hour",), ()),
}


@dataclass(frozen=True, kw_only=True)
class TaskDefinition:
    labels: Path | None = None
    """A table with stay_id, label, and time or hour; or MEDS labels."""
    kind: KindName | None = None
    """The task type. By default it is inferred from the labels."""
    onsets: Path | None = None
    """A table with stay_id, and time or hour. A stay without a row has no onset."""
    event: DisallowNone[tuple[str, ...] | None] = None
    """Item names or keys in the dataset. The onset is their first value that meets the condition, if one is given."""
    above: float | None = None
    """Match --event values greater than this threshold."""
    below: float | None = None
    """Match --event values less than this threshold."""
    equals: DisallowNone[str | None] = None  # "None" occurs as a charted value, so it must parse as a string
    """Match --event values equal to this text or number."""
    source: DisallowNone[tuple[str, ...] | None] = None
    """The sources to read, if the --event item occurs in several."""
    unit: DisallowNone[tuple[str, ...] | None] = None
    """The units to read, if the --event item is charted in several. "" matches values without a unit."""
    horizon: int | None = None
    """The prediction horizon in hours. A sample is positive if the onset occurs within it."""
    outcome: Literal["death"] | None = None
    """In-hospital mortality, predicted at --hour."""
    hour: int | None = None
    """The prediction time for --outcome, in hours since admission."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "horizon", "hour")
        for name in ("event", "source", "unit"):
            require(getattr(self, name) != (), f"--{name} needs at least one value")
        given_flags = [name for name, value in vars(self).items() if value is not None]
        if not given_flags:
            return
        require(self.method, "pass one of --labels, --onsets, --event and --outcome")
        required_flags, optional_flags = FLAGS_BY_METHOD[self.method]
        allowed_flags = (self.method, *required_flags, *optional_flags)
        for name in given_flags:
            require(name in allowed_flags, f"--{name} cannot be used with --{self.method}; remove one")
        for name in required_flags:
            require(name in given_flags, f"--{self.method} needs --{name}")
        condition_flags = {"above", "below", "equals"}.intersection(given_flags)
        require(len(condition_flags) < 2, "pass only one of --above, --below and --equals")

    @property
    def method(self) -> str:
        """The flag that defines the task, or the empty string if none does."""
        return next((name for name in FLAGS_BY_METHOD if getattr(self, name) is not None), "")

    @property
    def file(self) -> Path | None:
        return self.labels or self.onsets


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """Define a custom task on a dataset, or list the dataset's tasks."""

    name: Positional[str | None] = None
    """The task's name, which is also its column in predictions."""
    dataset: Location = DEFAULT_DATASET
    """The built dataset."""
    definition: TaskDefinition = field(default_factory=TaskDefinition)
    """The source of the labels."""
    dialect: Dialect = field(default_factory=Dialect)
    """Parsing options for an ambiguous file. The time zone and date order default to those of the dataset build."""
    replace: bool = False
    """Replace the existing custom task with this name."""
    remove: bool = False
    """Remove the custom task with this name."""

    def __post_init__(self) -> None:
        require(self.name or not (self.definition.method or self.remove), "NAME is required: efficare task NAME ...")
        require(not (self.remove and self.definition.method), "--remove takes only the task's name")


@dataclass(frozen=True, kw_only=True)
class LabelConfig:
    """Write the benchmark's listfiles: every sample of each task, with its label."""

    dataset: Location = DEFAULT_DATASET
    """The built dataset."""
    out: Path = Path("data/labels")
    """The output directory for the listfiles."""
