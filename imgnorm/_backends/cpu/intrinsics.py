# mypy: disable-error-code="no-untyped-def"
"""What the kernels do to one element, and their stores that go around the caches.

Each helper is inlined, and each vectorises. Functions under ``overload`` and ``intrinsic`` run at
compile time: they receive Numba types and return the code for those types.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, overload

# The 16-bit floats reach the kernels as their bits.
STORAGE_TYPES = {"float16": "uint16", "bfloat16": "uint16"}

LINE = 64  # bytes

_INT8, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


@intrinsic
def pointer(_, array, index):
    """The address of ``array[index]``, or None for None.

    Indexing a pointer by a constant step vectorises, which indexing a strided array does not.
    """
    if array is types.none:
        return types.none(array, index), lambda context, *_: context.get_dummy_value()

    def generate(context, builder, signature, arguments):
        view = context.make_array(array)(context, builder, arguments[0])
        indices = [
            context.cast(builder, value, kind, types.intp)
            for value, kind in zip(cgutils.unpack_tuple(builder, arguments[1]), index, strict=True)
        ]
        return cgutils.get_item_pointer(context, builder, array, view, indices)

    return types.CPointer(array.dtype)(array, index), generate


def _choice(symbol):
    @intrinsic
    def choose(_, a, b):
        def generate(context, builder, signature, arguments):
            compare = builder.icmp_signed if kind in types.signed_domain else builder.fcmp_ordered
            return builder.select(compare(symbol, *arguments), *arguments)

        kind = types.unliteral(a)
        return kind(kind, kind), generate

    return choose


# For floats and signed integers. Numba would compile min and max anew in every process.
lesser, greater = _choice("<"), _choice(">")


@intrinsic
def reinterpret(_, value, kind):
    """The same bits as another type of the same size."""

    def generate(context, builder, signature, arguments):
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return kind.instance_type(value, kind), generate


@njit(forceinline=True)
def is_valid(value: Any, nodata: Any, mask: Any, position: int, valid_flag: int) -> bool:
    """``nodata`` and ``mask`` may be None, which removes their tests at compile time."""
    valid = value == value
    if nodata is not None:
        valid &= value != nodata
    if mask is not None:
        valid &= (mask[position] != 0) == (valid_flag != 0)  # Pillow's True is 255
    return valid


def decode(stored: Any, name: str) -> Any:
    """A stored element as a number: the 16-bit floats become float32."""


def encode(number: Any, name: str) -> Any:
    """A float as a stored element, rounded to the nearest. Integers saturate; NaN becomes 0."""


@overload(decode, prefer_literal=True, jit_options={"forceinline": True})
def _decode(stored, name):
    if name.literal_value == "float16":
        return _decode_float16
    if name.literal_value == "bfloat16":
        return lambda stored, name: reinterpret(np.uint32(np.uint32(stored) << 16), np.float32)
    return lambda stored, name: stored


@overload(encode, prefer_literal=True, jit_options={"forceinline": True})
def _encode(number, name):
    if name.literal_value == "float16":
        return _encode_float16
    if name.literal_value == "bfloat16":
        return _encode_bfloat16
    if name.literal_value.startswith("float"):
        return lambda number, name: number
    limits = np.iinfo(name.literal_value)
    low, high = np.float32(limits.min), np.float32(limits.max)

    def saturate(number, name):
        number = number if number == number else np.float32(0)
        number = number if number > low else low
        return np.int32(np.rint(number if number < high else high))

    return saturate


# LLVM's own float16 conversions crash on processors without F16C, so these use integers.
def _decode_float16(stored, name):
    magnitude = np.int32((np.int32(stored) & 0x7FFF) << 13)
    bits = np.int32(magnitude + (112 << 23))  # the exponent's bias goes from 15 to 127
    if magnitude >= 0x1F << 23:  # infinity and NaN
        bits = np.int32(bits + (112 << 23))
    if magnitude < 1 << 23:  # subnormal: a whole number of the smallest steps
        small = np.float32(np.int32(np.int32(stored) & 0x3FF)) * np.float32(2.0**-24)
        bits = reinterpret(small, np.int32)
    return reinterpret(np.uint32(bits | ((np.int32(stored) & 0x8000) << 16)), np.float32)


def _encode_float16(number, name):
    bits = reinterpret(np.float32(number), np.uint32)
    magnitude = np.int32(bits & 0x7FFFFFFF)
    to_even = np.int32(0xFFF + ((magnitude >> 13) & 1))
    half = np.int32(np.uint32(magnitude - (112 << 23) + to_even) >> 13)
    if magnitude < 113 << 23:  # subnormal: adding 0.5 rounds to a multiple of 2 ** -24
        aligned = reinterpret(magnitude, np.float32) + np.float32(0.5)
        half = np.int32(reinterpret(aligned, np.int32) - (126 << 23))
    if magnitude >= 143 << 23:
        half = np.int32(0x7E00 if magnitude > 0x7F800000 else 0x7C00)
    return np.uint16(half | np.int32((bits >> 16) & 0x8000))


def _encode_bfloat16(number, name):
    bits = reinterpret(np.float32(number), np.uint32)
    rounded = np.uint32(bits + np.uint32(0x7FFF) + np.uint32((bits >> 16) & 1))
    return np.uint16((rounded if number == number else np.uint32(0x7FC00000)) >> 16)


@intrinsic
def stream(_, target, source, count):
    """Copy ``count`` elements between pointers: whole lines by streaming, and the ends plainly.

    An ordinary store first reads the line that it overwrites.
    """

    def generate(context, builder, signature, arguments):
        to, start = (builder.bitcast(pointer, _INT8.as_pointer()) for pointer in arguments[:2])
        size = builder.mul(arguments[2], _INT64(target.dtype.bitwidth // 8))
        gap = builder.and_(builder.neg(builder.ptrtoint(to, _INT64)), _INT64(LINE - 1))
        head = builder.select(builder.icmp_signed("<", gap, size), gap, size)
        n_lines = builder.udiv(builder.sub(size, head), _INT64(LINE))
        tail = builder.add(head, builder.mul(n_lines, _INT64(LINE)))

        def copy(offset, length):
            with builder.if_then(cgutils.is_not_null(builder, length), likely=False):
                ends = builder.gep(to, [offset]), builder.gep(start, [offset])
                cgutils.raw_memcpy(builder, *ends, length, 1)

        copy(_INT64(0), head)
        line_type = ir.VectorType(_INT64, LINE // 8).as_pointer()
        with cgutils.for_range(builder, n_lines) as loop:
            offset = builder.add(head, builder.mul(loop.index, _INT64(LINE)))
            line = builder.load(builder.bitcast(builder.gep(start, [offset]), line_type), align=1)
            store = builder.store(line, builder.bitcast(builder.gep(to, [offset]), line_type), LINE)
            store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))
        copy(tail, builder.sub(size, tail))

    return types.void(target, source, types.int64), generate


@intrinsic
def bytes_to_line(_, pointer):
    """How far it is to the start of the next line, or 0 at the start of one."""

    def generate(context, builder, signature, arguments):
        return builder.and_(builder.neg(builder.ptrtoint(arguments[0], _INT64)), _INT64(LINE - 1))

    return types.int64(pointer), generate


@intrinsic
def fence(_):
    """Streamed stores are not ordered, so another thread could miss them without this."""

    def generate(context, builder, signature, arguments):
        if builder.module.triple.startswith("x86_64"):  # LLVM's own fence need not cover them
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(builder.module.declare_intrinsic("llvm.x86.sse.sfence", (), kind), [])
        else:
            builder.fence("seq_cst")

    return types.void(), generate
