"""Writes labels and predictions as the benchmark's CSV files, and predictions in MEDS format."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data.dataset import Dataset
from efficare.data.stays import Stays
from efficare.io.writer import escape_formulas
from efficare.tasks.base import Samples, Task
from efficare.tasks.config import LabelConfig
from efficare.tasks.registry import load_dataset_tasks
from efficare.utils.console import log_info
from efficare.utils.outputs import write_file_atomically, write_parquet

# Only for annotations: `efficare labels` needs no torch.
lazy from efficare.evaluation.predictions import Predictions

Columns = dict[str, pa.Array]


def write_labels(config: LabelConfig) -> None:
    dataset = Dataset(config.dataset)
    table = dataset.get_stays("all").sort_by("name")
    stays = Stays.from_table(table)
    for task in load_dataset_tasks(dataset):
        samples = task.get_samples(stays)
        path = config.out / f"{task.name}.csv"
        columns = {"split": table["split"].take(samples.stay_index), **build_sample_columns(table, task, samples)}
        write_csv(path, columns | build_label_columns(task, samples, numbered=False))
        log_info(f"{len(samples.hour):,} samples in {path}")


def write_predictions(table: pa.Table, task: Task, predictions: Predictions, path: Path) -> None:
    columns = build_sample_columns(table, task, predictions)
    # Rounding predictions would create ties, and the benchmark's scripts would then compute different metrics.
    for name, values in task.kind.get_prediction_columns(predictions.prediction).items():
        columns[name] = format_cells(values)
    columns |= build_label_columns(task, predictions, numbered=True)
    rank = pc.rank(table["name"]).to_numpy()
    order = np.argsort(rank[predictions.stay_index], kind="stable")
    write_csv(path, {name: column.take(order) for name, column in columns.items()})


def build_sample_columns(table: pa.Table, task: Task, samples: Samples) -> Columns:
    columns = {"stay": escape_csv_text(table["name"]).take(samples.stay_index)}
    if task.listfile_has_hours:
        period = table["hours"].to_numpy()[samples.stay_index] if task.timing == "end" else samples.hour
        columns["period_length"] = format_six_decimals(period)
    return columns


def build_label_columns(task: Task, samples: Samples, numbered: bool) -> Columns:
    format_values = format_six_decimals if task.kind.label_has_six_decimals else format_cells
    columns = task.kind.get_label_columns(samples.label, numbered)
    return {name: format_values(values) for name, values in columns.items()}


def format_cells(values: np.ndarray) -> pa.Array:
    if values.dtype == object:
        return escape_csv_text(pa.array(values, pa.string()))
    return pa.array(values).cast(pa.string())


def format_six_decimals(hours: np.ndarray) -> pa.Array:
    integer_part, millionths = np.divmod(np.round(hours * 1e6).astype(np.int64), 1_000_000)
    decimals = pc.utf8_lpad(pa.array(millionths).cast(pa.string()), 6, "0")
    return pc.binary_join_element_wise(pa.array(integer_part).cast(pa.string()), decimals, ".")


def escape_csv_text(cells: pa.Array, quote_pattern: str = r'[",;\r\n]') -> pa.Array:
    return quote_where_needed(escape_formulas(cells), quote_pattern)


def quote_where_needed(cells: pa.Array, quote_pattern: str = r'[",\r\n]') -> pa.Array:
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(cells, quote_pattern), quoted, cells)


def write_csv(path: Path, columns: Mapping[str, pa.Array]) -> None:
    """Write preformatted string columns. `open_table_writer` quotes every string, unlike the benchmark's files."""
    with write_file_atomically(path) as temporary, temporary.open("wb") as file:
        # The benchmark does not quote phenotype names that contain semicolons.
        header = escape_csv_text(pa.array(list(columns)), r'[",\r\n]')
        file.write(",".join(header.to_pylist()).encode() + b"\n")
        for batch in filter(len, pa.table(list(columns.values()), list(columns)).to_batches(1 << 16)):
            lines = pa.ListArray.from_arrays([0, len(batch)], pc.binary_join_element_wise(*batch.columns, ","))
            file.writelines([pc.binary_join(lines, "\n")[0].as_buffer(), b"\n"])


def write_meds_predictions(stays: pa.Table, predictions: Predictions, path: Path) -> None:
    stay_index, hour, label, risk, *_ = predictions
    columns = {
        "subject_id": stays["patient_id"].take(stay_index),
        "prediction_time": stays["admitted_at"].to_numpy()[stay_index] + hour.astype("timedelta64[h]"),
        "boolean_value": label == 1,
        "predicted_boolean_value": risk > 0.5,
        "predicted_boolean_probability": risk.astype(np.float32),
    }
    write_parquet(path, pa.table(columns))
