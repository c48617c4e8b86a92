"""Build baselines: the same transformation in SQL, on DuckDB or Spark SQL.

They receive a precomputed cohort, and omit row accounting, checksums, the benchmark's first-event rule, paired values
such as 120/80 and exact quantiles. Each reads the input files once.
"""

import gzip
from pathlib import Path
from typing import Literal

import tyro

from efficare.data.bins import QUANTILE_LEVELS
from efficare.data.rules import LAB_DELAY_MINUTES
from efficare.utils.workers import get_cpu_count

TABLES = {"CHARTEVENTS": "error", "LABEVENTS": None, "OUTPUTEVENTS": "iserror"}
COLUMN_TYPES = {
    **dict.fromkeys(("hadm_id", "icustay_id", "itemid", "error", "iserror"), "INTEGER"),
    **dict.fromkeys(("charttime", "storetime"), "TIMESTAMP"),
}
LEVELS = ", ".join(f"{level:.4f}" for level in QUANTILE_LEVELS)

EVENTS_QUERY = """
    SELECT split, stay, patient, CAST(floor(greatest(available - 1, 0) / 3600) AS INT) AS hour, available, charted,
           source, itemid, CASE WHEN number IS NULL THEN nullif(trim(value), '') END AS text, number
    FROM (
        SELECT {hint} split, stay, patient, seconds, source, itemid, value, TRY_CAST(value AS DOUBLE) AS number,
               CAST({epoch}(charttime) - admitted AS INT) AS charted,
               CAST({epoch}(greatest(charttime, storetime)) - admitted AS INT) AS available
        FROM ({rows}) AS raw JOIN cohort ON raw.hadm_id = cohort.hadm_id
        WHERE coalesce(icustay_id, stay_id) = stay_id AND coalesce(error, 0) = 0
    ) AS aligned
    WHERE charted >= 0 AND available <= seconds
"""
SUMMARY_QUERIES = {
    "vocabulary": """
        SELECT itemid, text, count(*) AS events, count(DISTINCT patient) AS patients
        FROM events WHERE split = 'train' GROUP BY itemid, text HAVING patients >= 5
    """,
    "bins": """
        SELECT itemid, {quantiles} AS edges FROM events WHERE split = 'train' AND number IS NOT NULL GROUP BY itemid
    """,
    "corpus": """
        SELECT {distinct_tokens} AS tokens
        FROM events JOIN (SELECT *, row_number() OVER (ORDER BY itemid, text) AS token FROM vocabulary) AS known
            ON events.itemid = known.itemid AND coalesce(events.text, '') = coalesce(known.text, '')
        WHERE split = 'train' GROUP BY stay, hour, source
    """,
}


def build_union_query() -> str:
    lab_result_time = f"charttime + INTERVAL {LAB_DELAY_MINUTES} MINUTES"
    return " UNION ALL ".join(
        f"SELECT {source} AS source, hadm_id, itemid, charttime, value, "
        + (f"icustay_id, storetime, {error_column} AS error" if error_column else f"NULL, {lab_result_time}, NULL")
        + f" FROM {name}"
        for source, (name, error_column) in enumerate(TABLES.items())
    )


def read_column_types(path: Path) -> dict[str, str]:
    with gzip.open(path, "rt") as file:
        column_names = file.readline().strip().lower().replace('"', "").split(",")
    return {name: COLUMN_TYPES.get(name, "STRING") for name in column_names}


def run_duckdb(input_directory: Path, output_directory: Path) -> None:
    import duckdb

    database = duckdb.connect(
        config={"preserve_insertion_order": False, "temp_directory": str(output_directory / "spill")}
    )
    database.read_parquet(str(output_directory / "cohort")).create_view("cohort")
    for name in TABLES:
        path = input_directory / f"{name}.csv.gz"
        database.read_csv(str(path), header=True, auto_detect=False, columns=read_column_types(path)).create_view(name)
    dialect = {"quantiles": f"approx_quantile(number, [{LEVELS}])", "distinct_tokens": "list_distinct(list(token))"}
    events = EVENTS_QUERY.format(rows=build_union_query(), epoch="epoch", hint="") + " ORDER BY stay, available"
    for name, query in {"events": events, **SUMMARY_QUERIES}.items():
        database.sql(query.format(**dialect)).write_parquet(str(output_directory / name))
        database.read_parquet(str(output_directory / name)).create_view(name)


def run_spark(input_directory: Path, output_directory: Path) -> None:
    from pyspark.sql import SparkSession

    from spark_jobs.session import LOCAL_ONLY

    config = {"spark.driver.memory": "8g", "spark.ui.enabled": False, "spark.sql.session.timeZone": "UTC"}
    config |= {"spark.sql.shuffle.partitions": 16 * get_cpu_count(), **LOCAL_ONLY}
    spark = SparkSession.builder.master(f"local[{get_cpu_count()}]").config(map=config).getOrCreate()  # type: ignore[arg-type]
    spark.read.parquet(str(output_directory / "cohort")).createTempView("cohort")
    for name in TABLES:
        path = input_directory / f"{name}.csv.gz"
        schema = ", ".join(f"{column} {column_type}" for column, column_type in read_column_types(path).items())
        spark.read.csv(str(path), schema, header=True, escape='"', mode="FAILFAST").createTempView(name)
    dialect = {
        "quantiles": f"percentile_approx(number, array({LEVELS}), 1000)",
        "distinct_tokens": "collect_set(token)",
    }
    events = EVENTS_QUERY.format(rows=build_union_query(), epoch="unix_seconds", hint="/*+ BROADCAST(cohort) */")
    for name, query in {"events": events + " DISTRIBUTE BY stay SORT BY stay, available", **SUMMARY_QUERIES}.items():
        spark.sql(query.format(**dialect)).write.parquet(str(output_directory / name))
        spark.read.parquet(str(output_directory / name)).createTempView(name)


def main(engine: Literal["duckdb", "spark"], input_directory: Path, output_directory: Path, /) -> None:
    (run_duckdb if engine == "duckdb" else run_spark)(input_directory, output_directory)


if __name__ == "__main__":
    tyro.cli(main)
