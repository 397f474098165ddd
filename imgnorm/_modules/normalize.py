"""A normaliser as a torch module."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from numpy.typing import ArrayLike
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves

from imgnorm._backends.backend import Backend
from imgnorm._backends.host import (
    is_capturing,
    is_plain_subclass,
    is_tracked,
    like_subclass,
)
from imgnorm._core.arrays import INVERSE_TYPES, parse_dtype
from imgnorm._core.formula import Formula, JitterDraws, fixed_formula
from imgnorm._core.jitter import Jitter, generator_for_call
from imgnorm._core.layout import axes_of
from imgnorm._core.options import Options
from imgnorm._core.padded import Padded
from imgnorm._core.stretch import StretchLike, stretch_to_plain
from imgnorm._core.typing import DType, Keys
from imgnorm._core.units import Units
from imgnorm._engine.batch import Batch
from imgnorm._engine.transform import Plan
from imgnorm._export import mean_std
from imgnorm._modules.plans import DevicePlan
from imgnorm._modules.samples import map_images
from imgnorm._modules.statistics import StatisticsModule
from imgnorm._modules.tracing import trace_with_constants
from imgnorm._sources import open_source
from imgnorm._sources.pictures import PictureSource

_SHOWN_DECIMALS = 6
_LARGEST_SEED = 2**62  # It is well within the int64 that torch draws it as.


class Normalize(StatisticsModule):
    """``FixedNormalizer`` as a module, and what every normaliser's ``to_torch()`` returns.

    It runs the same kernels, wherever its input is. Under autograd, ``torch.compile``,
    ``torch.export`` and ONNX export it is plain operations. In a sample of several things, as in
    torchvision's v2 ``Compose``, masks, boxes and labels pass through.

    Parameters
    ----------
    mean, std : float or array-like of shape (n_channels,), default=None
        In the model's units and channel order. Without them the module is blank: it becomes
        whichever normaliser's ``state_dict`` it loads.
    max_value, model_max_value, model_order, input_order, clip_range, stretch
        As for ``FixedNormalizer``.
    layout, output_layout, dtype, nodata, fill_value, n_threads, key, on_mismatch
        Likewise.

    Attributes
    ----------
    mean, std : Tensor
        float64 buffers. They follow ``.to()``, but no cast ever rounds them.
    matrix, levels, shares : Tensor or None
        Likewise, the whitening matrix, and the table of a quantile map or a histogram matcher.
    settings : Tensor
        The rest of the normaliser, encoded for the ``state_dict``. It is not for editing.

    Examples
    --------
    >>> import torch
    >>> from imgnorm.nn import Normalize
    >>> normalize = Normalize(0.5, 0.25, max_value="auto")
    >>> normalize(torch.tensor([[[[0, 255]]]], dtype=torch.uint8))
    tensor([[[[-2.,  2.]]]])
    """

    __module__ = "imgnorm.nn"  # pickles name the public path

    def __init__(
        self,
        mean: ArrayLike | None = None,
        std: ArrayLike | None = None,
        *,
        max_value: float | str | None = None,
        model_max_value: float = 1,
        model_order: str = "RGB",
        input_order: str | None = None,
        clip_range: ArrayLike | None = None,
        stretch: StretchLike = None,
        layout: str = "NCHW",
        output_layout: str | None = None,
        dtype: DType = None,
        nodata: float | Sequence[float] | None = None,
        fill_value: float | None = None,
        n_threads: int | None = None,
        key: Keys = None,
        on_mismatch: str = "raise",
    ) -> None:
        super().__init__()
        is_blank = mean is None and std is None
        if is_blank:
            mean = 0
            std = 1
        options = Options.checked(
            layout, output_layout, dtype, nodata, fill_value, key, on_mismatch
        )
        formula = fixed_formula(
            options,
            mean=mean,
            std=std,
            max_value=max_value,
            model_max_value=model_max_value,
            model_order=model_order,
            input_order=input_order,
            clip_range=clip_range,
            stretch=stretch,
        )
        self._n_threads = Backend.checked("auto", None, n_threads).n_threads
        self._hold(replace(formula, owner="Normalize"))
        if is_blank:
            self._blank_options = _options_of_blank(formula)
            self._settings = replace(self._settings, owner=None)
            self._refresh()

    def forward(self, x: Any, *others: object) -> Any:
        """Normalise a batch, one image, a PIL image, or the images in a sample."""
        # A tensor that is like an earlier one goes straight to that call's kernel.
        varies = self._parameters or (self._settings.jitter and self.training)
        if type(x) is torch.Tensor and not (others or varies or is_compiling()):
            plan = self._plans.find(self._buffers, (False, self._result_type(x)))
            if plan is not None:
                result = plan.repeat(x)
                if result is not None:
                    return result
        if type(others) is tuple and others:  # torch.fx may put a proxy in the tuple's place.
            x = (x, *others)
        return self._map_sample(x, inverse=False)

    def inverse(self, y: Any, *, dtype: DType = None) -> Any:
        """Find the input of type ``dtype``, floats by default, that would give ``y``."""
        if self._settings.measures_each_image:
            raise ValueError(
                "Each image was normalised by its own statistics, so there is no inverse."
            )
        return self._map_sample(y, inverse=True, dtype=parse_dtype(dtype, INVERSE_TYPES))

    def mean_std(self, max_value: float | None = 1) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Give the constants for other libraries, as a normaliser's ``mean_std`` does."""
        self._undo_cast()
        return mean_std(self._formula_on_host(), max_value)

    def _result_type(self, x: object) -> str | None:
        """Return the type that ``.half()`` and the like have set for integer tensors, or None."""
        if self._float_type is torch.float32:
            return None
        if isinstance(x, Padded):
            x = x.images
        if isinstance(x, torch.Tensor) and not x.is_floating_point():
            return str(self._float_type).removeprefix("torch.")
        return None

    def _map_sample(self, sample: object, *, inverse: bool, dtype: str | None = None) -> Any:
        """Normalise the images in a sample, or undo that, and pass the rest of it through."""
        is_image = type(sample) is torch.Tensor or PictureSource.accepts(sample)
        if not is_image:
            for leaf in tree_leaves(sample):
                if isinstance(leaf, torch.fx.Proxy):
                    return self._record_fx_call(leaf.tracer, sample, inverse, dtype)
        # A tool such as FSDP may have cast the buffers, which rounds them. A tracer cannot follow
        # the full check for that, so under one it runs only if the settings' type has changed.
        if self.settings.dtype != torch.float64 or not is_tracked(self.std):
            self._undo_cast()

        settings = self._settings
        jitter = settings.jitter if self.training and not inverse else None
        run = partial(self._map_images, inverse=inverse, dtype=dtype, jitters=jitter is not None)
        if is_image:
            return run(sample)
        may_mirror = settings.mirror or (jitter is not None and bool(jitter.mirror))
        return map_images(run, sample, settings.options, may_mirror)

    def _record_fx_call(
        self, tracer: Any, sample: object, inverse: bool, dtype: str | None
    ) -> object:
        """Put one call of this module in a torch.fx graph, as fx does for torch's own modules."""
        if tracer.root is self:  # A graph can call only the modules that its root holds.
            tracer.root = torch.nn.Sequential(self).train(self.training)
            tracer.submodule_paths = {self: "0"}
        if inverse:
            return tracer.create_proxy("call_method", "inverse", (self, sample), {"dtype": dtype})
        return tracer.create_proxy("call_module", tracer.path_of_module(self), (sample,), {})

    def _map_images(self, x: object, *, inverse: bool, dtype: str | None, jitters: bool) -> Any:
        """Normalise a batch or one image, or undo that."""
        if isinstance(x, torch.Tensor) and x.ndim > 4 and self._takes_leading_axes(x, inverse):
            y = self._map_images(x.flatten(0, -4), inverse=inverse, dtype=dtype, jitters=jitters)
            y = y.unflatten(0, x.shape[:-3])
            return like_subclass(y, x) if is_plain_subclass(x) else y

        if not inverse:
            dtype = self._result_type(x)
        # Under a tracer the buffers count as tracked too.
        if isinstance(x, torch.Tensor) and is_tracked(*self._arrays().values()):
            return self._map_tracked(x, inverse, dtype, jitters)

        plan = self._plan(inverse, dtype)
        y = open_source(x, plan.source_layout).apply(plan, None, self._draw if jitters else None)
        if not PictureSource.accepts(x):
            return y
        tensor = torch.from_numpy(y)
        if inverse or self._settings.options.dtype or self._float_type is torch.float32:
            return tensor
        return tensor.to(self._float_type)

    def _map_tracked(
        self, x: torch.Tensor, inverse: bool, dtype: str | None, jitters: bool
    ) -> torch.Tensor:
        """Compute the result from the buffers, by operations that autograd and tracers follow."""
        default_type = None if inverse else dtype

        def make_plan(formula: Formula) -> Plan:
            return Plan(
                formula,
                Backend(),
                inverse=inverse,
                inverse_type=dtype,
                keeps_maps=False,  # Constants that are made under a tracer belong to its graph.
                history=self._plans.history,  # torch.compile could not make a new one.
            )

        if not jitters and torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
            return trace_with_constants(lambda: make_plan(self._formula_on_host(default_type)), x)
        plan = make_plan(self._formula(default_type))
        batch = Batch(x, axes_of(x.shape, plan.source_layout, table=True, single=True))
        return plan.tracked(batch, self._draw(batch.length("N")) if jitters else None)

    def _takes_leading_axes(self, x: torch.Tensor, inverse: bool) -> bool:
        """Tell whether all the axes before the last three count images, as in torchvision.

        They do not where that could take a volume's depth for its channels.
        """
        settings = self._settings
        output_layout = settings.options.output_layout or "NCHW"
        if settings.options.layout != "NCHW" or not output_layout.startswith("N"):
            return False
        if settings.n_channels is None:  # If all values are mapped alike, no axis matters.
            return not settings.measures_each_image
        layout = output_layout if inverse else "NCHW"
        return x.shape[layout.index("C") - len("NCHW")] == settings.n_channels

    def _draw(self, n_images: int) -> JitterDraws:
        """Draw the contrast, the illumination and the mirror of each image."""
        jitter = self._settings.jitter
        assert jitter is not None
        device = self.std.device
        in_graph = is_tracked() or is_capturing()
        if self._settings.seed is not None:
            self._check_draws_can_be_counted(in_graph)
            self._n_draws += 1
            generator = generator_for_call(self._settings.seed, self._n_draws)
        elif in_graph:  # Only torch's own generator gives new numbers each time that a graph runs.
            return jitter.from_uniform(torch.rand(3, n_images, dtype=torch.float64, device=device))
        else:
            generator = generator_for_call(int(torch.randint(_LARGEST_SEED, (), device="cpu")), 0)
        uniform = torch.from_numpy(generator.random((n_images, 3)).T)
        return jitter.from_uniform(uniform.to(device, non_blocking=device.type == "cuda"))

    def _check_draws_can_be_counted(self, in_graph: bool) -> None:
        """Refuse a seeded jitter where the count of its calls would be lost, or would be wrong."""
        if in_graph:
            place = "in a compiled, traced or captured graph"
        elif torch._C._current_graph_task_id() != -1:  # backward is running forward again
            place = "under activation checkpointing"
        elif getattr(self, "_is_replica", False):
            place = "under nn.DataParallel"
        else:
            return
        raise RuntimeError(
            f"Jitter cannot follow its own random_state {place}. Make the JitterNormalizer with "
            "random_state=None, and call torch.manual_seed."
        )

    def _plan(self, inverse: bool, dtype: str | None) -> Plan:
        """Return the plan for the buffers as they are now, from the cache if it is there."""
        arrays = self._arrays()
        plan = self._plans.find(arrays, (inverse, dtype))
        if plan is not None:
            return plan

        read_formula = partial(self._formula, None if inverse else dtype)
        make_plan: Any = Plan
        if not all(array.is_cpu for array in arrays.values()):
            make_plan = partial(DevicePlan, read_formula=read_formula, buffers=arrays)
        new_plan = make_plan(
            read_formula(),
            Backend(n_threads=self._n_threads),
            inverse=inverse,
            inverse_type=dtype,
            history=self._plans.history,
        )
        self._plans.put(arrays, (inverse, dtype), new_plan)
        return new_plan

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError("torch.jit.script cannot compile a Normalize. Use to_torch(plain=True).")

    def extra_repr(self) -> str:
        settings = self._settings
        if settings.owner is None:
            return ""
        if settings.quantile_method is not None:
            return f"{settings.owner}, {settings.quantile_method!r}"

        if self.std.is_meta or settings.per_image is not None:
            parts = [settings.owner]
        elif self.matrix is not None:
            parts = [settings.owner, f"mean={_shown(self.mean)}"]
        else:
            mean = _shown(self.mean) if self.mean_image is None else "an image"
            max_value = settings.units.max_value
            parts = [f"mean={mean}", f"std={_shown(self.std)}", f"max_value={max_value!r}"]
        if settings.stretch is not None:
            parts.append(f"stretch={stretch_to_plain(settings.stretch)!r}")
        return ", ".join(parts)


