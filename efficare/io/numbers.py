"""Locale-aware parsing of numbers and booleans."""

from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from efficare.io import text
from efficare.io.text import match_full_pattern, raise_for_invalid_cells, replace_dictionary

NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?"
DIGIT_GROUP_SEPARATORS = "[ '\u2019\u00a0\u202f\u2009]"
LOCALIZED_NUMBER = rf"[+\-−]?(\d{{1,3}}({DIGIT_GROUP_SEPARATORS}\d{{3}})+)?[\d.,]*([eE][+-]?\d{{1,2}})?"
# By the name of a decimal mark, its character and that of the thousands separator.
SEPARATORS = {"point": (".", ","), "comma": (",", ".")}
TRUE_STRINGS = pa.array(["1", "true", "t", "yes", "y", "x", "ja", "wahr", "oui", "vrai"])
FALSE_STRINGS = pa.array(["0", "false", "f", "no", "n", "nein", "falsch", "non", "faux"])


class NumberFormat(NamedTuple):
    """Inputs to decimal mark resolution. Blocks carry them as schema metadata, for numbers that are parsed later."""

    decimal: Any = "point"
    """The value of --decimal."""
    detected_marks: frozenset[str] = frozenset()
    delimiter: str = ","

    def to_metadata(self) -> dict[str, str]:
        return {"decimal": self.decimal or "", "marks": " ".join(self.detected_marks), "delimiter": self.delimiter}

    @classmethod
    def from_block(cls, block: pa.RecordBatch) -> NumberFormat:
        metadata = {key.decode(): value.decode() for key, value in block.schema.metadata.items()}
        return cls(metadata["decimal"] or None, frozenset(metadata["marks"].split()), metadata["delimiter"])


class ValueParts(NamedTuple):
    """Components of a value, which may be censored (`<0.3`) or a pair (`120/80`). Absent components are empty."""

    limit: pa.Array
    first: pa.Array
    second: pa.Array


def split_values(unique_strings: pa.Array) -> ValueParts:
    """Split values by syntax only. The components are not necessarily numeric."""
    trimmed = pc.utf8_trim_whitespace(unique_strings).fill_null("")
    empty = pa.repeat("", len(trimmed))
    if not pc.any(pc.match_substring_regex(trimmed, "[<>≤≥/]")).as_py():
        return ValueParts(empty, trimmed, empty)
    parts = pc.extract_regex(trimmed, r"^(?P<limit>[<>]=?|[≤≥])? *(?P<first>[^/]*?)(?: */ *(?P<second>[^/]+))?$")
    limit, first, second = (pc.struct_field(parts, name) for name in ValueParts._fields)
    return ValueParts(limit.fill_null(""), pc.coalesce(first, trimmed), second.fill_null(""))


def build_ambiguous_pattern(mark: str) -> str:
    """Return a regex for numbers such as 1,234, in which `mark` may be the decimal or the thousands separator."""
    return rf"[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}"


def match_unambiguous_decimals(unique_strings: pa.Array, mark_name: str) -> pa.Array:
    """Return a mask of the numbers that are valid only if the decimal mark is `mark_name`."""
    mark, grouping = SEPARATORS[mark_name]
    grouped = rf"[1-9]\d{{0,2}}([{grouping}]\d{{3}})"
    pattern = rf"[+-]?((\d*|{grouped}+)[{mark}]\d+([eE][+-]?\d{{1,2}})?|{grouped}{{2,}})"
    is_ambiguous = match_full_pattern(unique_strings, build_ambiguous_pattern(mark))
    return pc.and_not(match_full_pattern(unique_strings, pattern), is_ambiguous)


def detect_decimal_marks(cells: pa.Array) -> frozenset[str]:
    """Return the decimal marks that `cells` use unambiguously."""
    unique_strings = pa.concat_arrays(split_values(text.to_verbatim_strings(cells).dictionary)[1:])
    return frozenset(mark for mark in SEPARATORS if match_unambiguous_decimals(unique_strings, mark).true_count)


def normalize_values(cells: pa.Array, number_format: NumberFormat) -> pa.DictionaryArray:
    """Normalize the numbers among charted values to use a decimal point, and leave text unchanged."""
    cells = text.to_verbatim_strings(cells)
    parts = split_values(cells.dictionary)
    first, second = (normalize_numbers(cells, part, number_format) for part in parts[1:])
    if first is parts.first and second is parts.second:
        return cells
    is_pair = pc.not_equal(parts.second, "")
    is_second_valid = pc.or_(pc.invert(is_pair), match_full_pattern(second, NUMBER))
    is_numeric = pc.and_(match_full_pattern(first, NUMBER), is_second_valid)
    normalized = pc.binary_join_element_wise(parts.limit, first, pc.if_else(is_pair, "/", ""), second, "")
    return replace_dictionary(cells, pc.if_else(is_numeric, normalized, cells.dictionary))


