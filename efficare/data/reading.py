"""Reads the events of selected stays by row group, sequentially or as a parallel map."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from efficare.data.collate import Batch, collate_stays
from efficare.data.dataset import Dataset, encode_row_group
from efficare.data.encoded import EncodedEvents
from efficare.data.stays import Stays
from efficare.data.vocabulary import Vocabulary
from efficare.distributed import SINGLE_PROCESS, ProcessGroup
from efficare.utils.workers import map_with_progress

# More threads would mostly wait for the GIL.
MAX_THREADS = 8
PROBE_STAY_COUNT = 4
PROBE_HOURS = 48


def split_by_row_group(stays: Stays) -> list[np.ndarray]:
    return np.split(np.arange(len(stays)), np.flatnonzero(np.diff(stays.row_group_id)) + 1) if len(stays) else []


def read_row_groups(dataset: Dataset, vocabulary: Vocabulary, stays: Stays) -> Iterator[dict[str, np.ndarray]]:
    """Yield the event columns of each row group that contains one of `stays`, including those of its other stays."""
    groups = [group for group in dict.fromkeys(stays.row_group_id.tolist()) if group in dataset.row_groups]
    return map(dataset.create_reader(vocabulary), groups)


def map_stays[Result](
    dataset: Dataset,
    vocabulary: Vocabulary,
    stays: Stays,
    function: Callable[[Stays, Sequence[EncodedEvents]], Result],
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> Iterator[Result]:
    """Yield the result of `function` for each row group of this rank. Row groups are assigned round-robin."""
    stored_groups = dataset.row_groups
    groups = split_by_row_group(stays)[process_group.rank :: process_group.size]
    read_events = dataset.create_reader(vocabulary)

    def process_row_group(rows: np.ndarray) -> Result:
        group_stays = stays.take(rows)
        group = int(group_stays.row_group_id[0])
        columns = read_events(group) if group in stored_groups else None
        return function(group_stays, encode_row_group(columns, vocabulary, group_stays))

    thread_count = min(process_group.cpu_count, MAX_THREADS)
    yield from map_with_progress(
        "Reading stays", process_row_group, groups, thread_count, 2, show_progress=process_group.is_main_process
    )


def build_probe_batch(dataset: Dataset, vocabulary: Vocabulary, stays: Stays) -> Batch:
    """Return a small batch, of the first PROBE_HOURS of PROBE_STAY_COUNT stays, for testing kernels."""
    probe_stays = stays.take(slice(PROBE_STAY_COUNT))
    events = [stay for part in map_stays(dataset, vocabulary, probe_stays, lambda _, events: events) for stay in part]
    return collate_stays(probe_stays, events, vocabulary, np.minimum(probe_stays.bucket_counts, PROBE_HOURS))
