"""Collation of ragged batches: the events of several stays, concatenated without padding."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from efficare.data.encoded import EncodedEvents, concatenate_events
from efficare.data.stays import Stays
from efficare.data.vocabulary import UNKNOWN, Vocabulary
from efficare.utils.jit import jit

DEMOGRAPHIC_FEATURE_COUNT = 8
# For weight in kg and height in cm: the plausible minimum and maximum, the mean and the standard deviation.
BODY_MEASURE_STATISTICS = np.array([[0.3, 500, 80, 25], [20, 250, 170, 12]], np.float32)
AGE_MEAN = 65
AGE_STD = 20
NOT_SELECTED = -1


@dataclass(frozen=True)
class Batch:
    """A row is one hour of one stay. A segment is one source's events in one row."""

    stay_offsets: np.ndarray
    """Shape (stays + 1,): offsets into rows. In a batch of a `DeviceEventStore`, this is a tensor on the device."""
    hour: torch.Tensor
    """Shape (rows,): the hour bucket within the stay."""
    distinct_hours: torch.Tensor
    hour_index: torch.Tensor
    """Shape (rows,): indices into `distinct_hours`."""
    segment_offsets: torch.Tensor
    """Shape (rows × sources + 1,): offsets into events."""
    tokens: torch.Tensor
    """The vocabulary tokens that occur in the batch, ascending."""
    source_offsets: np.ndarray
    """Shape (sources + 1,): offsets into `tokens`."""
    token: torch.Tensor
    """Shape (events,): indices into `tokens`."""
    bin: torch.Tensor
    value: torch.Tensor
    demographics: torch.Tensor
    """Age, sex, weight and height with their presence flags, with one entry per change."""
    demographics_index: torch.Tensor
    source_index: np.ndarray | None = None
    """Shape (events,): indices into the concatenated events that were passed to `collate_stays`."""
    cached_features: torch.Tensor | None = None
    """Shape (rows, features): the stored result of `Network.compute_cacheable_features`, if its weights are frozen."""
    selected_rows: torch.Tensor | None = None
    """The rows whose outputs are required, if the host does not know them. The last row is repeated as padding."""
    gate: torch.Tensor | None = None
    """Shape (events,): a multiplier on each event. Attribution differentiates by it, over copies of one stay."""
    state: Mapping[str, np.ndarray] | None = None
    """The recurrent state from previous hours, with one row per stay. The Numba kernels update it in place."""
    generator: torch.Generator | None = None
    """The RNG for dropout. Concurrent batches would draw from torch's global RNG in a nondeterministic order."""

    def dropout(self, values: torch.Tensor, probability: float) -> torch.Tensor:
        if not probability:
            return values
        mask = torch.empty_like(values).bernoulli_(1 - probability, generator=self.generator)
        return values * mask.div_(1 - probability)

    def get_state(self, name: str, *shape: int) -> np.ndarray:
        """Return the state array `name`, or zeros if the batch has no state."""
        shape = (len(self.stay_offsets) - 1, *shape)
        return np.zeros(shape, np.float32) if self.state is None else self.state[name].reshape(shape)

    def get_event_segments(self, event_count: int | None = None) -> torch.Tensor:
        """Return the segment index of each of the first `event_count` events. Padding events get the next index."""
        event_count = len(self.token) if event_count is None else event_count
        offsets = torch.nn.functional.pad(self.segment_offsets, (0, 1), value=event_count).clamp(max=event_count)
        return torch.repeat_interleave(offsets.diff(), output_size=event_count)

    def get_selected_rows(self, output_counts: np.ndarray) -> torch.Tensor:
        """Return the ascending indices of the rows with a nonzero output count."""
        if self.selected_rows is not None:
            return self.selected_rows
        return copy_to_device(np.flatnonzero(output_counts), self.hour.device)

    def build_output_index(self, rows: np.ndarray | torch.Tensor) -> torch.Tensor:
        """Return each batch row's index in `rows`, or NOT_SELECTED."""
        indices = torch.arange(len(rows), device=self.hour.device)
        return torch.full_like(self.hour, NOT_SELECTED).index_copy_(0, copy_to_device(rows, self.hour.device), indices)

    @property
    def source_count(self) -> int:
        return len(self.source_offsets) - 1

    def to(self, device: torch.device) -> Batch:
        if device.type == "cpu":
            return self
        tensors = {name: value for name, value in vars(self).items() if torch.is_tensor(value)}
        copies: dict = {name: copy_to_device(tensor, device) for name, tensor in tensors.items()}
        return replace(self, **copies)


