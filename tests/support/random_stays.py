"""Random in-memory stays with the size distributions of MIMIC-III's training split."""

import numpy as np
import pyarrow as pa

from efficare.data import vocabulary
from efficare.data.benchmark import PHENOTYPE_COUNT
from efficare.data.bins import BIN_COUNT, QUANTILE_COUNT, QUANTILE_LEVELS
from efficare.data.encoded import EncodedEvents
from efficare.data.stays import Stays
from efficare.data.vocabulary import Vocabulary
from efficare.tasks.builtin import compute_sample_masks

# Per source: token count, fraction of hours with events, and mean event count in those hours.
SOURCES = {"chart": (9500, 0.92, 50), "lab": (800, 0.15, 16), "output": (161, 0.12, 1)}
MEAN_HOURS = 87


def make_full_size_vocabulary() -> Vocabulary:
    source = np.repeat(list(SOURCES), [token_count for token_count, _, _ in SOURCES.values()])
    populated_columns = {"source": source, "item": np.arange(len(source)) * 7919, "text": np.zeros(len(source), int)}
    # Every token is numeric, with standard normal values.
    quantiles = np.linspace(-2.75, 2.75, QUANTILE_COUNT, dtype=np.float32)
    populated_columns |= {"knots": [quantiles] * len(source), "knot_ranks": [np.float32(QUANTILE_LEVELS)] * len(source)}
    columns = {name: populated_columns.get(name, pa.nulls(len(source))) for name in vocabulary.SCHEMA.names}
    return Vocabulary(pa.table(columns, vocabulary.SCHEMA), list(SOURCES))


def make_random_stays(count: int, rng: np.random.Generator) -> tuple[Stays, list[EncodedEvents]]:
    hours = np.minimum(rng.lognormal(np.log(MEAN_HOURS) - 0.45, 0.95, count) + 1, 720)
    mortality = (rng.random(count) < 0.11).astype(float)
    death_hour = np.where(mortality == 1, hours, np.inf)
    events = [make_random_events(int(length), rng) for length in hours]
    stays = Stays(
        stay=np.arange(count),
        row_group_id=np.arange(count),
        events=np.array([len(stay.hour) for stay in events]),
        hours=hours,
        ended=np.ones(count, bool),
        age=rng.uniform(18, 90, count),
        female=rng.integers(0, 2, count).astype(float),
        mortality=mortality,
        death_hour=death_hour,
        survival_days=death_hour / 24,
        hospital_days=hours / 24,
        phenotypes=(rng.random((count, PHENOTYPE_COUNT)) < 0.16).astype(np.float32),
        phenotype_sample=np.ones(count, bool),
        **compute_sample_masks(hours, np.ones(count, bool), np.zeros(count), mortality, death_hour),
    )
    return stays, events


def make_random_events(hours: int, rng: np.random.Generator) -> EncodedEvents:
    """Return random events. The top 100 tokens cover about 41% of them, and the top 1,000 about 89%."""
    hour_parts = []
    token_parts = []
    first_token = 0
    for token_count, active_fraction, per_hour in SOURCES.values():
        hour = np.repeat(np.arange(hours), rng.poisson(per_hour, hours) * (rng.random(hours) < active_fraction))
        weights = (np.arange(token_count) + 180.0) ** -2.15
        hour_parts.append(hour)
        token_parts.append(first_token + rng.choice(token_count, len(hour), p=weights / weights.sum()))
        first_token += token_count
    order = np.argsort(np.concatenate(hour_parts), kind="stable")
    event_hours, token = (np.concatenate(parts)[order].astype(np.int32) for parts in (hour_parts, token_parts))
    bins = rng.integers(0, BIN_COUNT + 1, len(token)).astype(np.uint8)
    return EncodedEvents(event_hours, token, bins, rng.standard_normal(len(token), np.float32))
