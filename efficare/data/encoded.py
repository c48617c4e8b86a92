"""A stay's events encoded with a model's vocabulary, and point-in-time views of them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from efficare.data.events import NEVER, to_hour_bucket


class VersionTimes(NamedTuple):
    """The rules by which batch and online predictions apply corrections. Times are seconds since admission."""

    available: np.ndarray
    effective_at: np.ndarray
    """A correction is backdated to the time of the event that it replaces."""
    superseded_at: np.ndarray
    """The time at which a later version became available, or NEVER."""

    def get_visible_mask(self, hour: int) -> np.ndarray:
        return (self.available <= hour * 3600) & (self.superseded_at > hour * 3600)

    def list_revisions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the times at which past events are revised, and for each the effective time of the revised event."""
        is_superseded = self.superseded_at != NEVER
        is_backdated = self.effective_at < self.available
        revision_times = np.concatenate([self.superseded_at[is_superseded], self.available[is_backdated]])
        return revision_times, np.concatenate([self.effective_at[is_superseded], self.effective_at[is_backdated]])


class EncodedEvents(NamedTuple):
    """Event columns in order of availability. The optional ones are set only if events may have been corrected."""

    hour: np.ndarray
    token: np.ndarray
    bin: np.ndarray
    value: np.ndarray
    effective_at: np.ndarray | None = None
    superseded_at: np.ndarray | None = None
    """See `VersionTimes`, also for `effective_at`."""
    rank: np.ndarray | None = None
    """The sort order that the events would have if none had needed a correction."""

    def take(self, rows: slice | np.ndarray) -> EncodedEvents:
        return EncodedEvents._make(None if column is None else column[rows] for column in self)

    def get_version_times(self) -> VersionTimes:
        """Return the correction columns. Availability is known only by bucket, so its first second is used."""
        assert self.effective_at is not None and self.superseded_at is not None
        return VersionTimes(self.hour * 3600 + (self.hour > 0), self.effective_at, self.superseded_at)

    def get_visible_indices(self, hour: int) -> np.ndarray:
        """Return the indices of the events that the prediction at `hour` reads, sorted by `rank` if it is set."""
        if self.rank is None:
            return np.flatnonzero(self.hour < hour)
        rows = np.flatnonzero(self.get_version_times().get_visible_mask(hour))
        return rows[np.argsort(self.rank[rows])]

    def backdate_corrections(self) -> EncodedEvents:
        """Move each correction to the hour of the event that it replaces."""
        if self.effective_at is None:
            return self
        return EncodedEvents(to_hour_bucket(self.effective_at), self.token, self.bin, self.value)

    def as_of(self, hour: int) -> EncodedEvents:
        return self.take(self.get_visible_indices(hour)).backdate_corrections()

    def find_revisions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending buckets in which past events are revised, and for each the earliest affected bucket."""
        if self.effective_at is None:
            return np.empty(0, int), np.empty(0, int)
        revision_hour, affected_hour = map(to_hour_bucket, self.get_version_times().list_revisions())
        order = np.lexsort([affected_hour, revision_hour])
        buckets, first = np.unique(revision_hour[order], return_index=True)
        return buckets, affected_hour[order][first]


NO_EVENTS = EncodedEvents(*(np.empty(0, dtype) for dtype in (np.int32, np.int32, np.uint8, np.float32)))


def concatenate_events(parts: Iterable[EncodedEvents]) -> EncodedEvents:
    """Concatenate `parts` without their correction columns, so each event stays in its hour of availability."""
    columns = zip(*((part.hour, part.token, part.bin, part.value) for part in (NO_EVENTS, *parts)), strict=True)
    return EncodedEvents(*map(np.concatenate, columns))
