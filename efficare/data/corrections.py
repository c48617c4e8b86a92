"""Resolution of corrections: among rows with the same event_id, each version supersedes the previous one.

A prediction reads the version that was current at its hour, backdated to the time that it would have had if the first
version had been correct. The result is independent of the order in which the rows arrive.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from efficare.data.alignment import DIGEST_MASK, HAS_STORE_TIME, IS_INPUT, IS_SECOND, RETRACTS
from efficare.data.events import NEVER
from efficare.data.row_status import RowStatus
from efficare.utils.jit import jit


class ResolvedVersions(NamedTuple):
    """Arrays with one entry per event. Times are seconds since admission."""

    status: np.ndarray
    effective_at: np.ndarray
    """For a correction, the time at which it would have been available if the first version had been correct."""
    superseded_at: np.ndarray
    """The time at which a later version became available, or NEVER."""


def resolve_corrections(stay: np.ndarray, events: Mapping[str, np.ndarray] | np.ndarray) -> ResolvedVersions:
    """Resolve the versions of `events`, which has `event_id`, `version`, `available`, `charted` and `flags`."""
    event_id, version, available, charted, flags = (
        np.ascontiguousarray(events[name]) for name in ("event_id", "version", "available", "charted", "flags")
    )
    resolved = ResolvedVersions(np.zeros(len(stay), np.int8), available.copy(), np.full(len(stay), NEVER, np.int32))
    key = event_id + stay
    (versioned_rows,) = np.nonzero(pd.Index(key).duplicated(keep=False) & (event_id != 0))
    if len(versioned_rows):
        order = versioned_rows[np.lexsort([column[versioned_rows] for column in (flags, available, version, key)])]
        offsets = np.flatnonzero(np.concatenate([[True], key[order][1:] != key[order][:-1], [True]]))
        _resolve_versions(order, offsets, version, available, charted, flags, *resolved)
    return resolved


@jit()
def _resolve_versions(
    order: np.ndarray,
    offsets: np.ndarray,
    version: np.ndarray,
    available: np.ndarray,
    charted: np.ndarray,
    flags: np.ndarray,
    status: np.ndarray,
    effective_at: np.ndarray,
    superseded_at: np.ndarray,
) -> None:
    for group in range(len(offsets) - 1):
        rows = order[offsets[group] : offsets[group + 1]]
        _mark_duplicates(rows, version, flags, status)
        rows = rows[status[rows] == RowStatus.KEPT.value]
        _compute_superseded_times(rows, version, available, superseded_at)

        first = -1
        is_retracted = False
        for row in rows:
            if not flags[row] & IS_INPUT:
                # A retraction without a store time may sort before the row that it retracts.
                is_retracted |= first < 0 and flags[row] & (RETRACTS | HAS_STORE_TIME) == RETRACTS
                continue
            if first < 0:
                first = row
            if version[row] == version[first]:
                superseded_at[row] = 0 if is_retracted else superseded_at[row]
            elif flags[first] & HAS_STORE_TIME:
                effective_at[row] = min(available[row], max(charted[row], available[first]))
            else:
                delay = available[first] - charted[first]
                effective_at[row] = min(available[row], max(0, charted[row] + delay))
            # No prediction reads a version that is superseded in the hour in which it became available.
            if max(superseded_at[row] - 1, 0) // 3600 <= max(available[row] - 1, 0) // 3600:
                status[row] = RowStatus.REPLACED_BEFORE_IT_COUNTED.value


@jit()
def _mark_duplicates(rows: np.ndarray, version: np.ndarray, flags: np.ndarray, status: np.ndarray) -> None:
    """Mark rows whose digest equals the previous version's as duplicates. Both values of a pair form one version."""
    seen = np.zeros(2, np.bool_)
    for index, row in enumerate(rows):
        if index and (version[row] ^ version[rows[index - 1]]) & DIGEST_MASK:
            seen[:] = False
        pair_index = 1 if flags[row] & IS_SECOND else 0
        if seen[pair_index]:
            status[row] = RowStatus.REPEATS_AN_EVENT_ID.value
        seen[pair_index] = True


@jit()
def _compute_superseded_times(
    rows: np.ndarray, version: np.ndarray, available: np.ndarray, superseded_at: np.ndarray
) -> None:
    next_version_time = earliest_time = NEVER
    for index in range(len(rows) - 1, -1, -1):
        row = rows[index]
        if index + 1 < len(rows) and version[row] != version[rows[index + 1]]:
            next_version_time = earliest_time
        superseded_at[row] = next_version_time
        earliest_time = min(earliest_time, available[row])
