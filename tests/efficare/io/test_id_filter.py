import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from efficare.io.columns import FILTERED_ROWS_KEY, INTEGER, VERBATIM
from efficare.io.dialect import Dialect
from efficare.io.id_filter import ID_MASK, IdFilter
from efficare.io.table import Table
from efficare.utils.errors import InputError

KEPT_IDS = [7, 12]
IDS = ["7", "007", '"7"', "12", "12.0", "8", '"8"', "", str(8 + 10**15), str(7 + ID_MASK + 1)]
VALUES = ["80", "", '"a, b"', '"first\n1,8,x\nlast"', '"say ""no"""', "x" * 300]


def read_block(path, text, is_filtered=True):
    path.write_bytes(text.encode())
    table = Table(path, {"subject_id": INTEGER, "value": VERBATIM}, Dialect())
    table.files[0].id_filter = IdFilter("subject_id", np.array(KEPT_IDS)) if is_filtered else None
    return table.files[0], next(table.iter_blocks())


@given(st.lists(st.tuples(st.sampled_from(IDS), st.sampled_from(VALUES)), max_size=8), st.sampled_from(["\n", "\r\n"]))
def test_filter_drops_only_rows_of_other_ids_and_counts_them(tmp_path_factory, rows, newline):
    path = tmp_path_factory.getbasetemp() / "filtered.csv"
    text = newline.join(["row_id,subject_id,value", *(f"1,{subject},{value}" for subject, value in rows), ""])
    filtered, complete = (read_block(path, text, is_filtered)[1].read() for is_filtered in (True, False))
    actual, expected = (
        [row for row in batch.to_pylist() if row["subject_id"] in KEPT_IDS] for batch in (filtered, complete)
    )
    assert actual == expected
    assert len(filtered) + int(filtered.schema.metadata.get(FILTERED_ROWS_KEY, 0)) == len(rows)


def test_plain_rows_of_other_ids_are_not_parsed(tmp_path):
    batch = read_block(tmp_path / "events.csv", 'row_id,subject_id,value\n1,8,"a"\n2,7,b\n3,9,c\n')[1].read()
    assert batch.to_pylist() == [{"subject_id": 7, "value": "b"}]
    assert batch.schema.metadata[FILTERED_ROWS_KEY] == b"2"


@pytest.mark.parametrize("line", ["2,8", "2,8,a3,7,b", '2,8,"a'])
def test_malformed_row_of_another_id_is_still_rejected(tmp_path, line):
    padding = "1,7,a\n" * 50_000  # beyond the head of the file, which is always parsed
    _, block = read_block(tmp_path / "events.csv", f"row_id,subject_id,value\n{padding}{line}\n4,7,c\n")
    with pytest.raises(InputError, match="line 50002"):
        block.read()


@pytest.mark.parametrize("value", ["b", '"first\n1,7,x\nlast"', "x" * 300])
def test_rows_do_not_depend_on_arrow_block_boundaries(tmp_path, monkeypatch, value):
    text = f"row_id,subject_id,value\n1,7,a\n2,7,\n3,12,{value}\n4,7,c\n"
    _, block = read_block(tmp_path / "events.csv", text)
    for block_bytes in range(4, 60):
        monkeypatch.setattr("efficare.io.csv_file.ARROW_BLOCK_BYTES", block_bytes)
        assert block.read()["value"].to_pylist() == ["a", "", value.strip('"'), "c"]
