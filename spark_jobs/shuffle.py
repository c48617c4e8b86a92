"""Jobs as map and reduce functions over Arrow tables. `session.py` runs them on Spark.

Spark's shuffle has a cost per row, so each shuffled row is a block of thousands of events: a compressed Arrow table,
its kind, and the index of its destination shard.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

ANY_SHARD = 0


class ShuffleBlock(NamedTuple):
    shard: int
    kind: str
    content: pa.Buffer


class PartitionInput:
    """The blocks that one shard, or the driver, received. They stay compressed until `take` reads them."""

    def __init__(self, blocks: Iterable[ShuffleBlock]) -> None:
        self.contents: dict[str, list[pa.Buffer]] = defaultdict(list)
        for block in blocks:
            self.contents[block.kind].append(block.content)

    def take(self, kind: str, schema: pa.Schema) -> pa.Table:
        """Remove the blocks of `kind`, and return them as one table."""
        options = pa.ipc.IpcReadOptions(use_threads=False)
        tables = [pa.ipc.open_stream(content, options=options).read_all() for content in self.contents.pop(kind, [])]
        return pa.concat_tables(tables) if tables else schema.empty_table()


@dataclass(frozen=True, kw_only=True)
class Job:
    """A map stage with one task per input, followed by a shuffle and a reduce stage for each of `reducers`."""

    title: str
    context: Any
    """The first argument of every function. It is broadcast once to each executor."""
    inputs: Sequence[Any]
    mapper: Callable[[Any, Any], Iterable[ShuffleBlock]]
    reducers: Sequence[Callable[[Any, int, PartitionInput], Iterable[ShuffleBlock]]] = ()
    """Each is called once for every shard, even one that received no block."""
    shard_count: int = 0
    get_progress: Callable[[], float] | None = None
    """Returns the completed fraction. It is called on the driver."""
    runs_as_udf: bool = False
    """Whether the mapper runs as an Arrow UDF of a DataFrame. Such a job has no reducers."""


def serialize_block(kind: str, table: pa.Table, shard: int = ANY_SHARD) -> ShuffleBlock:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as stream:
        stream.write_table(table)
    return ShuffleBlock(shard, kind, sink.getvalue())


def partition_table(kind: str, table: pa.Table, row_shards: np.ndarray) -> Iterator[ShuffleBlock]:
    """Yield a block for each shard that has rows."""
    # NumPy sorts 16-bit keys in linear time.
    ordered = table.take(np.argsort(row_shards.astype(np.uint16), kind="stable"))
    counts = np.bincount(row_shards)
    starts = np.cumsum(counts) - counts
    for shard in np.flatnonzero(counts).tolist():
        yield serialize_block(kind, ordered.slice(starts[shard], counts[shard]), shard)


def report_progress(directory: Path, task_index: int, amount: int) -> None:
    """Record progress in the name of an empty file, since object stores fail reads of a file being rewritten."""
    (directory / f"{task_index}.{amount}.progress").touch()


def read_total_progress(directory: Path) -> int:
    amount_by_task: dict[str, int] = {}
    for progress_file in directory.glob("*.progress"):
        task_index, amount = progress_file.stem.split(".")
        amount_by_task[task_index] = max(amount_by_task.get(task_index, 0), int(amount))
    return sum(amount_by_task.values())
