"""The schemas of a mapping's sections, each of which describes one input table."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from msgspec import field, structs

from efficare.adapters.mapping.config_node import ConfigNode, Duration, TomlTable
from efficare.adapters.mapping.fields import (
    ColumnRequest,
    Conditions,
    Field,
    FilteredTable,
    IdField,
    KeyField,
    NameField,
    TextField,
    TimeField,
    TimeOfDayField,
    ValueField,
    list_condition_requests,
)
from efficare.adapters.mapping.items import ItemRules, flatten_rules
from efficare.data.generic_schema import DEFAULT_SOURCE
from efficare.io.columns import ColumnType, normalize_column_name

JOIN_KEYS = ("stay_id", "visit_id", "patient_id")
LONG_TABLE_KEYS = ("name", "value", "unit", "item", "event_id")
SCORE_NAME_PATTERN = r"[A-Za-z][\w -]{0,39}"
RESERVED_SCORE_NAMES = ("stay_id", "hour", "time")


class Lookup(TomlTable, kw_only=True):
    """A many-to-one join with another table, whose columns are referenced as TABLE.column."""

    shorthand_key = "key"
    key: str
    """The key column in the lookup table."""
    by: str | None = None

    @property
    def by_column(self) -> str:
        return self.key if self.by is None else self.by

    def build_key_request(self, column: str) -> ColumnRequest:
        return ColumnRequest(column, ColumnType.KEY, self.node.location)


def split_lookup(column: str, tables: Iterable[str]) -> tuple[str | None, str]:
    """Split `items.label` into the lookup table `items` and column `label`. The table's directory may be omitted."""
    for table in tables:
        for prefix in (f"{table}.", f"{Path(table).name}."):
            if column.startswith(prefix):
                return table, column.removeprefix(prefix)
    return None, column


class Section(FilteredTable, kw_only=True):
    """An input table and the fields to read from it. Columns are requested in the order of the fields."""

    published: bool
    """Copied from the top level of the section's file."""
    table: str
    optional: bool
    optional_columns: tuple[str, ...] = ()
    lookup: dict[str, Lookup] = field(default_factory=dict)

    @classmethod
    def from_node(cls, node: ConfigNode, published: bool) -> Self:
        return node.with_defaults(table=node.path[-1], optional=published).convert_table(cls, published=published)

    def __post_init__(self) -> None:
        for index, (table, lookup) in enumerate(self.lookup.items()):
            later_table, _ = split_lookup(lookup.by_column, list(self.lookup)[index:])
            message = f"{table} is looked up by a column of {later_table}; list that first"
            self.node["lookup"].require(later_table is None, message)

    @cached_property
    def fields(self) -> dict[str, Field]:
        return {name: value for name, value in structs.asdict(self).items() if isinstance(value, Field)}

    @cached_property
    def text_fields(self) -> dict[str, TextField]:
        return {name: value for name, value in self.fields.items() if isinstance(value, TextField)}

    @property
    def join_key(self) -> str:
        """The name of the id field that joins the rows to stays."""
        return next(name for name in JOIN_KEYS if name in self.fields)

    def list_column_requests(self) -> list[ColumnRequest]:
        key_requests = [lookup.build_key_request(lookup.by_column) for lookup in self.lookup.values()]
        return self.list_field_requests(self.fields) + super().list_column_requests() + key_requests

    def list_field_requests(self, names: Iterable[str]) -> list[ColumnRequest]:
        fields = (self.fields[name] for name in names if name in self.fields)
        return [request for table_field in fields for request in table_field.list_column_requests()]

    def list_time_leaves(self) -> list[TimeField]:
        return [leaf for time in self.fields.values() if isinstance(time, TimeField) for leaf in time.iter_leaves()]


class StaySection(Section, kw_only=True):
    stay_id: IdField | None = None
    visit_id: IdField | None = None
    patient_id: IdField
    site: IdField | None = None
    admitted_at: TimeOfDayField | None = None
    discharged_at: TimeOfDayField | None = None
    died_at: TimeField | None = None
    born_at: TimeField | None = None
    hospital_discharged_at: TimeField | None = None
    age: ValueField | None = None
    died_in_hospital: TextField | None = None
    sex: TextField | None = None
    ethnicity: TextField | None = None
    join_within_minutes: Duration | None = None
    inputs: tuple[str, ...] | None = None
    items: ConfigNode | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        has_visits = self.visit_id and self.admitted_at
        self.node.require(self.stay_id or has_visits, "needs stay_id, or else visit_id and admitted_at")
        if self.join_within_minutes is not None:
            self.node.require(not self.stay_id, "has join_within_minutes, which generates stay ids; remove stay_id")
        if self.admitted_at:
            has_offset = any(leaf.offset_unit for leaf in self.admitted_at.iter_leaves())
            self.admitted_at.node.require(not has_offset, "must be a timestamp; leave it out if all times are offsets")

    def list_column_requests(self) -> list[ColumnRequest]:
        return super().list_column_requests() + (self.died_at.list_day_end_requests() if self.died_at else [])

    def build_input_section(self) -> EventSection:
        """Return an event section that reads `inputs` from the stays table as a wide table, timed at admission."""
        values = self.node.value
        shared_keys = (self.join_key, "items", *Section.__struct_fields__)
        events = {key: value for key, value in values.items() if key in shared_keys}
        events |= {"time": values.get("admitted_at", {"hours": 0}), "columns": values["inputs"]}
        return EventSection.from_node(replace(self.node, value=events), self.published)


