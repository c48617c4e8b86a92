"""A compact log of a stay's events, with only the fields that replay and attribution need."""

import numpy as np

from efficare.data.alignment import IS_SECOND
from efficare.data.events import splitmix64
from efficare.inference.online.records import RECORD, ResolvedEvents
from efficare.utils.jit import jit

# Most logs are shorter than this and dominate the scorer's memory, so they have no hash index or spare capacity, at
# the cost of one full pass per call. Longer logs have both.
LONG_LOG_LENGTH = 8192
NO_INDEX = np.empty(0, np.int32)
EMPTY_SLOT = -1


class EventLog:
    """Packed records in arrival order. Every version of an event is stored, but duplicates with an id are dropped."""

    __slots__ = ("index", "packed")

    def __init__(self, packed: bytes = b"") -> None:
        self.packed = bytearray(packed)
        self.index = NO_INDEX

    def get_records(self) -> np.ndarray:
        return np.frombuffer(bytes(self.packed), RECORD)

    def resolve_events(self) -> ResolvedEvents:
        records = self.get_records()
        return ResolvedEvents.from_records(records, np.zeros(len(records), np.int32))

    def add(self, new_records: np.ndarray, has_ids: bool) -> tuple[np.ndarray, bool]:
        """Append the records. Return those that are not duplicates, and whether any of them revises an event."""
        previous_count = len(self.packed) // RECORD.itemsize
        total_count = previous_count + len(new_records)
        if total_count < LONG_LOG_LENGTH:
            self.packed = self.packed + new_records.tobytes()
        else:
            self.packed += new_records.tobytes()
        index = self.index
        self.index = NO_INDEX
        if not has_ids:
            return new_records, False
        indexed_count = previous_count
        if len(index) <= 4 * total_count:
            index = np.full(5 * total_count + 1, EMPTY_SLOT, np.int32)
            indexed_count = 0
        unique_count, last_revision = _drop_duplicates(np.frombuffer(self.packed, RECORD), index, indexed_count)
        del self.packed[unique_count * RECORD.itemsize :]
        if total_count >= LONG_LOG_LENGTH:
            self.index = index
        return np.frombuffer(self.packed[previous_count * RECORD.itemsize :], RECORD), last_revision >= previous_count


@jit()
def _drop_duplicates(records: np.ndarray, index: np.ndarray, indexed_count: int) -> tuple[int, int]:
    """Deduplicate `records` in place. Return the remaining count, and the index of the last revision or -1.

    `index` is an open-addressing hash table of record indices; a Python set would need three times the log's memory.
    An event's first record is keyed by its id, and each later one by a hash of its id, availability time and digest.
    """
    unique_count = indexed_count
    last_revision = -1
    for row in range(indexed_count, len(records)):
        record = records[row]
        if record.event_id != 0:
            slot = record.event_id % len(index)
            while index[slot] != EMPTY_SLOT and records[index[slot]].event_id != record.event_id:
                slot = (slot + 1) % len(index)
            if index[slot] != EMPTY_SLOT:
                first = records[index[slot]]
                if _is_duplicate(first, record):
                    continue
                version_key = record.event_id + (np.int64(record.available) << 32) + record.digest
                slot = np.int64(splitmix64(np.uint64(version_key)) % np.uint64(len(index)))
                while index[slot] != EMPTY_SLOT and not _is_duplicate(records[index[slot]], record):
                    slot = (slot + 1) % len(index)
                if index[slot] != EMPTY_SLOT:
                    continue
                if not (_is_same_version(first, record) and first.flags ^ record.flags == IS_SECOND):
                    last_revision = unique_count
            index[slot] = unique_count
        records[unique_count] = record
        unique_count += 1
    return unique_count, last_revision


@jit(inline="always")
def _is_same_version(record: np.record, other: np.record) -> bool:
    return record.event_id == other.event_id and record.digest == other.digest and record.available == other.available


@jit(inline="always")
def _is_duplicate(record: np.record, other: np.record) -> bool:
    return _is_same_version(record, other) and record.flags == other.flags
