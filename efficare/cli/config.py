"""Configs of the commands that chain pipeline stages."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DemoConfig:
    """Run the full pipeline offline at small scale, on synthetic patients or on --input."""

    input: Path | None = None
    """Directory of input tables to use instead of synthetic data."""
    splits: Path | None = None
    """Split strategy or table, as for `efficare build`."""
    out: Path = Path("runs/demo")
    """Output directory for all stages."""
    patients: int = 1500
    """Number of synthetic patients."""
    epochs: int = 10
    """Maximum number of training epochs."""
