# mypy: disable-error-code="no-untyped-def"
"""The building blocks of the kernels: pointers, conversions of one element, and streaming stores.

Each is inlined into its kernel, and none stops a loop from being vectorised.

A function under ``@overload`` or ``@intrinsic`` runs at compile time, and receives the Numba types
of its arguments. An overload returns the Python function to compile for those types. An intrinsic
returns its signature and a function, ``generate``, that emits its LLVM instructions.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, overload

# Numba has no arrays of 16-bit floats, so those reach the kernels as their bits.
STORAGE_TYPES = {"float16": "uint16", "bfloat16": "uint16"}

READ_AHEAD = 8  # pixels

_CACHE_LINE = 64  # bytes

_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


@intrinsic
def pointer(typing_context, array, index):
    """Return the address of ``array[index]``, or None if the array is None.

    A loop that indexes a pointer with a constant step is vectorised. One that indexes an array of
    unknown strides is not.
    """

    def generate_none(context, builder, signature, arguments):
        return context.get_dummy_value()

    def generate(context, builder, signature, arguments):
        view = context.make_array(array)(context, builder, arguments[0])
        given = cgutils.unpack_tuple(builder, arguments[1])
        indices = [
            context.cast(builder, value, value_type, types.intp)
            for value, value_type in zip(given, index, strict=True)
        ]
        return cgutils.get_item_pointer(context, builder, array, view, indices)

    if array is types.none:
        return types.none(array, index), generate_none
    return types.CPointer(array.dtype)(array, index), generate


def _make_chooser(comparison):
    """Make an intrinsic that returns ``a`` if ``a <comparison> b`` holds, and otherwise ``b``."""

    @intrinsic
    def choose(typing_context, a, b):
        number_type = types.unliteral(a)

        def generate(context, builder, signature, arguments):
            if number_type in types.signed_domain:
                holds = builder.icmp_signed(comparison, *arguments)
            else:
                holds = builder.fcmp_ordered(comparison, *arguments)
            return builder.select(holds, *arguments)

        return number_type(number_type, number_type), generate

    return choose


# These are min and max for floats and signed integers. Numba's own take longer to compile.
lesser = _make_chooser("<")
greater = _make_chooser(">")


@intrinsic
def reinterpret(typing_context, value, new_type):
    """Return the bits of a number as another type of the same size."""

    def generate(context, builder, signature, arguments):
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return new_type.instance_type(value, new_type), generate


@njit(forceinline=True)
def read_ahead(pixels: Any, start: int, width: int, step: int) -> tuple[Any, ...]:
    """Return ``READ_AHEAD`` pixels of a row from ``start`` on, repeating its last one at the end.

    A processor may not read a pixel until it knows which count the one before it changes. So
    reading several first makes counting two to five times as fast.
    """
    last = width - 1
    return (
        pixels[start * step],
        pixels[min(start + 1, last) * step],
        pixels[min(start + 2, last) * step],
        pixels[min(start + 3, last) * step],
        pixels[min(start + 4, last) * step],
        pixels[min(start + 5, last) * step],
        pixels[min(start + 6, last) * step],
        pixels[min(start + 7, last) * step],
    )


@njit(forceinline=True)
def is_valid(value: Any, nodata: Any, mask: Any, position: int, valid_flag: int) -> bool:
    """Return whether a pixel counts: it is not NaN, not ``nodata``, and not masked out.

    ``valid_flag`` is what ``mask[position]`` holds for a valid pixel. ``nodata`` and ``mask`` may
    be None, which removes their tests at compile time.
    """
    valid = value == value
    if nodata is not None:
        valid &= value != nodata
    if mask is not None:
        # Any byte but 0 is true. Pillow stores True as 255.
        valid &= (mask[position] != 0) == (valid_flag != 0)
    return valid


def decode(stored: Any, name: str) -> Any:
    """Return a stored element of the named type as a number. The 16-bit floats become float32.

    Only kernels can call this, and ``name`` must be a constant. ``_choose_decoder`` has the code.
    """


def encode(number: Any, name: str) -> Any:
    """Round a float to the nearest element of the named type. Integers saturate, and NaN gives 0.

    Only kernels can call this, and ``name`` must be a constant. ``_choose_encoder`` has the code.
    """


@overload(decode, prefer_literal=True, jit_options={"forceinline": True})
def _choose_decoder(stored, name):
    """Return the function that Numba compiles for ``decode`` with this type name."""
    if name.literal_value == "float16":
        return _decode_float16
    if name.literal_value == "bfloat16":
        return _decode_bfloat16
    return lambda stored, name: stored


@overload(encode, prefer_literal=True, jit_options={"forceinline": True})
def _choose_encoder(number, name):
    """Return the function that Numba compiles for ``encode`` with this type name."""
    if name.literal_value == "float16":
        return _encode_float16
    if name.literal_value == "bfloat16":
        return _encode_bfloat16
    if name.literal_value.startswith("float"):
        return lambda number, name: number

    limits = np.iinfo(name.literal_value)
    low = np.float32(limits.min)
    high = np.float32(limits.max)

    def saturate(number, name):
        number = number if number == number else np.float32(0)
        number = number if number > low else low
        number = number if number < high else high
        return np.int32(np.rint(number))

    return saturate


# LLVM's own float16 conversions crash on processors without F16C, so ours work on the bits.
#
#   float32: 1 sign bit, 8 exponent bits with a bias of 127, and 23 fraction bits
#   float16: 1 sign bit, 5 exponent bits with a bias of 15, and 10 fraction bits
#
# Numba widens integer arithmetic to 64 bits. Casting each result back keeps the vectors narrow.
_EXTRA_FRACTION_BITS = 23 - 10
_BIAS_DIFFERENCE = (127 - 15) << 23
_HALF_SIGN = 0x8000
_HALF_INFINITY = 0x7C00
_HALF_NAN = 0x7E00

# These are the bits of float32 numbers.
_SMALLEST_NORMAL_HALF = (127 - 14) << 23  # 2 ** -14
_TOO_LARGE_FOR_HALF = (127 + 16) << 23  # 2 ** 16
_ONE_HALF = (127 - 1) << 23  # 0.5
_INFINITY = 0x7F800000
_NAN = 0x7FC00000


def _decode_float16(stored, name):
    """Convert the bits of a float16 to a float32, which is exact."""
    # Move the exponent and the fraction to their places in a float32.
    magnitude = np.int32((np.int32(stored) & 0x7FFF) << _EXTRA_FRACTION_BITS)
    bits = np.int32(magnitude + _BIAS_DIFFERENCE)
    if magnitude >= _HALF_INFINITY << _EXTRA_FRACTION_BITS:
        # Infinity and NaN have the largest exponent. Adding the difference again gives 255.
        bits = np.int32(bits + _BIAS_DIFFERENCE)
    if magnitude < 1 << 23:
        # With an exponent of 0 the number is subnormal: its fraction counts steps of 2 ** -24.
        n_steps = np.float32(np.int32(np.int32(stored) & 0x3FF))
        bits = reinterpret(n_steps * np.float32(2.0**-24), np.int32)
    sign = (np.int32(stored) & _HALF_SIGN) << 16
    return reinterpret(np.uint32(bits | sign), np.float32)


def _encode_float16(number, name):
    """Round a float to the nearest float16, with ties to even, and return its bits."""
    bits = reinterpret(np.float32(number), np.uint32)
    magnitude = np.int32(bits & 0x7FFFFFFF)
    # Before cutting off the extra bits, add just under half of the last place that stays.
    # If that place is odd, add one more, so that a tie goes up to the even neighbour.
    rounding = np.int32(0xFFF + ((magnitude >> _EXTRA_FRACTION_BITS) & 1))
    half = np.int32(np.uint32(magnitude - _BIAS_DIFFERENCE + rounding) >> _EXTRA_FRACTION_BITS)
    if magnitude < _SMALLEST_NORMAL_HALF:
        # Just above 0.5, float32 numbers lie 2 ** -24 apart, as subnormal float16 numbers do.
        # So adding 0.5 does the rounding, and leaves the answer in the fraction.
        aligned = reinterpret(magnitude, np.float32) + np.float32(0.5)
        half = np.int32(reinterpret(aligned, np.int32) - _ONE_HALF)
    if magnitude >= _TOO_LARGE_FOR_HALF:
        half = np.int32(_HALF_NAN if magnitude > _INFINITY else _HALF_INFINITY)
    sign = np.int32((bits >> 16) & _HALF_SIGN)
    return np.uint16(half | sign)


def _decode_bfloat16(stored, name):
    """Convert the bits of a bfloat16, which are the upper half of a float32, to that float32."""
    return reinterpret(np.uint32(np.uint32(stored) << 16), np.float32)


def _encode_bfloat16(number, name):
    """Round a float to the nearest bfloat16, with ties to even, and return its bits."""
    bits = reinterpret(np.float32(number), np.uint32)
    # Add just under half of the last place that stays, and one more if that place is odd.
    rounded = np.uint32(bits + np.uint32(0x7FFF) + np.uint32((bits >> 16) & 1))
    # Rounding the bits of a NaN could turn it into infinity or zero.
    rounded = rounded if number == number else np.uint32(_NAN)
    return np.uint16(rounded >> 16)


@intrinsic
def stream(typing_context, target, source, count):
    """Copy ``count`` elements from one pointer to another, bypassing the caches.

    An ordinary store first reads the cache line that it overwrites, and a streaming store does
    not. Only whole lines can be streamed, so the head before them and the tail after them are
    copied in the ordinary way. Call ``fence`` when all is written.
    """

    def generate(context, builder, signature, arguments):
        target_bytes = builder.bitcast(arguments[0], _INT8.as_pointer())
        source_bytes = builder.bitcast(arguments[1], _INT8.as_pointer())
        n_bytes = builder.mul(arguments[2], _INT64(target.dtype.bitwidth // 8))

        gap = _emit_bytes_to_line(builder, target_bytes)
        head_size = builder.select(builder.icmp_signed("<", gap, n_bytes), gap, n_bytes)
        n_lines = builder.udiv(builder.sub(n_bytes, head_size), _INT64(_CACHE_LINE))
        tail_start = builder.add(head_size, builder.mul(n_lines, _INT64(_CACHE_LINE)))

        def copy_bytes(offset, length):
            with builder.if_then(cgutils.is_not_null(builder, length), likely=False):
                destination = builder.gep(target_bytes, [offset])
                origin = builder.gep(source_bytes, [offset])
                cgutils.raw_memcpy(builder, destination, origin, length, 1)

        def line_at(start, offset):
            line_type = ir.VectorType(_INT64, _CACHE_LINE // 8)
            return builder.bitcast(builder.gep(start, [offset]), line_type.as_pointer())

        copy_bytes(_INT64(0), head_size)
        with cgutils.for_range(builder, n_lines) as loop:
            offset = builder.add(head_size, builder.mul(loop.index, _INT64(_CACHE_LINE)))
            line = builder.load(line_at(source_bytes, offset), align=1)
            store = builder.store(line, line_at(target_bytes, offset), align=_CACHE_LINE)
            store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))
        copy_bytes(tail_start, builder.sub(n_bytes, tail_start))

    return types.void(target, source, types.int64), generate


@intrinsic
def bytes_to_line(typing_context, address):
    """Return how far a pointer is from the start of the next cache line, or 0 if it is at one."""

    def generate(context, builder, signature, arguments):
        return _emit_bytes_to_line(builder, arguments[0])

    return types.int64(address), generate


def _emit_bytes_to_line(builder, address):
    """Emit ``-address % 64``, the number of bytes from a pointer to the next cache line."""
    negated = builder.neg(builder.ptrtoint(address, _INT64))
    return builder.and_(negated, _INT64(_CACHE_LINE - 1))


@intrinsic
def fence(typing_context):
    """Wait until other threads can see the streaming stores, which are otherwise not ordered."""

    def generate(context, builder, signature, arguments):
        if builder.module.triple.startswith("x86_64"):
            # On x86, LLVM's generic fence is not promised to cover streaming stores.
            no_arguments = ir.FunctionType(ir.VoidType(), [])
            sfence = builder.module.declare_intrinsic("llvm.x86.sse.sfence", (), no_arguments)
            builder.call(sfence, [])
        else:
            builder.fence("seq_cst")

    return types.void(), generate
