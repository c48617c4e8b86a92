"""`python -m benchmarks.mapped`: compares rows per second of the eICU mapping and the MIMIC-III adapter."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import tyro
from isal import igzip

from efficare.data.dataset import Dataset
from efficare.evaluation.prediction_files import quote_where_needed
from efficare.io.dialect import Dialect
from efficare.io.sources import open_as_utf_8
from efficare.io.table import read_column_names
from efficare.utils.workers import get_cpu_count, map_in_threads
from tests.support.processes import measure_command

ID_COLUMNS = ("patientunitstayid", "uniquepid")


def replicate_table(path: Path, output_directory: Path, copies: int) -> None:
    """Write `copies` copies of a table with distinct stay and patient IDs. Other cells are unchanged."""
    column_types = dict.fromkeys(read_column_names(path, Dialect(), {}), pa.string())
    table = pyarrow.csv.read_csv(path, convert_options=pyarrow.csv.ConvertOptions(column_types=column_types))
    columns = {name: quote_where_needed(table[name].combine_chunks()) for name in table.column_names}

    def serialize_copy(copy_index: int) -> bytes:
        copied_columns = [
            pc.binary_join_element_wise(cells, f"{copy_index:03d}", "") if name in ID_COLUMNS else cells
            for name, cells in columns.items()
        ]
        lines = pa.ListArray.from_arrays([0, len(table)], pc.binary_join_element_wise(*copied_columns, ","))
        return igzip.compress(pc.binary_join(lines, "\n")[0].as_buffer().to_pybytes() + b"\n", 3)

    with (output_directory / path.name).open("wb") as file:
        file.write(igzip.compress(",".join(columns).encode() + b"\n"))
        file.writelines(map_in_threads(serialize_copy, range(copies), get_cpu_count()))


def count_rows(path: Path) -> int:
    with open_as_utf_8(path, "utf-8") as (stream, _):
        return sum(block.count(b"\n") for block in iter(lambda: stream.read(1 << 24), b"")) - 1


def measure_build_throughput(input_directory: Path) -> float:
    """Return the build's throughput in event table rows. A wide row counts once, regardless of its value count."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        usage = measure_command(
            "efficare", "build", "--input", input_directory, "--dataset", Path(temporary_directory, "buckets")
        )
        manifest = Dataset(Path(temporary_directory, "buckets")).manifest
    files = [
        name
        for name in manifest.input.file_sizes
        if any(table_name.startswith(name) for table_name in manifest.row_counts)
    ]
    row_count = sum(count_rows(input_directory / name) for name in files)
    event_count = sum(table.kept for table in manifest.row_counts.values())
    throughput = row_count / usage.seconds
    print(f"{manifest.input.format}: {row_count:,} rows, {event_count:,} events, {usage}, {throughput:,.0f} rows/s")
    return throughput


def main(demo: Path, eicu: Path, mimic: Path, copies: int = 97) -> None:
    """Compare build throughput. A missing `eicu` is replicated from `demo`; `mimic` comes from benchmarks.replicate."""
    if not eicu.exists():
        eicu.mkdir(parents=True)
        for path in demo.glob("*.csv.gz"):
            replicate_table(path, eicu, copies)
    print(f"{measure_build_throughput(eicu) / measure_build_throughput(mimic):.2f}× MIMIC-III's rows per second")


if __name__ == "__main__":
    tyro.cli(main)
