"""The steps of a Pipeline as ONNX nodes, for skl2onnx.

skl2onnx asks each step for three functions, which a ``Conversion`` has. This module is imported
only then, so skl2onnx and onnx stay optional.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper
from skl2onnx.common import data_types

from imgnorm._core.affine import Affine
from imgnorm._core.arrays import INTEGER_RANGES, as_held_by, default_output_type
from imgnorm._core.formula import Formula
from imgnorm._core.layout import axes_of, canonical_axes, rearrange
from imgnorm._engine.batch import Batch
from imgnorm._engine.transform import Plan

Shape = list[int | None]  # None is a length that may differ from call to call

# skl2onnx's class for each type of pixel.
_TENSOR_TYPES = {
    "bool": data_types.BooleanTensorType,
    "uint8": data_types.UInt8TensorType,
    "uint16": data_types.UInt16TensorType,
    "uint32": data_types.UInt32TensorType,
    "uint64": data_types.UInt64TensorType,
    "int8": data_types.Int8TensorType,
    "int16": data_types.Int16TensorType,
    "int32": data_types.Int32TensorType,
    "int64": data_types.Int64TensorType,
    "float16": data_types.Float16TensorType,
    "float32": data_types.FloatTensorType,
    "float64": data_types.DoubleTensorType,
}

# Before this, Unsqueeze took its axes in another way, and IsNaN and Equal took fewer types.
_LOWEST_OPSET = 13


class Value(NamedTuple):
    """The input of a step in the graph."""

    name: str
    dtype: str
    shape: Shape


class Graph:
    """Adds nodes to the model that skl2onnx is building, and finds names for their results."""

    def __init__(self, scope: Any, container: Any) -> None:
        self._scope = scope
        self._container = container

    def add(self, operation: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        """Add a node, and return its result's name. An input is such a name, or a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        result = self._scope.get_unique_variable_name(f"imgnorm_{operation.lower()}")
        node_name = self._scope.get_unique_operator_name(operation)
        self._container.add_node(operation, names, [result], name=node_name, **attributes)
        return result

    def cast(self, x: str, source: str, target: str) -> str:
        """Convert x from one type to another, if they differ."""
        if source == target:
            return x
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))

    def clip(self, x: str, low: np.ndarray, high: np.ndarray) -> str:
        """Clip x, and leave NaN as it is. ONNX's own Clip has no bounds for each channel."""
        x = self.add("Where", self.add("Less", x, low), low, x)
        return self.add("Where", self.add("Greater", x, high), high, x)

    def _constant(self, array: np.ndarray) -> str:
        """Store an array in the model, and return its name."""
        name = self._scope.get_unique_variable_name("imgnorm_constant")
        tensor = numpy_helper.from_array(np.asarray(array))
        self._container.add_initializer(name, tensor.data_type, list(tensor.dims), tensor)
        return name


class Conversion:
    """One step with one input and one result. A subclass says what the result is."""

    def result_type(self, source: str) -> str:
        """Return the type of the result for input of the type ``source``."""
        return source

    def result_shape(self, x: Value) -> Shape:
        """Check the input's shape, and return that of the result."""
        raise NotImplementedError

    def add_nodes(self, graph: Graph, x: Value) -> str:
        """Add the step's nodes, and return the name of the result."""
        raise NotImplementedError

    def declare_result(self, scope: Any, inputs: list[Any]) -> list[Any]:
        """Declare the result with its type. By itself, skl2onnx would refuse 16-bit input."""
        dtype = self.result_type(_only_input(inputs).dtype)
        return [scope.declare_local_variable("variable", _TENSOR_TYPES[dtype]())]

    def calculate_shape(self, operator: Any) -> None:
        """Give the result its shape, once the steps before this one have theirs."""
        x = _only_input(operator.inputs)
        tensor_type = _TENSOR_TYPES[self.result_type(x.dtype)]
        operator.outputs[0].type = tensor_type(self.result_shape(x))

    def convert(self, scope: Any, operator: Any, container: Any) -> None:
        """Add the step's nodes, and connect them to the declared result."""
        if container.target_opset < _LOWEST_OPSET:
            raise ValueError(
                f"imgnorm's steps need target_opset={_LOWEST_OPSET} or later; got "
                f"{container.target_opset}. Raise it, or export the normaliser's to_torch()."
            )
        result = self.add_nodes(Graph(scope, container), _only_input(operator.inputs))
        node_name = scope.get_unique_operator_name("Identity")
        container.add_node("Identity", [result], [operator.outputs[0].full_name], name=node_name)