def _shown(values: torch.Tensor) -> object:
    """Return a buffer's values as a module's repr shows them."""
    return values.round(decimals=_SHOWN_DECIMALS).tolist()


def _options_of_blank(formula: Formula) -> dict[str, object]:
    """Return the options that a blank module was given, and refuse those that it cannot have."""
    options = formula.options
    has_default_map = formula.is_affine and formula.clip is None
    has_default_units = formula.units == Units(model_order="RGB")
    has_default_options = options == Options(key=options.key, on_mismatch=options.on_mismatch)
    if not (has_default_map and has_default_units and has_default_options):
        raise TypeError(
            "A blank Normalize takes its settings from the checkpoint, so it has only key, "
            "on_mismatch and n_threads. Leave the others out, or give it a mean and a std."
        )
    defaults = Options()._asdict()
    return {name: value for name, value in options._asdict().items() if value != defaults[name]}


def module_from(plan: Plan, jitter: Jitter | None = None, seed: int | None = None) -> Normalize:
    """Make the module that does what a normaliser's plan does, and jitters in training mode."""
    module = Normalize(0, 1, n_threads=plan.backend.n_threads)
    module._hold(plan.formula, jitter, seed)
    return module


def plan_of_module(module: Normalize) -> Plan:
    """Return the plan by which a module normalises, without its jitter."""
    module._undo_cast()
    return module._plan(False, None)
