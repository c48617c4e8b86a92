"""The order of events, which is independent of their arrival order. The build and the online scorer both use it."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from efficare.data.events import MAX_STAY_HOURS
from efficare.utils.jit import jit

TIME_BITS = (MAX_STAY_HOURS * 3600).bit_length()


class SortKeys(NamedTuple):
    """The columns that order events, most significant first."""

    stay: np.ndarray
    available: np.ndarray
    """Seconds since admission, clipped at 0."""
    item_rank: np.ndarray
    """The dense rank of the item id."""
    charted: np.ndarray
    content: np.ndarray
    """The text id, or the bit pattern of the number as float64."""

    def argsort(self, selected: np.ndarray) -> np.ndarray:
        """Sort the event indices `selected`. The leading keys are packed into one int64, which rarely ties."""
        stay = self.stay[selected].astype(np.int64)
        stay -= stay.min() if len(stay) else 0
        spare_bits = 63 - TIME_BITS - int(stay.max(initial=0)).bit_length()
        item_bits = int(self.item_rank.max(initial=0)).bit_length()
        key = (stay << TIME_BITS | self.available[selected]) << spare_bits
        key |= self.item_rank[selected] >> max(0, item_bits - spare_bits)
        by_key = np.argsort(key)
        order = selected[by_key]
        _break_ties(order, key[by_key], self.item_rank, self.charted, self.content)
        return order

    def compute_backdated_ranks(self, order: np.ndarray, effective_at: np.ndarray) -> np.ndarray:
        """Return the index that each event of `order` would have in it, if it were available at `effective_at`."""
        indices = np.arange(len(order))
        ranks = indices.astype(np.int32)
        if (effective_at != self.available).any():
            backdated = SortKeys._make(column[order] for column in self._replace(available=effective_at))
            ranks[backdated.argsort(indices)] = indices
        return ranks


def compute_dense_ranks(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each id's dense rank, and the sorted unique ids."""
    encoded = pa.array(ids).dictionary_encode()
    unique_ids, rank = np.unique(encoded.dictionary.to_numpy(), return_inverse=True)
    return rank.astype(np.int32)[encoded.indices.to_numpy()], unique_ids


@jit()
def _break_ties(order: np.ndarray, key: np.ndarray, item: np.ndarray, charted: np.ndarray, content: np.ndarray) -> None:
    """Shell-sort each run of equal keys in place. Nearly all runs have two or three elements."""
    start = 0
    for stop in range(1, len(order) + 1):
        if stop < len(order) and key[stop] == key[start]:
            continue
        gap = stop - start
        while gap > 1:
            gap = max(1, gap * 5 // 11)
            for index in range(start + gap, stop):
                event = order[index]
                event_key = (item[event], charted[event], content[event])
                insert_index = index
                while insert_index - gap >= start:
                    other = order[insert_index - gap]
                    if (item[other], charted[other], content[other]) <= event_key:
                        break
                    order[insert_index] = other
                    insert_index -= gap
                order[insert_index] = event
        start = stop
