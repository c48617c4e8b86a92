"""Parsing of a charted row: its ids, its numeric or text value, and its hour bucket.

Ids are 64-bit hashes of names, so workers need no coordination, and a model trained on one dataset can match the
items of another. Ids are stored, so the hash function must never change.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efficare.io.dialect import CellError
from efficare.io.numbers import DIGIT_GROUP_SEPARATORS, NUMBER, NumberFormat, normalize_values, split_values
from efficare.io.text import match_full_pattern, normalize_text, normalize_units, replace_null_markers
from efficare.utils.errors import InputError
from efficare.utils.jit import jit

EPSILON_HOURS = 1e-6
HOUR_MICROSECONDS = 3_600_000_000
MAX_STAY_HOURS = 20_000
NEVER = np.iinfo(np.int32).max
NO_TEXT = 0
AGE_CAP_YEARS = 90
# Part of every normalized string that is hashed, so that its id never equals that of an exact string in format 1 or 2.
NORMALIZED_SEPARATOR = "\x1e"
ITEM_SCHEMA = pa.schema(
    {**dict.fromkeys(("source", "key", "name", "unit", "role"), pa.string()), "role_factor": pa.float64()}
)
LIMIT = r"[<>]=?|[≤≥]|(?:less|greater|more|lower|higher) +than(?: +or +equal +to)?|below|above|under|over|[lg]te?"
NUMERAL = rf"[+\-−]?(?:\d{{1,3}}(?:{DIGIT_GROUP_SEPARATORS}\d{{3}})+(?:[.,]\d+)?|[\d.,]*\d)"
EMBEDDED_NUMBER = rf"(?i)^(?P<limit>{LIMIT})?\s*(?P<number>{NUMERAL}(?: */ *{NUMERAL})?)(?P<unit>.*)$"


@jit()
def splitmix64(state: np.uint64) -> np.uint64:
    """Apply the SplitMix64 finalizer, in which every input bit affects every output bit."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@jit()
