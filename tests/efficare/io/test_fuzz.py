"""For any file content, the readers return the written values or raise InputError."""

import csv
from contextlib import suppress
from datetime import datetime

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from efficare.data.events import parse_values
from efficare.data.generic_schema import EVENT_COLUMNS, STAY_COLUMNS
from efficare.io.columns import TIME, VALUE, VERBATIM
from efficare.io.dialect import Dialect
from efficare.io.table import Table
from efficare.utils.errors import InputError

CELL_FRAGMENTS = [*',;"\n\r\t \0.:-/+T', "1", "2024", "03", "31", "9" * 20, "e", "Z", "pm", "mar", "é", "\ufeff"]
CELLS = st.lists(st.sampled_from(CELL_FRAGMENTS), max_size=12).map("".join)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "table.csv"


def write_rows(path, rows, delimiter=","):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


@settings(max_examples=200)
@given(
    st.one_of(st.binary(max_size=60), st.lists(CELLS, max_size=6).map(lambda cells: ",".join(cells).encode())),
    st.booleans(),
)
def test_arbitrary_bytes_parse_or_raise_input_error(path, body, with_header):
    path.write_bytes(b"stay_id,time,name,value\n" * with_header + body)
    with suppress(InputError):
        assert list(Table(path, EVENT_COLUMNS, Dialect()).read()) == list(EVENT_COLUMNS)


@settings(max_examples=200)
@given(st.sampled_from(list(STAY_COLUMNS)), CELLS, st.sampled_from(",;"))
def test_arbitrary_cell_parses_or_raises_input_error(path, column, cell, delimiter):
    row = {"stay_id": "1", "admitted_at": "2024-03-31 10:00"} | {column: cell}
    with suppress(InputError):
        assert len(Table(write_rows(path, [row, row.values()], delimiter), STAY_COLUMNS, Dialect()).read()) == 1


@given(st.lists(CELLS.filter(lambda cell: "\0" not in cell), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_quoted_text_round_trips(path, cells, delimiter):
    write_rows(path, [["number", "text"], *enumerate(cells)], delimiter)
    assert Table(path, {"number": VERBATIM, "text": VERBATIM}, Dialect()).read().text.tolist() == cells


@given(
    st.datetimes(datetime(1970, 1, 1), datetime(2300, 1, 1)).map(lambda time: time.replace(microsecond=0)),
    st.sampled_from(
        ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%b %d, %Y %I:%M:%S %p", "%Y%m%dT%H%M%S", "%d-%b-%Y %H:%M:%S"]
    ),
)
def test_timestamp_round_trips_in_every_format(path, time, time_format):
    write_rows(path, [["time"], [time.strftime(time_format)]])
    assert Table(path, {"time": TIME}, Dialect()).read().time[0] == time


@given(st.floats(-1e6, 1e6).map(lambda number: round(number, 2)))
def test_decimal_comma_parses_as_number(path, number):
    write_rows(path, [["row", "value"], [1, f"{number:.2f}".replace(".", ",")]], ";")
    values = Table(path, {"row": VERBATIM, "value": VALUE}, Dialect()).read().value
    assert parse_values(pa.array(values.tolist())).number[0] == number
