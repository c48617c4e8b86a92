"""Checks a trained model for look-ahead: the prediction for an hour must not depend on anything after that hour."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from efficare.artifacts.bundle import Bundle
from efficare.data.collate import BatchStart
from efficare.data.encoded import EncodedEvents, concatenate_events
from efficare.data.events import NEVER
from efficare.data.stays import Stays
from efficare.inference.context import InferenceContext
from efficare.inference.forward import compute_hourly_outputs
from efficare.tasks.base import expand_hour_ranges
from efficare.tasks.builtin import compute_sample_masks

# float32 sums vary slightly with the batch shape. A leak changes outputs by a thousand times as much.
TOLERANCE = 1e-4


def truncate_events(events: EncodedEvents, hour: int) -> EncodedEvents:
    """Return `events` without the events and corrections recorded after `hour`."""
    events = events.take(events.hour < hour)
    if events.superseded_at is None:
        return events
    return events._replace(superseded_at=np.where(events.superseded_at > hour * 3600, NEVER, events.superseded_at))


class CausalityChecks:
    """Perturbations that must not affect outputs up to each stay's random cutoff hour. Each returns those outputs."""

    def __init__(self, bundle: Bundle, stays: Stays, events: Sequence[EncodedEvents]) -> None:
        self.bundle = bundle
        self.stays = stays
        self.events = events
        self.rng = np.random.default_rng(stays.stay)
        self.cutoff = self.rng.integers(1, np.maximum(2, stays.bucket_counts))
        self.truncated_events = list(map(truncate_events, events, self.cutoff, strict=True))

    def compute_outputs(self, stays: Stays, events: Sequence[EncodedEvents], cutoff: np.ndarray) -> np.ndarray:
        hours = stays.bucket_counts
        output_counts = np.full(hours.sum(), self.bundle.heads.width)
        outputs = compute_hourly_outputs(
            self.bundle.network, self.bundle.vocabulary, BatchStart.from_stays(stays), events, hours, output_counts
        )
        stay, hour = expand_hour_ranges(1, cutoff)
        return outputs[(np.cumsum(hours) - hours)[stay] + hour - 1]

    def truncate_stays(self) -> np.ndarray:
        counts = np.array([len(stay.hour) for stay in self.truncated_events])
        stays = replace(self.stays, hours=self.cutoff.astype(float), events=counts)
        return self.compute_outputs(stays, self.truncated_events, self.cutoff)

    def randomize_later_events(self) -> np.ndarray:
        """Randomize the tokens and values after the cutoff, and add an hour with more events than any other."""
        events = []
        vocabulary = self.bundle.vocabulary
        for stay, prefix, cutoff, hour_count in zip(
            self.events, self.truncated_events, self.cutoff, self.stays.bucket_counts, strict=True
        ):
            extra_event_count = np.bincount(stay.hour, minlength=1).max() + 10
            extra_hours = np.full(extra_event_count, max(cutoff, hour_count - 1), np.int32)
            hour = np.concatenate([stay.hour[stay.hour >= cutoff], extra_hours])
            token = self.rng.integers(len(vocabulary), size=len(hour))
            value = self.rng.uniform(0, 200, len(hour))
            features = {name: vocabulary.table[name].to_numpy()[token] for name in ("item", "text")}
            suffix = vocabulary.encode(features | {"hour": hour, "value": value})
            joined = concatenate_events([prefix, suffix])
            if prefix.effective_at is not None and prefix.superseded_at is not None and prefix.rank is not None:
                joined = joined._replace(
                    effective_at=np.concatenate([prefix.effective_at, (hour + 1) * 3600]),
                    superseded_at=np.concatenate([prefix.superseded_at, np.full(len(hour), NEVER)]),
                    rank=np.concatenate([prefix.rank, prefix.rank.max(initial=0) + 1 + np.arange(len(hour))]),
                )
            events.append(joined)
        return self.compute_outputs(self.stays, events, self.cutoff)

    def change_outcomes(self) -> np.ndarray:
        died = 1 - np.nan_to_num(self.stays.mortality)
        hours = self.stays.hours + 24
        death_hour = np.where(died == 1, hours, np.inf)
        masks = compute_sample_masks(hours, np.ones(len(hours), bool), 0 * hours, died, death_hour)
        outcomes: dict[str, Any] = {"mortality": died, "death_hour": death_hour, "hours": hours, **masks}
        stays = replace(self.stays, phenotypes=1 - self.stays.phenotypes, **outcomes)
        return self.compute_outputs(stays, self.events, self.cutoff)

    def run_unbatched(self) -> np.ndarray:
        outputs = []
        for stay in range(len(self.stays)):
            rows = slice(stay, stay + 1)
            outputs.append(self.compute_outputs(self.stays.take(rows), self.events[rows], self.cutoff[rows]))
        return np.concatenate(outputs)

    def compute_max_deviations(self) -> dict[str, float]:
        """Return each check's maximum output deviation, relative where |output| > 1. NaN counts as a deviation of 1."""
        checks = {
            "Stays cut short": self.truncate_stays,
            "Later events changed": self.randomize_later_events,
            "Outcomes and lengths changed": self.change_outcomes,
            "Batch companions removed": self.run_unbatched,
        }
        reference = self.compute_outputs(self.stays, self.events, self.cutoff)
        scale = np.maximum(1, np.abs(reference))
        errors = {name: np.abs(check() - reference) / scale for name, check in checks.items()}
        return {name: float(np.nan_to_num(error, nan=1).max()) for name, error in errors.items()}


def compute_max_deviation(context: InferenceContext) -> dict[str, float]:
    """Return the maximum output deviation over all stays, keyed by check name."""
    batches = list(context.map(lambda *batch: CausalityChecks(context.bundle, *batch).compute_max_deviations()))
    return {name: max(deviations[name] for deviations in batches) for name in batches[0]}
