"""Conversion between stored JSON and its typed schemas.

The stored key of a field is its name. To rename a field, preserve the key with `msgspec.field(name="stored_key")`.
"""

from pathlib import Path
from typing import Any

import msgspec

from efficare.utils.errors import require

# The exceptions that a migration or `msgspec.convert` raises for JSON of the wrong structure.
SCHEMA_ERRORS = (msgspec.ValidationError, AttributeError, LookupError, TypeError, ValueError)


class Schema(msgspec.Struct, omit_defaults=True):
    """A stored JSON object. A field that has its default value is not written."""


def serialize(value: object) -> dict[str, Any]:
    """Convert a schema instance to JSON values under the stored keys. NumPy scalars become Python scalars."""
    return msgspec.to_builtins(value, enc_hook=lambda scalar: scalar.item())


def require_supported_version(path: Path, version: int, latest_version: int) -> None:
    message = f"{path} has format version {version}, and this release reads {latest_version}; upgrade EffiCare"
    require(version <= latest_version, message)
