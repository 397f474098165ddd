"""Writing SIMD code with Python's operators, for ``scan.py``.

Everything here runs at compile time. An operation on a ``Vector`` computes nothing. It appends one
of LLVM's generic vector instructions to the function being built, and LLVM later translates those
for whichever processor it runs on.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from llvmlite import ir

_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)


@dataclass(frozen=True, eq=False)
class Vector:
    """Several numbers of one type, each in its own *lane*."""

    builder: ir.IRBuilder
    value: ir.Value
    kind: str  # "f", "i" or "u", as in NumPy. LLVM's types do not say whether they are signed.

    @classmethod
    def repeat(cls, builder: ir.IRBuilder, scalar: ir.Value, kind: str, n_lanes: int) -> "Vector":
        """Return a vector with ``scalar`` in every lane."""
        zero = ir.VectorType(scalar.type, 1)(None)
        one_lane = builder.insert_element(zero, scalar, _INT32(0))
        return cls(builder, one_lane, kind).take([0] * n_lanes)

    @classmethod
    def load(
        cls, builder: ir.IRBuilder, pointer: ir.Value, kind: str, n_lanes: int, step: int
    ) -> "Vector":
        """Load ``n_lanes`` elements that lie ``step`` apart, in the order of ``lane_order``."""
        vector_type = ir.VectorType(pointer.type.pointee, n_lanes)
        order = lane_order(n_lanes, step)
        result = cls(builder, vector_type(None), kind)
        for offset in range(0, step * (n_lanes - 1), n_lanes - 1):
            address = builder.gep(pointer, [_INT32(offset)])
            loaded = builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1)
            # Take each lane from this load if it holds the element that belongs there.
            blend = []
            for lane, element in enumerate(order):
                is_in_this_load = element * step == offset + lane
                blend.append(n_lanes + lane if is_in_this_load else lane)
            result = result.take(blend, loaded)
        return result

    def __len__(self) -> int:
        return self.value.type.count

    def __add__(self, other: "Vector") -> "Vector":
        return self._binary("add", other)

    def __sub__(self, other: "Vector") -> "Vector":
        return self._binary("sub", other)

    def __mul__(self, other: "Vector") -> "Vector":
        return self._binary("mul", other)

    def __and__(self, other: "Vector") -> "Vector":
        return self._binary("and_", other)

    def __rshift__(self, other: "Vector") -> "Vector":
        return self._binary("lshr", other)

    def compare(self, symbol: str, other: "Vector") -> "Vector":
        """Compare lane by lane, with an operator such as "<", and return a vector of flags."""
        if self.kind == "i":
            emit = self.builder.icmp_signed
        elif self.kind == "u":
            emit = self.builder.icmp_unsigned
        elif symbol == "!=":  # the only comparison that is true of NaN
            emit = self.builder.fcmp_unordered
        else:
            emit = self.builder.fcmp_ordered
        return self._wrap(emit(symbol, self.value, other.value), "u")

    def where(self, flags: "Vector", otherwise: "Vector") -> "Vector":
        """Return this vector's lanes where ``flags`` is true, and those of ``otherwise`` if not."""
        return self._wrap(self.builder.select(flags.value, self.value, otherwise.value))

    def minimum(self, other: "Vector") -> "Vector":
        return self.where(self.compare("<", other), other)

    def maximum(self, other: "Vector") -> "Vector":
        return self.where(self.compare(">", other), other)

    def take(self, lanes: Iterable[int], more: ir.Value | None = None) -> "Vector":
        """Return the chosen lanes. Those of ``more`` are numbered after this vector's."""
        chosen = list(lanes)
        indices = ir.VectorType(_INT32, len(chosen))(chosen)
        return self._wrap(self.builder.shuffle_vector(self.value, more or self.value, indices))

    def reduce(self, combine: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        """Combine all lanes into one, by combining the two halves again and again."""
        if len(self) == 1:
            return self
        half = len(self) // 2
        first_half = self.take(range(half))
        second_half = self.take(range(half, 2 * half))
        return combine(first_half, second_half).reduce(combine)

    def scalar(self) -> ir.Value:
        """Return the number in the first lane."""
        return self.builder.extract_element(self.value, _INT32(0))

    def count_true(self) -> "Vector":
        """Count the flags that are true, and return that as a vector of one lane."""
        bits = self.builder.bitcast(self.value, ir.IntType(len(self)))
        count = self.builder.zext(self.builder.ctpop(bits), _INT32)
        return Vector.repeat(self.builder, count, "i", 1)

    def as_float64(self) -> "Vector":
        if isinstance(self.value.type.element, ir.DoubleType):
            return self
        casts = {"f": self.builder.fpext, "i": self.builder.sitofp, "u": self.builder.uitofp}
        doubles = ir.VectorType(ir.DoubleType(), len(self))
        return self._wrap(casts[self.kind](self.value, doubles), "f")

    def byte_sums(self) -> tuple["Vector", "Vector"]:
        """Return the sum of each four bytes, and the sum of their squares, in 32-bit lanes."""

        def constant(number: int) -> Vector:
            return Vector.repeat(self.builder, _INT16(number), "u", len(self) // 2)

        # Reading each two bytes as one 16-bit number widens them without moving any between lanes.
        ones = constant(1)
        pairs = self._wrap(self.builder.bitcast(self.value, ones.value.type))
        low_bytes = pairs & constant(0xFF)
        high_bytes = pairs >> constant(8)
        total = (low_bytes + high_bytes)._multiply_and_add_pairs(ones)
        low_squares = low_bytes._multiply_and_add_pairs(low_bytes)
        high_squares = high_bytes._multiply_and_add_pairs(high_bytes)
        return total, low_squares + high_squares

    def _multiply_and_add_pairs(self, other: "Vector") -> "Vector":
        """Multiply 16-bit lanes into 32 bits, and add each two neighbouring products.

        LLVM recognises exactly this pattern, and makes it one instruction on x86, ``pmaddwd``.
        """
        n_lanes = len(self)
        wide_type = ir.VectorType(_INT32, n_lanes)
        left = self._wrap(self.builder.sext(self.value, wide_type), "i")
        right = self._wrap(self.builder.sext(other.value, wide_type), "i")
        products = left * right
        return products.take(range(0, n_lanes, 2)) + products.take(range(1, n_lanes, 2))

    def _binary(self, name: str, other: "Vector") -> "Vector":
        """Emit the LLVM instruction of this name on both vectors, or its version for floats."""
        flags = []
        if self.kind == "f":
            name = "f" + name
            flags = ["contract"]  # allows fused multiply-add
        emit = getattr(self.builder, name)
        return self._wrap(emit(self.value, other.value, flags=flags))

    def _wrap(self, value: ir.Value, kind: str | None = None) -> "Vector":
        """Wrap an LLVM value as a vector, of the same kind as this one unless another is given."""
        return Vector(self.builder, value, kind or self.kind)


def lane_order(n_lanes: int, step: int) -> list[int]:
    """Return which of the elements, ``step`` apart, ``Vector.load`` puts in each lane.

    It makes ``step`` plain loads that overlap by one lane, and so end exactly at the last element.
    If ``step`` has no factor in common with ``n_lanes - 1``, no two of the elements arrive in the
    same lane. The loads can then be blended, which is far cheaper than moving elements between
    lanes. The price is that the elements are out of order, which a sum does not mind.

    With 8 lanes and a step of 3, the loads start at 0, 7 and 14. Lane 1 sees the addresses 1, 8
    and 15, of which only 15 is a multiple of 3, so it gets element 5.
    """
    order = []
    for lane in range(n_lanes):
        addresses = range(lane, n_lanes * step, n_lanes - 1)
        wanted = next(address for address in addresses if address % step == 0)
        order.append(wanted // step)
    return order
