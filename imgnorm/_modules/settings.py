"""What a module holds beside its buffers, and the description of it that is saved.

The description has the sections of a normaliser's JSON, ``class``, ``params``, ``fitted`` and
``internal``, and its parameters have their public names. Checkpoints and pickled modules hold it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from imgnorm._core import parameters
from imgnorm._core.arrays import Array
from imgnorm._core.distributions import MATCHING_METHODS, OUTPUT_DISTRIBUTIONS, QuantileTable
from imgnorm._core.formula import PER_IMAGE_METHODS, Formula, PerImageMethod
from imgnorm._core.jitter import Jitter
from imgnorm._core.options import Options
from imgnorm._core.ranges import Expected
from imgnorm._core.serialization import Plain, check_keys, read_count
from imgnorm._core.stretch import Stretches, check_stretch, stretch_from_plain, stretch_to_plain
from imgnorm._core.units import Units
from imgnorm._engine.groups import Label


@dataclass(frozen=True)
class Settings:
    """A ``Formula`` without its arrays, and what only a module has."""

    # The class of the normaliser. It is None in a blank module, and where a release saved none.
    owner: str | None = None
    options: Options = Options()  # noqa: RUF009 (these are tuples)
    units: Units = Units()  # noqa: RUF009
    expected: Expected = Expected()  # noqa: RUF009
    n_channels: int | None = None
    stretch: Stretches = None
    per_image: PerImageMethod | None = None
    quantile_method: str | None = None
    crop: bool = False
    scale: float = 1.0
    mirror: bool = False
    order_unknown: bool = False
    jitter: Jitter | None = None
    seed: int | None = None
    groups: tuple[Label, ...] | None = None
    buffers: tuple[str, ...] = ()  # the names of the arrays that go with these settings

    @classmethod
    def of_formula(cls, formula: Formula) -> "Settings":
        """Take all but the arrays from a formula."""
        quantile_method = None
        if formula.quantiles is not None:
            quantile_method = formula.quantiles.method
        return cls(
            owner=formula.owner,
            options=formula.options,
            units=formula.units,
            expected=formula.expected,
            n_channels=formula.n_channels,
            stretch=formula.stretch,
            per_image=formula.per_image,
            quantile_method=quantile_method,
            crop=formula.crop,
            scale=formula.scale,
            mirror=formula.mirror,
            order_unknown=formula.order_unknown,
        )

    @property
    def measures_each_image(self) -> bool:
        return self.per_image is not None or self.quantile_method in MATCHING_METHODS

    def formula(self, arrays: dict[str, Array], default_type: str | None = None) -> Formula:
        """Join these settings and a ``Normalize``'s buffers. torch.compile traces this."""
        assert self.owner is not None
        mean = arrays["mean"]
        std = arrays["std"]
        clip = None
        if "low" in arrays:
            clip = ((arrays["low"] - mean) / std, (arrays["high"] - mean) / std)
        quantiles = None
        if self.quantile_method is not None:
            quantiles = QuantileTable(self.quantile_method, arrays["levels"], arrays["shares"])
        options = self.options
        if options.dtype is None and default_type is not None:
            options = Options(**{**options._asdict(), "dtype": default_type})
        return Formula(
            mean,
            std,
            options,
            self.units,
            n_channels=self.n_channels,
            clip=clip,
            mean_image=arrays.get("mean_image"),
            crop=self.crop,
            stretch=self.stretch,
            quantiles=quantiles,
            matrix=arrays.get("matrix"),
            per_image=self.per_image,
            scale=self.scale,
            mirror=self.mirror,
            expected=self.expected,
            order_unknown=self.order_unknown,
            owner=self.owner,
        )


