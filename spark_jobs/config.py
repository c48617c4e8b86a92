"""Configuration of the Spark commands. CLI flags and help derive from it, so this module has no heavy imports."""

import os
from dataclasses import dataclass

from efficare.inference.config import ScoringConfig
from efficare.utils.config import DEFAULT_RUN, Split, require_at_least
from efficare.utils.locations import Location


@dataclass(frozen=True, kw_only=True)
class ExplainConfig(ScoringConfig):
    """Attribute predictions to events, with Captum's integrated gradients on Spark."""

    out: Location = DEFAULT_RUN / "explanation"
    """The output directory for attributions.parquet, stays.parquet, index.html and pages/. If it already contains the
    explanation of a whole split, the output for --stays goes to OUT-stays."""
    split: Split = "test"
    """The split to explain."""
    stays: tuple[str, ...] = ()
    """Stay ids to explain instead, from any split."""
    task: str | None = None
    """The prediction to explain: a task, or NAME/CLASS for one of its classes. By default the model's first task."""
    phenotype: str | None = None
    """A phenotype to explain instead: its 1-based index, or a substring of its name."""
    hour: int | None = None
    """The hour to explain. By default the task's hour, such as 48, or else each stay's last. Shorter stays are
    skipped."""
    pages: int | None = None
    """The number of stays that get an HTML page, highest prediction first. By default 5, or all of --stays."""
    master: str | None = None
    """A Spark master URL. By default spark-submit's, or else all local cores. A small job runs without Spark."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "hour")
        require_at_least(self, 0, "pages")


def is_spark_submit() -> bool:
    """Return whether spark-submit started this process."""
    return "PYSPARK_GATEWAY_PORT" in os.environ
