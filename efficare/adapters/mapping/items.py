"""Item rules, which map a table's items to the names, sources and units that a pretrained model expects."""

import math
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efficare.adapters.mapping.config_node import CellText, TomlTable
from efficare.adapters.mapping.fields import normalize_for_matching
from efficare.data.generic_schema import ITEM_COLUMNS, build_item_table
from efficare.io.text import normalize_units


class ItemRule(TomlTable, kw_only=True):
    """A rule for the item name, item key or wide-table column that is its key in the mapping file."""

    shorthand_key = "name"
    from_source: CellText | None = None
    """If set, the rule applies only to rows with this source."""
    from_unit: CellText | None = None
    """If set, the rule applies only to rows with this unit."""
    source: CellText | None = None
    item: CellText | None = None
    name: CellText | None = None
    unit: CellText | None = None
    role: Literal["weight", "height"] | None = None
    factor: float = 1
    shift: float = 0

    def __post_init__(self) -> None:
        is_finite = math.isfinite(self.factor + self.shift)
        self.node.require(self.factor and is_finite, "factor must not be 0, and both must be finite")
        is_identity = (self.factor, self.shift) == (1, 0)
        self.node.require(is_identity or self.unit is not None, "has factor or shift, so needs the new unit")

    @property
    def label(self) -> str:
        """The rule's key path and conditions, for error messages."""
        conditions = (f", {key} {getattr(self, key)}" for key in ("from_source", "from_unit") if key in self.node)
        return self.node.key + "".join(conditions)

    def to_row(self) -> dict[str, object]:
        row = {column: getattr(self, column) for column in ITEM_COLUMNS}
        if self.name is not None and self.item is None:
            row["item"] = ""  # renaming clears the item key, so that a model matches the item by name and unit
        return row | {"label": self.label, "factor": float(self.factor), "shift": float(self.shift)}


ItemRules = dict[str, tuple[ItemRule, ...]]


def flatten_rules(rules_by_item: ItemRules) -> list[ItemRule]:
    return [rule for rules in rules_by_item.values() for rule in rules]


def apply_item_rules(cells: list[pa.Array], *passes: list[ItemRule]) -> tuple[pa.Table, frozenset[str]]:
    """Return the table of items for the cells of ITEM_COLUMNS, and the labels of the rules that were applied.

    Each of `passes` applies its first matching rule to the output of the previous pass.
    """
    items = build_item_table(*cells)
    if not any(passes):
        return items, frozenset()
    input_unit = items["unit"]
    columns = dict(zip(ITEM_COLUMNS, cells, strict=True))
    factor, shift = np.ones(len(items)), np.zeros(len(items))
    labels: set[str] = set()
    for rules in filter(None, passes):
        rule_index = match_rules(columns["item"], items, rules)
        matched_rules = pa.Table.from_pylist([rule.to_row() for rule in rules]).take(rule_index)
        columns = {
            column: pc.coalesce(matched_rules[column].cast(pa.string()).combine_chunks(), columns[column])
            for column in columns
        }
        items = build_item_table(*columns.values())
        rule_factor = matched_rules["factor"].fill_null(1).to_numpy()
        factor, shift = factor * rule_factor, shift * rule_factor + matched_rules["shift"].fill_null(0).to_numpy()
        labels.update(matched_rules["label"].drop_null().to_pylist())
    items = items.append_column("factor", [factor]).append_column("shift", [shift])
    return items.append_column("input_unit", input_unit), frozenset(labels)


def match_rules(keys: pa.Array, items: pa.Table, rules: list[ItemRule]) -> pa.Array:
    """Return the index of the first rule that matches each item, or null."""
    rule_keys = pa.array([rule.node.path[-1] for rule in rules])
    rule_keys, keys, names = (
        normalize_for_matching(texts).to_numpy(zero_copy_only=False)
        for texts in (rule_keys, keys, items["name"].combine_chunks())
    )
    is_match = (keys[:, None] == rule_keys) | (names[:, None] == rule_keys)  # items × rules
    for column in ("unit", "source"):
        expected = pa.array([getattr(rule, f"from_{column}") for rule in rules], pa.string())
        actual = normalize_units(items[column]).to_numpy()
        is_equal = actual[:, None] == normalize_units(expected).to_numpy(zero_copy_only=False)
        is_match &= is_equal | np.asarray(expected.is_null())
    return pa.array(is_match.argmax(axis=1), mask=~is_match.any(axis=1))