def _only_input(variables: list[Any]) -> Value:
    """Describe a step's input, which must be one tensor of numbers."""
    if len(variables) == 1:
        (variable,) = variables
        for dtype, tensor_type in _TENSOR_TYPES.items():
            if type(variable.type) is tensor_type:
                return Value(variable.full_name, dtype, list(variable.type.shape))
    raise ValueError(
        "In ONNX, imgnorm's steps take one array of numbers, as the module from to_torch() does. "
        "Give skl2onnx such an array as its example, and not a data frame or paths."
    )


class Reshaping(Conversion):
    """``Flatten`` or ``Unflatten``, given the function that finds one image's new shape."""

    def __init__(self, new_shape: Callable[[Shape], list[int]]) -> None:
        self._new_shape = new_shape

    def result_shape(self, x: Value) -> Shape:
        new_shape = self._new_shape(x.shape)
        return [x.shape[0], *new_shape]

    def add_nodes(self, graph: Graph, x: Value) -> str:
        # A length of 0 keeps that of the input. With -1, images of another size could pass as
        # another number of rows.
        return graph.add("Reshape", x.name, np.array([0, *self._new_shape(x.shape)], np.int64))


class Normalizing(Conversion):
    """A normaliser that has one affine map for all images."""

    def __init__(self, plan: Plan) -> None:
        _check_convertible(plan.formula)
        self._plan = plan
        self._formula = plan.formula

    def result_type(self, source: str) -> str:
        return self._formula.options.dtype or default_output_type(source)

    def result_shape(self, x: Value) -> Shape:
        batch = self._stand_in(x)
        lengths = {"C": 1} | dict(zip(batch.axes, x.shape, strict=True))  # C may be a new axis
        return [lengths[letter] for letter in self._plan.describe(batch).axes]

    def add_nodes(self, graph: Graph, x: Value) -> str:
        """Add the nodes in the order that ``Affine`` prescribes."""
        batch = self._stand_in(x)
        result = self._plan.describe(batch)
        n_channels = self._formula.n_channels or batch.length("C")
        affine = self._formula.affine(x.dtype, result.dtype, n_channels)
        real = affine.arithmetic_type(x.dtype, result.dtype)

        pixels = graph.cast(x.name, x.dtype, real)
        if affine.order is not None:
            order = np.array(affine.order, np.int64)
            pixels = graph.add("Gather", pixels, order, axis=batch.axes.index("C"))
        y = self._add_arithmetic(graph, pixels, batch, affine, real)

        markers = _nodata_markers(self._formula.options.nodata, x.dtype)
        if markers or not math.isnan(affine.fill):
            missing = graph.add("IsNaN", pixels)
            for marker in markers:
                missing = graph.add(
                    "Or", missing, graph.add("Equal", pixels, np.array(marker, real))
                )
            y = graph.add("Where", missing, np.array(affine.fill, real), y)
        if affine.mirror is not None and "W" in batch.axes:
            y = _mirrored(graph, y, batch.axes.index("W"))
        if result.dtype in INTEGER_RANGES:
            y = _rounded(graph, y, real, result.dtype)
        y = _rearranged(graph, y, batch.axes, result.axes)
        return graph.cast(y, real, result.dtype)

    def _add_arithmetic(self, graph: Graph, x: str, batch: Batch, affine: Affine, real: str) -> str:
        """Add ``(x - centre) * gain + bias``, and any clipping, in the float type ``real``."""
        canonical = canonical_axes(self._formula.options.layout)
        pixel_axes = canonical[2:]  # those after N and C
        table, image = affine.rounded(np.dtype(real))
        table = table.reshape(*table.shape, *[1] * len(pixel_axes))
        centre, gain, bias, low, high = (rearrange(term, canonical, batch.axes) for term in table)

        if image is not None:
            # The mean image takes the place of the centre, which is 0. As with a centre, what
            # rounding took from it goes into the bias.
            image = affine.cropped(image, [batch.length(letter) for letter in pixel_axes])
            assert image is not None
            centre = rearrange(image[:1], canonical, batch.axes)
            bias = bias - rearrange(image[1:], canonical, batch.axes) * gain

        y = graph.add("Mul", graph.add("Sub", x, centre), gain)
        if bias.any():
            y = graph.add("Add", y, bias)
        if affine.clip is not None:
            y = graph.clip(y, low, high)
        return y

    def _stand_in(self, x: Value) -> Batch:
        """Make a batch of the input's type and shape, so that ``transform``'s checks can see it."""
        formula = self._formula
        layout = formula.options.layout
        shape = tuple(n or 1 for n in x.shape)
        axes = axes_of(shape, layout, table=True, single=False)

        # The graph checks only the lengths that it declares, and would broadcast a length of 1.
        fixed = ""
        if formula.mean_image is not None:
            fixed = layout.replace("N", "")
        elif formula.n_channels or formula.units.input_order:
            fixed = "C"
        for letter, length in zip(axes, x.shape, strict=True):
            if length is None and letter in fixed:
                raise ValueError(
                    f"This {formula.owner} needs to know the length of the axis {letter} in "
                    f"{axes!r}, but the input's shape is {x.shape}. Give it in initial_types, or "
                    "export the normaliser's to_torch()."
                )
        return Batch(np.broadcast_to(np.zeros((), x.dtype), shape), axes)


