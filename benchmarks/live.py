"""`python -m benchmarks.live`: measures online scoring time early and late in a stay, and memory with many stays."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import tyro

from efficare import load_model
from efficare.inference.model import Model
from efficare.inference.online.scorer import Scorer

START = pd.Timestamp("2030-01-01")
HOUR = pd.Timedelta(hours=1)
# MIMIC-III averages.
EVENTS_PER_HOUR = 48
AVERAGE_HOURS = 86


def create_scorer(model: Model, stay_count: int) -> Scorer:
    scorer = model.scorer()
    scorer.admit(pd.DataFrame({"stay_id": np.arange(stay_count), "admitted_at": START, "age": 70, "sex": "F"}))
    return scorer


def generate_hour_events(model: Model, stay_count: int, hour: int) -> pd.DataFrame:
    """Return one hour of events with unique event_id values, sampled from the training token frequencies."""
    tokens = model.bundle.vocabulary.table
    rng = np.random.default_rng(hour)
    row_count = stay_count * EVENTS_PER_HOUR
    counts = tokens["events"].to_numpy()
    events = (
        tokens.select(["source", "name", "unit", "text_value"])
        .take(rng.choice(len(counts), row_count, p=counts / counts.sum()))
        .to_pandas()
    )
    return events.assign(
        stay_id=np.arange(row_count) % stay_count,
        time=START + hour * HOUR + pd.to_timedelta(rng.integers(1, 61, row_count), "min"),
        value=events.text_value.fillna(pd.Series(rng.integers(0, 150, row_count)).astype(str)),
        event_id=hour * row_count + np.arange(row_count),
    )


def time_stay_hour(model: Model, scorer: Scorer, hour: int) -> float:
    """Return the milliseconds per stay to add and score one hour of events."""
    events = generate_hour_events(model, len(scorer.stay_states), hour)
    started = time.perf_counter()
    scorer.add(events)
    scorer.score(START + (hour + 1) * HOUR)
    return (time.perf_counter() - started) * 1000 / len(scorer.stay_states)


def main(model: str, beds: int = 100, many_beds: int = 10_000) -> None:
    loaded_model = load_model(model)
    scorer = create_scorer(loaded_model, many_beds)
    initial_gigabytes = psutil.Process().memory_info().rss / 1e9
    for hour in range(AVERAGE_HOURS):
        scorer.add(generate_hour_events(loaded_model, many_beds, hour))
    scorer.score(START + AVERAGE_HOURS * HOUR)
    pa.default_memory_pool().release_unused()  # Arrow's pool retains the memory of the input tables.
    final_gigabytes = psutil.Process().memory_info().rss / 1e9
    print(f"{many_beds:,} stays after {AVERAGE_HOURS} hours: RSS {initial_gigabytes:.2f} to {final_gigabytes:.2f} GB")
    with tempfile.TemporaryDirectory() as directory:
        started = time.perf_counter()
        scorer.save(Path(directory, "state.parquet"))
        print(f"Saved in {time.perf_counter() - started:.1f} s")

    scorers = {center_hour: create_scorer(loaded_model, beds) for center_hour in (10, 1000)}
    for hour in range(990):
        time_stay_hour(loaded_model, scorers[1000], hour)
    # Interleave the measurements, so that a change in machine speed affects both equally.
    timings = [
        [
            time_stay_hour(loaded_model, timed_scorer, center_hour + offset)
            for center_hour, timed_scorer in scorers.items()
        ]
        for offset in range(-10, 10)
    ]
    for center_hour, milliseconds in zip(scorers, np.median(timings, axis=0), strict=True):
        print(f"{beds} stays, around hour {center_hour}: {milliseconds:.3f} ms per stay-hour")


if __name__ == "__main__":
    tyro.cli(main)