def describe(settings: Settings) -> Plain:
    """Return the saved form of a module's settings, which holds only Python's own types."""
    params = settings.options._asdict() | settings.units._asdict()
    params["stretch"] = stretch_to_plain(settings.stretch)
    params["crop"] = settings.crop
    params["scale"] = settings.scale
    params["mirror"] = settings.mirror
    if settings.per_image is not None:
        params |= settings.per_image._asdict()
        params["percentiles"] = np.transpose(settings.per_image.percentiles).tolist()
    if settings.quantile_method in MATCHING_METHODS:
        params["method"] = settings.quantile_method
    if settings.quantile_method in OUTPUT_DISTRIBUTIONS:
        params["output_distribution"] = settings.quantile_method
    if settings.jitter is not None:
        params |= settings.jitter._asdict()
        params["random_state"] = settings.seed

    fitted: Plain = {"n_features_in_": settings.n_channels}
    if settings.groups is not None:
        fitted["groups_"] = list(settings.groups)
    internal = {
        "buffers": list(settings.buffers),
        "order_unknown": settings.order_unknown,
        "expected": settings.expected._asdict(),
    }
    return {"class": settings.owner, "params": params, "fitted": fitted, "internal": internal}


def read_description(description: Plain) -> Settings:
    """Undo ``describe``, and check each value."""
    check_keys("the description", description, ("class", "params", "fitted", "internal"))
    params = description["params"]
    fitted = description["fitted"]
    internal = description["internal"]

    n_channels = fitted["n_features_in_"]
    if n_channels is not None:
        read_count("n_features_in_", n_channels, least=1)
    seed = params.get("random_state")
    if seed is not None:
        read_count("random_state", seed)
    groups = None
    if "groups_" in fitted:
        groups = check_groups(fitted["groups_"])

    return Settings(
        owner=description["class"],
        options=Options.checked(**{name: params[name] for name in Options._fields}),
        units=_read_units(params),
        expected=Expected(**internal["expected"]),
        n_channels=n_channels,
        stretch=check_stretch(stretch_from_plain(params["stretch"])),
        per_image=_read_per_image_method(params),
        quantile_method=_read_quantile_method(params),
        crop=parameters.check_flag("crop", params["crop"]),
        scale=parameters.check_positive("scale", params["scale"]),
        mirror=params["mirror"] is True,  # and not "random", which only the jitter follows
        order_unknown=parameters.check_flag("order_unknown", internal["order_unknown"]),
        jitter=_read_jitter(params),
        seed=seed,
        groups=groups,
        buffers=tuple(map(str, internal["buffers"])),
    )


def check_groups(labels: Any) -> tuple[Label, ...]:
    """Check that there is a list of different labels, which are all strings or all integers."""
    is_list = isinstance(labels, list) and set(map(type, labels)) in ({str}, {int})
    if not is_list or len(set(labels)) < len(labels):
        raise ValueError(
            "groups must be a list of different strings, or of different integers; "
            f"got {labels!r:.80}."
        )
    return tuple(labels)


def _read_units(params: Plain) -> Units:
    """Read the four parameters that take input into the model's range and channel order."""
    parameters.check_orders(params["model_order"], params["input_order"])
    return Units(
        parameters.check_max_value(params["max_value"]),
        parameters.check_positive("model_max_value", params["model_max_value"]),
        params["model_order"],
        params["input_order"],
    )


def _read_per_image_method(params: Plain) -> PerImageMethod | None:
    """Read the parameters of a ``PerImageNormalizer``, or return None for any other."""
    if "method" not in params or params["method"] in MATCHING_METHODS:
        return None
    return PerImageMethod(
        parameters.check_choice("method", params["method"], PER_IMAGE_METHODS),
        parameters.check_percentiles("percentiles", params["percentiles"]),
        parameters.check_flag("per_channel", params["per_channel"]),
        parameters.check_flag("clip", params["clip"]),
    )


def _read_quantile_method(params: Plain) -> str | None:
    """Read what a ``QuantileNormalizer`` or a ``HistogramMatcher`` does with its table."""
    if "output_distribution" in params:
        distribution = params["output_distribution"]
        return parameters.check_choice("output_distribution", distribution, OUTPUT_DISTRIBUTIONS)
    if params.get("method") in MATCHING_METHODS:
        return params["method"]
    return None


def _read_jitter(params: Plain) -> Jitter | None:
    """Read the parameters of a ``JitterNormalizer``, or return None for any other."""
    if "max_contrast" not in params:
        return None
    return Jitter(
        parameters.check_positive("max_contrast", params["max_contrast"], or_zero=True),
        parameters.check_positive("max_illumination", params["max_illumination"], or_zero=True),
        params["mirror"],
    )