class EventSection(Section, kw_only=True):
    stay_id: IdField | None = None
    visit_id: IdField | None = None
    patient_id: IdField | None = None
    time: TimeOfDayField
    available_at: TimeOfDayField | None = None
    name: NameField | None = None
    value: ValueField | None = None
    unit: TextField | None = None
    item: KeyField | None = None
    event_id: IdField | None = None
    source: TextField
    columns: tuple[str, ...] = ()
    """The value columns of a wide table, one per item."""
    items: ItemRules = field(default_factory=dict)
    missing: tuple[float, ...] = ()
    interval_hours: Duration = 0
    distinct: bool | None = None
    retracted: Conditions = field(default_factory=dict)
    skip: bool = False

    @classmethod
    def from_node(cls, node: ConfigNode, published: bool) -> Self:
        node = node.with_defaults(source=DEFAULT_SOURCE if published else "")
        # Few tables have a source column, so a plain string is a constant here rather than a column name.
        if isinstance(source := node.value["source"], str):
            node = replace(node, value=node.value | {"source": {"constant": source}})
        return super().from_node(node, published)

    def __post_init__(self) -> None:
        super().__post_init__()
        node = self.node
        if node.require_one_of(*JOIN_KEYS) != "stay_id":
            node.require(not self.has_offsets(), "has offsets from admission, so needs stay_id")
        if node.require_one_of("item" if self.item and not self.name else "name", "columns") == "columns":
            self.columns_node.require(self.columns, "is empty; name a column")
            for key in (*LONG_TABLE_KEYS, "retracted"):
                node.require(key not in node, f"has columns, so {key} does not apply; set units under items")
            column_names = [column.lower() for column in self.columns]
            for rule in flatten_rules(self.items):
                rule.node.require_member(rule.node.path[-1].lower(), column_names, "is not among the columns")
        node.require("retracted" not in node or self.event_id, "has retracted, so needs event_id")
        unique_columns = set(map(normalize_column_name, self.columns))
        node.require(len(unique_columns) == len(self.columns), "names a column twice; remove one")

    @property
    def columns_node(self) -> ConfigNode:
        """The key that lists `columns` in the file, which is `inputs` under [stays]."""
        return replace(self.node, path=(*self.node.path, "inputs" if self.node.key == "stays" else "columns"))

    @property
    def detects_dates(self) -> bool:
        """Whether the build detects date-only timestamps (midnights), which it does per item."""
        return not (self.published or self.interval_hours) and bool(self.time.list_day_end_requests())

    def has_offsets(self) -> bool:
        return any(time.offset_unit for time in self.list_time_leaves())

    def list_wide_requests(self) -> list[ColumnRequest]:
        return [ColumnRequest(column, ColumnType.VALUE, self.columns_node.location) for column in self.columns]

    def list_column_requests(self) -> list[ColumnRequest]:
        requests = super().list_column_requests() + self.list_wide_requests()
        requests += list_condition_requests(self.node, "retracted")
        return requests + (self.time.list_day_end_requests() if self.detects_dates else [])


class DiagnosisSection(Section, kw_only=True):
    stay_id: IdField | None = None
    visit_id: IdField | None = None
    code: TextField
    icd_version: IdField

    def __post_init__(self) -> None:
        super().__post_init__()
        self.node.require_one_of("stay_id", "visit_id")


class ScoreSection(Section, kw_only=True):
    stay_id: IdField
    value: ValueField
    task: str | None = None
    first_hour: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        name = self.node.path[-1]
        is_valid = re.fullmatch(SCORE_NAME_PATTERN, name) and normalize_column_name(name) not in RESERVED_SCORE_NAMES
        message = "a score name must be a letter followed by up to 39 letters, digits, - or _; rename it"
        self.node.require(is_valid, message)

    def get_scope(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in ("task", "first_hour") if key in self.node}
