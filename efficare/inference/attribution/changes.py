"""Finds the hours in which a stay's prediction changed most, and attributes each change to new events by occlusion.

An item's effect is the prediction minus the prediction without that hour's events of the item. The effects need not
sum to the change, because events interact and elapsed time also affects the prediction.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from efficare.artifacts.bundle import Bundle
from efficare.data.collate import BatchStart
from efficare.data.encoded import EncodedEvents
from efficare.data.stays import Stays
from efficare.data.vocabulary import UNKNOWN
from efficare.inference.attribution.gradients import AttributionTarget
from efficare.inference.forward import compute_hourly_outputs

MAX_CHANGES = 4
MAX_CAUSES = 3
# An item is reported if its effect is at least this fraction of the change.
MIN_EFFECT_FRACTION = 0.1
EVENT_BATCH_SIZE = 1_000_000


class Cause(NamedTuple):
    item: int
    effect: float


class Change(NamedTuple):
    hour: int
    """The first hour whose prediction includes the change."""
    before: float
    after: float
    causes: list[Cause]


def find_largest_changes(
    bundle: Bundle, target: AttributionTarget, stay: Stays, events: EncodedEvents, curve: np.ndarray
) -> list[Change]:
    """Return the largest changes in chronological order. `curve` has the stay's hourly predictions from hour 1."""
    deltas = pd.Series(np.diff(curve), np.arange(2, len(curve) + 1))
    changes = []
    for hour in sorted(deltas[deltas != 0].abs().nlargest(MAX_CHANGES).index):
        after = float(curve[hour - 1])
        effects = after - predict_without_each_new_item(bundle, target, stay, events, hour)
        fractions = effects / deltas[hour]
        top_items = fractions[fractions >= MIN_EFFECT_FRACTION].nlargest(MAX_CAUSES).index
        changes.append(Change(hour, float(curve[hour - 2]), after, [Cause(item, effects[item]) for item in top_items]))
    return changes


def predict_without_each_new_item(
    bundle: Bundle, target: AttributionTarget, stay: Stays, events: EncodedEvents, hour: int
) -> pd.Series:
    """Return the prediction at `hour` with one item's events of the last hour removed, indexed by that item."""
    vocabulary = bundle.vocabulary
    indices = events.get_visible_indices(hour)
    input_events = events.take(indices[events.token[indices] != UNKNOWN])
    item = vocabulary.items[input_events.token]
    is_new = input_events.hour == hour - 1
    new_items = np.unique(item[is_new])
    columns = bundle.heads.get_columns(target.task)
    batch_size = max(1, EVENT_BATCH_SIZE // max(1, len(item)))
    predictions = [np.empty(0)]
    for start in range(0, len(new_items), batch_size):
        variants = [
            input_events.take(~is_new | (item != omitted_item)).backdate_corrections()
            for omitted_item in new_items[start : start + batch_size]
        ]
        output_counts = np.zeros((len(variants), hour), np.int64)
        output_counts[:, -1] = columns.stop
        copies = BatchStart.from_stays(stay.take(np.zeros(len(variants), int)))
        hours = np.full(len(variants), hour)
        outputs = compute_hourly_outputs(bundle.network, vocabulary, copies, variants, hours, output_counts.ravel())
        prediction = bundle.compute_predictions(target.task, outputs[hour - 1 :: hour, columns])
        predictions.append(target.task.kind.to_output_columns(prediction)[:, target.class_index])
    return pd.Series(np.concatenate(predictions), new_items)
