"""Upgrades the JSON and tables of an earlier dataset format. The values describe stored data, and must not change."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from efficare.data.rules import EventRules

MANIFEST_DEFAULTS = {
    "delayed_labs": {"events": 1, "inferred_items": []},  # not recorded, so assume that a lab was delayed
    "accepted_checks": {},
    "scores": {"apache-iva": {"task": "in-hospital-mortality", "first_hour": 34}},  # the only score in format 2
    "corrected_events": 0,
    "format_sources": [],
}
SETTINGS_DEFAULTS: dict[str, Any] = {"date_order": None, "timezone": None, "missing_codes": [], "true_values": []}
RULE_DEFAULTS = {"normalizes_text": False, "strict_lab_times": False}
ROW_COUNT_DEFAULTS = {"split_into_two_numbers": 0, "with_a_placeholder_for_a_store_time": 0}


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["format_version"] == 1:  # its times are local, and its bin edges are single patients' values
        manifest |= {"converts_to_utc": False, "has_private_bins": False, "supports_resplit": False}
    upgraded = {
        "input": {"skipped": []} | manifest["input"],
        "settings": SETTINGS_DEFAULTS | manifest["settings"],
        "rules": upgrade_rules(manifest.get("rules"), manifest["settings"]),
        "ledger": {name: ROW_COUNT_DEFAULTS | counts for name, counts in manifest["ledger"].items()},
        "splits": {name: {"died": None} | summary for name, summary in manifest["splits"].items()},
    }
    return MANIFEST_DEFAULTS | manifest | upgraded


def upgrade_rules(rules: dict[str, Any] | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade the event rules. `settings` has the build's `event_time`, and may have `timezone`."""
    if rules is None:  # format 1
        rules = {"event_time": settings["event_time"], "lab_delay_minutes": 0, "limits_and_pairs": False}
    defaults: dict[str, Any] = RULE_DEFAULTS | {"timezone": settings.get("timezone")}
    return vars(EventRules(**defaults | rules))  # unlike msgspec, the constructor rejects an unknown key


def upgrade_stays(stays: pa.Table) -> pa.Table:
    """Add the `site` column, which format 1 lacks."""
    return stays if "site" in stays.column_names else stays.append_column("site", pa.nulls(len(stays), pa.string()))


def upgrade_vocabulary(tokens: pa.Table) -> pa.Table:
    """Add the `key` column, which format 1 lacks."""
    return tokens if "key" in tokens.column_names else tokens.add_column(1, "key", pa.nulls(len(tokens), pa.string()))
