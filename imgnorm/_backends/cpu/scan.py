# mypy: disable-error-code="no-untyped-def"
"""The inner loop of ``moments_kernel``, which finds every statistic of a tile in one pass.

Left to itself, the compiler gives a whole loop the vector width of its widest type, and cannot
vectorise the extremes of floats. So this file writes the loop in explicit vectors, which makes
fitting twice as fast. All of it runs at compile time, and emits LLVM instructions.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from imgnorm._backends.cpu.vectors import Vector, lane_order

_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)


def lane_count(dtype: str) -> int:
    """Return how many pixels ``scan`` takes at once. 32 bytes or 8 float32 fill 256 bits."""
    return 32 if dtype == "uint8" else 8


@intrinsic(prefer_literal=True)
def scan(
    typing_context, pixels, mask, valid_flag, nodata, pivot, layout, step, mask_step, skips_nan
):
    """Return a tile's count of valid pixels, two sums, its minimum and its maximum.

    The sums are of ``x - pivot`` and of its square. The pivot stands in for each missing pixel.

    ``pixels`` and ``mask`` point at the tile's corner. ``layout`` has three entries: the tile's
    height and length; the bytes from row to row in the pixels and in the mask; and how many bytes
    ahead to prefetch. The last three arguments must be constants.

    If a row does not end on a whole vector, its last vector reaches back over earlier pixels. So
    a row that is shorter than one vector must have readable memory in front of it.
    """
    options = _Options(
        dtype=as_dtype(pixels.dtype),
        step=step.literal_value,
        mask_step=None if mask is types.none else mask_step.literal_value,
        has_nodata=nodata is not types.none,
        skips_nan=skips_nan.literal_value,
    )
    result = types.Tuple([types.int32, types.float64, types.float64, pixels.dtype, pixels.dtype])

    def generate(context, builder, signature, arguments):
        first_pixel, first_flag, valid_flag, nodata, pivot, layout = arguments[:6]
        shape, row_strides, ahead = cgutils.unpack_tuple(builder, layout)
        height, length = cgutils.unpack_tuple(builder, shape)
        pixel_stride, mask_stride = cgutils.unpack_tuple(builder, row_strides)
        statistics = _RunningStatistics(builder, options, valid_flag, nodata, pivot)
        n_lanes = length.type(statistics.n_lanes)
        n_left_over = builder.urem(length, n_lanes)

        with cgutils.for_range(builder, height) as row:
            pixels = _add_bytes(builder, first_pixel, builder.mul(row.index, pixel_stride))
            flags = _add_bytes(builder, first_flag, builder.mul(row.index, mask_stride))
            with cgutils.for_range(builder, builder.udiv(length, n_lanes)) as vector:
                column = builder.mul(vector.index, n_lanes)
                _prefetch(builder, _add_bytes(builder, builder.gep(pixels, [column]), ahead))
                statistics.include(pixels, flags, column, n_lanes)
            with builder.if_then(cgutils.is_not_null(builder, n_left_over)):
                statistics.include(pixels, flags, builder.sub(length, n_lanes), n_left_over)
        return context.make_tuple(builder, result, statistics.finish())

    signature = result(
        pixels, mask, types.intp, nodata, pixels.dtype, layout, step, mask_step, skips_nan
    )
    return signature, generate


class _Options(NamedTuple):
    """What is known of a call to ``scan`` at compile time."""

    dtype: np.dtype
    step: int
    mask_step: int | None  # None if there is no mask
    has_nodata: bool
    skips_nan: bool


class _Variable:
    """A vector that changes as the loop runs, by taking in other vectors with ``combine``.

    LLVM's values never change, so this one lives on the stack. The optimiser moves it to registers.
    """

    def __init__(self, initial, combine):
        self.builder = initial.builder
        self.kind = initial.kind
        self.combine = combine
        self.address = cgutils.alloca_once_value(self.builder, initial.value)

    def load(self):
        return Vector(self.builder, self.builder.load(self.address), self.kind)

    def update(self, vector):
        """Combine each lane with the same lane of ``vector``."""
        self.builder.store(self.combine(self.load(), vector).value, self.address)

    def reduce(self):
        """Combine all lanes into one."""
        return self.load().reduce(self.combine)


class _RunningStatistics:
    """Emits the code for the five statistics. Each lane keeps its own until ``finish``."""

    def __init__(self, builder, options, valid_flag, nodata, pivot):
        self.builder = builder
        self.options = options
        self.valid_flag = valid_flag
        self.nodata = nodata
        self.is_bytes = options.dtype == "uint8"
        self.n_lanes = lane_count(options.dtype.name)
        self.pivots = self._repeat(pivot, options.dtype.kind)

        if self.is_bytes:  # each four bytes share a 32-bit sum
            zeros = Vector.repeat(builder, _INT32(0), "i", self.n_lanes // 4)
        else:
            zeros = self._repeat(ir.DoubleType()(0), "f")
        self.count = _Variable(Vector.repeat(builder, _INT32(0), "i", 1), Vector.__add__)
        self.total = _Variable(zeros, Vector.__add__)
        self.squares = _Variable(zeros, Vector.__add__)
        self.minimum = _Variable(self.pivots, Vector.minimum)
        self.maximum = _Variable(self.pivots, Vector.maximum)

    def include(self, pixels, flags, column, n_new):
        """Take in the vector that starts at ``column``. Only its last ``n_new`` pixels are new."""
        values = self._load(pixels, column, self.options.dtype.kind, self.options.step)
        valid = self._valid_lanes(values, flags, column, n_new)
        filled = values.where(valid, self.pivots)
        if self.is_bytes:
            # Bytes sum exactly as they are, so ``finish`` can subtract the pivot once for all.
            total, squares = values.where(valid, self._repeat_byte(_INT8(0))).byte_sums()
        else:
            total = filled.as_float64() - self.pivots.as_float64()
            squares = total * total
        self.count.update(valid.count_true())
        self.total.update(total)
        self.squares.update(squares)
        self.minimum.update(filled)
        self.maximum.update(filled)

    def finish(self):
        """Combine the lanes, and return the five statistics as scalars."""
        count = self.count.reduce()
        total = self.total.reduce()
        squares = self.squares.reduce()
        minimum = self.minimum.reduce()
        maximum = self.maximum.reduce()
        if self.is_bytes:
            # With p for the pivot, sum((x - p) ** 2) = sum(x ** 2) - (sum(x) + sum(x - p)) * p.
            pivot = self.pivots.take([0]).as_float64()
            plain_total = total.as_float64()
            total = plain_total - count.as_float64() * pivot
            squares = squares.as_float64() - (plain_total + total) * pivot
        return [vector.scalar() for vector in (count, total, squares, minimum, maximum)]

    def _valid_lanes(self, values, flags, column, n_new):
        """Return a flag for each lane: its pixel is among the last ``n_new``, and not missing."""
        options = self.options
        order = lane_order(self.n_lanes, options.step)
        distances = [self.n_lanes - 1 - element for element in order]
        from_end = Vector(self.builder, ir.VectorType(_INT8, self.n_lanes)(distances), "i")
        valid = from_end.compare("<", self._repeat_byte(n_new))
        if options.has_nodata:
            valid &= values.compare("!=", self._repeat(self.nodata, values.kind))
        if options.skips_nan:
            valid &= values.compare("==", values)
        if options.mask_step is not None:
            mask = self._load(flags, column, "u", options.mask_step)
            # A mask with another step arrives in another order, so move each flag to its pixel.
            mask_order = lane_order(self.n_lanes, options.mask_step)
            mask = mask.take([mask_order.index(element) for element in order])
            is_set = mask.compare("!=", self._repeat_byte(_INT8(0)))  # Pillow stores True as 255
            set_means_valid = cgutils.is_not_null(self.builder, self.valid_flag)
            valid &= is_set.compare("==", self._repeat(set_means_valid, "u"))
        return valid

    def _load(self, row, column, kind, step):
        """Load one vector from a row whose elements lie ``step`` apart, starting at ``column``."""
        first = self.builder.gep(row, [self.builder.mul(column, column.type(step))])
        return Vector.load(self.builder, first, kind, self.n_lanes, step)

    def _repeat(self, scalar, kind):
        """Return a vector with ``scalar`` in the lane of every pixel."""
        return Vector.repeat(self.builder, scalar, kind, self.n_lanes)

    def _repeat_byte(self, number):
        """Return a vector of bytes with a small integer in the lane of every pixel."""
        return self._repeat(self.builder.trunc(number, _INT8), "u")


def _add_bytes(builder, pointer, n_bytes):
    """Emit a pointer of the same type that lies ``n_bytes`` further on."""
    start = builder.bitcast(pointer, cgutils.voidptr_t)
    return builder.bitcast(builder.gep(start, [n_bytes]), pointer.type)


def _prefetch(builder, pointer):
    """Emit a hint to bring an address into the cache. The memory there need not exist."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    function_type = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
    prefetch = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
    for_reading = _INT32(0)
    into_every_cache = _INT32(3)
    as_data = _INT32(1)
    builder.call(prefetch, [address, for_reading, into_every_cache, as_data])
