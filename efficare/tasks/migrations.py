"""Upgrades the raw JSON of an earlier task format."""

from typing import Any


def upgrade_task_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Wrap format 1's single strings in lists. Ignore the version, since earlier rebuilds raised it but kept them."""
    definition = metadata["origin"]["definition"] if metadata.get("origin") else {}
    for flag in ("event", "source", "unit"):
        if isinstance(definition.get(flag), str):
            definition[flag] = [definition[flag]]
    return metadata
