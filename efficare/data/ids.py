"""Lookup of an event table's ids among the ids of the stays."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data.events import hash_strings
from efficare.data.row_status import RowStatus
from efficare.io.text import normalize_ids


class IdIndex:
    """An index of ids by sorted hash. Arrow's `index_in` would rehash all known ids for every block."""

    def __init__(self, ids: pa.Array) -> None:
        self.ids = ids.cast(pa.string())
        self.hashes, self.index = np.unique(hash_strings(self.ids), return_index=True)

    def find(self, cells: pa.DictionaryArray) -> np.ndarray:
        """Return the index of each cell among the ids, or -1."""
        index = np.append(self.index, -1)[search_sorted(self.hashes, hash_strings(cells.dictionary))]
        return index.astype(np.int32)[cells.indices.to_numpy()]

    @cached_property
    def normalized_hashes(self) -> np.ndarray:
        return np.unique(hash_strings(normalize_ids(self.ids)))

    def is_variant(self, ids: pa.Array) -> np.ndarray:
        """Return whether each id is unknown, but equals a known one apart from letter case and leading zeros."""
        is_unknown = search_sorted(self.hashes, hash_strings(ids)) < 0
        return is_unknown & (search_sorted(self.normalized_hashes, hash_strings(normalize_ids(ids))) >= 0)

    def set_unknown_status(
        self, status: np.ndarray, cells: pa.DictionaryArray, index: np.ndarray, default: RowStatus
    ) -> None:
        """Set the `status` of the rows for which `find` returned the `index` -1."""
        (rows,) = np.nonzero(index < 0)
        if len(rows):
            conditions = [np.asarray(pc.equal(cells.dictionary, "")), self.is_variant(cells.dictionary)]
            reasons = np.select(conditions, [RowStatus.NO_ID, RowStatus.ID_IN_ANOTHER_FORMAT], default)
            status[rows] = reasons[cells.indices.to_numpy()[rows]]


def search_sorted(sorted_hashes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return the index of each of `hashes` in `sorted_hashes`, or -1."""
    if not len(sorted_hashes):
        return np.full(len(hashes), -1)
    index = np.searchsorted(sorted_hashes, hashes).clip(max=len(sorted_hashes) - 1)
    return np.where(sorted_hashes[index] == hashes, index, -1)