@cache
def get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def copy_to_device(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to `device`. A GPU copy uses pinned memory and a separate stream, to overlap compute without blocking."""
    tensor = torch.as_tensor(values)
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    compute_stream = torch.cuda.current_stream(device)
    transfer_stream = get_copy_stream(device)
    with torch.cuda.stream(transfer_stream):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    compute_stream.wait_stream(transfer_stream)
    tensor.record_stream(compute_stream)
    return tensor


@contextmanager
def enter_inference_mode(device: torch.device) -> Iterator[None]:
    """Disable gradients and select `device`, since the current CUDA device is thread-local and defaults to 0."""
    with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
        yield


class BatchStart(NamedTuple):
    """The first hour and initial demographics of each stay in a batch."""

    hour: np.ndarray
    demographics: np.ndarray

    @classmethod
    def from_stays(cls, stays: Stays) -> BatchStart:
        return cls.from_demographics(encode_demographics(stays.age, stays.female))

    @classmethod
    def from_demographics(cls, demographics: np.ndarray) -> BatchStart:
        """Start each stay at admission."""
        return cls(np.zeros(len(demographics), int), demographics)


def encode_demographics(age: np.ndarray, female: np.ndarray) -> np.ndarray:
    values = np.stack([(age - AGE_MEAN) / AGE_STD, female], axis=1)
    table = np.zeros((len(age), DEMOGRAPHIC_FEATURE_COUNT), np.float32)
    table[:, 0:4:2] = np.nan_to_num(values)
    table[:, 1:4:2] = ~np.isnan(values)
    return table


def merge_demographics(demographics: np.ndarray, updates: np.ndarray) -> np.ndarray:
    """Update one stay's (value, presence flag) pairs with those that are present in `updates`."""
    return np.where(np.repeat(updates[1::2], 2), updates, demographics)


def collate_stays(
    stays: Stays | BatchStart,
    stay_events: Sequence[EncodedEvents],
    vocabulary: Vocabulary,
    hours: np.ndarray,
    event_offsets: np.ndarray | None = None,
) -> Batch:
    """Collate `hours` buckets of each stay, from admission or from a `BatchStart`. Events must be in time order.

    `stay_events` has one entry per stay, unless `event_offsets` delimits the stays in its concatenation.
    """
    start = stays if isinstance(stays, BatchStart) else BatchStart.from_stays(stays)
    events = concatenate_events(stay_events)
    if event_offsets is None:
        event_offsets = np.cumsum([0, *(len(stay.hour) for stay in stay_events)])
    stay_offsets = np.concatenate([[0], np.cumsum(hours)])
    bucket = events.hour - np.repeat(start.hour.astype(np.int32), np.diff(event_offsets))
    event_layout = (bucket, events.token, event_offsets, stay_offsets)
    segment_offsets, order = _sort_by_segment(*event_layout, vocabulary.source, len(vocabulary.sources))
    sorted_events = (segment_offsets, events.token.take(order), events.bin.take(order), events.value.take(order))
    demographics = _compute_demographics(
        *event_layout, start.demographics, events.value, vocabulary.role, vocabulary.role_factor
    )
    hour = np.arange(stay_offsets[-1]) + np.repeat(start.hour - stay_offsets[:-1], hours)
    return build_batch(vocabulary, stay_offsets, hour, sorted_events, demographics, source_index=order)


def build_batch(
    vocabulary: Vocabulary,
    stay_offsets: np.ndarray,
    hour: np.ndarray,
    events: tuple[np.ndarray, ...],
    demographics: tuple[np.ndarray, np.ndarray],
    **optional_fields: Any,
) -> Batch:
    """`events` has segment offsets, token ids, bins and values. `demographics` has a table and each row's index."""
    segment_offsets, token_ids, bins, value = events
    tokens, token = _renumber_densely(token_ids, len(vocabulary))
    distinct_hours, hour_index = _renumber_densely(hour.astype(np.int32), hour.max(initial=0) + 1)
    return Batch(
        stay_offsets=stay_offsets,
        hour=torch.from_numpy(hour),
        distinct_hours=torch.from_numpy(distinct_hours),
        hour_index=torch.from_numpy(hour_index).long(),
        segment_offsets=torch.from_numpy(segment_offsets),
        tokens=torch.from_numpy(tokens),
        source_offsets=np.searchsorted(vocabulary.source[tokens], np.arange(len(vocabulary.sources) + 1)),
        token=torch.from_numpy(token),
        bin=torch.from_numpy(bins),
        value=torch.from_numpy(value),
        demographics=torch.from_numpy(demographics[0]),
        demographics_index=torch.from_numpy(demographics[1]),
        **optional_fields,
    )


@jit()
def _sort_by_segment(
    hour: np.ndarray,
    token: np.ndarray,
    event_offsets: np.ndarray,
    stay_offsets: np.ndarray,
    token_sources: np.ndarray,
    source_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the segment offsets, and the order of a stable counting sort of the known events in the batch's hours."""
    segment = np.full(len(hour), -1, np.int32)
    offsets = np.zeros(stay_offsets[-1] * source_count + 2, np.int64)
    for stay in range(len(stay_offsets) - 1):
        for event in range(event_offsets[stay], event_offsets[stay + 1]):
            if token[event] != UNKNOWN and 0 <= hour[event] < stay_offsets[stay + 1] - stay_offsets[stay]:
                segment[event] = (stay_offsets[stay] + hour[event]) * source_count + token_sources[token[event]]
                offsets[segment[event] + 2] += 1
    for index in range(1, len(offsets)):
        offsets[index] += offsets[index - 1]
    order = np.empty(offsets[-1], np.int64)
    for event in range(len(segment)):
        if segment[event] >= 0:
            order[offsets[segment[event] + 1]] = event
            offsets[segment[event] + 1] += 1
    return offsets[:-1], order


@jit()
def _renumber_densely(ids: np.ndarray, id_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Overwrite `ids` with indices into their ascending unique values, and return both. This is a fast `np.unique`."""
    index_of_id = np.zeros(id_count, np.int32)
    for position in range(len(ids)):
        index_of_id[np.uint32(ids[position])] = 1
    unique_ids = np.empty(id_count, np.int64)
    unique_count = 0
    for value in range(id_count):
        is_present = index_of_id[value]
        unique_ids[unique_count], index_of_id[value] = value, unique_count
        unique_count += is_present
    for position in range(len(ids)):
        ids[position] = index_of_id[np.uint32(ids[position])]
    return unique_ids[:unique_count], ids


@jit()
def _compute_demographics(
    hour: np.ndarray,
    token: np.ndarray,
    event_offsets: np.ndarray,
    stay_offsets: np.ndarray,
    initial_demographics: np.ndarray,
    value: np.ndarray,
    role: np.ndarray,
    role_factor: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the demographics table and each row's index into it. Weight and height are forward-filled by hour."""
    table = np.zeros((stay_offsets[-1], DEMOGRAPHIC_FEATURE_COUNT), np.float32)
    row_index = np.empty(stay_offsets[-1], np.int64)
    last_index = -1
    for stay in range(len(initial_demographics)):
        current = initial_demographics[stay].copy()
        event = event_offsets[stay]
        for bucket in range(stay_offsets[stay + 1] - stay_offsets[stay]):
            changed = bucket == 0
            while event < event_offsets[stay + 1] and hour[event] <= bucket:
                if token[event] != UNKNOWN and role[token[event]] >= 0:
                    measure = role[token[event]]
                    amount = value[event] * role_factor[token[event]]
                    minimum, maximum, mean, std = BODY_MEASURE_STATISTICS[measure]
                    if minimum <= amount <= maximum:
                        current[4 + 2 * measure] = (amount - mean) / std
                        current[5 + 2 * measure] = 1
                        changed = True
                event += 1
            if changed:
                last_index += 1
                for column in range(DEMOGRAPHIC_FEATURE_COUNT):  # assigning a row would take seconds to compile
                    table[last_index, column] = current[column]
            row_index[stay_offsets[stay] + bucket] = last_index
    return table[: last_index + 1], row_index
