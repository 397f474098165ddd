"""Writing vector code as arithmetic, for the one loop that the compiler does not vectorise well.

An operation on a ``Vector`` computes nothing: it appends an instruction to the kernel that is being
compiled. The instructions are LLVM's generic ones, so they suit any processor.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from llvmlite import ir

_INT16, _INT32 = ir.IntType(16), ir.IntType(32)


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
