"""Thread pools for work that releases the GIL, and garbage collector and malloc tuning for EffiCare's processes."""

import atexit
import ctypes
import gc
import itertools
import os
import platform
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pkgutil import resolve_name
from typing import Any

lazy from efficare.utils.console import track_progress


def get_cpu_count() -> int:
    return os.process_cpu_count() or 1


def map_in_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], thread_count: int, lookahead: int = 1
) -> Iterator[Result]:
    """Map lazily and in order, with `thread_count + lookahead` jobs in flight. An early exit cancels queued jobs."""
    with ThreadPoolExecutor(thread_count) as pool:
        # `buffersize` excludes the job whose result is being awaited.
        yield from pool.map(function, jobs, buffersize=max(1, thread_count + lookahead - 1))


def map_with_progress[Job, Result](
    title: str,
    function: Callable[[Job], Result],
    jobs: Collection[Job],
    thread_count: int,
    lookahead: int = 1,
    show_progress: bool = True,
) -> Iterator[Result]:
    """Run `map_in_threads` with a progress bar of the completed jobs."""
    with track_progress(title, len(jobs), show_progress) as advance:
        for completed_count, result in enumerate(map_in_threads(function, jobs, thread_count, lookahead), 1):
            advance(completed_count)
            yield result


def prefetch[Result](results: Iterator[Result], lookahead: int = 2) -> Iterator[Result]:
    """Advance an iterator on a background thread, up to `lookahead` results ahead of the caller."""
    sentinel: Any = object()
    prefetched = map_in_threads(lambda _: next(results, sentinel), itertools.repeat(None), 1, lookahead)
    yield from itertools.takewhile(lambda result: result is not sentinel, prefetched)


# Parameter codes of glibc's `mallopt`.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3
MEGABYTE = 1 << 20
# Ten times Python's default, to speed up libraries that are imported later.
GC_THRESHOLD = 20_000


@cache
def import_without_gc(name: str) -> Any:
    """Import `module:function` with garbage collection disabled, which halves the import time of torch."""
    gc.disable()
    try:
        return resolve_name(name)
    finally:
        tune_gc_and_malloc()
        gc.enable()


@cache
def tune_gc_and_malloc() -> None:
    """Exclude existing objects from garbage collection and tune malloc. Call this after importing libraries."""
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    # Triton's bindings print leak warnings at exit unless all objects are collected.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else None)
    if platform.libc_ver()[0] == "glibc":
        # Retain freed memory: pages returned to the OS would have to be zeroed again for the next batch.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * MEGABYTE)
        mallopt(M_TRIM_THRESHOLD, 256 * MEGABYTE)
        mallopt(M_TOP_PAD, 64 * MEGABYTE)
