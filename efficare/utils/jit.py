"""A Numba JIT decorator whose disk cache is invalidated when a callee or a constant changes."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import EnumType
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache


class DependencyAwareCache(FunctionCache):
    """Numba checks only the function's source file, although callees and global constants are compiled into it."""

    def _index_key(self, signature: Any, codegen: Any) -> tuple:
        dependencies = sorted(set(describe_dependencies(self._py_func, set())))
        return (*super()._index_key(signature, codegen), hashlib.sha256(repr(dependencies).encode()).hexdigest())


def jit(**options: Any) -> Callable[[Callable], Any]:
    """Return a decorator that compiles lazily, releases the GIL and caches on disk if possible."""

    def decorate(function: Callable) -> Any:
        dispatcher = numba.njit(nogil=True, **options)(function)
        with suppress(RuntimeError):  # no cache directory is writable, so each process compiles
            dispatcher._cache = DependencyAwareCache(function)
        return dispatcher

    return decorate


# For functions that do not allocate. It disables the reference counting that Numba does whenever an array is passed.
inline_kernel = jit(error_model="numpy", _nrt=False, forceinline=True)


def describe_dependencies(function: FunctionType, visited: set[FunctionType]) -> Iterator[str]:
    """Yield a hash of each source file that `function` calls into within its package, and each constant it reads."""
    visited.add(function)
    package = function.__module__.partition(".")[0]
    yield hash_source_file(function.__code__.co_filename)
    names = set(list_referenced_names(function.__code__))
    modules = [value for name, value in function.__globals__.items() if name in names and isinstance(value, ModuleType)]
    namespaces = [function.__globals__, *(vars(module) for module in modules if module.__name__.startswith(package))]
    for name, value in ((name, namespace[name]) for namespace in namespaces for name in names & namespace.keys()):
        callee = inspect.unwrap(value) if callable(value) else None  # dispatchers and intrinsics wrap a function
        if isinstance(callee, FunctionType):
            if callee.__module__.partition(".")[0] == package and callee not in visited:
                yield from describe_dependencies(callee, visited)
        elif isinstance(value, EnumType):
            yield f"{name} = {value.__members__}"
        elif isinstance(value, np.ndarray):
            yield f"{name} = {value.tolist()}"
        elif isinstance(value, int | float | str | tuple | np.generic):
            yield f"{name} = {value!r}"


def list_referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from list_referenced_names(constant)


@cache
def hash_source_file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
