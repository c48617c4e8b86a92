"""`python -m benchmarks.replicate`: writes a large input by replicating a small MIMIC-III, such as the demo."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import tyro

from efficare.data.synthetic.write import HEADERS, serialize_csv
from efficare.io.table import find_table
from efficare.utils.workers import get_cpu_count, map_in_threads

ID_COLUMNS = ("SUBJECT_ID", "HADM_ID", "ICUSTAY_ID")


def read_table(directory: Path, name: str) -> pa.Table:
    column_types = dict.fromkeys(("value", "VALUE", "icd9_code", "ICD9_CODE"), pa.string())
    options = pyarrow.csv.ConvertOptions(column_types=column_types, strings_can_be_null=True, null_values=[""])
    table = pyarrow.csv.read_csv(find_table(directory, name), convert_options=options).combine_chunks()
    return table.rename_columns([column.upper() for column in table.column_names])


def serialize_copy(tables: dict[str, pa.Table], copy_index: int, distinct: bool) -> dict[str, bytes]:
    copies = {}
    for name, table in tables.items():
        if copy_index and name.startswith("D_"):
            continue
        columns = {column: table[column] for column in table.column_names}
        columns |= {column: pc.add(table[column], copy_index * 1_000_000) for column in ID_COLUMNS if column in columns}
        if distinct and "VALUE" in columns:
            digits = pa.array(np.random.default_rng(copy_index).integers(10**9, size=table.num_rows)).cast(pa.string())
            separator = pc.if_else(pc.match_substring(table["VALUE"], "."), "", ".")
            columns["VALUE"] = pc.binary_join_element_wise(table["VALUE"], separator, digits, "")
        copies[name] = pa.table(columns, metadata=None if copy_index else {"header": "yes"})
    return serialize_csv(copies, gzip=True)


def main(input: Path, out: Path, copies: int, distinct: bool = False) -> None:
    """Write the copies. With --distinct, append random digits to every numeric and text value."""
    tables = {name: read_table(input, name) for name in HEADERS}
    out.mkdir(parents=True)
    for contents in map_in_threads(
        lambda copy_index: serialize_copy(tables, copy_index, distinct), range(copies), get_cpu_count()
    ):
        for name, content in contents.items():
            with (out / f"{name}.csv.gz").open("ab") as file:
                file.write(content)


if __name__ == "__main__":
    tyro.cli(main)