def _hash_strings(offsets: np.ndarray, characters: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for string in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for character in characters[offsets[string] : offsets[string + 1]]:
            state = (state ^ np.uint64(character)) * np.uint64(0x100000001B3)
        hashes[string] = splitmix64(state)
    return hashes.view(np.int64)


def hash_strings(strings: pa.Array) -> np.ndarray:
    """Return the FNV-1a hash of each string's UTF-8 bytes, finalized with SplitMix64."""
    strings = strings.cast(pa.large_string()).fill_null("")
    _, offsets, characters = strings.buffers()
    sliced_offsets = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
    return _hash_strings(sliced_offsets, np.frombuffer(characters or b"", np.uint8))


def build_name_key(name: pa.Array, unit: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(name, unit, "\x1f")


def compute_item_ids(items: pa.Table, with_units: bool = False, normalize: bool = False) -> np.ndarray:
    """Hash each item's source and key. A key that is derived from a name contains its unit.

    `with_units` adds the unit to the other keys. `normalize` ignores case, spacing and Unicode form in names and units.
    """
    key = items["key"]
    is_name = pc.match_substring(key, "\x1f")
    if with_units:
        unit = (normalize_units if normalize else pc.utf8_lower)(items["unit"])
        with_unit = pc.binary_join_element_wise(key, unit, NORMALIZED_SEPARATOR if normalize else "\x1f")
        key = pc.if_else(pc.or_(pc.equal(unit, ""), is_name), key, with_unit)
    if normalize and pc.any(is_name).as_py():
        parts = pc.extract_regex(key, "(?s)^(?P<name>[^\x1f]*)\x1f(?P<unit>.*)$")
        name, unit = normalize_text(pc.struct_field(parts, "name")), normalize_units(pc.struct_field(parts, "unit"))
        key = pc.if_else(is_name, pc.binary_join_element_wise(name, unit, NORMALIZED_SEPARATOR), key)
    return hash_strings(pc.binary_join_element_wise(items["source"], key, "\x1f").combine_chunks())


def hash_texts(texts: pa.Array, normalize: bool) -> np.ndarray:
    """Return the id of each text value, or NO_TEXT for a null."""
    hashed = pc.binary_join_element_wise("", normalize_text(texts), NORMALIZED_SEPARATOR) if normalize else texts
    return np.where(np.asarray(texts.is_valid()), hash_strings(hashed), NO_TEXT)


class ParsedValues(NamedTuple):
    number: np.ndarray
    """NaN unless the value is numeric. For a pair, this is the first number."""
    text_id: np.ndarray
    """NO_TEXT unless the value is text."""
    text: pa.Array
    second: np.ndarray
    """NaN unless the value is a pair."""

    @property
    def content(self) -> np.ndarray:
        """The text id, or the number's bit pattern, as int64."""
        return np.where(self.text_id != NO_TEXT, self.text_id, self.number.view(np.int64))

    def concatenate(self, other: ParsedValues) -> ParsedValues:
        return ParsedValues(
            number=np.concatenate([self.number, other.number]),
            text_id=np.concatenate([self.text_id, other.text_id]),
            text=pa.concat_arrays([self.text, other.text.cast(self.text.type)]),
            second=np.concatenate([self.second, other.second]),
        )


def parse_values(strings: pa.Array, limits_and_pairs: bool = True, normalize: bool = True) -> ParsedValues:
    """Parse each string as a number, a pair of numbers, text or missing. An event with a missing value is still valid.

    A result at an assay's limit, such as `>90`, is parsed as that limit.
    """
    trimmed = replace_null_markers(strings)
    number = parse_floats(trimmed)
    second = np.full(len(trimmed), np.nan)
    if limits_and_pairs:
        (text_indices,) = np.nonzero(np.isnan(number))
        candidates = trimmed.take(text_indices)
        if normalize:  # only for full-width digits, since NFKC would also turn 10³ into 103
            is_full_width = pc.match_substring_regex(candidates, r"[\x{FF10}-\x{FF19}]")
            candidates = pc.if_else(is_full_width, normalize_text(candidates), candidates)
        parts = split_values(candidates)
        first_numbers = parse_floats(parts.first)
        second_numbers = parse_floats(parts.second)
        is_numeric = ~np.isnan(first_numbers) & (~np.isnan(second_numbers) | np.asarray(pc.equal(parts.second, "")))
        number[text_indices[is_numeric]] = first_numbers[is_numeric]
        second[text_indices[is_numeric]] = second_numbers[is_numeric]
    text = pc.if_else(np.isnan(number), trimmed, None)
    return ParsedValues(number, hash_texts(text, normalize), text, second)


def parse_floats(strings: pa.Array) -> np.ndarray:
    numbers = pc.if_else(match_full_pattern(strings, NUMBER), strings, None).cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False) + 0.0  # adding zero turns -0 into 0


def parse_embedded_numbers(
    values: ParsedValues, value_index: np.ndarray, item_index: np.ndarray, items: pa.Table, number_format: NumberFormat
) -> tuple[ParsedValues, np.ndarray]:
    """Parse numbers charted as text with a unit (`90 mL/min`, `40%`) or a limit in words (`less than 3`).

    Return `values` with the numbers appended, and each row's new index into them. The suffix must be the unit of the
    row's item. Without a unit it may only be a percent sign with no limit, since `<50%` and `>50%` are categories.
    """
    parts = pc.extract_regex(values.text, EMBEDDED_NUMBER)
    is_candidate = np.asarray(parts.is_valid())
    if not is_candidate.any():
        return values, value_index
    limit, number, suffix = (pc.struct_field(parts, name).fill_null("") for name in ("limit", "number", "unit"))
    suffix = normalize_units(suffix)
    (rows,) = np.nonzero(is_candidate[value_index])
    text_index, item_index = value_index[rows], item_index[rows]
    unit = normalize_units(items["input_unit" if "input_unit" in items.column_names else "unit"].combine_chunks())
    is_number = hash_strings(suffix)[text_index] == hash_strings(unit)[item_index]
    is_number |= np.asarray(pc.equal(suffix, ""))[text_index]
    is_percentage = np.asarray(pc.and_(pc.equal(suffix, "%"), pc.equal(limit, "")))
    is_number |= is_percentage[text_index] & np.asarray(pc.equal(unit, ""))[item_index]
    if not is_number.any():
        return values, value_index

    unique_texts, inverse = np.unique(text_index[is_number], return_inverse=True)
    try:
        numbers = parse_values(normalize_values(number.take(unique_texts), number_format).dictionary_decode())
    except CellError as error:
        raise InputError(f"a value that is written with its unit or limit {error}") from None
    is_valid = (numbers.text_id == NO_TEXT)[inverse]
    value_index = value_index.copy()
    value_index[rows[is_number][is_valid]] = len(values.number) + inverse[is_valid]
    return values.concatenate(numbers), value_index


@jit()
def is_within_stay(microseconds: int, stay_hours: float, lookback_hours: float) -> bool:
    return -lookback_hours - EPSILON_HOURS < microseconds / HOUR_MICROSECONDS < stay_hours + EPSILON_HOURS


@jit()
def ceil_to_seconds(microseconds: int) -> int:
    """Round up to seconds, so that no event becomes available early, and clip to the int32 range."""
    return min(NEVER, max(-NEVER, -(-microseconds // 1_000_000)))


def compute_last_event_hours(hour: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the end hour of each open stay: the end of its last event's bucket, or 1 if it has no events."""
    return np.where(np.diff(offsets) > 0, np.append(hour, 0)[offsets[1:] - 1], 0) + 1


def to_hour_bucket(seconds: np.ndarray) -> np.ndarray:
    """Return each time's bucket. Bucket k covers (k, k + 1] hours after admission, and bucket 0 includes admission.

    A prediction at hour t reads buckets 0 to t - 1.
    """
    return np.maximum(seconds - 1, 0) // 3600
