"""`python -m benchmarks.shifts`: reports drift in the test split, and the detection rate of injected faults."""

from collections import Counter
from pathlib import Path

import numpy as np
import tyro

from efficare.artifacts.bundle import load_bundle
from efficare.data.dataset import Dataset
from efficare.inference.context import InferenceContext
from tests.support.planted_drift import FAULTS, MAX_ITEM_COUNT, MIN_PATIENT_FRACTION, STAY_COUNT, detect_feature_drift


def main(model: str, dataset: Path) -> None:
    """Inject each fault into each frequent numeric item, one at a time, with a new sample of stays per item."""
    context = InferenceContext(model, load_bundle(model), Dataset(dataset), "test")
    events = [stay for chunk in context.map(lambda _, events: events) for stay in chunk]
    vocabulary = context.bundle.vocabulary
    baseline_drift = detect_feature_drift(context, events)
    print(f"{len(events):,} stays, {len(vocabulary):,} features, {len(baseline_drift)} with drift: {baseline_drift}")
    if len(events) < STAY_COUNT:
        return
    rng = np.random.default_rng(0)
    tokens = vocabulary.get_top_numeric_tokens(MAX_ITEM_COUNT)
    tokens = tokens[vocabulary.patient_fraction[tokens] >= MIN_PATIENT_FRACTION]
    detection_counts: Counter[str] = Counter()
    for token in tokens.tolist():
        rows = np.sort(rng.choice(len(events), STAY_COUNT, replace=False))
        for name, inject_fault in FAULTS.items():
            faulty_events = [inject_fault(events[row], token) for row in rows]
            detection_counts[name] += vocabulary.display_names[token] in detect_feature_drift(
                context.select_rows(rows), faulty_events
            )
        detection_counts["no fault (false positives)"] += bool(
            detect_feature_drift(context.select_rows(rows), [events[row] for row in rows])
        )
    for name, count in detection_counts.items():
        print(f"Among {STAY_COUNT} stays, {name}: {count} of {len(tokens)}")


if __name__ == "__main__":
    tyro.cli(main)
