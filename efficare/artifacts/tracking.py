"""The MLflow connection and run tracking. MLflow is slow to import, so it is imported on first use."""

import itertools
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlparse
lazy from urllib.request import url2pathname

lazy import sqlalchemy

from efficare.utils.errors import InputError, require
from efficare.utils.locations import parse_location

MODEL_NAME = EXPERIMENT = "efficare"
BUNDLE_DIRECTORY = "data/bundle"
URI_SCHEMES = ("models:/", "runs:/")
DEFAULT_DATABASE = "mlflow.db"
RUN_DIRECTORY_TAG = "efficare.run_folder"
DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
CONNECT_TIMEOUT_SECONDS = 10
# The columns in which MLflow stores absolute artifact paths.
PATH_COLUMNS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
}


@contextmanager
def connect_to_mlflow(tracking_uri: str | None) -> Iterator[Any]:
    """Yield the `mlflow` module, configured for `tracking_uri` and with telemetry disabled."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    import mlflow

    logging.getLogger("alembic").setLevel(logging.ERROR)
    # MLflow writes both URIs to environment variables, so restore them on exit.
    previous_tracking_uri = os.environ.get("MLFLOW_TRACKING_URI")
    previous_registry_uri = os.environ.get("MLFLOW_REGISTRY_URI")
    uri = tracking_uri or previous_tracking_uri or f"sqlite:///{Path(DEFAULT_DATABASE).resolve()}"
    mlflow.set_tracking_uri(uri)
    mlflow.set_registry_uri(previous_registry_uri or uri)
    try:
        check_database(uri)
        yield mlflow
    except sqlalchemy.exc.SQLAlchemyError as error:
        cause = str(getattr(error, "orig", error)).splitlines()[0]
        raise InputError(f"MLflow's database cannot be used ({cause}); start it, or correct --tracking-uri") from None
    except mlflow.MlflowException as error:
        raise InputError(f"MLflow: {error.message.splitlines()[0]}; check the name and --tracking-uri") from None
    finally:
        mlflow.set_tracking_uri(previous_tracking_uri)
        mlflow.set_registry_uri(previous_registry_uri)
        if previous_registry_uri is None:
            os.environ.pop("MLFLOW_REGISTRY_URI", None)


def check_database(uri: str) -> None:
    """Fail fast if the database is unreachable. MLflow would retry silently for 100 seconds."""
    scheme = urlparse(uri).scheme.partition("+")[0]
    if scheme not in DATABASE_SCHEMES:
        return
    options = {"timeout" if scheme in ("sqlite", "mssql") else "connect_timeout": CONNECT_TIMEOUT_SECONDS}
    engine = sqlalchemy.create_engine(uri, connect_args=options, poolclass=sqlalchemy.NullPool)
    directory = Path(engine.url.database or "").resolve().parent
    if scheme == "sqlite":
        directory.mkdir(parents=True, exist_ok=True)
    with engine.begin() as connection:
        if scheme == "sqlite":
            relocate_artifact_paths(connection, directory / "mlruns")


def relocate_artifact_paths(connection: sqlalchemy.Connection, artifact_root: Path) -> None:
    """Rewrite stored paths after a move of the directory that contains both the database and `artifact_root`."""
    tables = set(sqlalchemy.inspect(connection).get_table_names()) & set(PATH_COLUMNS)
    if "experiments" not in tables:
        return
    locations = connection.exec_driver_sql("SELECT artifact_location FROM experiments").scalars()
    for old_location in {location.rpartition("/")[0] for location in locations if location}:
        is_uri = old_location.startswith("file:")
        old_root = Path(url2pathname(urlparse(old_location).path) if is_uri else old_location)
        was_moved = old_root.is_absolute() and old_root.name == artifact_root.name and not old_root.exists()
        if not was_moved or old_root == artifact_root or (old_root.parent.exists() and not artifact_root.exists()):
            continue
        prefixes = {"old": f"{old_location}/", "new": f"{artifact_root.as_uri() if is_uri else artifact_root}/"}
        for table in tables:
            for column in PATH_COLUMNS[table]:
                connection.exec_driver_sql(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    prefixes,
                )


def require_store(requested_name: str, tracking_uri: str | None) -> None:
    """Raise InputError if there is no tracking store, since a lookup would create an empty database."""
    exists = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or Path(DEFAULT_DATABASE).exists()
    require(exists, f"there is no {DEFAULT_DATABASE} here to look up {requested_name} in; pass --tracking-uri")


@contextmanager
def open_bundle_directory(model: str, tracking_uri: str | None) -> Iterator[Path]:
    if not model.startswith(URI_SCHEMES):
        yield parse_location(model)
        return
    require_store(model, tracking_uri)
    with connect_to_mlflow(tracking_uri) as mlflow, tempfile.TemporaryDirectory() as directory:
        yield Path(mlflow.artifacts.download_artifacts(model, dst_path=directory)) / BUNDLE_DIRECTORY


def get_experiment_id(tracking_uri: str | None) -> str:
    """Return the id of the first experiment whose name is unused or active. A deleted one still reserves its name."""
    with connect_to_mlflow(tracking_uri) as mlflow:
        client = mlflow.MlflowClient()
        names = itertools.chain([EXPERIMENT], (f"{EXPERIMENT}-{number}" for number in itertools.count(2)))
        candidates = ((name, client.get_experiment_by_name(name)) for name in names)
        name = next(name for name, experiment in candidates if not experiment or experiment.lifecycle_stage == "active")
        return str(mlflow.set_experiment(name).experiment_id)


def start_run(
    tracking_uri: str | None,
    name: str,
    parameters: dict[str, Any],
    parent_id: str | None = None,
    run_directory: Path | None = None,
) -> str:
    """Create a run and return its id. `run_directory` contains the training patient ids, which are never uploaded."""
    experiment = get_experiment_id(tracking_uri)
    tags = {"mlflow.parentRunId": parent_id, RUN_DIRECTORY_TAG: run_directory and str(run_directory.resolve())}
    with connect_to_mlflow(tracking_uri) as mlflow:
        client = mlflow.MlflowClient()
        run = client.create_run(experiment, tags={tag: value for tag, value in tags.items() if value}, run_name=name)
        formatted = {key: format_parameter(value) for key, value in parameters.items()}
        params = [mlflow.entities.Param(key, text) for key, text in formatted.items() if text]
        client.log_batch(run.info.run_id, params=params)
        return str(run.info.run_id)


def format_parameter(value: object) -> str:
    """Format a value as an MLflow parameter. An unset value becomes the empty string."""
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)


def get_run_directory(run_id: str, tracking_uri: str | None) -> Path | None:
    with suppress(InputError, KeyError), connect_to_mlflow(tracking_uri) as mlflow:
        return Path(mlflow.MlflowClient().get_run(run_id).data.tags[RUN_DIRECTORY_TAG])
    return None


def log_file(run_id: str, path: Path, tracking_uri: str | None) -> str:
    """Log a file as an artifact of the run, and return its relative URL in the MLflow UI."""
    require_store("its run", tracking_uri)
    with connect_to_mlflow(tracking_uri) as mlflow:
        client = mlflow.MlflowClient()
        client.log_artifact(run_id, str(path))
        return f"#/experiments/{client.get_run(run_id).info.experiment_id}/runs/{run_id}/artifacts/{quote(path.name)}"
