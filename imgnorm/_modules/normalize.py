"""A normaliser as a torch module."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from numpy.typing import ArrayLike
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves

from imgnorm._backends.backend import Backend
from imgnorm._backends.host import is_capturing, is_plain_subclass, is_tracked, like_subclass
from imgnorm._core.arrays import INVERSE_TYPES, parse_dtype, to_numpy
from imgnorm._core.formula import JitterDraws, fixed_formula
from imgnorm._core.jitter import Jitter, generator_for_call
from imgnorm._core.layout import axes_of
from imgnorm._core.options import Options
from imgnorm._core.padded import Padded
from imgnorm._core.stretch import StretchLike
from imgnorm._core.typing import DType, Keys
from imgnorm._core.units import Units
from imgnorm._engine.batch import Batch
from imgnorm._engine.transform import Plan
from imgnorm._export import mean_std
from imgnorm._modules.buffers import DevicePlan
from imgnorm._modules.checkpoint import BUFFERS, StatefulModule
from imgnorm._modules.samples import map_images
from imgnorm._sources import open_source
from imgnorm._sources.pictures import PictureSource


class Normalize(StatefulModule):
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
        options = Options.checked(
            layout, output_layout, dtype, nodata, fill_value, key, on_mismatch
        )
        formula = fixed_formula(
            options,
            mean=0 if is_blank else mean,
            std=1 if is_blank else std,
            max_value=max_value,
            model_max_value=model_max_value,
            model_order=model_order,
            input_order=input_order,
            clip_range=clip_range,
            stretch=stretch,
        )
        self._n_threads = Backend.checked("auto", None, n_threads).n_threads
        self._adopt(replace(formula, owner="Normalize"), None, None)
        if is_blank:
            is_plain = formula.units == Units(model_order="RGB") and formula.clip is None
            if (
                not is_plain
                or not formula.is_affine
                or options != Options(key=options.key, on_mismatch=on_mismatch)
            ):
                raise TypeError(
                    "A blank Normalize takes its settings from the checkpoint, so it has only key, "
                    "on_mismatch and n_threads. Leave the others out, or give it a mean and a std."
                )
            given = {"key": options.key, "on_mismatch": on_mismatch}
            self._blank = {k: v for k, v in given.items() if v != getattr(Options(), k)}
            self._settings = self._settings | {"owner": None}
            self._refresh()

    def forward(self, x: Any, *others: object) -> Any:
        """Normalise a batch, one image, a PIL image, or the images in a sample."""
        varies = self._parameters or (self._jitter and self.training)
        if type(x) is torch.Tensor and not (others or varies or is_compiling()):
            plan = self._plans.find(self._buffers, (False, self._result_type(x)))
            if plan is not None and (result := plan.repeat(x)) is not None:
                return result
        has_others = type(others) is tuple and others  # torch.fx may put a proxy in its place
        return self._map((x, *others) if has_others else x, inverse=False)

    def inverse(self, y: Any, *, dtype: DType = None) -> Any:
        """Find the input of type ``dtype``, floats by default, that would give ``y``."""
        if self._formula().measures_each_image:
            raise ValueError(
                "Each image was normalised by its own statistics, so there is no inverse."
            )
        return self._map(y, inverse=True, dtype=parse_dtype(dtype, INVERSE_TYPES))

    def mean_std(self, max_value: float | None = 1) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Give the constants for other libraries, as a normaliser's ``mean_std`` does."""
        self._undo_cast()
        formula = self._formula()
        on_host = replace(formula, mean=to_numpy(formula.mean), std=to_numpy(formula.std))
        return mean_std(on_host, max_value)

    def _result_type(self, x: object) -> str | None:
        """What ``.half()`` and the like have made of integer tensors, if not float32."""
        if self._float_type is torch.float32:
            return None
        x = x.images if isinstance(x, Padded) else x
        is_integers = isinstance(x, torch.Tensor) and not x.is_floating_point()
        return str(self._float_type).removeprefix("torch.") if is_integers else None

    def _map(self, sample: object, *, inverse: bool, dtype: str | None = None) -> Any:
        is_image = type(sample) is torch.Tensor or PictureSource.accepts(sample)
        for leaf in () if is_image else tree_leaves(sample):
            if isinstance(leaf, torch.fx.Proxy):
                return self._as_one_node(leaf.tracer, sample, inverse, dtype)
        if self.settings.dtype != torch.float64 or not is_tracked(self.std):
            self._undo_cast()
        jitter = self._jitter if self.training and not inverse else None
        run = partial(self._run, inverse=inverse, dtype=dtype, jitters=jitter is not None)
        if is_image:
            return run(sample)
        mirrors = self._settings["mirror"] or bool(jitter and jitter["mirror"])
        return map_images(run, sample, Options(**self._settings["form"]), mirrors)

    def _as_one_node(self, tracer: Any, sample: object, inverse: bool, dtype: str | None) -> object:
        """torch.fx then treats it as it does torch's own modules."""
        if tracer.root is self:  # a graph can only call what its root holds
            tracer.root = torch.nn.Sequential(self).train(self.training)
            tracer.submodule_paths = {self: "0"}
        if inverse:
            return tracer.create_proxy("call_method", "inverse", (self, sample), {"dtype": dtype})
        return tracer.create_proxy("call_module", tracer.path_of_module(self), (sample,), {})

    def _run(self, x: object, *, inverse: bool, dtype: str | None, jitters: bool) -> Any:
        if isinstance(x, torch.Tensor) and x.ndim > 4 and self._takes_leading_axes(x, inverse):
            y = self._run(x.flatten(0, -4), inverse=inverse, dtype=dtype, jitters=jitters)
            y = y.unflatten(0, x.shape[:-3])
            return like_subclass(y, x) if is_plain_subclass(x) else y
        dtype = dtype if inverse else self._result_type(x)
        # The buffers are tracked under a tracer too, which constants made from them belong to.
        if isinstance(x, torch.Tensor) and is_tracked(self.mean, self.std):
            formula = self._formula(None if inverse else dtype)
            plan = Plan(formula, Backend(), inverse=inverse, inverse_type=dtype, keeps_maps=False)
            batch = Batch(x, axes_of(x.shape, plan.source_layout, table=True, single=True))
            return plan.tracked(batch, self._draw(batch.length("N")) if jitters else None)
        plan = self._plan(inverse, dtype)
        y = open_source(x, plan.source_layout).apply(plan, None, self._draw if jitters else None)
        if not PictureSource.accepts(x):
            return y
        is_settled = inverse or self._settings["form"]["dtype"] or self._float_type is torch.float32
        return torch.from_numpy(y) if is_settled else torch.from_numpy(y).to(self._float_type)

    def _takes_leading_axes(self, x: torch.Tensor, inverse: bool) -> bool:
        """As torchvision's does, unless it could be taking a volume's depth for its channels."""
        options, n_channels = self._settings["form"], self._settings["n_channels"]
        given = (inverse and options["output_layout"]) or "NCHW"
        if options["layout"] != "NCHW" or not (options["output_layout"] or "N").startswith("N"):
            return False
        if n_channels is None:
            return self._settings["own_statistics"] is None
        return x.shape[given.index("C") - 4] == n_channels

    def _draw(self, n_images: int) -> JitterDraws:
        assert self._jitter is not None
        device, in_graph = self.std.device, is_tracked() or is_capturing()
        if self._seed is not None:
            self._check_draws_can_be_counted(in_graph)
            self._n_draws += 1
            generator = generator_for_call(self._seed, self._n_draws)
        elif in_graph:  # only torch's own generator gives new numbers each time that a graph runs
            uniform = torch.rand(3, n_images, dtype=torch.float64, device=device)
            return Jitter(**self._jitter).from_uniform(uniform)
        else:
            generator = generator_for_call(int(torch.randint(2**62, (), device="cpu")), 0)
        uniform = torch.from_numpy(generator.random((n_images, 3)).T)
        uniform = uniform.to(device, non_blocking=device.type == "cuda")
        return Jitter(**self._jitter).from_uniform(uniform)

    def _check_draws_can_be_counted(self, in_graph: bool) -> None:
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
        arrays = self._arrays()  # also where a user has made one a Parameter
        if (plan := self._plans.find(arrays, (inverse, dtype))) is None:
            read = partial(self._formula, None if inverse else dtype)
            make: Callable[..., Plan] = Plan
            if not all(array.is_cpu for array in arrays.values()):
                make = partial(
                    DevicePlan, read_formula=read, buffers=[*map(arrays.get, BUFFERS[:5])]
                )
            backend = Backend(n_threads=self._n_threads)
            history = self._plans.history
            plan = make(read(), backend, inverse=inverse, inverse_type=dtype, history=history)
            self._plans.keep(arrays, (inverse, dtype), plan)
        return plan

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError("torch.jit.script cannot compile a Normalize. Use to_torch(plain=True).")

    def extra_repr(self) -> str:
        owner = self._settings["owner"]
        if owner is None or self.std.is_meta or self._settings["own_statistics"] is not None:
            return owner or ""
        mean = "an image" if self.mean_image is not None else self.mean.round(decimals=6).tolist()
        max_value = self._settings["units"]["max_value"]
        return f"mean={mean}, std={self.std.round(decimals=6).tolist()}, max_value={max_value!r}"


def module_from(plan: Plan, jitter: Jitter | None = None, seed: int | None = None) -> Normalize:
    module = Normalize(0, 1, n_threads=plan.backend.n_threads)
    module._adopt(plan.formula, jitter, seed)
    return module


def plan_of_module(module: Normalize) -> Plan:
    module._undo_cast()
    return module._plan(False, None)
