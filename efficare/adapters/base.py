"""The types that adapters return, and shared helpers. Downstream code is independent of the input format."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data.alignment import RawEvents
from efficare.io.arrays import to_microseconds
from efficare.io.text import replace_null_markers
from efficare.tasks.base import Samples, TaskSpec
from efficare.utils.jit import jit

STAY_DEFAULTS: dict[str, object] = {
    "name": None,  # the benchmark's name for the stay
    "hours": np.nan,  # NaN while the patient is still in the ICU
    "ended": True,  # True if `hours` is the length of stay, False if it is only the observation window
    "first_event_hour": 0.0,  # if NaN, set from the first qualifying event; a stay without one is dropped
    "age": np.nan,
    "sex": None,
    "ethnicity": None,
    "site": None,
    "mortality": np.nan,
    "death_hour": np.nan,  # infinite if there was no death, NaN if unknown
    "phenotypes": None,
    "survival_days": np.nan,  # from admission to death in or after hospital; infinite if no death is recorded
    "hospital_days": np.nan,
    "excluded": False,  # not in the cohort, but its events may still belong to an overlapping stay
}


class Block(Protocol):
    @property
    def input_bytes(self) -> int: ...

    def read(self) -> pa.RecordBatch: ...


class Chunk(Protocol):
    @property
    def estimated_rows(self) -> int: ...

    def iter_blocks(self) -> Iterable[Block]: ...


@dataclass
class EventSource:
    """An event table, as its chunks and the function that converts a block to canonical events."""

    name: str
    chunks: Sequence[Chunk]
    to_events: Callable[[pa.RecordBatch], RawEvents]
    has_event_ids: bool = False
    is_user_export: bool = False
    """Whether to validate the rows. A published format specifies the meaning of its values."""
    distinct: bool = False
    """Whether to deduplicate equal events of a stay, even if their event ids differ."""
    drops_duplicates: bool = False
    """Whether to deduplicate equal events of a stay that have no event id."""
    has_clock_times: bool = False
    """Whether times are timestamps rather than offsets from admission."""


@dataclass
class FormatTask:
    """A task whose labels are part of the input format."""

    type: str
    spec: TaskSpec
    samples: Samples
    """The labels. `stay_index` is a row index into the adapter's stays."""


@dataclass
class SourceData:
    format: str
    stays: pd.DataFrame
    """`stay_id`, `patient_id`, `admitted_at` and any STAY_DEFAULTS columns. Events refer to stays by row index."""
    event_sources: list[EventSource]
    files: list[Path]
    cohort_counts: dict[str, int]
    """The number of stays remaining after each cohort selection step."""
    sources: list[str] = field(default_factory=list)
    """The format's fixed sources, to which the paper's model is limited. Others are discovered from the events."""
    notes: dict[str, int] = field(default_factory=dict)
    splits: Path | None = None
    format_options: dict[str, Any] = field(default_factory=dict)
    labs_are_delayed: bool = True
    """False if lab events are already timestamped with their result time."""
    tasks: list[FormatTask] = field(default_factory=list)
    lookback_hours: float = 0
    """The default for --lookback-hours."""
    lookback_without_limit: tuple[str, ...] = ()
    skipped_tables: list[str] = field(default_factory=list)
    """Optional tables that are missing from the input."""
    scores: pd.DataFrame | None = None
    """`stay_id`, and one column per external score that a model can be compared with."""
    score_scopes: dict[str, dict[str, object]] = field(default_factory=dict)
    """The `task` and `first_hour` of each score, if the mapping specifies them."""
    item_rules: list[str] = field(default_factory=list)
    """The labels of the mapping's item rules that must match at least one row."""
    accepted_checks: dict[str, str] = field(default_factory=dict)
    """The evidence for each check that failed in the adapter and is listed in --accept."""
    has_shifted_dates: bool = False
    """Whether de-identification shifted dates per patient, so that dates are not comparable between patients."""


def compute_hours_between(start: pd.Series, end: pd.Series) -> pd.Series:
    return (end - start) / pd.Timedelta(hours=1)


def coalesce_values(preferred: pa.DictionaryArray, other: pa.DictionaryArray) -> pa.DictionaryArray:
    """Return `preferred`, with `other` in the rows where it is blank or masked by de-identification (`___`)."""
    unique_strings = pa.concat_arrays([preferred.dictionary, other.dictionary])
    unique_strings = pc.if_else(pc.equal(pc.utf8_trim_whitespace(unique_strings), "___"), "", unique_strings)
    preferred_indices = preferred.indices.to_numpy()
    other_indices = other.indices.to_numpy() + len(preferred.dictionary)
    is_missing = np.asarray(replace_null_markers(unique_strings).is_null())
    indices = np.where(is_missing[preferred_indices], other_indices, preferred_indices)
    return pa.DictionaryArray.from_arrays(indices, unique_strings, safe=False)


class StayWindows:
    """An index of stays by patient, for finding the stays whose time window contains an event."""

    def __init__(self, patient_ids: pd.Series, start: pd.Series, end: pd.Series) -> None:
        self.patient_index_by_stay, patients = pd.factorize(patient_ids)
        self.patient_ids = pa.array(patients.to_numpy())
        self.sorted_stay_indices = np.argsort(self.patient_index_by_stay, kind="stable")
        sorted_patient_indices = self.patient_index_by_stay[self.sorted_stay_indices]
        self.patient_offsets = np.searchsorted(sorted_patient_indices, np.arange(len(patients) + 1))
        self.start, self.end = (to_microseconds(pa.array(times, pa.timestamp("us"))) for times in (start, end))

    def find_row_stay_pairs(
        self, patient: np.ndarray, time: np.ndarray, linked_stay: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (row, stay) index pairs for each row's `linked_stay` and other stays containing `time`. -1 is none."""
        linked_stay = np.full(len(patient), -1) if linked_stay is None else linked_stay
        return _find_row_stay_pairs(
            patient, time, linked_stay, self.patient_offsets, self.sorted_stay_indices, self.start, self.end
        )


@jit()
def _find_row_stay_pairs(
    patient: np.ndarray,
    time: np.ndarray,
    linked_stay: np.ndarray,
    offsets: np.ndarray,
    stays: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    pairs = np.empty((2, 0), np.int32)
    for is_write_pass in (False, True):
        pair_count = 0
        for row in range(len(patient)):
            if patient[row] < 0:
                continue
            for index in range(offsets[patient[row]], offsets[patient[row] + 1]):
                stay = stays[index]
                if stay == linked_stay[row] or start[stay] <= time[row] <= end[stay]:
                    if is_write_pass:
                        pairs[0, pair_count] = row
                        pairs[1, pair_count] = stay
                    pair_count += 1
        if not is_write_pass:
            pairs = np.empty((2, pair_count), np.int32)
    return pairs[0], pairs[1]
