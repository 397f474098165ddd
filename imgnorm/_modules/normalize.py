"""A normaliser as a torch module."""

from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch

from imgnorm._backends.backend import Backend
from imgnorm._backends.host import is_capturing, is_plain_subclass, is_tracked, like_subclass
from imgnorm._core.arrays import INVERSE_TYPES, parse_dtype
from imgnorm._core.formula import (
    Formula,
    Jitter,
    JitterDraws,
    Options,
    fixed_formula,
    generator_for_call,
)
from imgnorm._core.layout import axes_of
from imgnorm._core.units import Units
from imgnorm._engine.batch import Batch
from imgnorm._engine.transform import Plan
from imgnorm._modules.checkpoint import formula_from
from imgnorm._modules.plan_cache import make_plan
from imgnorm._modules.samples import map_images
from imgnorm._modules.stateful import BUFFERS, StatefulModule
from imgnorm._sources import open_source
from imgnorm._sources.files import PictureSource

_get_buffers = attrgetter(*BUFFERS)  # also where a user has made one a Parameter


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
    max_value, model_max_value, model_order, input_order, clip_range
        As for ``FixedNormalizer``.
    layout, output_layout, dtype, nodata, fill_value, n_threads, key
        Likewise.

    Attributes
    ----------
    mean, std : Tensor
        float64 buffers. ``.to()`` and ``.half()`` move them, but never round them.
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
        mean: Any = None,
        std: Any = None,
        *,
        max_value: float | str | None = None,
        model_max_value: float = 1,
        model_order: str = "RGB",
        input_order: str | None = None,
        clip_range: Any = None,
        layout: str = "NCHW",
        output_layout: str | None = None,
        dtype: Any = None,
        nodata: float | None = None,
        fill_value: float | None = None,
        n_threads: int | None = None,
        key: Any = None,
    ) -> None:
        super().__init__()
        is_blank = mean is None and std is None
        formula = fixed_formula(
            Options.checked(layout, output_layout, dtype, nodata, fill_value, key),
            mean=0 if is_blank else mean,
            std=1 if is_blank else std,
            max_value=max_value,
            model_max_value=model_max_value,
            model_order=model_order,
            input_order=input_order,
            clip_range=clip_range,
        )
        self._adopt(
            replace(formula, owner="Normalize"), Backend.checked("auto", None, n_threads).n_threads
        )
        if is_blank:
            is_plain = formula.units == Units(model_order="RGB") and formula.clip is None
            if not is_plain or formula.options._replace(key=None) != Options():
                raise TypeError(
                    "A blank Normalize takes its settings from the checkpoint, so it has only key "
                    "and n_threads. Leave the others out, or give it a mean and a std."
                )
            self._blank = {"key": formula.options.key}
            self._settings = self._settings | {"owner": None}

    @classmethod
    def _from_formula(cls, formula: Formula, n_threads: int | None) -> "Normalize":
        module = cls(0, 1)
        module._adopt(formula, n_threads)
        return module

    def _add_jitter(self, jitter: Jitter, seed: int | None) -> None:
        self._jitter, self._seed, self._n_draws = jitter._asdict(), seed, 0
        self._register_records()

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
        layout, key = self._settings["form"]["layout"], self._settings["form"]["key"]
        return map_images(
            lambda x: self._run(x, inverse, dtype, jitters), sample, layout, key, mirrors
        )

    def _run(self, x: Any, inverse: bool, dtype: str | None, jitters: bool) -> Any:
        if isinstance(x, torch.Tensor):
            if x.ndim > 4 and self._takes_leading_axes(x, inverse):
                y = self._run(x.flatten(0, -4), inverse, dtype, jitters)
                y = y.unflatten(0, x.shape[:-3])
                return like_subclass(y, x) if is_plain_subclass(x) else y
            # The buffers are tracked under a tracer too, which constants made from them belong to.
            if is_tracked(self.mean, self.std):
                return self._run_tracked(x, inverse, dtype, jitters)
        draw = (lambda n_images: self._draw(n_images, is_capturing())) if jitters else None
        plan = self._plan(inverse, dtype)
        return open_source(x, plan.source_layout).apply(plan, next_terms=draw)

    def _run_tracked(self, x: torch.Tensor, inverse: bool, dtype: str | None, jitters: bool) -> Any:
        plan = Plan(
            self._formula(), Backend(), inverse=inverse, inverse_type=dtype, keeps_affines=False
        )
        batch = Batch(x, axes_of(x.shape, plan.source_layout, table=True, single=True))
        return plan.tracked(batch, self._draw(batch.length("N"), True) if jitters else None)

    def _takes_leading_axes(self, x: torch.Tensor, inverse: bool) -> bool:
        """As torchvision's does, unless it could be taking a volume's depth for its channels."""
        options, n_channels = self._settings["form"], self._settings["n_channels"]
        given = (inverse and options["output_layout"]) or "NCHW"
        if options["layout"] != "NCHW" or not (options["output_layout"] or "N").startswith("N"):
            return False
        if n_channels is None:
            return self._settings["own_statistics"] is None
        return x.shape[given.index("C") - 4] == n_channels

    def _draw(self, n_images: int, in_graph: bool) -> JitterDraws:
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
        if self._settings["owner"] is None:
            raise RuntimeError(
                "This Normalize is blank. Load a checkpoint into it first, such as "
                "load_state_dict(normalizer.to_torch().state_dict())."
            )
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

    def extra_repr(self) -> str:
        owner = self._settings["owner"]
        if owner is None or self.std.is_meta or self._settings["own_statistics"] is not None:
            return owner or ""
        mean = "an image" if self.mean_image is not None else self.mean.round(decimals=6).tolist()
        max_value = self._settings["units"]["max_value"]
        return f"mean={mean}, std={self.std.round(decimals=6).tolist()}, max_value={max_value!r}"
