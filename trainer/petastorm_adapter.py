"""Lets Petastorm's `make_batch_reader` run on current pyarrow, over row groups in a given order.

Petastorm imports modules and a `ParquetDataset` that pyarrow has removed. Shims are patched into Petastorm's
modules; pyarrow itself is not modified.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import pyarrow as pa

from efficare.data.dataset import open_event_file

RowGroupLocation = tuple[Path, int]
MAX_OPEN_FILES = 128


class RowGroupFilesystem:
    """A virtual filesystem for Petastorm, in which each row group is a separate file."""

    def __init__(self, locations: Sequence[RowGroupLocation]) -> None:
        self.locations = locations
        self.open_file = lru_cache(MAX_OPEN_FILES)(open_event_file)

    def open(self, location: RowGroupLocation) -> Any:
        return self.open_file(location[0])


@dataclass
class Piece:
    path: RowGroupLocation
    open_file_func: Callable[[RowGroupLocation], Any]
    row_group: int = 0
    partition_keys: tuple = ()

    def get_metadata(self) -> SimpleNamespace:
        return SimpleNamespace(num_row_groups=1, schema=self.open_file_func(self.path).schema)

    def read(self, columns: set[str], partitions: None) -> pa.Table:
        return self.open_file_func(self.path).read_row_group(self.path[1], sorted(columns), use_threads=False)


class ParquetDataset:
    metadata = common_metadata = partitions = None

    def __init__(self, path: str, filesystem: RowGroupFilesystem, **_: object) -> None:
        self.fs = filesystem
        self.pieces = [Piece(location, filesystem.open) for location in filesystem.locations]


@cache
def import_patched_petastorm() -> ModuleType:
    removed: dict[str, Any] = {
        "pyarrow.filesystem": SimpleNamespace(LocalFileSystem=None),
        "pyarrow.hdfs": SimpleNamespace(HadoopFileSystem=object),
    }
    sys.modules.update(removed)
    try:
        with warnings.catch_warnings(action="ignore"):
            import petastorm
            from petastorm import arrow_reader_worker, reader
            from petastorm.etl import dataset_metadata
    finally:
        for name in removed:
            del sys.modules[name]
    legacy = SimpleNamespace(ParquetDataset=ParquetDataset, ParquetDatasetPiece=Piece)
    reader.pq = arrow_reader_worker.pq = dataset_metadata.pq = legacy
    arrow_reader_worker.ParquetFile = lambda open_file: open_file
    dataset_metadata._split_row_groups_from_footers = lambda dataset: dataset.pieces
    # Row groups are otherwise queued three at a time, and a reader that outruns the queue sleeps for 0.1 s.
    reader._VENTILATE_EXTRA_ROWGROUPS = sys.maxsize
    return petastorm


def create_batch_reader(locations: Sequence[RowGroupLocation], columns: list[str]) -> Any:
    """Read on the calling thread: Petastorm's worker threads do not preserve order, and contend for the GIL."""
    return import_patched_petastorm().make_batch_reader(
        "file:///row-groups",  # each row group location includes its path
        schema_fields=columns,
        filesystem=RowGroupFilesystem(locations),
        reader_pool_type="dummy",
        shuffle_row_groups=False,
    )
