# mypy: disable-error-code="no-untyped-def"
"""The inner loop of ``moments_kernel``: every statistic of a tile in one pass, a vector at a time.

Left to itself, the compiler gives a whole loop the width of its widest type, and cannot vectorise
the extremes of floats. So this file, all of which runs at compile time, writes the loop for it.
An operation on a ``Vector`` appends one of LLVM's generic instructions, which suit any processor.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

_INT8, _INT16, _INT32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)


@dataclass(frozen=True, eq=False)
class Vector:
    """Some numbers of one type, each in its *lane*."""

    builder: ir.IRBuilder
    value: ir.Value
    kind: str  # as in NumPy: "f", "i" or "u"

    @classmethod
    def repeat(cls, builder: ir.IRBuilder, scalar: ir.Value, kind: str, n_lanes: int) -> "Vector":
        first = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _INT32(0))
        return cls(builder, first, kind).take([0] * n_lanes)

    @classmethod
    def load(
        cls, builder: ir.IRBuilder, pointer: ir.Value, kind: str, n_lanes: int, step: int
    ) -> "Vector":
        """Every ``step``-th element from ``pointer``, in the order of ``positions``."""
        vector_type = ir.VectorType(pointer.type.pointee, n_lanes)
        wanted, result = positions(n_lanes, step), cls(builder, vector_type(None), kind)
        for offset in range(0, step * (n_lanes - 1), n_lanes - 1):
            address = builder.gep(pointer, [_INT32(offset)])
            part = builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1)
            blend = [i + n_lanes * (at * step == offset + i) for i, at in enumerate(wanted)]
            result = result.take(blend, part)
        return result

    def __len__(self) -> int:
        return self.value.type.count

    def _with(self, value: ir.Value, kind: str | None = None) -> "Vector":
        return Vector(self.builder, value, kind or self.kind)

    def _arithmetic(self, name: str, other: "Vector") -> "Vector":
        name, flags = ("f" + name, ["contract"]) if self.kind == "f" else (name, [])
        return self._with(getattr(self.builder, name)(self.value, other.value, flags=flags))

    def __add__(self, other: "Vector") -> "Vector":
        return self._arithmetic("add", other)

    def __sub__(self, other: "Vector") -> "Vector":
        return self._arithmetic("sub", other)

    def __mul__(self, other: "Vector") -> "Vector":
        return self._arithmetic("mul", other)

    def __and__(self, other: "Vector") -> "Vector":
        return self._arithmetic("and_", other)

    def compare(self, symbol: str, other: "Vector") -> "Vector":
        floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"  # NaN differs from all
        name = {"f": floats, "i": "icmp_signed", "u": "icmp_unsigned"}[self.kind]
        return self._with(getattr(self.builder, name)(symbol, self.value, other.value), "u")

    def where(self, flags: "Vector", otherwise: "Vector") -> "Vector":
        return self._with(self.builder.select(flags.value, self.value, otherwise.value))

    def minimum(self, other: "Vector") -> "Vector":
        return self.where(self.compare("<", other), other)

    def maximum(self, other: "Vector") -> "Vector":
        return self.where(self.compare(">", other), other)

    def take(self, lanes: Iterable[int], more: ir.Value | None = None) -> "Vector":
        """Chosen lanes. Those of ``more`` are numbered after this vector's."""
        chosen = list(lanes)
        indices = ir.VectorType(_INT32, len(chosen))(chosen)
        return self._with(self.builder.shuffle_vector(self.value, more or self.value, indices))

    def reduce(self, combine: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        """One lane from all of them, pairwise."""
        if len(self) == 1:
            return self
        half = len(self) // 2
        return combine(self.take(range(half)), self.take(range(half, 2 * half))).reduce(combine)

    def scalar(self) -> ir.Value:
        return self.builder.extract_element(self.value, _INT32(0))

    def count_true(self) -> "Vector":
        """In one lane."""
        count = self.builder.ctpop(self.builder.bitcast(self.value, ir.IntType(len(self))))
        return Vector.repeat(self.builder, self.builder.zext(count, _INT32), "i", 1)

    def as_float64(self) -> "Vector":
        if isinstance(self.value.type.element, ir.DoubleType):
            return self
        cast = getattr(self.builder, {"f": "fpext", "i": "sitofp", "u": "uitofp"}[self.kind])
        return self._with(cast(self.value, ir.VectorType(ir.DoubleType(), len(self))), "f")

    def byte_sums(self) -> tuple["Vector", "Vector"]:
        """The sum of each four bytes, and the sum of their squares, in 32 bits."""
        builder, half = self.builder, len(self) // 2

        def dot(a: Vector, b: Vector) -> Vector:  # in the form that is one instruction on x86
            a, b = (
                v._with(builder.sext(v.value, ir.VectorType(_INT32, half)), "i") for v in (a, b)
            )
            products = a * b
            return products.take(range(0, half, 2)) + products.take(range(1, half, 2))

        one, eight, low_byte = (Vector.repeat(builder, _INT16(n), "u", half) for n in (1, 8, 0xFF))
        pairs = self._with(builder.bitcast(self.value, one.value.type))
        low, high = pairs & low_byte, pairs._arithmetic("lshr", eight)
        return dot(low + high, one), dot(low, low) + dot(high, high)


def positions(n_lanes: int, step: int) -> list[int]:
    """Which of the elements, ``step`` apart, ``Vector.load`` puts in each lane.

    Plain loads that overlap by one lane end exactly at the last element. If ``step`` has no factor
    in common with ``n_lanes - 1``, they hold no two of the elements in the same lane. So they can
    be blended, which is far cheaper than moving anything between lanes.
    """
    return [
        next(at // step for at in range(lane, n_lanes * step, n_lanes - 1) if at % step == 0)
        for lane in range(n_lanes)
    ]


_COMBINE = (Vector.__add__, Vector.__add__, Vector.__add__, Vector.minimum, Vector.maximum)


def lane_count(dtype: str) -> int:
    return 32 if dtype == "uint8" else 8


@intrinsic(prefer_literal=True)
def scan(_, pixels, mask, keep, nodata, pivot, walk, step, mask_step, skips_nan):
    """The count of valid pixels, the sums of ``x - pivot`` and of its square, and the extremes.

    The pivot stands in for each missing pixel. ``walk`` has the tile's height and length; the bytes
    from row to row of the pixels and of the mask; and how many bytes ahead to prefetch. The last
    three arguments are constants. A row's last vector reaches back, to memory that must exist.
    """
    form = _Form(
        as_dtype(pixels.dtype),
        step.literal_value,
        None if mask is types.none else mask_step.literal_value,
        nodata is not types.none,
        skips_nan.literal_value,
    )
    result = types.Tuple([types.int32, types.float64, types.float64, pixels.dtype, pixels.dtype])

    def generate(context, builder, signature, arguments):
        first_pixel, first_flag, keep, nodata, pivot, walk = arguments[:6]
        shape, strides, ahead = cgutils.unpack_tuple(builder, walk)
        height, length = cgutils.unpack_tuple(builder, shape)
        stride, mask_stride = cgutils.unpack_tuple(builder, strides)
        sums = _Sums(builder, form, keep, nodata, pivot)
        n_lanes = length.type(sums.n_lanes)
        rest = builder.urem(length, n_lanes)

        with cgutils.for_range(builder, height) as row:
            pixels = _moved(builder, first_pixel, builder.mul(row.index, stride))
            flags = _moved(builder, first_flag, builder.mul(row.index, mask_stride))
            with cgutils.for_range(builder, builder.udiv(length, n_lanes)) as vector:
                index = builder.mul(vector.index, n_lanes)
                _prefetch(builder, _moved(builder, builder.gep(pixels, [index]), ahead))
                sums.include(pixels, flags, index, n_lanes)
            with builder.if_then(cgutils.is_not_null(builder, rest)):
                sums.include(pixels, flags, builder.sub(length, n_lanes), rest)
        return context.make_tuple(builder, result, sums.finish())

    given = (pixels, mask, types.intp, nodata, pixels.dtype, walk, step, mask_step, skips_nan)
    return result(*given), generate


class _Form(NamedTuple):
    dtype: np.dtype
    step: int
    mask_step: int | None
    has_nodata: bool
    skips_nan: bool


class _Sums:
    """The five running statistics, each spread over lanes until the end."""

    def __init__(self, builder, form, keep, nodata, pivot):
        self.builder, self.form, self.keep, self.nodata = builder, form, keep, nodata
        self.is_bytes, self.n_lanes = form.dtype == "uint8", lane_count(form.dtype.name)
        self.pivots = self._repeat(pivot, form.dtype.kind)
        count = Vector.repeat(builder, _INT32(0), "i", 1)
        if self.is_bytes:
            zeros = Vector.repeat(builder, _INT32(0), "i", self.n_lanes // 4)
        else:
            zeros = self._repeat(ir.DoubleType()(0), "f")
        initial = (count, zeros, zeros, self.pivots, self.pivots)
        self.slots = [(cgutils.alloca_once_value(builder, v.value), v.kind) for v in initial]

    def include(self, pixels, flags, index, n_new):
        """Add the vector that starts at ``index``, of which only the last ``n_new`` may count."""
        form = self.form
        values = self._load(pixels, index, form.dtype.kind, form.step)
        order = positions(self.n_lanes, form.step)
        from_end = ir.VectorType(_INT8, self.n_lanes)([self.n_lanes - 1 - at for at in order])
        valid = Vector(self.builder, from_end, "i").compare("<", self._repeat_byte(n_new))
        if form.has_nodata:
            valid &= values.compare("!=", self._repeat(self.nodata, values.kind))
        if form.skips_nan:
            valid &= values.compare("==", values)
        if form.mask_step is not None:
            mask = self._load(flags, index, "u", form.mask_step)
            mask = mask.take(map(positions(self.n_lanes, form.mask_step).index, order))
            is_set = mask.compare("!=", self._repeat_byte(_INT8(0)))  # Pillow's True is 255
            keep = self._repeat(cgutils.is_not_null(self.builder, self.keep), "u")
            valid &= is_set.compare("==", keep)

        filled = values.where(valid, self.pivots)
        if self.is_bytes:  # which sum exactly, so the pivot can be taken off at the end
            total, squares = values.where(valid, self._repeat_byte(_INT8(0))).byte_sums()
        else:
            total = filled.as_float64() - self.pivots.as_float64()
            squares = total * total
        terms = (valid.count_true(), total, squares, filled, filled)
        for (slot, _), combine, earlier, term in zip(
            self.slots, _COMBINE, self._so_far(), terms, strict=True
        ):
            self.builder.store(combine(earlier, term).value, slot)

    def finish(self):
        count, total, squares, low, high = map(Vector.reduce, self._so_far(), _COMBINE)
        if self.is_bytes:
            pivot, plain = self.pivots.take([0]).as_float64(), total.as_float64()
            total = plain - count.as_float64() * pivot
            squares = squares.as_float64() - (plain + total) * pivot
        return [vector.scalar() for vector in (count, total, squares, low, high)]

    def _so_far(self):
        return [Vector(self.builder, self.builder.load(slot), kind) for slot, kind in self.slots]

    def _load(self, row, index, kind, step):
        first = self.builder.gep(row, [self.builder.mul(index, index.type(step))])
        return Vector.load(self.builder, first, kind, self.n_lanes, step)

    def _repeat(self, scalar, kind):
        return Vector.repeat(self.builder, scalar, kind, self.n_lanes)

    def _repeat_byte(self, number):
        return self._repeat(self.builder.trunc(number, _INT8), "u")


def _moved(builder, pointer, n_bytes):
    start = builder.bitcast(pointer, cgutils.voidptr_t)
    return builder.bitcast(builder.gep(start, [n_bytes]), pointer.type)


def _prefetch(builder, pointer):
    """Only a hint, so the memory need not exist."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
    builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])  # to read, to keep, data
