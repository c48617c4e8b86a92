"""Upgrades the raw JSON of an earlier bundle format, and the model version descriptions of earlier releases."""

import re
from typing import Any

from efficare.artifacts.calibration import Calibration
from efficare.data.migrations import upgrade_rules
from efficare.tasks.builtin import DECOMPENSATION, FOLLOW_UP, LENGTH_OF_STAY, MORTALITY, PHENOTYPING

# Format 1 stored no hyperparameters, and its models had these heads regardless of their tasks. Do not change these.
FORMAT_1_HEADS = [task.to_dict() for task in (DECOMPENSATION, LENGTH_OF_STAY, MORTALITY, PHENOTYPING)]
FORMAT_1: dict[str, dict[str, Any]] = {
    "default": {
        "heads": [*FORMAT_1_HEADS, FOLLOW_UP.to_dict()],
        "half_lives": [3, 12, 48, None],
        "pooled": 32,
        "hidden": 128,
        "members": 1,
        "slot_features": [
            *("latest", "mean", "fading mean", "latest²", "mean²", "fading mean²"),
            *("count", "recency", "seen"),
        ],
        "standardises_features": False,
        "slot_channels": 12,
        "memory_half_life": 12,
        "extreme_rank": 0.003,
        "extreme_score": 2.75,
        "hour_pieces": 0,
        "pooled_scale": 0.3,
        "demographics_scale": 4,
        "typical_hours_left": 48,
        "pooled_dropout": 0.2,
        "slot_dropout": 0.2,
        "hidden_dropout": 0.3,
    },
    "paper": {"heads": FORMAT_1_HEADS, "channels": 50, "demographics_widths": [40, 20], "dropout": 0.3},
}
# Patterns of the earlier wording of a generated version description, and their current wording.
DESCRIPTION_REPLACEMENTS = {
    r"(Epoch .*) was kept\.$": r"\1 was selected.",
    r"^Its risks were refitted on": "Recalibrated on",
    r"^\*\*Test scores, with 95% intervals": "**Test performance (95% CI)",
    r"^\*\*Test scores:": "**Test performance:",
    r"^\*\*Validation scores of that epoch": "**Validation performance at that epoch",
}


def upgrade_architecture(architecture: dict[str, Any]) -> dict[str, Any]:
    """Give missing hyperparameters their format 1 values."""
    return FORMAT_1.get(architecture["preset"], {}) | architecture


def upgrade_bundle_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Add missing keys regardless of the version, since an earlier release omitted them from recalibrated bundles."""
    calibration, training = metadata["calibration"], metadata["training"]
    if isinstance(calibration["alert_thresholds"], list):  # format 1 had alerts for one task
        calibration["alert_thresholds"] = {DECOMPENSATION.name: calibration["alert_thresholds"]}
    if "parent" in training:
        training["parent"].setdefault("datasets", [])
    return metadata | {
        "settings": {"exclude": [], "without": []} | metadata["settings"],
        "training": {"uncalibrated": {}, "validation": {}, "findings": []} | training,
        "rules": upgrade_rules(metadata.get("rules"), metadata["data"]),
        "architecture": upgrade_architecture(metadata["architecture"]),
        "calibration": vars(Calibration(**calibration)),  # unlike msgspec, the constructor rejects an unknown key
    }


def upgrade_description(description: str) -> str:
    for pattern, replacement in DESCRIPTION_REPLACEMENTS.items():
        description = re.sub(pattern, replacement, description, flags=re.MULTILINE)
    return description
