"""Reads a mapping file, and runs the validation that involves several sections but not the tables."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import field

from efficare.adapters.mapping.config_node import ConfigNode, Duration, TomlTable
from efficare.adapters.mapping.items import ItemRule, ItemRules, flatten_rules
from efficare.adapters.mapping.sections import (
    LONG_TABLE_KEYS,
    DiagnosisSection,
    EventSection,
    ScoreSection,
    StaySection,
)
from efficare.io.columns import normalize_column_name
from efficare.utils.errors import InputError, require

BUILTIN_MAPPING_DIRECTORY = Path(__file__).parent / "shipped"
# The built-in mappings that describe a complete input format. Only these can be auto-detected and extended.
FORMATS = Literal["eicu", "clif"]
MAX_EVENT_TABLES = 200
OUTCOMES = ("discharged_at", "hospital_discharged_at", "died_at", "died_in_hospital")


class MappingFile(TomlTable, kw_only=True):
    """The top level of a mapping file. Sections are converted later, because their defaults depend on `published`."""

    extends: FORMATS | None = None
    published: bool = False
    name: str | None = None
    lookback_hours: Duration | None = None
    lookback_without_limit: tuple[str, ...] | None = None
    stays: ConfigNode | None = None
    events: dict[str, ConfigNode] = field(default_factory=dict)
    items: ItemRules = field(default_factory=dict)
    diagnoses: ConfigNode | None = None
    scores: dict[str, ConfigNode] = field(default_factory=dict)


@dataclass
class Mapping:
    """A mapping file, merged with the one that it extends."""

    events: dict[str, EventSection]
    scores: dict[str, ScoreSection]
    shared_rules: list[ItemRule]
    """The top-level item rules, which apply to the result of each section's rules."""
    name: str = "mapped tables"
    stays: StaySection | None = None
    diagnoses: DiagnosisSection | None = None
    lookback_hours: float = 0
    lookback_without_limit: tuple[str, ...] = ()


def read_builtin_mapping(name: str) -> Mapping:
    return read_mapping(BUILTIN_MAPPING_DIRECTORY / f"{name}.toml")


def read_mapping(path: Path) -> Mapping:
    try:
        root = ConfigNode(tomllib.loads(path.read_text("utf-8-sig")), str(path))
    except FileNotFoundError:
        raise InputError(f"--mapping {path} does not exist; `efficare inspect` writes a template") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from None
    file = root.convert_table(MappingFile)
    mapping = read_builtin_mapping(file.extends) if file.extends else Mapping({}, {}, [])
    if file.stays:
        mapping.stays = StaySection.from_node(file.stays, file.published)
        mapping.events.pop("stays", None)
        if mapping.stays.inputs is not None:
            mapping.events["stays"] = mapping.stays.build_input_section()
    for name, node in file.events.items():
        if "skip" in node and node["skip"].check_type(bool):
            node.require_member(name, mapping.events, "has skip, but no such event table is inherited")
            del mapping.events[name]
        else:
            mapping.events[name] = EventSection.from_node(node, file.published)
    root.require(len(mapping.events) <= MAX_EVENT_TABLES, f"has over {MAX_EVENT_TABLES} event tables; merge some")
    if file.diagnoses:
        mapping.diagnoses = DiagnosisSection.from_node(file.diagnoses, file.published)
    mapping.scores |= {name: ScoreSection.from_node(node, file.published) for name, node in file.scores.items()}
    mapping.shared_rules = flatten_rules(file.items)
    if file.name is not None:
        mapping.name = file.name
    if file.lookback_hours is not None:
        mapping.lookback_hours = file.lookback_hours
    if file.lookback_without_limit is not None:
        mapping.lookback_without_limit = tuple(map(str.lower, file.lookback_without_limit))
    return mapping


def check_mapping_consistency(mapping: Mapping, stays: StaySection) -> None:
    """Check the constraints between sections: join keys, timestamp fields, and no outcome used as an input."""
    sections = [stays, *mapping.events.values(), *filter(None, [mapping.diagnoses]), *mapping.scores.values()]
    for section in sections:
        key = section.join_key
        section.node.require(key in stays.fields, f"has {key}, and stays has none; add it there")
    if not stays.admitted_at:
        for time in (time for section in sections for time in section.list_time_leaves()):
            message = 'is a timestamp, so stays needs admitted_at; or write { minutes = "…" }'
            time.node.require(time.offset_unit, message)
    outcome_columns = {normalize_column_name(request.column) for request in stays.list_field_requests(OUTCOMES)}
    for events in mapping.events.values():
        if events.table.lower() == stays.table.lower():
            for column, _, location in events.list_wide_requests() + events.list_field_requests(LONG_TABLE_KEYS):
                message = f"{location}: {column} is an outcome, and so cannot be an input; remove it"
                require(normalize_column_name(column) not in outcome_columns, message)
