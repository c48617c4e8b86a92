"""Measures the risk after removing the events with the highest attributions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import expit

from efficare import load_model
from efficare.data.collate import encode_demographics
from efficare.data.encoded import EncodedEvents
from efficare.data.stays import Stays
from efficare.inference.attribution.gradients import AttributionTarget, Explainer
from efficare.inference.batch import predict_hours
from efficare.tasks.builtin import MORTALITY, MORTALITY_HOUR

REMOVED_FRACTION = 0.05


def compute_removal_risks(model: str | Path, dataset: Path, stays: int) -> np.ndarray:
    """Return the mean risk of non-survivors with all events, without the top-attributed, and without random ones."""
    context = load_model(model).create_context(dataset, "test")
    context = context.select_rows(
        np.flatnonzero(context.stays.mortality_sample & (context.stays.mortality == 1))[:stays]
    )
    explainer = Explainer(context.bundle, AttributionTarget(MORTALITY))

    def compute_risks(chunk: Stays, events: Sequence[EncodedEvents]) -> list[list[float]]:
        results = []
        for stay, (stay_events, demographics) in enumerate(
            zip(events, encode_demographics(chunk.age, chunk.female), strict=True)
        ):
            attribution = explainer.explain(demographics, stay_events, MORTALITY_HOUR)
            single_stay = chunk.take(slice(stay, stay + 1))
            results.append([expit(attribution.logit)])
            for order in (
                np.argsort(-attribution.event_attributions),
                np.random.default_rng(single_stay.stay).permutation(len(attribution.event_indices)),
            ):
                remaining_indices = np.sort(attribution.event_indices[order[round(REMOVED_FRACTION * len(order)) :]])
                results[-1].append(
                    predict_hours(context.bundle, single_stay, [stay_events.take(remaining_indices)])["mortality"][
                        MORTALITY_HOUR - 1
                    ]
                )
        return results

    return np.concatenate(list(context.map(compute_risks))).mean(axis=0)
