"""Injects charting faults into a dataset's events, and detects the resulting drift."""

from collections.abc import Callable

import numpy as np

from efficare.data.encoded import EncodedEvents
from efficare.data.vocabulary import UNKNOWN
from efficare.evaluation.drift import DriftCounts, detect_drift
from efficare.inference.context import InferenceContext

STAY_COUNT = 100
MAX_ITEM_COUNT = 40
MIN_PATIENT_FRACTION = 0.3


def make_scaling_fault(factor: float) -> Callable[[EncodedEvents, int], EncodedEvents]:
    return lambda events, token: events._replace(value=np.where(events.token == token, factor, 1) * events.value)


FAULTS: dict[str, Callable[[EncodedEvents, int], EncodedEvents]] = {
    "values × 18": make_scaling_fault(18),
    "values × 2.2": make_scaling_fault(2.2),
    "a renamed item": lambda events, token: events._replace(
        token=np.where(events.token == token, UNKNOWN, events.token)
    ),
    "a missing item": lambda events, token: events.take(events.token != token),
}


def detect_feature_drift(context: InferenceContext, events: list[EncodedEvents]) -> dict[str, str]:
    drift_counts = DriftCounts(context)
    drift_counts.add(context.stays, events)
    return {row["feature"]: row["shift"] for row in detect_drift(context, drift_counts)}
