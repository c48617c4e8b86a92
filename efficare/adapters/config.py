"""Configuration of `build` and `inspect`. The CLI derives flags from it, so this module avoids slow imports."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from efficare.data.config import Check
from efficare.data.rules import LAB_DELAY_MINUTES, MAX_LOOKBACK_HOURS
from efficare.io.dialect import Dialect
from efficare.utils.config import DEFAULT_DATASET, DEFAULT_RAW_DIRECTORY, require_at_least
from efficare.utils.errors import require
from efficare.utils.locations import Location

BY_SITE = "by-site"
BY_TIME = "by-time"


@dataclass(frozen=True, kw_only=True)
class MedsConfig:
    meds_admission: str = "ICU_ADMISSION"
    """Code prefix of an ICU admission, which starts a stay."""
    meds_discharge: str = "ICU_DISCHARGE"
    """Code prefix of an ICU discharge, which ends a stay."""
    meds_hospital_discharge: str = "HOSPITAL_DISCHARGE"
    """Code prefix of a hospital discharge. A later death is not an in-hospital death."""
    meds_inputs: tuple[str, ...] = ("LAB//", "ICU_CHART//", "SUBJECT_FLUID_OUTPUT//")
    """Code prefixes to use as inputs. Death, discharge and billing codes are always excluded."""


@dataclass(frozen=True, kw_only=True)
class ReadingConfig:
    """Options for converting raw tables to events."""

    mapping: Path | None = None
    """TOML file that maps custom tables to stays and events. `efficare inspect` writes a template."""
    lookback_hours: float | None = None
    """Include events up to this many hours before admission, at hour 0. Default: the mapping's value, or 0."""
    event_time: Literal["available", "chart"] = "available"
    """When an event becomes a model input: at the later of its chart and store times, or at its chart time."""
    lab_delay_minutes: int = LAB_DELAY_MINUTES
    """Delay from blood draw to availability for labs without a store time. Ignored with --event-time chart."""
    accept: tuple[Check, ...] = ()
    """Validation checks that may fail without stopping the build. Failures are recorded in the manifest."""
    master: str | None = None
    """Spark master URL. Default: the master set by spark-submit, or all local cores."""
    dialect: Dialect = field(default_factory=Dialect)
    """Parsing options for files whose format is ambiguous."""
    meds: MedsConfig = field(default_factory=MedsConfig)
    """Options for MEDS input. The defaults match the public MIMIC-IV conversion."""

    def __post_init__(self) -> None:
        require_at_least(self, 0, "lab_delay_minutes", "lookback_hours")
        delay, lookback = self.lab_delay_minutes, self.lookback_hours or 0
        require(delay <= 7 * 24 * 60, f"--lab-delay-minutes {delay} is over the limit of a week")
        require(lookback <= MAX_LOOKBACK_HOURS, f"--lookback-hours {lookback} is over the limit of 100 years")


@dataclass(frozen=True, kw_only=True)
class BuildConfig(ReadingConfig):
    """Clean raw ICU tables and bucket their events by hour, with Spark."""

    input: Location = DEFAULT_RAW_DIRECTORY
    """Directory of raw tables. The format is detected automatically unless --mapping is given."""
    dataset: Location = DEFAULT_DATASET
    """Output directory for the dataset."""
    splits: Path | None = None
    """`by-site` holds out entire hospitals, and `by-time` the latest admissions. Also accepts a table with patient_id
    and split, or a directory with the benchmark's testset.csv and valset.csv. Default: 70/15/15 by patient."""
    test_sites: tuple[str, ...] = ()
    """Sites of the test split, for --splits by-site. Default: chosen at random with --seed."""
    seed: int = 0
    """Random seed for the split."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 0, "seed")
        require(not self.test_sites or str(self.splits) == BY_SITE, f"--test-sites needs --splits {BY_SITE}")


@dataclass(frozen=True, kw_only=True)
class InspectConfig:
    """List a directory's tables and columns, without cell values, and write a mapping template."""

    input: Positional[Location] = DEFAULT_RAW_DIRECTORY
    """Directory of raw tables."""
    out: Path = Path("mapping.toml")
    """Output path for the mapping. An existing file is not overwritten."""
    encoding: str = "utf-8"
    """Text encoding of CSV files, such as cp1252 or utf-16."""
