"""Stores a bundle as an MLflow pyfunc model, with a copy of this package. `efficare.serving` loads it."""

import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

from efficare.artifacts.tracking import BUNDLE_DIRECTORY

# The runtime dependencies of scoring. The package's source code is copied into the model.
REQUIREMENTS = (
    *("mlflow", "filelock", "msgspec", "numba", "numpy", "pandas", "pyarrow", "rich", "safetensors"),
    *("scipy", "torch", "tyro"),
)
# The optional parameters of a request. An empty value keeps the model's default.
DIALECT_PARAMETERS: dict[str, Any] = {
    **dict.fromkeys(("timezone", "date_order", "decimal"), ""),
    "missing_codes": [],
    "true_values": [],
}
EXAMPLE_STAY = {"stay_id": "example", "admitted_at": "2030-01-01 08:00", "age": 70, "sex": "F"}
INPUT_EXAMPLE = pd.DataFrame(
    EXAMPLE_STAY
    | {"time": ["2030-01-01 08:20", "2030-01-01 09:40"], "name": "Heart Rate", "value": [88, 104], "unit": "bpm"}
)


def save_model(path: str, mlflow_model: Any, bundle_directory: Path, columns: list[str]) -> None:
    """Save the bundle as a pyfunc model. `mlflow.models.Model.log` calls this function.

    The signature has no input schema. Ids and values may be numbers or strings, and MLflow would validate such columns
    cell by cell, which takes many times as long as scoring. EffiCare validates the request instead.
    """
    outputs = [ColSpec(AnyType(), "stay_id"), ColSpec("integer", "hour")]
    outputs += [*(ColSpec("float", column) for column in columns), ColSpec("double", "unknown_share")]
    params = [
        ParamSpec(name, "double", [], (-1,)) if isinstance(default, list) else ParamSpec(name, "string", default)
        for name, default in DIALECT_PARAMETERS.items()
    ]
    with tempfile.TemporaryDirectory() as staging_directory:
        mlflow.pyfunc.save_model(
            path,
            loader_module="efficare.serving",
            data_path=shutil.copytree(bundle_directory, Path(staging_directory, Path(BUNDLE_DIRECTORY).name)),
            code_paths=[str(Path(__file__).parents[1])],
            mlflow_model=mlflow_model,
            signature=ModelSignature(outputs=Schema(outputs), params=ParamSchema(params)),
            input_example=INPUT_EXAMPLE,
            pip_requirements=[f"{name}=={version(name).split('+')[0]}" for name in REQUIREMENTS],
        )
