"""Read a user's table of labels, onsets or scores, and align each row to a stay and hour."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from efficare.data.dataset import Dataset
from efficare.data.events import EPSILON_HOURS
from efficare.data.generic_schema import is_placeholder
from efficare.data.ids import IdIndex
from efficare.data.quality_checks import COMMON_SENTINELS
from efficare.io.arrays import find_indices
from efficare.io.columns import NAME, NON_NULL_ID, NUMBER, TIME_OF_DAY, VALUE, Column, ColumnType
from efficare.io.dialect import Dialect
from efficare.io.table import Table
from efficare.io.timestamps import TIME, utc_to_local
from efficare.utils.errors import require

MEDS_VALUE_COLUMNS = {"boolean_value": VALUE, "integer_value": VALUE, "float_value": VALUE, "categorical_value": NAME}
ALIGNMENT_COLUMNS = {
    **dict.fromkeys(("stay_id", "subject_id"), NON_NULL_ID),
    "time": Column(ColumnType.TIME_OR_DURATION),
    "prediction_time": TIME_OF_DAY,
    "hour": NUMBER,
}
LABEL_COLUMNS = {"label": VALUE, **MEDS_VALUE_COLUMNS}
# Values of the hour column that may mean "no onset".
NO_ONSET_SENTINELS = [-1, *COMMON_SENTINELS[COMMON_SENTINELS < 0], 9999, 99999, 999999]
HOUR = pd.Timedelta(hours=1)


@dataclass
class LabelFile:
    table: Table
    rows: pd.DataFrame
    """The rows not yet skipped, indexed by row number in the file. `stay_index` indexes the dataset's stays, and
    `hour` is NaN for a row without a time."""
    has_times: bool
    skipped: Counter[str]
    """The number of skipped rows, by reason."""

    def raise_for_invalid_rows(self, bad_rows: pd.Series | np.ndarray, error_message: str) -> None:
        self.table.raise_for_invalid_rows(pd.Series(bad_rows, self.rows.index), error_message)

    def skip_rows(self, rows: pd.Series | np.ndarray, reason: str) -> None:
        if rows.any():
            self.skipped[reason] += int(rows.sum())
            self.rows = self.rows[~rows]


def read_rows_of_known_stays(path: Path, columns: dict[str, Column], dataset: Dataset, dialect: Dialect) -> LabelFile:
    file = read_aligned_rows(path, columns, dataset, dialect)
    is_unknown = file.rows.stay_index < 0
    if is_unknown.mean() > 0.5:
        cause = "stay_id is not" if file.table.has_column("stay_id") else "matches no stay"
        error_message = f"{cause} in the dataset, like {is_unknown.mean():.0%} of the rows; check the ids and --dataset"
        file.raise_for_invalid_rows(is_unknown, error_message)
    is_variant = IdIndex(dataset.all_stays["stay_id"].combine_chunks()).is_variant(pa.array(file.rows.stay_id.tolist()))
    error_message = "stay_id differs from the dataset's only in letter case or leading zeros; correct it"
    file.raise_for_invalid_rows(is_variant, error_message)
    file.skip_rows(is_unknown, "of stays that are not in the dataset")
    return file


def read_onset_file(path: Path, dataset: Dataset, dialect: Dialect) -> LabelFile:
    """Read onsets. An onset may be outside its stay, so sentinels for "no onset" must be detected explicitly."""
    file = read_rows_of_known_stays(path, {}, dataset, dialect)
    require(file.has_times, f"{file.table.path} has no column time or hour; add one")
    hour = file.rows.hour
    if file.table.has_column("hour"):
        hour = hour.mask(hour.isin(dialect.missing_codes))
        error_message = "hour may be a missing-value code; pass it in --missing-codes or --true-values"
        file.raise_for_invalid_rows(hour.isin(NO_ONSET_SENTINELS) & ~hour.isin(dialect.true_values), error_message)
    else:
        admitted = pd.Series(dataset.all_stays["admitted_at"].to_numpy()[file.rows.stay_index], hour.index)
        hour = hour.mask(is_placeholder(admitted + (hour * 3600).round().astype("timedelta64[s]"), admitted))
    file.skip_rows(hour.isna(), "without a time, which mean no onset")
    return file


def read_label_file(path: Path, dataset: Dataset, dialect: Dialect) -> LabelFile:
    """Read labels, and raise InputError if a row's time is outside its stay."""
    file = read_rows_of_known_stays(path, LABEL_COLUMNS, dataset, dialect)
    stay_hours = dataset.all_stays["hours"].to_numpy()[file.rows.stay_index]
    is_early, is_late = file.rows.hour < -EPSILON_HOURS, file.rows.hour > stay_hours + EPSILON_HOURS
    file.raise_for_invalid_rows(is_early, "the time is outside its stay, before admission; correct or remove it")
    file.raise_for_invalid_rows(is_late, "the time is outside its stay, after its end; correct or remove it")
    return file


