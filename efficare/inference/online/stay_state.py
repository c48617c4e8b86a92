"""The online state of one stay: its event log, and the fixed-size recurrent state after its scored hours."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from efficare.artifacts.bundle import Bundle
from efficare.data.alignment import IS_INPUT
from efficare.data.collate import collate_stays
from efficare.data.events import NEVER
from efficare.data.vocabulary import UNKNOWN
from efficare.inference.forward import RecurrentState, forward_with_state, get_continuation_start
from efficare.inference.online.event_log import EventLog
from efficare.inference.online.records import NO_RECORDS, concatenate_records, encode_records, get_sort_keys

HOUR_BATCH_SIZE = 4000
# The half-life, in hours, of an event's weight in the `unknown_share` column.
UNKNOWN_FRACTION_HALF_LIFE = 6


@dataclass(slots=True)
class StayState:
    stay_id: object
    admitted: int
    hours: float
    initial_demographics: np.ndarray
    log: EventLog = field(default_factory=EventLog)
    reported_hour: int = 0
    """The hour of the latest score. `reset_state` keeps it, and resets the pending records and scoring state."""
    pending_records: list[np.ndarray] = field(default_factory=list)
    """Records that no scored hour has read."""
    recurrent_state: RecurrentState | None = None
    """None until the first hour is scored, like `outputs`."""
    outputs: np.ndarray | None = None
    next_revision_second: int = NEVER
    """The time, in seconds since admission, at which the next already logged correction revises past events."""
    last_read_second: int = 0
    recent_event_count: float = 0.0
    recent_unknown_count: float = 0.0

    @property
    def scored_hours(self) -> int:
        return self.recurrent_state.hours if self.recurrent_state else 0

    @property
    def unknown_fraction(self) -> float:
        return self.recent_unknown_count / self.recent_event_count if self.recent_event_count else np.nan

    def add(self, records: np.ndarray, has_ids: bool) -> None:
        new_records, has_revision = self.log.add(records, has_ids)
        if not len(new_records) or not self.recurrent_state:
            return
        if has_revision or new_records["available"].min() <= self.recurrent_state.hours * 3600:
            self.reset_state()
        else:
            self.pending_records.append(new_records[new_records["flags"] & IS_INPUT != 0])

    def reset_state(self) -> None:
        """Discard the recurrent state, so that the next score replays the stay from its log."""
        self.recurrent_state = self.outputs = None
        self.last_read_second = 0
        self.recent_event_count = self.recent_unknown_count = 0.0
        self.pending_records = []

    def can_advance_to(self, hour: int) -> bool:
        return self.scored_hours <= hour and hour * 3600 < self.next_revision_second

    def get_unread_records(self) -> np.ndarray:
        """Return the records that no scored hour has read, sorted by availability time."""
        if not self.recurrent_state:
            self.pending_records = [NO_RECORDS, self.log.resolve_events().records]
        if len(self.pending_records) > 1:
            records = concatenate_records(self.pending_records)
            self.pending_records = [records[records["available"].argsort(kind="stable")]]
        return self.pending_records[0] if self.pending_records else NO_RECORDS

    def read_until(self, hour: int) -> np.ndarray:
        if not self.recurrent_state:
            return self.read_from_start(hour)
        records = self.get_unread_records()
        read_count = records["available"].searchsorted(hour * 3600, side="right")
        # A slice would keep the whole array in memory, so a small remainder is copied.
        self.pending_records = [records[read_count:].copy() if 2 * read_count > len(records) else records[read_count:]]
        self.last_read_second = int(records["available"][read_count - 1]) if read_count else self.last_read_second
        return records[:read_count]

    def read_from_start(self, hour: int) -> np.ndarray:
        resolved = self.log.resolve_events()
        second = hour * 3600
        available = resolved.times.available
        revision_times, _ = resolved.times.list_revisions()
        self.pending_records = [NO_RECORDS, resolved.records[available > second]]
        self.next_revision_second = int(revision_times[revision_times > second].min(initial=NEVER))
        self.last_read_second = int(available[available <= second].max(initial=0))
        return resolved.as_of(hour)

    def get_hours_since_last_event(self, now_second: float) -> float:
        """Return the hours since the latest available event or since admission, or NaN before admission."""
        if now_second < 0:
            return np.nan
        available = self.get_unread_records()["available"]
        available_count = available.searchsorted(now_second, side="right")
        last_second = max(0, int(available[available_count - 1])) if available_count else self.last_read_second
        return (now_second - last_second) / 3600


def split_into_batches(hour_counts: np.ndarray) -> list[np.ndarray]:
    """Return the indices of the stays with `hour_counts` > 0, in batches of about HOUR_BATCH_SIZE hours."""
    (indices,) = np.nonzero(hour_counts > 0)
    batch_number = np.cumsum(hour_counts[indices]) // HOUR_BATCH_SIZE
    return np.split(indices, np.flatnonzero(np.diff(batch_number)) + 1) if len(indices) else []


def advance_states(bundle: Bundle, states: Sequence[StayState], target_hours: np.ndarray) -> None:
    """Advance each stay from its recurrent state to its entry in `target_hours`."""
    vocabulary = bundle.vocabulary
    records_by_stay = list(map(StayState.read_until, states, target_hours.tolist(), strict=True))
    records = concatenate_records(records_by_stay)
    stay = np.repeat(np.arange(len(states)), list(map(len, records_by_stay)))
    order = get_sort_keys(records, stay, vocabulary).argsort(np.arange(len(records)))
    events = encode_records(records[order], vocabulary)
    recurrent_states = [state.recurrent_state or RecurrentState(0, state.initial_demographics) for state in states]
    start = get_continuation_start(recurrent_states)
    event_offsets = np.searchsorted(stay, np.arange(len(states) + 1))
    batch = collate_stays(start, [events], vocabulary, target_hours - start.hour, event_offsets=event_offsets)

    last_rows = batch.stay_offsets[1:] - 1
    output_counts = np.zeros(len(batch.hour), np.int64)
    output_counts[last_rows] = bundle.heads.width
    outputs, recurrent_states = forward_with_state(bundle.network, batch, recurrent_states, output_counts)

    weight = 0.5 ** ((target_hours[stay] - 1 - events.hour) / UNKNOWN_FRACTION_HALF_LIFE)
    decay = 0.5 ** ((target_hours - start.hour) / UNKNOWN_FRACTION_HALF_LIFE)
    event_counts = np.bincount(stay, weight, len(states))
    unknown_counts = np.bincount(stay, weight * (events.token == UNKNOWN), len(states))
    for index, state in enumerate(states):
        state.recurrent_state = recurrent_states[index]
        state.outputs = outputs[last_rows[index]].copy()
        state.recent_event_count = state.recent_event_count * decay[index] + event_counts[index]
        state.recent_unknown_count = state.recent_unknown_count * decay[index] + unknown_counts[index]
