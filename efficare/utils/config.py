"""Defaults, option types and validation shared by the command configs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from efficare.utils.errors import require


def convert_lists_to_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the lists of deserialized JSON back to the tuples that frozen dataclasses hold."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def format_toml_value(value: str | float) -> str:
    """Format a TOML literal, also safe inside a comment. JSON escaping is the same except for the DEL character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


DEFAULT_RAW_DIRECTORY = Path("data/raw")
DEFAULT_DATASET = Path("data/buckets")
DEFAULT_RUN = Path("runs/latest")

Split = Literal["train", "val", "test", "all"]
Device = Literal["auto", "cpu", "cuda"]
BackendOption = Literal["auto", "torch", "numba", "triton"]


@dataclass(frozen=True, kw_only=True)
class AllowConfig:
    allow: tuple[str, ...] = ()
    """Names of items that are flagged as leakage but are really available at their timestamp."""


@dataclass(frozen=True, kw_only=True)
class ExcludeConfig:
    exclude: tuple[str, ...] = ()
    """Names of items to exclude from the input of all models and baselines, for example because of leakage."""


def require_at_least(config: object, minimum: int, *field_names: str) -> None:
    for name in field_names:
        value = getattr(config, name)
        require(value is None or value >= minimum, f"--{name.replace('_', '-')} must be at least {minimum}")
