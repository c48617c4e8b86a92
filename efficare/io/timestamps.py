"""Timestamp parsing and normalization, so that the difference of two timestamps is elapsed time.

Timestamps are converted to UTC if the data has offsets or --timezone is set. Otherwise they are kept as written.

Spreadsheets and databases export formats other than ISO 8601. Their punctuation varies and carries no information, so
it is removed. The remaining pattern of digits and letters selects a few `strptime` formats, which pandas applies.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from efficare.io.dialect import DATE_ORDERS, CellError, Dialect
from efficare.io.text import clean_typed_strings, raise_for_invalid_cells, to_verbatim_strings

TIME = pa.timestamp("us")
DAY = np.timedelta64(1, "D")
ALL_DATE_ORDERS = frozenset(DATE_ORDERS)
MIXED_ZONES_MESSAGE = "times with and without a UTC offset are mixed; pass --timezone with the zone of those without"
# Placeholders for a missing date in MySQL and PostgreSQL.
NULL_DATE_MARKERS = ("0000-00-00", "0000-00-00 00:00:00", "infinity", "-infinity")
HOUR_24 = r"(?i)\d(\s+|[t:_])24[:.]?00([:.]?00([.,]0+)?)?\s*(z|utc|gmt)?([+-][\d:]+)?\s*$"
# Databases use extreme dates as sentinels for "never" and "not yet". Date-shifted research data is within this range.
MIN_VALID_TIME = np.datetime64("1901-01-01")
MAX_VALID_TIME = np.datetime64("2250-01-01")

# Unambiguous date formats, then those that depend on the date order. Oracle's 29-MAR-24 is day-first.
UNAMBIGUOUS_DATE_FORMATS = (
    *("%Y %m %d", "%Y%m%d", "%Y %b %d"),
    *("%b %d %Y", "%b %d %y"),
    *("%d %b %Y", "%d%b%Y", "%d%b%y", "%d %b %y"),
)
DATE_FORMATS_BY_ORDER = {
    "day-first": ("%d %m %Y", "%d %m %y"),
    "month-first": ("%m %d %Y", "%m %d %y"),
    "year-first": ("%y %m %d",),
}
END_OF_DAY_FORMATS = (" 24 00", " 24 00 00")
TIME_OF_DAY_FORMATS = (
    *(" %H %M", " %H %M %S", " %H %M %S %f"),
    *(" %I %M%p", " %I %M %S%p", " %I %M %S %f%p"),
    *(" %H%M", " %H%M%S"),
)
OTHER_FORMATS = ("%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%d%H%M%S %f", "%b %d %H %M %S %Y")

ZONE_PATTERN = r"^(?P<clock>.{11,}?) ?(?P<zone>(?:z|utc|gmt)?(?P<offset>[+-]\d\d(?::?\d\d)?)?)$"
NORMALIZATION_RULES = (
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+", ""),
    (r"([a-z]{3})[a-z]+", r"\1"),
    (r"(\d)t(\d)|[^a-z\d]+", r"\1 \2"),
    (r" ([ap]m)$", r"\1"),
    (r"( \d\d \d{6})\d+", r"\1"),  # digits beyond a microsecond
)
SHAPE_RULES = ((r"\d\d?", "9"), ("[a-z]+", "a"))


class TimeFormat(NamedTuple):
    strptime: str
    order: str | None
    """The date order, or None if the format applies to every order."""


@cache
def group_formats_by_shape() -> dict[str, list[TimeFormat]]:
    """Group formats by token pattern. For example, `29 mar 2024 14 20` has the shape `9 a 99 9 9`."""
    dates = [TimeFormat(date, None) for date in UNAMBIGUOUS_DATE_FORMATS]
    dates += [TimeFormat(date, order) for order in DATE_ORDERS for date in DATE_FORMATS_BY_ORDER[order]]
    clocks = ("", *TIME_OF_DAY_FORMATS, *END_OF_DAY_FORMATS)
    formats = [TimeFormat(date + clock, order) for (date, order), clock in product(dates, clocks)]
    formats += [TimeFormat(other, None) for other in OTHER_FORMATS]
    by_shape = defaultdict(list)
    for time_format in formats:
        for fraction in ("1", "123", "123456") if "%f" in time_format.strptime else ("",):
            shape = datetime(2024, 3, 29).strftime(time_format.strptime.replace("%f", fraction)).lower()
            for pattern, replacement in SHAPE_RULES:
                shape = re.sub(pattern, replacement, shape)
            by_shape[shape].append(time_format)
    return dict(by_shape)


def apply_replacements(texts: pa.Array, replacements: tuple[tuple[str, str], ...]) -> pa.Array:
    for pattern, replacement in replacements:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


class ParsedTimes:
    """Unique timestamp strings, parsed under each date order."""

    def __init__(self, unique_strings: pa.Array, date_order: str | None = None) -> None:
        lowered = pc.utf8_lower(unique_strings).fill_null("")
        parts = pc.extract_regex(lowered, ZONE_PATTERN)
        self.has_utc_offset = np.asarray(pc.not_equal(pc.struct_field(parts, "zone"), "").fill_null(False))
        self.utc_offsets = parse_utc_offsets(pc.struct_field(parts, "offset").fill_null(""))
        self.is_dotted = np.asarray(pc.match_substring_regex(lowered, r"^\d\d?\."))
        self.has_time_of_day = np.zeros(len(unique_strings), bool)
        self.local_times = {order: np.full(len(unique_strings), "NaT", "datetime64[us]") for order in DATE_ORDERS}
        """Local times per date order, before applying UTC offsets; NaT where parsing fails."""

        normalized = apply_replacements(pc.coalesce(pc.struct_field(parts, "clock"), lowered), NORMALIZATION_RULES)
        shapes = apply_replacements(normalized, SHAPE_RULES).dictionary_encode()
        shape_codes = shapes.indices.to_numpy()
        for code, shape in enumerate(shapes.dictionary.to_pylist()):
            for strptime, order in group_formats_by_shape().get(shape, []):
                if date_order == "year-first":
                    strptime = strptime.replace("%d %b %y", "%y %b %d")
                if order is None or date_order in (None, order):
                    self.apply_format(normalized, shape_codes == code, strptime, [order] if order else DATE_ORDERS)

    def apply_format(self, normalized: pa.Array, candidates: np.ndarray, strptime: str, orders: Sequence[str]) -> None:
        (rows,) = np.nonzero(candidates & np.isnat(self.local_times[orders[0]]))
        if not len(rows):
            return
        texts = normalized.take(rows).to_numpy(zero_copy_only=False)
        times = pd.to_datetime(texts, format=strptime, errors="coerce", cache=False).to_numpy("datetime64[us]")
        is_hour_24 = strptime.endswith(END_OF_DAY_FORMATS)
        self.has_time_of_day[rows] |= ~np.isnat(times) & (is_hour_24 or "%M" in strptime)
        for order in orders:
            self.local_times[order][rows] = times + np.timedelta64(int(is_hour_24), "D")

    @property
    def is_parsed(self) -> np.ndarray:
        return ~np.all([np.isnat(times) for times in self.local_times.values()], axis=0)

    def get_possible_orders(self) -> frozenset[str]:
        """Return the date orders that are valid for every parseable string."""
        is_parsed = self.is_parsed
        possible = {order for order, times in self.local_times.items() if not np.isnat(times[is_parsed]).any()}
        if "day-first" in possible and (self.is_dotted & is_parsed).any():
            # Dotted dates are day-first, unless year-first parsing gives a narrower time range.
            spans = {order: np.ptp(self.local_times[order][is_parsed]) for order in possible - {"month-first"}}
            possible = {order for order, span in spans.items() if order == "day-first" or span < spans["day-first"]}
        return frozenset(possible)


def parse_utc_offsets(offsets: pa.Array) -> np.ndarray:
    """Parse offsets such as `+01`, `-0330` or `+01:00`. An empty string is zero."""
    digits = pc.utf8_rpad(pc.replace_substring(pc.utf8_slice_codeunits(offsets, 1), ":", ""), 4, "0")
    hours, minutes = np.divmod(digits.cast(pa.int64()).to_numpy(), 100)
    sign = np.where(np.asarray(pc.starts_with(offsets, "-")), -1, 1)
    return (sign * (hours * 60 + minutes)).astype("timedelta64[m]")


class DetectedTimes(NamedTuple):
    """The timestamp format detected from a sample of a table."""

    date_orders: frozenset[str] = ALL_DATE_ORDERS
    """The date orders that are consistent with the sample."""
    utc_offset_flags: frozenset[bool] = frozenset()
    """Contains True if any timestamp has a UTC offset, and False if any has none."""

    @classmethod
    def from_cells(cls, cells: pa.Array) -> DetectedTimes:
        if pa.types.is_timestamp(cells.type):
            return cls(utc_offset_flags=frozenset([bool(cells.type.tz)] if cells.null_count < len(cells) else []))
        unique_strings = get_time_strings(to_verbatim_strings(cells))
        for zoned in (False, True):
            if (iso := try_parse_iso(unique_strings, zoned)) is not None:
                return cls.from_cells(iso)
        parsed = ParsedTimes(unique_strings)
        return cls(parsed.get_possible_orders(), frozenset(parsed.has_utc_offset[parsed.is_parsed].tolist()))

    def merge(self, other: DetectedTimes) -> DetectedTimes:
        """Combine two detections. If they have no date order in common, keep the orders of `self`."""
        date_orders = self.date_orders & other.date_orders or self.date_orders
        return DetectedTimes(date_orders, self.utc_offset_flags | other.utc_offset_flags)

    def resolve_with(self, merged: DetectedTimes) -> DetectedTimes:
        """Resolve the ambiguities of one table with the merged detection of all tables."""
        return DetectedTimes(self.merge(merged).date_orders, self.utc_offset_flags or merged.utc_offset_flags)

    @property
    def has_utc_offset(self) -> bool | None:
        return next(iter(self.utc_offset_flags)) if len(self.utc_offset_flags) == 1 else None


def get_time_strings(cells: pa.DictionaryArray) -> pa.Array:
    return clean_typed_strings(cells.dictionary, NULL_DATE_MARKERS)


def try_parse_iso(unique_strings: pa.Array, zoned: bool) -> pa.Array | None:
    with suppress(pa.ArrowInvalid):
        return unique_strings.cast(pa.timestamp("us", "UTC" if zoned else None))
    return None


def parse_times(
    cells: pa.Array, dialect: Dialect, detected: DetectedTimes, require_time_of_day: bool = False
) -> pa.Array:
    """Parse timestamps. `require_time_of_day` rejects date-only values: midnight would leak future information."""
    if pa.types.is_timestamp(cells.type):
        is_mixed = detected.has_utc_offset not in (None, bool(cells.type.tz)) and cells.null_count < len(cells)
        if is_mixed and dialect.timezone is None:
            raise CellError(pc.index(cells.is_valid(), True).as_py(), f"is ambiguous: {MIXED_ZONES_MESSAGE}")
        times = cells.cast(pa.timestamp("us", cells.type.tz), safe=False).cast(TIME)
        return times if cells.type.tz else local_to_utc(times, dialect.timezone)

    cells = to_verbatim_strings(cells)
    unique_strings = get_time_strings(cells)
    if (iso := try_parse_iso(unique_strings, bool(detected.has_utc_offset))) is not None:
        times = parse_times(iso, dialect, detected)
        has_time_of_day = np.asarray(pc.greater(pc.binary_length(unique_strings), len("2024-03-31")).fill_null(True))
    else:
        times, has_time_of_day = parse_non_iso_times(cells, unique_strings, dialect, detected)
    if require_time_of_day and not has_time_of_day.all():
        datetimes = times.to_numpy(zero_copy_only=False)
        is_date_only = ~has_time_of_day & (datetimes >= MIN_VALID_TIME) & (datetimes < MAX_VALID_TIME)
        message = "is a date without a time of day; write it like 2024-03-31 14:05"
        raise_for_invalid_cells(cells, pa.array(is_date_only), message)
    return times.take(cells.indices)


def parse_non_iso_times(
    cells: pa.DictionaryArray, unique_strings: pa.Array, dialect: Dialect, detected: DetectedTimes
) -> tuple[pa.Array, np.ndarray]:
    """Return the timestamp of each unique string, and a mask of those that have a time of day."""
    parsed = ParsedTimes(unique_strings, dialect.date_order)
    invalid_message = "is not a time; write it like 2024-03-31 14:05:00"
    if dialect.date_order:
        orders: set[str] = {dialect.date_order}
        invalid_message += ", or correct --date-order"
    else:
        # The date order was detected from the first rows. A row that contradicts it is rejected below as invalid.
        orders = set(detected.date_orders & parsed.get_possible_orders() or detected.date_orders or ALL_DATE_ORDERS)
    local_times, *alternatives = (parsed.local_times[order] for order in sorted(orders))
    for alternative in alternatives:
        hint = " or ".join(f"--date-order {order}" for order in sorted(orders))
        differs = local_times.view(np.int64) != alternative.view(np.int64)
        raise_for_invalid_cells(cells, pa.array(differs), f"can be read as more than one date; pass {hint}")
    is_valid = ~np.isnat(local_times)
    raise_for_invalid_cells(cells, pc.and_not(unique_strings.is_valid(), is_valid), invalid_message)
    if dialect.timezone is None and is_valid.any():
        expected = parsed.has_utc_offset[is_valid][0] if detected.has_utc_offset is None else detected.has_utc_offset
        is_mixed = is_valid & (parsed.has_utc_offset != expected)
        raise_for_invalid_cells(cells, pa.array(is_mixed), f"is ambiguous: {MIXED_ZONES_MESSAGE}")
    times = pa.array(local_times - parsed.utc_offsets, TIME, mask=~is_valid)
    return pc.if_else(parsed.has_utc_offset, times, local_to_utc(times, dialect.timezone)), parsed.has_time_of_day


def local_to_utc(times: pa.Array, timezone: str | None) -> pa.Array:
    """Convert to UTC. Ambiguous times use the later instant; nonexistent times use the pre-transition offset."""
    if timezone is None:
        return times
    utc = pc.assume_timezone(times, timezone, ambiguous="latest", nonexistent="earliest").cast(TIME)
    return pc.add(utc, pc.subtract(times, utc_to_local(utc, timezone)))


def utc_to_local(times: pa.Array, timezone: str | None) -> pa.Array:
    return pc.local_timestamp(times.cast(pa.timestamp("us", timezone))) if timezone else times


def compute_day_ends(cells: pa.Array, times: pa.Array, timezone: str | None) -> pa.Array:
    """Return the end of the day for each timestamp that is exactly midnight, and null for the others.

    Midnight is checked in `timezone`, in UTC and in the timestamp's UTC offset. 24:00 counts as a time of day.
    """
    midnight = is_midnight(times)
    is_hour_24 = np.zeros(len(times), bool)
    if pa.types.is_timestamp(cells.type):
        timezone = timezone or cells.type.tz
    else:
        cells = to_verbatim_strings(cells)
        with_offset = pc.match_substring_regex(cells.dictionary, r"[ T]00:00(:00(\.0+)?)? ?[+-]")
        midnight |= np.asarray(with_offset)[cells.indices.to_numpy()]
        is_hour_24 = np.asarray(pc.match_substring_regex(cells.dictionary, HOUR_24))[cells.indices.to_numpy()]
    ends = pa.array(times.to_numpy(zero_copy_only=False) + DAY, TIME, mask=~midnight | is_hour_24)
    if timezone is None:
        return ends
    # A day with a daylight saving transition has 23 or 25 hours.
    local = utc_to_local(times, timezone)
    local_ends = pa.array(local.to_numpy(zero_copy_only=False) + DAY, TIME, mask=~is_midnight(local) | is_hour_24)
    return pc.coalesce(local_to_utc(local_ends, timezone), ends)


def is_midnight(times: pa.Array) -> np.ndarray:
    return times.cast(pa.int64()).fill_null(1).to_numpy() % (24 * 3600 * 1_000_000) == 0
