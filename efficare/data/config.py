"""Configuration of `efficare download` and `efficare synth`, and the names of the build's validation checks.

CLI flags and help are generated from this module, so it avoids slow imports.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from efficare.utils.config import DEFAULT_RAW_DIRECTORY, require_at_least

Check = Literal[
    "id-formats",
    "rounded-ids",
    "empty-cells",
    "age-units",
    "birth-years",
    "sex-values",
    "late-deaths",
    "overlapping-stays",
    "twelve-hour-clock",
    "mixed-scales",
    "unmatched-rules",
    "unread-rows",
]


@dataclass(frozen=True, kw_only=True)
class DownloadConfig:
    """Download an open dataset, or the benchmark's split files."""

    name: Positional[
        Literal["mimic-iii-demo", "mimic-iv-demo", "eicu-demo", "physionet-2012", "physionet-2019", "benchmark-splits"]
    ]
    """The dataset to download."""
    out: Path | None = None
    """The output directory; data/NAME by default."""
    mirror: str | None = None
    """The URL of a directory with the same files, to use instead of the publisher's."""


@dataclass(frozen=True, kw_only=True)
class SynthConfig:
    """Write synthetic ICU data in MIMIC-III's format."""

    out: Path = DEFAULT_RAW_DIRECTORY
    """The output directory."""
    patients: int = 1000
    """The number of patients; MIMIC-III has 46,520."""
    seed: int = 0
    """The random seed. The same seed gives identical files."""
    gzip: bool = True
    """Write .csv.gz, as PhysioNet does."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "patients")
        require_at_least(self, 0, "seed")
