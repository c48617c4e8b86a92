"""`python -m benchmarks.interfaces`: times every feature through every interface. Run it at several input sizes."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import tyro

import efficare
from tests.support.dataset_export import export_dataset
from tests.support.processes import REPOSITORY, measure_command
from tests.support.servers import PARQUET_CONTENT_TYPE, as_json, serve_champion

# Fraction of the test split that is passed to calls designed for a few stays.
SUBSET_FRACTION = 0.03


def iter_commands(input_directory: Path) -> Iterator[tuple[str, list[object]]]:
    """Yield titles and commands. Each command reads the outputs of the previous ones from the working directory."""
    one_epoch = ["--epochs", 1]
    horovodrun = ["horovodrun", "-np", 2]
    torchrun = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "--no-python", "--"]
    yield "inspect", ["efficare", "inspect", input_directory]
    yield (
        "build, spark-submit",
        ["spark-submit", REPOSITORY / "spark_jobs/build_buckets.py", "--input", input_directory],
    )
    yield "build", ["efficare", "build", "--input", input_directory]
    for name in ("labels", "embed"):
        yield name, ["efficare", name]
    yield "train, 1 epoch, horovodrun", [*horovodrun, "efficare", "train", *one_epoch]
    yield "train, 1 epoch, torchrun", [*torchrun, "efficare", "train", *one_epoch]
    yield "train, 1 epoch", ["efficare", "train", *one_epoch]
    for name in ("predict", "evaluate"):
        yield name, ["efficare", name]
        yield f"{name}, horovodrun", [*horovodrun, "efficare", name]
        yield f"{name}, torchrun", [*torchrun, "efficare", name]
    for name in ("audit", "match", "explain"):
        yield name, ["efficare", name]
    yield "explain, spark-submit", ["spark-submit", REPOSITORY / "spark_jobs/attribute.py"]
    for name in ("report", "promote"):
        yield name, ["efficare", name]
    # The validation split of a small input has too few deaths.
    yield "calibrate", ["efficare", "calibrate", "--split", "all"]
    yield "task", ["efficare", "task", "day-one", "--outcome", "death", "--hour", 24]
    task_flags = ["--tasks", "day-one", *one_epoch]
    yield (
        "train --from, 1 epoch",
        ["efficare", "train", "--from", "runs/latest/model", "--run", "runs/tuned", *task_flags],
    )
    comparator_flags = ["--against", "logistic", "boosting"]
    yield "evaluate --against", ["efficare", "evaluate", "--model", "runs/tuned/model", *comparator_flags]
    yield "crossval, 2 folds of 1 epoch", ["efficare", "crossval", "--folds", 2, "--baselines", *task_flags]


@contextmanager
def print_duration(title: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"{title}: {time.perf_counter() - started:.2f} s", flush=True)


def time_apis(directory: Path, stays: pd.DataFrame, events: pd.DataFrame) -> None:
    """Time the Python and HTTP APIs, each after a warm-up call, as in a long-running process."""
    model = efficare.load_model(directory / "runs/latest/model")
    dataset = directory / "data/buckets"
    subset = stays[: max(1, round(SUBSET_FRACTION * len(stays)))]
    model.predict(subset, events[events.stay_id.isin(subset.stay_id)])
    with print_duration(f"Python predict, {len(events):,} events"):
        model.predict(stays, events)

    def score(stays: pd.DataFrame, events: pd.DataFrame) -> None:
        scorer = model.scorer()
        scorer.admit(stays)
        scorer.add(events)
        scorer.score(events.available_at.max())

    score(subset, events[events.stay_id.isin(subset.stay_id)])
    with print_duration("Python scorer, the same events"):
        score(stays, events)
    model.explain(dataset, subset.stay_id[:1], hour=12)
    with print_duration(f"Python explain, {len(subset)} stays"):
        model.explain(dataset, subset.stay_id, hour=12)
    request = events.merge(subset[["stay_id", "admitted_at", "age", "sex"]])
    rows = json.loads(request.to_json(orient="records", date_format="iso"))
    bodies = {"application/json": as_json(rows), PARQUET_CONTENT_TYPE: request.to_parquet()}
    with serve_champion(MLFLOW_TRACKING_URI=f"sqlite:///{directory}/mlflow.db") as (_, post):
        for content_type, body in bodies.items():
            post(body, content_type)
            with print_duration(f"HTTP, {len(rows):,} events, {content_type}"):
                assert post(body, content_type)[0] == 200


def main(input: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for title, command in iter_commands(input.resolve()):
            print(f"{title}: {measure_command(*command, cwd=directory)}", flush=True)
        tables = export_dataset(directory / "data/buckets", "test")
        stay_ids = tables["stays"].stay_id[:3]
        usage = measure_command("efficare", "explain", "--hour", 12, "--stays", *stay_ids, cwd=directory)
        print(f"explain, 3 stays: {usage}")
        for name, table in tables.items():
            table.to_csv(directory / f"{name}.csv", index=False)
        usage = measure_command("efficare", "build", "--input", directory, "--dataset", "export", cwd=directory)
        print(f"build, the test split as a hospital's CSV export: {usage}", flush=True)
        time_apis(directory, **tables)


if __name__ == "__main__":
    tyro.cli(main)
