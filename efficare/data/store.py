"""Flat arrays of encoded and sorted events, from which a batch is selected by stay indices.

Training reads each stay in every epoch, so it is encoded and sorted only once. A stay's events are contiguous, and a
batch is a concatenation of ranges: in Numba on the host, or in PyTorch with static shapes on a device.
"""

import math
import os
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor
from torch.nn.functional import pad

from efficare.data.collate import DEMOGRAPHIC_FEATURE_COUNT, Batch, build_batch
from efficare.data.events import splitmix64
from efficare.data.stays import Stays
from efficare.data.vocabulary import Vocabulary
from efficare.utils.errors import require
from efficare.utils.jit import jit


class InputDropout(NamedTuple):
    """Event and hour dropout probabilities. On the host, the mask depends only on the seed and the stay."""

    events: float = 0.0
    hours: float = 0.0
    seed: int = 0


NO_DROPOUT = InputDropout()


@dataclass
class Allocator:
    """Allocates arrays in memory up to `free_bytes`, and the rest in memory-mapped files, which the OS pages in."""

    free_bytes: float = math.inf

    def allocate_zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        if byte_count <= self.free_bytes:
            self.free_bytes -= byte_count
            return np.zeros(shape, dtype)
        directory = tempfile.gettempdir()
        message = f"{directory} has no space for {byte_count / 1e9:.1f} GB of events; set TMPDIR, or raise --cache-gb"
        require(byte_count < shutil.disk_usage(directory).free, message)
        # The file has no name, so other users cannot open it, and it does not outlive a killed process.
        with tempfile.TemporaryFile() as file:
            os.posix_fallocate(file.fileno(), 0, byte_count)  # a full disk would otherwise kill the process later
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))


class EventStore:
    """The first `max_hours` hours of `stays`, in the layout of one large `Batch` whose tokens are vocabulary ids."""

    def __init__(
        self, stays: Stays, max_hours: int, vocabulary: Vocabulary, batches: Iterable[Batch], allocator: Allocator
    ) -> None:
        """`batches` must contain `stays` in order."""
        self.stays = stays
        self.vocabulary = vocabulary
        self.allocator = allocator
        self.source_count = len(vocabulary.sources)
        self.stay_offsets = np.concatenate([[0], np.cumsum(np.minimum(stays.bucket_counts, max_hours))])
        # One extra element keeps index 0 valid in an empty store.
        row_capacity, event_capacity = self.stay_offsets[-1] + 1, stays.events.sum() + 1
        self.segment_offsets = allocator.allocate_zeros((row_capacity * self.source_count + 1,), np.int64)
        self.demographics_index = allocator.allocate_zeros((row_capacity,), np.int32)
        self.token = allocator.allocate_zeros((event_capacity,), np.int16 if len(vocabulary) < 1 << 15 else np.int32)
        self.bin = allocator.allocate_zeros((event_capacity,), np.uint8)
        self.value = allocator.allocate_zeros((event_capacity,), np.float32)
        self.use_cached_features = False
        self.cached_features = np.empty((0, 0), np.float32)
        """Shape (rows, features): see `Batch.cached_features`."""
        demographics = [np.zeros((1, DEMOGRAPHIC_FEATURE_COUNT), np.float32)]
        row = event = 0
        demographics_count = 1
        for batch in batches:
            rows, events = slice(row, row + len(batch.hour)), slice(event, event + len(batch.token))
            segments = slice(rows.start * self.source_count, rows.stop * self.source_count + 1)
            self.segment_offsets[segments] = batch.segment_offsets.numpy() + event
            self.demographics_index[rows] = batch.demographics_index.numpy() + demographics_count
            self.token[events] = batch.tokens.numpy().astype(self.token.dtype).take(batch.token.numpy())
            self.bin[events], self.value[events] = batch.bin.numpy(), batch.value.numpy()
            demographics.append(batch.demographics.numpy())
            row, event, demographics_count = rows.stop, events.stop, demographics_count + len(batch.demographics)
        self.demographics = np.concatenate(demographics)
        self.hour_counts = np.diff(self.stay_offsets)
        self.event_counts = np.diff(self.segment_offsets[self.stay_offsets * self.source_count])

    def select_batch(self, stay_indices: np.ndarray, dropout: InputDropout = NO_DROPOUT) -> Batch:
        hour_counts = self.hour_counts[stay_indices]
        stay_offsets = np.concatenate([[0], np.cumsum(hour_counts)])
        hour = np.arange(stay_offsets[-1]) - np.repeat(stay_offsets[:-1], hour_counts)
        rows = hour + np.repeat(self.stay_offsets[stay_indices], hour_counts)
        seeds = (self.stays.stay[stay_indices].astype(np.int64) + (dropout.seed << 32)).astype(np.uint64)
        arrays = (self.segment_offsets, self.token, self.bin, self.value)
        sizes = (self.source_count, self.event_counts[stay_indices].sum())
        events = _select_events(arrays, rows, stay_offsets, *sizes, seeds, dropout.events, dropout.hours)
        demographics_index = self.demographics_index[rows]
        is_change = np.diff(demographics_index, prepend=-1) != 0
        demographics = (self.demographics[demographics_index[is_change]], np.cumsum(is_change) - 1)
        cached = torch.from_numpy(self.cached_features.take(rows, axis=0)) if self.use_cached_features else None
        return build_batch(self.vocabulary, stay_offsets, hour, events, demographics, cached_features=cached)

    def set_cached_features(self, parts: Iterable[np.ndarray]) -> None:
        """Store consecutive blocks of per-row features, which later batches include."""
        row = 0
        for part in parts:
            if not len(self.cached_features):
                self.cached_features = self.allocator.allocate_zeros((self.stay_offsets[-1], part.shape[1]), np.float32)
            self.cached_features[row : row + len(part)] = part
            row += len(part)
        self.use_cached_features = True


