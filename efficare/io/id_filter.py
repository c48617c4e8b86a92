"""Predicate pushdown for CSV blocks: drops the lines of patients outside the cohort before they are parsed.

Parsing is the largest cost of a build, and a cohort may exclude half the rows. The filter only drops a line that is
plainly a complete record with an unknown id. Any other line goes to the parser, which reads or rejects it.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from efficare.utils.jit import inline_kernel

# Ids are compared by their low bits. A collision only means that a row is parsed before it is dropped.
ID_MASK = (1 << 20) - 1
NEWLINE, QUOTE, ZERO = map(ord, '\n"0')
memchr = types.ExternalFunction("memchr", types.uintp(types.uintp, types.intc, types.uintp))
memcpy = types.ExternalFunction("memcpy", types.uintp(types.uintp, types.uintp, types.uintp))


class IdFilter(NamedTuple):
    column: str
    ids: np.ndarray
    """The integer ids of the rows to keep."""

    def apply(
        self, data: np.ndarray, column_index: int, column_count: int, delimiter: str
    ) -> tuple[np.ndarray, int, int]:
        """Return the bytes of the remaining lines, their newline count, and the number of dropped lines."""
        is_kept = np.zeros(ID_MASK + 1, bool)
        is_kept[self.ids & ID_MASK] = True
        kept = np.empty_like(data)
        size, newline_count, dropped_count = _drop_lines(
            data, column_index, column_count, ord(delimiter), is_kept, kept
        )
        return kept[:size], newline_count, dropped_count


@inline_kernel
def _has_unknown_id(line: np.ndarray, column_index: int, delimiter: int, is_kept: np.ndarray) -> bool:
    """Return whether the fields up to `column_index` are all plain integers, and the last is not a kept id."""
    field_index = number = digit_count = 0
    for character in line:
        if ZERO <= character <= ZERO + 9:
            number, digit_count = (number * 10 + character - ZERO) & ID_MASK, digit_count + 1
        elif character != delimiter:
            break
        elif field_index == column_index:
            return digit_count > 0 and not is_kept[number]
        else:
            field_index, number, digit_count = field_index + 1, 0, 0
    return False


@inline_kernel
def _is_complete_record(line: np.ndarray, column_count: int, delimiter: int) -> bool:
    delimiter_count = quote_count = np.uint8(0)
    for index in range(len(line)):
        delimiter_count = np.uint8(delimiter_count + np.uint8(line[index] == np.uint8(delimiter)))
        quote_count = np.uint8(quote_count + np.uint8(line[index] == np.uint8(QUOTE)))
    return len(line) < 256 and delimiter_count == column_count - 1 and quote_count % 2 == 0


@inline_kernel
def _find_line_end(data: np.ndarray, start: int) -> int:
    newline = memchr(data.ctypes.data + np.uintp(start), NEWLINE, len(data) - start)
    if not newline:
        return len(data)
    return int(np.int64(newline - data.ctypes.data)) + 1


@inline_kernel
def _drop_lines(
    data: np.ndarray, column_index: int, column_count: int, delimiter: int, is_kept: np.ndarray, kept: np.ndarray
) -> tuple[int, int, int]:
    start = kept_size = newline_count = dropped_count = 0
    while start < len(data):
        line = data[start : _find_line_end(data, start)]
        start += len(line)
        is_unknown = _has_unknown_id(line, column_index, delimiter, is_kept)
        if is_unknown and _is_complete_record(line, column_count, delimiter):
            dropped_count += 1
        else:
            memcpy(kept.ctypes.data + np.uintp(kept_size), line.ctypes.data, len(line))
            kept_size += len(line)
            newline_count += line[-1] == NEWLINE
    return kept_size, newline_count, dropped_count
