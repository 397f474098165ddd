"""``torch.jit.trace`` keeps one input type's constants, and would use them for any other."""

import torch

from imgnorm._core.dtypes import INTEGER_RANGES, INVERSE_TYPES, as_held_by, type_name
from imgnorm._core.formula import Formula


def refusing_other_types(x: torch.Tensor, formula: Formula) -> torch.Tensor:
    """``x``, behind a check that stays in the trace."""
    if not torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():  # ONNX inputs have a type
        return x

    def constants(name: str) -> tuple[object, ...]:
        is_auto = formula.units.max_value == "auto" and name in INTEGER_RANGES
        full = {"int32": "uint8", "int64": "uint8"}.get(name, name) if is_auto else None
        nodata = formula.options.nodata
        return full, as_held_by(name, nodata) is None

    wrong = [name for name in INVERSE_TYPES if constants(name) != constants(type_name(x))]
    examples = [torch.empty(0, dtype=getattr(torch, name)) for name in wrong]
    return _refuse(x, examples) if examples else x


@torch.jit.script_if_tracing
def _refuse(x: torch.Tensor, examples: list[torch.Tensor]) -> torch.Tensor:
    for example in examples:
        if x.dtype == example.dtype:
            raise TypeError("This normaliser was traced on another type. Trace it on this one.")
    return x
