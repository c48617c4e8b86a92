"""Small random stays in memory, with empty hours, empty sources and repeated events."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from efficare.data import vocabulary
from efficare.data.bins import ValueDistribution
from efficare.data.quantiles import build_distribution
from efficare.data.vocabulary import Vocabulary
from efficare.models.registry import get_model_entry
from efficare.tasks.builtin import TASKS, compute_sample_masks
from tests.support.random_stays import make_random_stays

SOURCES = ["chart", "lab", "output"]
TOKEN_COUNT = 12
ITEM_BY_TOKEN = np.array([1, 2, 3, 4, 5, 3, 7, 8, 9, 10, 11, 9])
TEXT_BY_TOKEN = 64 * np.isin(np.arange(TOKEN_COUNT), [5, 11])
OUTPUT_COUNT = 38  # Total output count of the four built-in tasks.


def make_tiny_vocabulary():
    """Return a vocabulary whose last source is empty. Token 0 is a weight; every third is a text, two per item."""
    distribution = build_distribution(np.linspace(60, 100, 200), np.arange(200) / 200, np.arange(1, 201) / 200)
    numeric = np.arange(TOKEN_COUNT) % 3 < 2
    populated_columns = {
        "source": ["chart"] * 8 + ["lab"] * 4,
        "name": [f"Item {token}" for token in range(TOKEN_COUNT)],
        "word": [f"word-{token}" for token in range(TOKEN_COUNT)],
        "item": ITEM_BY_TOKEN,
        "text": TEXT_BY_TOKEN,
        "events": np.arange(TOKEN_COUNT) + 100,
        "patients": np.arange(TOKEN_COUNT) + 10,
        "role": ["weight"] + [None] * (TOKEN_COUNT - 1),
        **{
            name: [getattr(distribution, name) if is_numeric else None for is_numeric in numeric]
            for name in ValueDistribution._fields
        },
    }
    columns = {name: populated_columns.get(name, pa.nulls(TOKEN_COUNT)) for name in vocabulary.SCHEMA.names}
    return Vocabulary(pa.table(columns, vocabulary.SCHEMA), SOURCES)


def make_tiny_vectors():
    return 0.3 * torch.randn(TOKEN_COUNT, 100, generator=torch.Generator().manual_seed(0))


def make_tiny_slots():
    """Return slot tokens: every numeric one, both texts of one item and one of another. Two tokens are repeated."""
    return [*range(TOKEN_COUNT - 1), 0, TOKEN_COUNT - 2]


def make_tiny_network(preset, *without, tasks=TASKS):
    torch.manual_seed(0)
    vocabulary = make_tiny_vocabulary()
    config_type = get_model_entry(preset).get_config_type()
    config = config_type(heads=config_type.build_heads(tasks), without=without, slot_tokens=tuple(make_tiny_slots()))
    network = config.build_model(make_tiny_vectors(), vocabulary).eval()
    if preset == "default":
        network.slot_centre.normal_(0, 0.2)
        network.slot_gain.uniform_(0.5, 2)
    return network


def make_tiny_stays(hours, seed=0, events_per_hour=2.0):
    rng = np.random.default_rng(seed)
    token_vocabulary = make_tiny_vocabulary()
    hours = np.array(hours, float)
    events = []
    for length in hours:
        hour = np.sort(rng.integers(0, np.ceil(length), rng.poisson(events_per_hour * length))).astype(np.int32)
        item = rng.integers(0, TOKEN_COUNT + 1, len(hour))  # 0 is the unknown item.
        value = np.where(item % 3 == 0, np.nan, rng.normal(80, 12, len(hour)))
        repeated_indices = np.repeat(np.arange(len(hour)), rng.integers(1, 3, len(hour)))
        columns = {
            "hour": hour,
            "item": np.append(0, ITEM_BY_TOKEN)[item],
            "text": np.append(0, TEXT_BY_TOKEN)[item],
            "value": value,
        }
        events.append(token_vocabulary.encode({name: column[repeated_indices] for name, column in columns.items()}))
    stays, _ = make_random_stays(len(hours), rng)
    mortality = (np.arange(len(hours)) % 2).astype(float)
    death_hour = np.where(mortality == 1, hours, np.inf)
    masks = compute_sample_masks(hours, np.ones(len(hours), bool), np.zeros(len(hours)), mortality, death_hour)
    counts = np.array([len(stay.hour) for stay in events])
    return replace(stays, hours=hours, events=counts, mortality=mortality, death_hour=death_hour, **masks), events
