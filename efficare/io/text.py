"""Parsing of text cells. Columns stay dictionary-encoded, so each unique value is processed once."""

from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from efficare.io.dialect import CellError

TEXT = pa.dictionary(pa.int32(), pa.string())
MAX_FIELD_BYTES = 100_000
# The strings that pandas, and therefore the MIMIC-III benchmark, parses as missing.
PANDAS_NULLS = pa.array(
    [
        *("", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "-NaN", "-nan", "<NA>", "#NA", "#N/A"),
        *("#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
    ]
)
# Null markers that also apply to name columns. NA is excluded, since it may mean sodium.
DATABASE_NULLS = pa.array(["\\N", "\\\\N", "NULL", "null", "Null", "(null)", "(NULL)", "[NULL]", "[null]", "<null>"])
# The code of sodium in laboratory catalogs, and the null marker of R.
NA_KEY = "NA"
# SAS writes a missing value as a dot.
NULL_MARKERS = pa.concat_arrays([PANDAS_NULLS, DATABASE_NULLS, pa.array([".", "NaT"])])
# Integers exported from float or decimal columns. 100.000 is excluded: the dot may be a thousands separator.
TRAILING_ZEROS = r"^(-?\d+)[.,](00?|0{4,})$|^(-?\d{4,}|[01])[.,]000$"
# Scientific notation of R and Java. A point or a sign is required, since 12e5 may be part of a hash.
SCIENTIFIC_NOTATION = r"\d(\.\d+[eE]\+?|[eE]\+)\d\d?"
# Spreadsheets display a long number with six significant digits, and export the displayed value.
SPREADSHEET_ROUNDED_NUMBER = r"\d[.,]\d{2,5}E\+[12]\d"


def to_verbatim_strings(cells: pa.Array) -> pa.DictionaryArray:
    """Convert any column to dictionary-encoded strings, with nulls replaced by the empty string."""
    if pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type):
        cells = pc.binary_join(cells.cast(pa.list_(pa.string())), ", ")
    if cells.type != TEXT or cells.null_count or cells.dictionary.null_count:
        cells = pc.dictionary_encode(cells.cast(pa.string()) if pa.types.is_null(cells.type) else cells)
        unique_strings = pa.concat_arrays([cells.dictionary.cast(pa.string()).fill_null(""), pa.array([""])])
        indices = cells.indices.cast(pa.int32()).fill_null(len(unique_strings) - 1)
        cells = pa.DictionaryArray.from_arrays(indices, unique_strings, safe=False)
    too_long = pc.greater(pc.binary_length(cells.dictionary), MAX_FIELD_BYTES)
    raise_for_invalid_cells(cells, too_long, f"is longer than the limit of {MAX_FIELD_BYTES:,} bytes; shorten it")
    return cells


def parse_text(cells: pa.Array, null_markers: pa.Array = NULL_MARKERS) -> pa.DictionaryArray:
    cells = to_verbatim_strings(cells)
    return replace_dictionary(cells, replace_null_markers(cells.dictionary, null_markers).fill_null(""))


def normalize_text(texts: pa.Array) -> pa.Array:
    """Return the form in which names and text values are compared: NFKC, lower case and single spaces."""
    lowered = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(lowered, r"[\s\x{0}]+", " "))


def normalize_units(units: pa.Array) -> pa.Array:
    return pc.replace_substring(normalize_text(units), " ", "")


def normalize_ids(ids: pa.Array) -> pa.Array:
    """Remove letter case and leading zeros, which programs change. For validation only: joins use exact ids."""
    return pc.replace_substring_regex(normalize_text(ids), r"(^|\D)0+(\d)", r"\1\2")


def parse_ids(cells: pa.Array, keep_na: bool = False) -> pa.DictionaryArray:
    """Convert ids to strings, with one format for integers of any source type. `keep_na` treats NA as a valid id."""
    if pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type):
        with suppress(pa.ArrowInvalid):
            cells = cells.cast(pa.int64())
    if pa.types.is_integer(cells.type):
        return to_verbatim_strings(cells)
    cells = to_verbatim_strings(cells)
    unique_strings = clean_typed_strings(cells.dictionary).fill_null("")
    if keep_na:
        unique_strings = pc.if_else(pc.equal(pc.utf8_trim_whitespace(cells.dictionary), NA_KEY), NA_KEY, unique_strings)
    if pc.all(pc.ascii_is_decimal(unique_strings)).as_py():
        return replace_dictionary(cells, unique_strings)
    message = "was rounded by a spreadsheet; export it again, as text"
    raise_for_invalid_cells(cells, match_full_pattern(unique_strings, SPREADSHEET_ROUNDED_NUMBER), message)
    is_scientific = match_full_pattern(unique_strings, SCIENTIFIC_NOTATION)
    number = pc.if_else(is_scientific, unique_strings, None).cast(pa.float64())
    is_exact = pc.and_(pc.equal(pc.floor(number), number), pc.less(number, 2.0**53))
    integer_strings = pc.if_else(is_exact, number, None).cast(pa.int64()).cast(pa.string())
    without_trailing_zeros = pc.replace_substring_regex(unique_strings, TRAILING_ZEROS, r"\1\3")
    return replace_dictionary(cells, pc.coalesce(integer_strings, without_trailing_zeros))


def replace_null_markers(unique_strings: pa.Array, null_markers: pa.Array = NULL_MARKERS) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(unique_strings)
    return pc.if_else(pc.is_in(trimmed, null_markers), None, trimmed)


def clean_typed_strings(unique_strings: pa.Array, extra_markers: Sequence[str] = ()) -> pa.Array:
    """Replace null markers in ids, timestamps and numbers. They include "None", which is valid as a charted value."""
    return replace_null_markers(unique_strings, pa.concat_arrays([NULL_MARKERS, pa.array(["None", *extra_markers])]))


def replace_dictionary(cells: pa.DictionaryArray, dictionary: pa.Array) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(cells.indices, dictionary, safe=False)


def match_full_pattern(unique_strings: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(unique_strings, f"^(?:{pattern})$").fill_null(False)


def raise_for_invalid_cells(cells: pa.DictionaryArray, invalid_mask: pa.Array, message: str) -> None:
    """Raise `CellError` for the first row whose dictionary entry is set in `invalid_mask`."""
    if pc.any(invalid_mask).as_py():
        row = pc.index(invalid_mask.take(cells.indices), True).as_py()
        if row >= 0:
            raise CellError(row, message)
