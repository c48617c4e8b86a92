"""`python -m benchmarks.build`: compares `efficare build` with DuckDB and Spark SQL on gzipped MIMIC-III files."""

import tempfile
from pathlib import Path
from typing import Literal

import pandas as pd
import pyarrow.dataset
import tyro

from efficare.data.dataset import Dataset
from tests.support.processes import PYTHON, measure_command


def build_cohort(dataset: Dataset, input_directory: Path) -> pd.DataFrame:
    stays = dataset.all_stays.to_pandas()
    admissions = pd.read_csv(input_directory / "ICUSTAYS.csv.gz").set_index("ICUSTAY_ID").HADM_ID
    return stays[["stay", "stay_id", "split"]].assign(
        patient=stays.patient_id,
        hadm_id=stays.stay_id.map(admissions),
        admitted=stays.admitted_at.astype("datetime64[s]").astype(int),
        seconds=(stays.hours + 1e-6) * 3600,
    )


def main(input: Path, baselines: tuple[Literal["lean", "duckdb", "spark"], ...] = ("lean", "duckdb", "spark")) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        efficare_usage = measure_command(
            "efficare", "build", "--input", input, "--dataset", Path(temporary_directory, "buckets")
        )
        dataset = Dataset(Path(temporary_directory, "buckets"))
        row_count, kept_count = (
            sum(getattr(table, name) for table in dataset.manifest.row_counts.values()) for name in ("rows", "kept")
        )
        print(f"{row_count:,} rows\nefficare: {efficare_usage}, {kept_count:,} events", flush=True)
        for engine in baselines:
            output_directory = Path(temporary_directory, engine)
            output_directory.mkdir()
            build_cohort(dataset, input).to_parquet(output_directory / "cohort")
            script = ["benchmarks.build_lean"] if engine == "lean" else ["benchmarks.build_sql", engine]
            baseline_usage = measure_command(PYTHON, "-m", *script, input, output_directory)
            event_count = pyarrow.dataset.dataset(output_directory / "events").count_rows()
            ratio = baseline_usage.seconds / efficare_usage.seconds
            print(f"{engine}: {baseline_usage}, {event_count:,} events, time ratio {ratio:.2f}×", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