def _check_convertible(formula: Formula) -> None:
    """Refuse a formula that is not one affine map, or whose result has no type in skl2onnx."""
    if formula.measures_each_image:
        reason = "it maps each image by its own statistics"
    elif not formula.is_affine:
        reason = "it applies a curve or a matrix"
    elif formula.options.dtype == "bfloat16":
        reason = "its result is bfloat16"
    else:
        return
    raise ValueError(
        f"skl2onnx cannot convert this {formula.owner}, because {reason}. Export its to_torch() "
        "with torch.onnx.export instead."
    )


def _nodata_markers(nodata: float | tuple[float, ...] | None, source: str) -> list[float]:
    """List the values that mark a missing pixel, as the type ``source`` holds them."""
    values = nodata if isinstance(nodata, tuple) else (nodata,)
    markers = []
    for value in values:
        held = as_held_by(source, value)
        if held is None:
            continue
        markers.append(held)
        if math.isinf(held):  # either infinity stands for both
            markers.append(-held)
    return markers


def _mirrored(graph: Graph, x: str, axis: int) -> str:
    """Reverse an axis of any length, as ``[::-1]`` does."""
    start = np.array([-1], np.int64)
    end = np.array([np.iinfo(np.int64).min], np.int64)
    step = np.array([-1], np.int64)
    return graph.add("Slice", x, start, end, np.array([axis], np.int64), step)


def _rounded(graph: Graph, x: str, real: str, target: str) -> str:
    """Round floats to values that the integer type ``target`` holds."""
    # transform refuses a NaN here, but a graph cannot, and casting one is undefined.
    x = graph.add("Where", graph.add("IsNaN", x), np.zeros((), real), x)
    low, high = INTEGER_RANGES[target]
    return graph.add("Round", graph.clip(x, np.array(low, real), np.array(high, real)))


def _rearranged(graph: Graph, x: str, source: str, target: str) -> str:
    """Put the axes ``source`` in the order ``target``, which may add C."""
    if len(target) > len(source):
        x = graph.add("Unsqueeze", x, np.array([len(source)], np.int64))
        source += "C"
    if source == target:
        return x
    return graph.add("Transpose", x, perm=[source.index(letter) for letter in target])