def normalize_numbers(cells: pa.DictionaryArray, unique_strings: pa.Array, number_format: NumberFormat) -> pa.Array:
    """Normalize the numbers in `unique_strings`, which is aligned with the dictionary of `cells`."""
    decimal, detected_marks, delimiter = number_format
    is_localized = pc.and_(match_full_pattern(unique_strings, LOCALIZED_NUMBER), pc.not_equal(unique_strings, ""))
    if decimal == "point" or (decimal is None and delimiter != ";" and "comma" not in detected_marks):
        is_localized = pc.and_not(is_localized, match_full_pattern(unique_strings, r"[+-]?[\d.]*([eE][+-]?\d+)?"))
    if not pc.any(is_localized).as_py():
        return unique_strings

    stripped = pc.replace_substring(pc.replace_substring_regex(unique_strings, DIGIT_GROUP_SEPARATORS, ""), "−", "-")
    stripped = pc.if_else(is_localized, stripped, "")
    with_comma = match_unambiguous_decimals(stripped, "comma")
    with_point = match_unambiguous_decimals(stripped, "point")
    ambiguous_comma = match_full_pattern(stripped, build_ambiguous_pattern(","))
    ambiguous_point = match_full_pattern(stripped, build_ambiguous_pattern("."))
    if decimal == "point":
        comma_numbers = pa.repeat(False, len(stripped))
    elif decimal == "comma":
        comma_numbers = pc.or_(pc.or_(with_comma, ambiguous_comma), ambiguous_point)
    else:
        marks = detected_marks | detect_decimal_marks(cells)
        hint = "pass --decimal point or --decimal comma"
        if len(marks) != 1:
            raise_for_invalid_cells(cells, ambiguous_comma, f"has a comma that may mark decimals or thousands; {hint}")
        if "comma" in marks or (delimiter == ";" and not marks):
            raise_for_invalid_cells(cells, ambiguous_point, f"has a point that may mark decimals or thousands; {hint}")
        if len(marks) == 2 and delimiter == ",":
            message = f"has a decimal comma, and other rows have decimal points; {hint}"
            raise_for_invalid_cells(cells, with_comma, message)
        comma_numbers = pc.or_(with_comma, ambiguous_comma) if "comma" in marks else with_comma
    point_numbers = pc.or_(pc.or_(with_point, ambiguous_comma), match_full_pattern(stripped, NUMBER))
    from_comma = pc.replace_substring(pc.replace_substring(stripped, ".", ""), ",", ".")
    from_point = pc.if_else(point_numbers, pc.replace_substring(stripped, ",", ""), unique_strings)
    return pc.if_else(comma_numbers, from_comma, from_point)


def parse_numbers(values: pa.DictionaryArray) -> pa.Array:
    unique_strings = text.clean_typed_strings(values.dictionary)
    is_invalid = pc.and_not(pc.is_valid(unique_strings), match_full_pattern(unique_strings, NUMBER))
    raise_for_invalid_cells(values, is_invalid, "is not a number; correct it")
    return unique_strings.cast(pa.float64()).take(values.indices)


def parse_ages(values: pa.DictionaryArray) -> pa.Array:
    """Parse ages, including the top-coded ages of de-identified data: `> 89`, `>= 90` and `90+` are all 90."""
    unique_strings = pc.utf8_rtrim(values.dictionary, "+ ")
    limit, years, second = split_values(unique_strings)
    is_lower_limit = pc.and_(pc.is_in(limit, pa.array([">", ">=", "≥"])), pc.equal(second, ""))
    ages = parse_numbers(replace_dictionary(values, pc.if_else(is_lower_limit, years, unique_strings)))
    return pc.add(ages, pc.equal(limit, ">").cast(pa.float64()).take(values.indices))


def parse_integers(cells: pa.Array) -> pa.Array:
    if pa.types.is_integer(cells.type):
        return cells.cast(pa.int64())
    cells = text.parse_ids(cells)
    unique_strings = text.clean_typed_strings(pc.replace_substring_regex(cells.dictionary, r"[.,]0+$", ""))
    is_invalid = pc.and_not(pc.is_valid(unique_strings), match_full_pattern(unique_strings, r"-?\d{1,18}"))
    raise_for_invalid_cells(cells, is_invalid, "is not an integer; correct it")
    return unique_strings.cast(pa.int64()).take(cells.indices)


def parse_booleans(cells: pa.Array) -> pa.Array:
    cells = text.parse_ids(cells)
    unique_strings = pc.utf8_lower(text.clean_typed_strings(cells.dictionary))
    is_true = pc.is_in(unique_strings, TRUE_STRINGS)
    is_present = pc.is_valid(unique_strings)
    is_invalid = pc.and_not(is_present, pc.or_(is_true, pc.is_in(unique_strings, FALSE_STRINGS)))
    raise_for_invalid_cells(cells, is_invalid, "is not a boolean; write 1 or 0, or leave it empty if unknown")
    return pc.if_else(is_present, is_true, None).take(cells.indices)
