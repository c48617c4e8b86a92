"""Conversion of TOML values to typed msgspec Structs, with error messages that give the file and the key path.

msgspec checks each scalar. Tables and lists are traversed here, because its errors omit the keys of a `dict`.
"""

import difflib
import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache, reduce
from types import NoneType
from typing import Annotated, Any, ClassVar, NewType, Self, get_args, get_origin

import msgspec

from efficare.data.rules import MAX_LOOKBACK_HOURS
from efficare.utils.errors import InputError, require

CellText = NewType("CellText", str)
"""A string, number or boolean, formatted as it would appear in a cell."""
Duration = Annotated[float, msgspec.Meta(ge=0, le=MAX_LOOKBACK_HOURS)]
"""In hours or minutes, depending on the key."""
TYPE_DESCRIPTIONS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
    Duration: f"a number from 0 to {MAX_LOOKBACK_HOURS:,}",
}


def find_nearest_name(name: str, candidates: Iterable[str]) -> str:
    by_lower_case = {other.lower(): other for other in candidates}
    return by_lower_case[difflib.get_close_matches(name.lower(), by_lower_case, 1, cutoff=0)[0]]


class TomlTable(msgspec.Struct, dict=True, kw_only=True):
    """A TOML table whose valid keys are the fields. A `tuple` field also accepts a single element without a list."""

    shorthand_key: ClassVar[str | None] = None
    """If set, a string is accepted as a table with only this key."""
    node: ConfigNode


@cache
def get_fields(schema: type[TomlTable]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(schema)}


@dataclass(frozen=True)
class ConfigNode:
    """A TOML value with its file name and key path."""

    value: Any
    file: str
    path: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def location(self) -> str:
        return f"{self.file}, {self.key}" if self.path else self.file

    def __contains__(self, name: str) -> bool:
        return name in self.check_type(dict)

    def __getitem__(self, name: str) -> ConfigNode:
        return ConfigNode(self.value[name], self.file, (*self.path, name))

    def require(self, condition: object, message: str) -> None:
        require(condition, f"{self.location}: {message}")

    def require_member(self, name: str, candidates: Collection[str], message: str) -> None:
        if name not in candidates:
            hint = f"; the nearest is {find_nearest_name(name, candidates)}" if candidates else ""
            raise InputError(f"{self.location}: {message}{hint}")

    def require_one_of(self, *names: str) -> str:
        present_keys = [name for name in names if name in self]
        self.require(len(present_keys) == 1, f"needs exactly one of {', '.join(names[:-1])} and {names[-1]}")
        return present_keys[0]

    def with_defaults(self, **defaults: object) -> ConfigNode:
        return replace(self, value=defaults | self.check_type(dict))

    def check_type(self, expected: Any) -> Any:
        """Return the value unchanged, so that an integer stays one where a float is expected."""
        try:
            msgspec.convert(self.value, expected)
        except msgspec.ValidationError:
            options = [expected] if expected in TYPE_DESCRIPTIONS else get_args(expected)  # of a union or Literal
            description = " or ".join(TYPE_DESCRIPTIONS.get(option, option) for option in options)
            raise InputError(f"{self.location}: must be {description}") from None
        return self.value

    def convert(self, expected: Any, schema: type[TomlTable]) -> Any:
        """Convert the value to `expected`, the type of a field of `schema`. ConfigNode defers the conversion."""
        expected = schema if expected is Self else expected
        origin, arguments = get_origin(expected), get_args(expected)
        if NoneType in arguments:  # TOML has no null, so None is only a default
            return self.convert(reduce(operator.or_, arguments[:-1]), schema)
        if origin is dict:
            return {name: self[name].convert(arguments[1], schema) for name in self.check_type(dict)}
        if origin in (list, tuple):
            elements = [self.value] if origin is tuple and not isinstance(self.value, list) else self.check_type(list)
            return origin(replace(self, value=element).convert(arguments[0], schema) for element in elements)
        if expected is CellText:
            value = self.check_type(str | float | bool)
            return value if isinstance(value, str) else str(value).lower().removesuffix(".0")
        if isinstance(expected, type) and issubclass(expected, TomlTable):
            return self.convert_table(expected)
        return self if expected is ConfigNode else self.check_type(expected)

    def convert_table[T: TomlTable](self, schema: type[T], **context: Any) -> T:
        """Convert the value to `schema`. `context` has the values of the fields that are not TOML keys."""
        if schema.shorthand_key and isinstance(self.check_type(str | dict), str):
            return replace(self, value={schema.shorthand_key: self.value}).convert_table(schema)
        context["node"] = self
        keys = {name: field for name, field in get_fields(schema).items() if name not in context}
        for name in self.check_type(dict):
            self[name].require_member(name, keys, "is not a valid key")
        for name, field in keys.items():
            self.require(name in self.value or not field.required, f"has no {name}; add it")
        return schema(**context, **{name: self[name].convert(keys[name].type, schema) for name in self.value})
