"""The fastest build baseline: a short DuckDB script that does less work than `build_sql.py`.

It ignores store times, error flags and patient counts, fits bins on all splits, and keeps all data in memory.
"""

from pathlib import Path

import duckdb
import tyro

TABLES = ("CHARTEVENTS", "LABEVENTS", "OUTPUTEVENTS")


def main(input_directory: Path, output_directory: Path, /) -> None:
    database = duckdb.connect()
    database.sql(f"""
        CREATE TABLE stays AS FROM read_csv('{input_directory}/ICUSTAYS.csv.gz')
        WHERE first_wardid = last_wardid AND first_careunit = last_careunit
        QUALIFY count(*) OVER (PARTITION BY hadm_id) = 1
    """)
    rows_query = " UNION ALL ".join(
        f"SELECT {source} AS source, hadm_id, itemid, charttime, value "
        f"FROM read_csv('{input_directory}/{name}.csv.gz', types={{'VALUE': 'varchar'}})"
        for source, name in enumerate(TABLES)
    )
    database.sql(f"""
        CREATE TABLE events AS
        SELECT icustay_id::INT AS stay, source::TINYINT AS source, itemid::INT AS item,
               greatest(ceil(epoch(charttime - intime) / 3600) - 1, 0)::SMALLINT AS hour,
               TRY_CAST(value AS FLOAT) AS number, CASE WHEN TRY_CAST(value AS FLOAT) IS NULL THEN value END AS text
        FROM ({rows_query}) JOIN stays USING (hadm_id)
        WHERE value IS NOT NULL AND epoch(charttime - intime) / 3600 BETWEEN 0 AND los * 24
    """)
    database.sql("""
        CREATE TABLE vocabulary AS
        SELECT item, text, (row_number() OVER ())::INT AS token,
               replace(item || coalesce('_' || text, ''), ' ', '-') AS word,
               quantile_cont(number, [.01, .1, .2, .3, .4, .5, .6, .7, .8, .9, .99]) AS edges
        FROM events GROUP BY item, text
    """)
    rank = " + ".join(f"(number >= edges[{edge}])::TINYINT" for edge in range(1, 12))
    joined = "events JOIN vocabulary k ON events.item = k.item AND events.text IS NOT DISTINCT FROM k.text"
    database.sql(f"""
        COPY (SELECT stay, hour, source, token, coalesce(1 + {rank}, 0)::TINYINT AS bin, number
              FROM {joined} ORDER BY stay, hour) TO '{output_directory}/events' (FORMAT parquet)
    """)
    database.sql(f"""
        COPY (SELECT string_agg(word, ' ') FROM {joined} WHERE hash(stay) % 10 < 7 GROUP BY stay, hour, source)
        TO '{output_directory}/corpus' (FORMAT csv)
    """)


if __name__ == "__main__":
    tyro.cli(main)
