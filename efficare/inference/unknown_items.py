"""Rejects mostly out-of-vocabulary data, whose predictions would look plausible but depend only on age and sex."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from efficare.data.encoded import EncodedEvents
from efficare.data.privacy import is_reportable
from efficare.data.reading import read_row_groups
from efficare.data.stays import Stays
from efficare.data.vocabulary import UNKNOWN
from efficare.distributed import SINGLE_PROCESS, ProcessGroup
from efficare.inference.context import InferenceContext
from efficare.utils.errors import InputError

MAX_UNKNOWN_FRACTION = 0.9
MAX_SEARCHED_STAYS = 2000
MAX_LISTED_ITEMS = 5


class UnknownEventCounter:
    """Counts out-of-vocabulary events. Pass `add` as an observer to one scan of `context`."""

    def __init__(self, context: InferenceContext) -> None:
        self.event_count = int(context.stays.events.sum())
        self.unknown_count = 0

    def add(self, _stays: Stays, events: Sequence[EncodedEvents]) -> None:
        self.unknown_count += int(np.count_nonzero(np.concatenate([stay.token for stay in events]) == UNKNOWN))

    def compute_fraction(self, process_group: ProcessGroup = SINGLE_PROCESS) -> float:
        """Return the out-of-vocabulary fraction. This is a collective call: every rank must make it."""
        return sum(process_group.all_gather_object(self.unknown_count)) / max(1, self.event_count)


def require_known_events(context: InferenceContext, unknown_fraction: float) -> None:
    """Raise InputError if `unknown_fraction`, the out-of-vocabulary fraction of the events, is too high."""
    provenance = context.bundle.provenance
    # On its training dataset, or when limited to the 17 benchmark variables, a model may ignore most events by design.
    by_design = provenance.data.fingerprint == context.dataset.fingerprint
    by_design |= "other-variables" in provenance.settings.without
    if unknown_fraction < 1 if by_design else unknown_fraction <= MAX_UNKNOWN_FRACTION:
        return
    names = find_frequent_unknown_items(InferenceContext(context.model, context.bundle, context.dataset, "all"))
    examples = f", most often {', '.join(names)}" if names else ""
    raise InputError(
        f"{unknown_fraction:.1%} of the events in {context.dataset.path} are not in the vocabulary of "
        f"{context.model}{examples}; "
        "map the items to the sources, names and units of its training data, or train on this dataset"
    )


def find_frequent_unknown_items(context: InferenceContext) -> list[str]:
    """Return the most frequent unknown item names. Those of few patients are omitted: they may be identifying text."""
    context = context.sample(MAX_SEARCHED_STAYS)
    dataset = context.dataset
    vocabulary = context.bundle.vocabulary
    patient = dataset.all_stays["patient_id"].to_numpy()
    counts = []
    for events in read_row_groups(dataset, vocabulary, context.stays):
        is_unknown = vocabulary.encode(events).token == UNKNOWN
        unknown_events = pd.DataFrame({name: events[name][is_unknown] for name in ("item", "stay")})
        counts.append(unknown_events.value_counts().reset_index())
    rows = pd.concat(counts)
    rows["patient"] = patient[np.searchsorted(dataset.all_stays["stay"].to_numpy(), rows.stay)]
    items = rows.groupby("item").agg(events=("count", "sum"), patients=("patient", "nunique"))
    names = dict(zip(dataset.items["item"].to_pylist(), dataset.items["name"].to_pylist(), strict=True))
    most_frequent = items[is_reportable(items.patients)].events.nlargest(MAX_LISTED_ITEMS).index
    return [names[item] for item in most_frequent if item in names]
