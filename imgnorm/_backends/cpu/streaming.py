# mypy: disable-error-code="no-untyped-def"
"""Stores that go around the caches. An ordinary store first reads the line that it overwrites."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE = 64  # bytes

_INT8, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


@intrinsic
def stream(_, target, source, count):
    """Copy ``count`` elements between pointers: whole lines by streaming, and the ends plainly."""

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
