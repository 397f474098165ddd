"""A normaliser as a torch module."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from imgnorm._backends.backend import Backend
from imgnorm._backends.host import is_capturing, is_tracked
from imgnorm._backends.torch.devices import has_float64
from imgnorm._core import brightness, parameters
from imgnorm._core.arrays import to_numpy
from imgnorm._core.dtypes import INVERSE_TYPES, parse_dtype
from imgnorm._core.formula import (
    Draws,
    Formula,
    Options,
    fixed_formula,
)
from imgnorm._core.jitter import Jitter, generator_for_call
from imgnorm._core.layout import axes_of
from imgnorm._core.saved import FORMAT_VERSION, check_format_version
from imgnorm._engine.batch import Batch
from imgnorm._engine.plan import Plan
from imgnorm._modules.plans import KeptPlans, make_plan
from imgnorm._modules.samples import map_images
from imgnorm._modules.settings import formula_from, settings_of, units_from
from imgnorm._sources import open_source
from imgnorm._sources.picture import PictureSource

_BUFFERS = ("mean", "std", "low", "high", "mean_image")
_get_buffers = attrgetter(*_BUFFERS)  # also where a user has made one a Parameter


class Normalize(torch.nn.Module):
    """``FixedNormalizer`` as a module, and what every normaliser's ``to_torch()`` returns.

    It runs the same kernels, wherever its input is. Under autograd, ``torch.compile``,
    ``torch.export`` and ONNX export it is plain operations. In a sample of several things, as in
    torchvision's v2 ``Compose``, masks, boxes and labels pass through.

    Parameters
    ----------
    mean, std : float or array-like of shape (n_channels,)
        In the model's units and channel order.
    max_value, model_max_value, model_order, input_order, clip_range
        As for ``FixedNormalizer``.
    layout, output_layout, dtype, nodata, fill_value, n_threads
        Likewise.

    Attributes
    ----------
    mean, std : Tensor
        float64 buffers. ``.to()`` and ``.half()`` move them, but never round them. The
        ``state_dict`` holds the statistics, but not settings such as ``max_value`` and ``layout``.

    Examples
    --------
    >>> import torch
    >>> from imgnorm.nn import Normalize
    >>> normalize = Normalize(0.5, 0.25, max_value="auto")
    >>> normalize(torch.tensor([[[[0, 255]]]], dtype=torch.uint8))
    tensor([[[[-2.,  2.]]]])
    """

    __module__ = "imgnorm.nn"  # pickles name the public path
    _version = FORMAT_VERSION  # torch records it in every state_dict

    mean: torch.Tensor
    std: torch.Tensor
    low: torch.Tensor | None
    high: torch.Tensor | None
    mean_image: torch.Tensor | None

    def __init__(
        self,
        mean: Any,
        std: Any,
        *,
        max_value: float | str | None = None,
        model_max_value: float = 1,
        model_order: str = "RGB",
        input_order: str | None = None,
        clip_range: tuple[float, float] | None = None,
        layout: str = "NCHW",
        output_layout: str | None = None,
        dtype: Any = None,
        nodata: float | None = None,
        fill_value: float | None = None,
        n_threads: int | None = None,
    ) -> None:
        super().__init__()
        formula = fixed_formula(
            Options.checked(layout, output_layout, dtype, nodata, fill_value),
            mean=mean,
            std=std,
            max_value=max_value,
            model_max_value=model_max_value,
            model_order=model_order,
            input_order=input_order,
            clip_range=clip_range,
        )
        self._adopt(
            replace(formula, owner="Normalize"), Backend.checked("auto", None, n_threads).n_threads
        )

    @classmethod
    def _from_formula(cls, formula: Formula, n_threads: int | None) -> "Normalize":
        module = cls(0, 1)
        module._adopt(formula, n_threads)
        return module

    def _adopt(self, formula: Formula, n_threads: int | None) -> None:
        """Arrays become buffers, and the rest plain values that any later version can unpickle."""
        # In the input's units, so that they still hold if the mean or std is changed.
        bounds = [
            None if b is None else b * formula.std + formula.mean
            for b in formula.clip or [None] * 2
        ]
        arrays = (formula.mean, formula.std, *bounds, formula.mean_image)
        for name, array in zip(_BUFFERS, arrays, strict=True):
            if array is None:  # a buffer that is None confuses torch.export
                setattr(self, name, None)
            else:
                vars(self).pop(name, None)
                self.register_buffer(name, torch.from_numpy(np.array(array)))
        self._settings = settings_of(formula)
        self._n_threads = n_threads
        self._jitter: dict[str, Any] | None = None
        self._plans = KeptPlans()

    def _add_jitter(self, jitter: Jitter, seed: int | None) -> None:
        self._jitter, self._seed, self._n_draws = jitter._asdict(), seed, 0

    def forward(self, x: Any, *others: Any) -> Any:
        """Normalise a batch, one image, a PIL image, or the images in a sample."""
        return self._map((x, *others) if others else x, False, None)

    def inverse(self, y: Any, *, dtype: Any = None) -> Any:
        """Find the input of type ``dtype``, floats by default, that would give ``y``."""
        if self._settings["own_statistics"] is not None:
            raise ValueError(
                "Each image was normalised by its own statistics, so there is no inverse."
            )
        return self._map(y, True, parse_dtype(dtype, INVERSE_TYPES))

    def _map(self, sample: Any, inverse: bool, dtype: str | None) -> Any:
        jitters = self._jitter is not None and self.training and not inverse
        if type(sample) is torch.Tensor:
            return self._run(sample, inverse, dtype, jitters)
        if PictureSource.accepts(sample):
            return torch.from_numpy(self._run(sample, inverse, dtype, jitters))
        mirrors = self._settings["mirror"] or (jitters and bool(self._jitter["mirror"]))  # type: ignore[index]
        layout = self._settings["form"]["layout"]
        return map_images(lambda x: self._run(x, inverse, dtype, jitters), sample, layout, mirrors)

    def _run(self, x: Any, inverse: bool, dtype: str | None, jitters: bool) -> Any:
        # The buffers are tracked under a tracer too, which any constants made from them belong to.
        if isinstance(x, torch.Tensor) and is_tracked(self.mean, self.std):
            plan = Plan(self._formula(), Backend(), True, inverse, dtype, keeps_affines=False)
            batch = Batch(x, axes_of(x.shape, plan.source_layout, table=True, single=True))
            return plan.tracked(batch, self._draw(batch.length("N"), True) if jitters else None)
        draw = (lambda n_images: self._draw(n_images, is_capturing())) if jitters else None
        plan = self._plan(inverse, dtype)
        return open_source(x, plan.source_layout).apply(plan, draw=draw)

    def _draw(self, n_images: int, in_graph: bool) -> Draws:
        assert self._jitter is not None
        device = self.std.device
        if in_graph:  # only torch's own generator gives new numbers each time that a graph runs
            uniform = torch.rand(3, n_images, dtype=torch.float64, device=device)
        else:
            if self._seed is None:
                generator = generator_for_call(int(torch.randint(2**62, (), device="cpu")), 0)
            else:
                self._n_draws += 1
                generator = generator_for_call(self._seed, self._n_draws)
            uniform = torch.from_numpy(generator.random((n_images, 3)).T)
            uniform = uniform.to(device, non_blocking=device.type == "cuda")
        return Jitter(**self._jitter).from_uniform(uniform)

    def _formula(self) -> Formula:
        mean, std, clip = self.mean.double(), self.std.double(), None
        if self.low is not None and self.high is not None:
            clip = ((self.low - mean) / std, (self.high - mean) / std)
        return formula_from(self._settings, mean, std, clip, self.mean_image)

    def _plan(self, inverse: bool = False, dtype: str | None = None) -> Plan:
        buffers = _get_buffers(self)
        plans = self._plans.current(buffers)
        if (inverse, dtype) not in plans:
            backend = Backend(n_threads=self._n_threads)
            plans[inverse, dtype] = make_plan(self._formula, buffers, backend, inverse, dtype)
        return plans[inverse, dtype]

    def _apply(
        self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> "Normalize":
        """Follow a move to another device, but no change of type."""

        def move(buffer: torch.Tensor) -> torch.Tensor:
            device = fn(buffer.new_empty(0, dtype=torch.float32)).device
            if not has_float64(device):
                return buffer
            return torch.empty_like(buffer, device=device) if buffer.is_meta else buffer.to(device)

        return super()._apply(move, recurse)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        check_format_version(metadata.get("version", FORMAT_VERSION), "This state_dict")
        mean, std = (state_dict.get(prefix + name, getattr(self, name)) for name in ("mean", "std"))
        if not (mean.is_meta or std.is_meta):
            self._expect(mean, std)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        self._plans = KeptPlans()

    def _expect(self, mean: torch.Tensor, std: torch.Tensor) -> None:
        """Check incoming statistics, and take their shapes, so that any Normalize can load them."""
        means = parameters.check_per_channel("mean", mean)
        stds = parameters.check_per_channel("std", std, positive=True)
        n_channels = parameters.check_same_channels(means, stds)
        if self.mean.is_meta or not np.array_equal(means, to_numpy(self.mean)):
            units = units_from(self._settings)
            self._settings = self._settings | {
                "brightest": brightness.of_constants(means, stds, units)
            }
        if (mean.shape, std.shape) != (self.mean.shape, self.std.shape):
            self._settings = self._settings | {"n_channels": n_channels}
            self.mean, self.std = (torch.tensor(a, device=self.std.device) for a in (means, stds))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_plans": {}, "_format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        check_format_version(state.pop("_format_version", None), "This Normalize")
        super().__setstate__(state | {"_plans": KeptPlans()})

    def extra_repr(self) -> str:
        if self.std.is_meta or self._settings["own_statistics"] is not None:
            return self._settings["owner"]
        mean = "an image" if self.mean_image is not None else self.mean.round(decimals=6).tolist()
        max_value = self._settings["units"]["max_value"]
        return f"mean={mean}, std={self.std.round(decimals=6).tolist()}, max_value={max_value!r}"