def read_aligned_rows(path: Path, columns: dict[str, Column], dataset: Dataset, dialect: Dialect) -> LabelFile:
    """Read the table and add `stay_index` and `hour`. `stay_index` is -1 for a row of an unknown stay."""
    require(path.exists(), f"{path} does not exist")
    build_config = dataset.manifest.settings
    timezone = dialect.timezone or build_config.timezone
    dialect = replace(dialect, timezone=timezone, date_order=dialect.date_order or build_config.date_order)
    table = Table(path, {name: column.as_optional() for name, column in (ALIGNMENT_COLUMNS | columns).items()}, dialect)
    time_columns = [name for name in ("time", "prediction_time", "hour") if table.has_column(name)]
    require(len(time_columns) < 2, f"{path} has both {' and '.join(time_columns)}; keep one")
    has_stay_id = table.has_column("stay_id")
    has_patient_times = table.has_column("subject_id") and table.has_column("prediction_time")
    require(has_stay_id or has_patient_times, f"{path} has no column stay_id; add it, or correct the header")

    rows = table.read()
    require(len(rows), f"{path} has no rows")
    stays = dataset.all_stays
    time = rows.time if table.has_column("time") else rows.prediction_time
    is_duration = time.dtype.kind == "m"
    if not is_duration:
        time = to_dataset_time(time, table, dataset, dialect)
    if has_stay_id:
        stay_ids = stays["stay_id"].cast(pa.string()).combine_chunks()
        stay_index = find_indices(pa.array(rows.stay_id, pa.string()), stay_ids)
    else:
        stay_index = find_containing_stays(rows.subject_id, time, stays)
    since_admission = (time if is_duration else time - stays["admitted_at"].to_numpy()[stay_index]) / HOUR
    rows = rows.assign(stay_index=stay_index, hour=rows.hour if table.has_column("hour") else since_admission)
    return LabelFile(table, rows, bool(time_columns), Counter())


def to_dataset_time(time: pd.Series, table: Table, dataset: Dataset, dialect: Dialect) -> pd.Series:
    """Convert `time` to the dataset's time base. Parsed times are UTC given an offset or time zone, else naive."""
    is_utc = bool(dialect.timezone) or table.has_utc_offsets()
    if time.isna().all() or dataset.times_are_utc in (is_utc, None):
        return time
    cause = "the dataset's times have no offset" if is_utc else "its times have no UTC offset, and the dataset's have"
    require(dialect.timezone, f"{table.path}: {cause}; pass --timezone with the zone of those without")
    return utc_to_local(pa.array(time, TIME), dialect.timezone).to_pandas()


def find_containing_stays(patient_id: pd.Series, time: pd.Series, stays: pa.Table) -> np.ndarray:
    """Return, for each row, the index of the patient's stay that contains its time, or -1."""
    intervals = stays.select(["admitted_at", "hours"]).to_pandas().reset_index()
    intervals = intervals.assign(patient=stays["patient_id"].cast(pa.string()).to_pandas(), time=intervals.admitted_at)
    queries = pd.DataFrame({"patient": patient_id, "time": time}).dropna().sort_values("time")
    matches = pd.merge_asof(queries, intervals.sort_values("time"), on="time", by="patient").set_axis(queries.index)
    is_inside = (matches.time - matches.admitted_at) / HOUR <= matches.hours + EPSILON_HOURS
    return matches["index"][is_inside].reindex(time.index, fill_value=-1).to_numpy(np.int64)
