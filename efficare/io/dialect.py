"""Parsing options that cannot always be inferred from a file: encoding, date order, decimal mark and time zone."""

import codecs
import zoneinfo
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

from efficare.utils.errors import InputError, require

DateOrder = Literal["day-first", "month-first", "year-first"]
DATE_ORDERS: tuple[str, ...] = get_args(DateOrder)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    encoding: str = "utf-8"
    """Text encoding of CSV files, such as cp1252 or utf-16."""
    date_order: DateOrder | None = None
    """Field order of dates such as 03/04/2024 or 24-03-29. Required only if all dates in the data are ambiguous."""
    decimal: Literal["point", "comma"] | None = None
    """Decimal separator. Required only if no number in the file disambiguates values such as 1,234."""
    timezone: str | None = None
    """Time zone of timestamps without a UTC offset, such as Europe/Berlin. Corrects for daylight saving time."""
    missing_codes: tuple[float, ...] = ()
    """Sentinel numbers that encode a missing value, such as -999. Rows with these values are dropped."""
    true_values: tuple[float, ...] = ()
    """Numbers that look like missing-value sentinels but are real measurements."""

    def __post_init__(self) -> None:
        for name in ("missing_codes", "true_values"):  # JSON and callers pass lists
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is unknown; try utf-8, cp1252 or utf-16") from None
        try:
            zoneinfo.ZoneInfo(self.timezone or "UTC")
        except LookupError, ValueError, OSError:
            raise InputError(f"--timezone {self.timezone} is unknown; use a name such as Europe/Berlin") from None
        require(self.date_order in (None, *DATE_ORDERS), f"--date-order must be one of {', '.join(DATE_ORDERS)}")
        require(self.decimal in (None, "point", "comma"), "--decimal must be point or comma")
        overlap = set(self.missing_codes) & set(self.true_values)
        require(not overlap, "a number is in both --missing-codes and --true-values; keep it in one")


class CellError(Exception):
    """A cell that cannot be parsed. `row` is its index in the array that was being converted."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


@contextmanager
def locate_cell_errors(format_row_location: Callable[[int], str], subject: str = "") -> Iterator[None]:
    """Convert a `CellError` to an `InputError` that starts with the location of its row, then `subject`."""
    try:
        yield
    except CellError as error:
        raise InputError(f"{format_row_location(error.row)}: {subject}{error}") from None
