"""The MLflow pyfunc loader. A request is a table of events in which each row also has the columns of its stay.

Every registered model version references this module as its loader, so it must not be renamed or moved.
"""

import os
import sys
from typing import IO, Any

import mlflow
import pandas as pd

from efficare.artifacts.pyfunc import DIALECT_PARAMETERS
from efficare.data.generic_schema import INTEGER_ID, STAY_COLUMNS
from efficare.inference.model import Model
from efficare.inference.online.whole_stays import predict_stays
from efficare.io.columns import NAME, locate_columns
from efficare.utils.errors import InputError, require

# The response has one row per hour. A request may span at most max(MAX_HOURS, its row count) hours.
MAX_HOURS = 5000


class PyFuncModel:
    def __init__(self, directory: str) -> None:
        self.model = Model(directory)

    def predict(self, request: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        rows = pd.DataFrame(request)
        try:
            dialect = self.model.get_dialect(read_dialect_options(rows, params or {}))
            max_hours = max(MAX_HOURS, len(rows))
            predictions = predict_stays(self.model.bundle, extract_stays(rows), rows, dialect, max_hours)
        except InputError as error:
            raise mlflow.MlflowException(str(error), mlflow.protos.databricks_pb2.BAD_REQUEST) from None
        return predictions.assign(unknown_share=predictions.attrs["unknown_share"])


def read_dialect_options(rows: pd.DataFrame, params: dict[str, Any]) -> dict[str, Any]:
    """Read dialect options from `params`, or from constant columns: CSV and Parquet requests have no `params`."""
    options = {name: value for name, value in params.items() if name in DIALECT_PARAMETERS and len(value)}
    columns = dict.fromkeys(DIALECT_PARAMETERS, NAME.as_optional())
    for name, index in locate_columns("the request", map(str, rows.columns), columns).items():
        values = rows.iloc[:, index].dropna().astype(str).unique()
        require(len(values) < 2, f"the column {name} must have one value in all rows")
        for value in values:
            options[name] = value.split() if isinstance(DIALECT_PARAMETERS[name], list) else value
    for name in {"missing_codes", "true_values"} & set(options):
        numbers = pd.to_numeric(pd.Series(options[name]), errors="coerce")
        require(numbers.notna().all(), f"{name} must be numbers, separated by spaces")
    return options


def parse_csv_request(csv_input: IO[str], schema: Any = None) -> pd.DataFrame:
    """Read cells as text. MLflow's parser infers types, which turns the id 007 into 7 and the name NA into a null."""
    try:
        rows = pd.read_csv(csv_input, dtype=str, keep_default_na=False, na_values=[""])
    except ValueError:
        raise mlflow.MlflowException.invalid_parameter_value("the request is not valid CSV") from None
    if "stay_id" in rows and rows.stay_id.str.fullmatch(INTEGER_ID).all():
        rows = rows.astype({"stay_id": int})
    return rows


def extract_stays(rows: pd.DataFrame) -> pd.DataFrame:
    column_indices = locate_columns("the request", map(str, rows.columns), STAY_COLUMNS)
    stays = rows.iloc[:, list(column_indices.values())].set_axis(list(column_indices), axis=1)
    # Object columns may mix numeric and string forms of an id or contain unhashable lists, so compare as strings.
    comparable = stays.astype({name: str for name in stays if stays[name].dtype == object})
    is_first = ~comparable.duplicated()
    require(comparable.stay_id[is_first].is_unique, f"rows of one stay_id differ in {', '.join(stays.columns[1:])}")
    return stays[is_first]


def _load_pyfunc(directory: str) -> PyFuncModel:
    """Load the model. This is the entry point that MLflow calls."""
    server: Any = sys.modules.get("mlflow.pyfunc.scoring_server")
    if server and server._SERVER_MODEL_PATH in os.environ:  # this process serves only this model
        server.parse_csv_input = parse_csv_request
    return PyFuncModel(directory)
