"""Giving the ONNX exporter that traces, ``dynamo=False``, a ``Normalize``'s finished constants.

The other exporter folds the arithmetic that derives them from the buffers. This one leaves it in
the graph, where quantisation would round every step of it to 8 bits.
"""

import warnings
from collections.abc import Callable

import torch

from imgnorm._core.arrays import NARROW_TYPES, type_name
from imgnorm._core.layout import axes_of
from imgnorm._engine.batch import Batch
from imgnorm._engine.transform import Plan
from imgnorm._modules.plain import PlainNormalize
from imgnorm._modules.plain_constants import find_obstacle


def trace_with_constants(make_plan: Callable[[], Plan], x: torch.Tensor) -> torch.Tensor:
    """Apply a plan whose arrays are on the host, by a plain module if that gives the same."""
    with warnings.catch_warnings():
        # The tracer warns of each value that becomes a constant, which here is the purpose.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        plan = make_plan()
        batch = Batch(x, axes_of(x.shape, plan.source_layout, table=True, single=True))
        if not _suits_plain_module(plan, batch):
            return plan.tracked(batch)
        module = PlainNormalize([plan.formula]).to(x.device, torch.float32)
        return module.forward(x)


def _suits_plain_module(plan: Plan, batch: Batch) -> bool:
    """Check the batch, and tell whether a plain module, in float32, computes what the plan does."""
    result = plan.describe(batch)
    formula = plan.formula
    if plan.inverse or not formula.is_affine or find_obstacle(formula) is not None:
        return False
    is_table = batch.axes == "NC" and plan.source_layout != "NC"
    fits_float32 = type_name(batch.values) in NARROW_TYPES and result.dtype in NARROW_TYPES
    return fits_float32 and not is_table
