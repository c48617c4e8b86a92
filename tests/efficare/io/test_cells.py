"""Parsing of cell formats that databases and statistics packages export."""

from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from efficare import InputError
from efficare.data.events import parse_values
from efficare.inference.online.inputs import InputParser
from efficare.io.columns import AGE, FLAG, ID, TIME, VALUE
from efficare.io.dialect import Dialect


def parse_cells(cells, column, **dialect):
    _, converted = InputParser(Dialect(**dialect)).parse_table("table", pd.DataFrame({"cell": cells}), {"cell": column})
    return converted["cell"]


@pytest.mark.parametrize(
    "cell",
    [
        "29MAR2024:14:20:00",  # SAS
        "29mar2024 14:20:00",  # Stata
        "29-Mar-2024 14:20:00",  # SPSS and MATLAB
        "29-MAR-24 02.20.00.000000000 PM",  # Oracle
        "2024-03-29-14.20.00.000000",  # Db2
        "Mar 29 2024  2:20PM",  # SQL Server
        "2024-03-29 14:20:00.0000000",
        "Fri Mar 29 14:20:00 2024",
        "20240329142000",  # HL7
        "3/29/2024 2:20:00 PM",
        "29.03.2024 14:20",
    ],
)
def test_timestamp_formats_are_parsed(cell):
    assert parse_cells([cell], TIME).to_pylist() == [datetime(2024, 3, 29, 14, 20)]


@pytest.mark.parametrize("separator", "./-")
@pytest.mark.parametrize(
    ("order", "day"), [("day-first", (2005, 4, 3)), ("month-first", (2005, 3, 4)), ("year-first", (2003, 4, 5))]
)
def test_date_order_applies_to_every_separator(separator, order, day):
    cell = f"03{separator}04{separator}05 10:00"
    assert parse_cells([cell], TIME, date_order=order).to_pylist() == [datetime(*day, 10)]


@pytest.mark.parametrize("null_marker", ["\\N", "NULL", "null", "NA", "(null)"])
@pytest.mark.parametrize("column", [ID, TIME, AGE, FLAG])
def test_null_marker_parses_as_empty_cell(null_marker, column):
    assert parse_cells([null_marker], column).to_pylist() == parse_cells([""], column).to_pylist()


@pytest.mark.parametrize("cells", [["1e+05"], ["100000.0"], [100000.0], [Decimal("100000.0000000000")]])
def test_numeric_id_is_formatted_as_integer(cells):
    assert parse_cells(cells, ID).to_pylist() == ["100000"]


@pytest.mark.parametrize("cell", ["> 89", ">89", "90+"])
def test_age_above_89_parses_as_90(cell):
    assert parse_cells([cell, "54"], AGE).to_pylist() == [90, 54]


def test_numeric_cell_keeps_decimal_point_in_decimal_comma_column():
    values = parse_cells([7.405, "7,5", "clear", 1234, "1.234", ">0,3"], VALUE, decimal="comma")
    numbers = parse_values(values.cast(pa.string())).number
    np.testing.assert_array_equal(numbers, [7.405, 7.5, np.nan, 1234, 1234, 0.3])


def test_ambiguous_local_time_resolves_to_later_instant():
    times = parse_cells(
        ["2024-10-27 01:30", "2024-10-27 02:30", "2024-10-27T02:30+02:00"], TIME, timezone="Europe/Berlin"
    )
    assert np.diff(times.to_numpy()).astype("timedelta64[h]").astype(int).tolist() == [2, -1]


def test_ambiguous_two_digit_year_is_rejected():
    with pytest.raises(InputError, match="--date-order year-first"):
        parse_cells(["24-03-29 14:20"], TIME)
