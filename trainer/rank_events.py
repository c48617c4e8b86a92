"""Assigns stays to ranks, and holds one rank's events of a split in memory or on its GPU.

Each rank reads its row groups once, through Petastorm, so a host holds one copy of each event.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from efficare.data.collate import Batch, collate_stays, copy_to_device, enter_inference_mode
from efficare.data.stays import Stays
from efficare.data.store import Allocator, DeviceEventStore, EventStore
from efficare.data.vocabulary import Vocabulary
from efficare.models.base import Network
from efficare.models.kernels.pool import POOLINGS
from efficare.models.kernels.simd import LANES
lazy from efficare.data.dataset import MODEL_COLUMNS, Dataset, encode_row_group
lazy from efficare.data.reading import split_by_row_group
lazy from efficare.utils.console import log_info
lazy from efficare.utils.workers import map_in_threads
lazy from trainer.petastorm_adapter import create_batch_reader

# Compute cost of one hour, in units of one event.
HOUR_COST = 100
# The activations of a forward pass without gradients. On the host, malloc would map larger arrays anew in each pass.
INFERENCE_BATCH_BYTES = {"cpu": 24e6, "cuda": 1e9}
SEGMENT_BYTES = 4 * POOLINGS * LANES
SELECTED_ROW_BYTES = 15_000
# The events may take this fraction of a GPU's free memory. The rest is for activations.
MAX_RESIDENT_FRACTION = 0.5


def estimate_costs(stays: Stays, max_hours: int) -> np.ndarray:
    hours = np.minimum(stays.bucket_counts, max_hours)
    return stays.events * hours / stays.bucket_counts + HOUR_COST * hours


def split_by_cost(costs: np.ndarray, count: int) -> list[slice]:
    """Return up to `count` contiguous, non-empty slices of about equal total cost."""
    midpoints = np.cumsum(costs) - costs / 2
    offsets = np.searchsorted(midpoints, np.arange(1, count) * costs.sum() / count).tolist()
    return [slice(start, stop) for start, stop in pairwise([0, *offsets, len(costs)]) if start < stop]


def assign_ranks(stays: Stays, world_size: int, max_hours: int) -> np.ndarray:
    """Return each stay's rank. Each row group goes to the rank with the lowest total cost so far."""
    _, stay_group = np.unique(stays.row_group_id, return_inverse=True)
    rank_costs = np.zeros(world_size)
    group_ranks = []
    for cost in np.bincount(stay_group, estimate_costs(stays, max_hours)):
        group_ranks.append(rank_costs.argmin())
        rank_costs[group_ranks[-1]] += cost
    return np.array(group_ranks, int)[stay_group]


def read_event_store(
    dataset: Dataset, vocabulary: Vocabulary, stays: Stays, max_hours: int, allocator: Allocator, thread_count: int
) -> EventStore:
    """Read the events of `stays` through Petastorm, and encode and sort them on `thread_count` threads."""
    groups = list(map(stays.take, split_by_row_group(stays)))
    locations = [dataset.row_groups.get(int(group.row_group_id[0])) for group in groups]
    map_item_ids = dataset.build_item_id_mapper(vocabulary)

    def collate_row_group(job: tuple[Stays, dict[str, np.ndarray] | None]) -> Batch:
        group, columns = job
        events = encode_row_group(columns and columns | {"item": map_item_ids(columns["item"])}, vocabulary, group)
        return collate_stays(group, events, vocabulary, np.minimum(group.bucket_counts, max_hours))

    stored = [location for location in locations if location]
    with dataset.wrap_read_errors(), create_batch_reader(stored, MODEL_COLUMNS) if stored else nullcontext() as reader:
        jobs = zip(groups, (location and next(reader)._asdict() for location in locations), strict=True)  # type: ignore[arg-type]
        return EventStore(
            stays, max_hours, vocabulary, map_in_threads(collate_row_group, jobs, thread_count), allocator
        )


class RankEvents:
    """One rank's events of a split. A GPU keeps a copy if it fits, and otherwise receives each batch from the host."""

    def __init__(self, store: EventStore, device: torch.device, thread_count: int) -> None:
        self.store = store
        self.device = device
        self.thread_count = thread_count
        self.resident: DeviceEventStore | None = None
        if device.type == "cuda":
            byte_count = sum(array.nbytes for array in vars(store).values() if isinstance(array, np.ndarray))
            if byte_count <= MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]:
                self.resident = DeviceEventStore(store, device)
            else:
                log_info(f"{byte_count / 1e9:.1f} GB of events do not fit on the GPU, so they are streamed to it.")

    def map_batches(
        self, function: Callable[[Batch, np.ndarray], Tensor], output_counts: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Call `function`, without gradients, on consecutive batches of all stays and their rows' `output_counts`."""
        store = self.store

        def process_stays(part: slice) -> np.ndarray:
            stay_indices = np.arange(part.start, part.stop)
            rows = slice(store.stay_offsets[part.start], store.stay_offsets[part.stop])
            with enter_inference_mode(self.device):
                if self.resident:
                    sizes = (int(rows.stop - rows.start), int(store.event_counts[part].sum()))
                    batch = self.resident.select_batch(copy_to_device(stay_indices, self.device), *sizes)
                else:
                    batch = store.select_batch(stay_indices).to(self.device)
                return function(batch, output_counts[rows]).cpu().numpy()

        selected_counts = np.diff(np.flatnonzero(output_counts).searchsorted(store.stay_offsets))
        costs = SEGMENT_BYTES * store.source_count * store.hour_counts + SELECTED_ROW_BYTES * selected_counts
        batch_count = math.ceil(costs.sum() / INFERENCE_BATCH_BYTES[self.device.type])
        parts = split_by_cost(costs, max(self.thread_count, batch_count))
        return map_in_threads(process_stays, parts, 1 if self.resident else self.thread_count)

    def cache_features(self, network: Network, output_counts: np.ndarray) -> None:
        """Store the outputs of the network's frozen layers, for the store's rows that have a nonzero count."""
        self.store.set_cached_features(self.map_batches(network.compute_cacheable_features, output_counts))
