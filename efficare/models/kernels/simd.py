"""A Numba SIMD type of 16 float32 values that are held in vector registers.

Without it, the compiler keeps a kernel's accumulators in memory and guards each short loop with alias checks, which
is about five times slower. With this type a kernel is written like NumPy code, and LLVM lowers it to the host's
vector instructions.

A row has LANES floats, which kernels process WIDTH at a time. Without AVX-512, a whole row would occupy half the
registers, and the accumulators would spill to memory.

The intrinsics work only inside Numba code. `load`, `store` and `add_to` check bounds only under NUMBA_BOUNDSCHECK.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from efficare.utils.jit import inline_kernel, jit

LANES = 64
WIDTH = 16
VECTOR = ir.VectorType(ir.FloatType(), WIDTH)
Lanes = Any
kernel = jit(error_model="numpy")


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"Lanes{WIDTH}")


lanes = LanesType()
register_model(LanesType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, VECTOR))


def _get_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array, index = arguments[:2]
    typed_indices = zip(cgutils.unpack_tuple(builder, index), index_type, strict=True)
    indices = [context.cast(builder, value, value_type, types.intp) for value, value_type in typed_indices]
    view = context.make_array(array_type)(context, builder, array)
    check_bounds = context.enable_boundscheck
    pointer = cgutils.get_item_pointer(context, builder, array_type, view, indices, boundscheck=check_bounds)
    return builder.bitcast(pointer, VECTOR.as_pointer())


def _is_vector_addressable(array: Any, index: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C" and array.ndim == len(index)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load WIDTH floats starting at `array[index]`. They must not cross the end of the last axis."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, signature, arguments), align=4)

    return (lanes(array, index), generate) if _is_vector_addressable(array, index) else None


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_vector_pointer(context, builder, signature, arguments), align=4)

    return (types.void(array, index, lanes), generate) if _is_vector_addressable(array, index) else None


@intrinsic
def add_to(_: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _get_vector_pointer(context, builder, signature, arguments)
        builder.store(builder.fadd(builder.load(address, align=4), arguments[2], flags=["contract"]), address, align=4)

    return (types.void(array, index, lanes), generate) if _is_vector_addressable(array, index) else None


def _as_vector(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if value_type == lanes:
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    first_lane = builder.insert_element(VECTOR(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(ir.IntType(32), WIDTH)(None))


def _build_intrinsic(instructions: Callable[..., Any], result_type: Any = lanes) -> Any:
    """Build an intrinsic with any number of operands. Scalar operands are broadcast to WIDTH lanes."""

    @intrinsic
    def operation(_: Any, *operands: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = zip(cgutils.unpack_tuple(builder, arguments[0]), operands, strict=True)
            return instructions(builder, *(_as_vector(context, builder, *value) for value in values))

        return result_type(types.StarArgTuple.from_types(operands)), generate

    return operation


def _call_llvm_intrinsic(
    builder: Any, name: str, return_type: Any, *arguments: Any, fastmath: tuple[str, ...] = ()
) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, arguments, fastmath=fastmath)


def _overload_operator(binary_operator: Any, in_place_operator: Any, instruction: str) -> None:
    operation = _build_intrinsic(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for function in (binary_operator, in_place_operator):
        overload(function)(lambda a, b: (lambda a, b: operation(a, b)) if lanes in (a, b) else None)


_overload_operator(operator.add, operator.iadd, "fadd")
_overload_operator(operator.sub, operator.isub, "fsub")
_overload_operator(operator.mul, operator.imul, "fmul")
_overload_operator(operator.truediv, operator.itruediv, "fdiv")

broadcast = _build_intrinsic(lambda builder, number: number)
elementwise_max = _build_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b, flags=["nsz"])
)
select_if_greater = _build_intrinsic(lambda builder, a, b, x, y: builder.select(builder.fcmp_ordered(">", a, b), x, y))
select_if_equal = _build_intrinsic(lambda builder, a, b, x, y: builder.select(builder.fcmp_ordered("==", a, b), x, y))
sqrt = _build_intrinsic(lambda builder, a: _call_llvm_intrinsic(builder, "sqrt", VECTOR, a))
sum_lanes = _build_intrinsic(
    lambda builder, a: _call_llvm_intrinsic(
        builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(-0.0), a, fastmath=("reassoc",)
    ),
    types.float32,
)


def allocate_aligned(*shape: int) -> np.ndarray:
    """Allocate an uninitialized float32 array aligned to a cache line, which NumPy does not guarantee."""
    return torch.empty(shape, dtype=torch.float32).numpy()


def as_contiguous_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


@kernel
def allocate_zeros(shape: tuple) -> np.ndarray:
    """Allocate a zeroed float32 array aligned to a cache line, for use inside kernels."""
    size = 1
    for length in shape:
        size *= length
    buffer = np.zeros(size + 16, np.float32)
    offset = -(np.int64(buffer.ctypes.data) // 4) % 16
    return buffer[offset : offset + size].reshape(shape)


@inline_kernel
def unsigned_range(start: int, stop: int) -> range:
    """Return a range of unsigned indices, which avoids Numba's negative-index check on every array access."""
    return range(np.uint64(start), np.uint64(stop))