@jit(inline="always")
def _is_dropped(seed: np.uint64, index: int, probability: float) -> bool:
    threshold = np.uint64(probability * (1 << 24))
    return probability > 0 and (splitmix64(seed + np.uint64(index)) >> np.uint64(40)) < threshold


@jit()
def _select_events(
    arrays: tuple,
    rows: np.ndarray,
    stay_offsets: np.ndarray,
    source_count: int,
    max_event_count: int,
    seeds: np.ndarray,
    event_dropout: float,
    hour_dropout: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the segment offsets, tokens, bins and values of the store's `rows`, without the dropped events."""
    store_offsets, store_token, store_bin, store_value = arrays
    offsets = np.zeros(len(rows) * source_count + 1, np.int64)
    token = np.empty(max_event_count, np.int32)
    bins = np.empty(max_event_count, np.uint8)
    value = np.empty(max_event_count, np.float32)
    count = np.uint64(0)
    for stay in range(len(seeds)):
        hour_seed = splitmix64(seeds[stay])
        event_seed = splitmix64(hour_seed) - np.uint64(store_offsets[rows[stay_offsets[stay]] * source_count])
        for row in range(stay_offsets[stay], stay_offsets[stay + 1]):
            is_hour_dropped = _is_dropped(hour_seed, row - stay_offsets[stay], hour_dropout)
            for source in range(source_count):
                segment = rows[row] * source_count + source
                start = np.uint64(store_offsets[segment])
                for event in range(start, start if is_hour_dropped else np.uint64(store_offsets[segment + 1])):
                    token[count], bins[count], value[count] = store_token[event], store_bin[event], store_value[event]
                    count += np.uint64(not _is_dropped(event_seed, event, event_dropout))
                offsets[row * source_count + source + 1] = count
    return offsets, token[:count], bins[:count], value[:count]


def expand_ranges(starts: Tensor, lengths: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Concatenate index ranges, zero-padded to `size`. Return their offsets, the indices, and each index's rank."""
    offsets = pad(lengths.cumsum(0), (1, 0))
    position = torch.arange(size, device=starts.device)
    range_index = torch.searchsorted(offsets, position, right=True) - 1
    rank = (position - offsets[range_index]) * (position < offsets[-1])
    return offsets, pad(starts, (0, 1))[range_index] + rank, rank


class DeviceEventStore:
    """A copy of an `EventStore` on a device. Its batches have static shapes, and need no value from the host."""

    def __init__(self, store: EventStore, device: torch.device) -> None:
        def upload(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        self.padding_stay = len(store.stays)
        """A stay index that selects no rows."""
        self.stay_offsets, self.hour_counts = upload(store.stay_offsets), upload(np.append(store.hour_counts, 0))
        self.segment_offsets = upload(store.segment_offsets)
        self.token, self.bin, self.value = map(upload, (store.token, store.bin, store.value))
        self.demographics, self.demographics_index = upload(store.demographics), upload(store.demographics_index)
        self.hours = torch.arange(store.hour_counts.max(initial=1), device=device)
        self.tokens = torch.arange(len(store.vocabulary), device=device)
        self.source_offsets = np.searchsorted(store.vocabulary.source, np.arange(store.source_count + 1))

    def select_batch(
        self, stay_indices: Tensor, row_count: int, event_count: int, dropout: InputDropout = NO_DROPOUT
    ) -> Batch:
        """Return `EventStore.select_batch`, padded. Padding rows are in no stay, and padding events in no segment."""
        device = stay_indices.device
        source_count = len(self.source_offsets) - 1
        stay_offsets, rows, hour = expand_ranges(
            self.stay_offsets[stay_indices], self.hour_counts[stay_indices], row_count
        )
        row = torch.arange(row_count, device=device)
        has_events = row < stay_offsets[-1]
        if dropout.hours:
            has_events &= torch.rand(row_count, device=device) >= dropout.hours
        bounds = self.segment_offsets[rows[:, None] * source_count + torch.arange(source_count + 1, device=device)]
        sizes = bounds.diff() * has_events[:, None]
        segment_offsets, event, _ = expand_ranges(bounds[:, :-1].flatten(), sizes.flatten(), event_count)
        if dropout.events:
            is_kept = torch.rand(event_count, device=device) >= dropout.events
            kept_counts, event, _ = expand_ranges(event, is_kept, event_count)
            segment_offsets = kept_counts[segment_offsets]
        demographics_index = self.demographics_index[rows]
        is_change = demographics_index != demographics_index.roll(1)
        return Batch(
            stay_offsets=stay_offsets,  # type: ignore[arg-type]
            hour=hour,
            distinct_hours=self.hours,
            hour_index=hour,
            segment_offsets=segment_offsets,
            tokens=self.tokens,
            source_offsets=self.source_offsets,
            token=self.token[event].int(),
            bin=self.bin[event],
            value=self.value[event],
            demographics=self.demographics[demographics_index],
            demographics_index=(row * is_change).cummax(0).values,
        )
