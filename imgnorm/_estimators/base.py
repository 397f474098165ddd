"""The normalisers' base: a subclass says which ``Formula`` it means, and this does the rest."""

import copy
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import validate_data

from imgnorm._backends.backend import Backend
from imgnorm._core import parameters
from imgnorm._core.arrays import INVERSE_TYPES, OUTPUT_TYPES, parse_dtype, to_numpy
from imgnorm._core.formula import Formula, Options
from imgnorm._core.messages import DataWarning, warn
from imgnorm._core.statistics import NOTHING, Statistics
from imgnorm._engine.transform import Plan
from imgnorm._estimators.export import Constants, mean_std, to_display
from imgnorm._estimators.plan_cache import cached_plan
from imgnorm._estimators.step import Step
from imgnorm._sources import open_source
from imgnorm._sources.base import is_column_of_files
from imgnorm._sources.xarray import channel_labels

if TYPE_CHECKING:
    from imgnorm._modules.normalize import Normalize

Self = TypeVar("Self", bound="Normalizer")

# Every normaliser, by its name in saved files. A class joins by giving ``saved_as``.
NORMALIZERS: dict[str, Any] = {}

# These say how to compute and where to look,
# so normalisers that differ in them can still merge.
_EXECUTION_PARAMETERS = ("copy", "backend", "device", "n_threads", "verbose", "key")

_SHARED_PARAMETERS = """\
layout : str, default="NCHW"
    The input's axes, one letter each, such as ``"NHWC"``, ``"NHW"``, ``"CHW"`` or ``"NCDHW"``.
    N counts images. Without C there is one channel.
output_layout : str, default=None
    The same letters in another order, to which C may be added. The result is contiguous in it.
dtype : str, NumPy dtype or torch dtype, default=None
    The result's type. By default floats keep theirs, and integers give float32. ``"uint8"``
    and ``"uint16"`` give an image: 0..1 becomes the type's full range, rounded and clipped.
nodata : float, default=None
    The input value that marks a missing pixel, as NaN always does.
fill_value : float, default=None
    What missing pixels become, in the output's units. By default, NaN.
copy : bool, default=True
    If False, write into the input where its type, layout and flags allow it.
backend : {"auto", "numpy", "torch"}, default="auto"
    Compute where the data is, on the CPU kernels, or with torch on ``device``.
device : str or torch.device, default=None
    Where torch computes. Naming one implies ``backend="torch"``.
n_threads : int, default=None
    By default the usable cores, at most ``OMP_NUM_THREADS``, and one inside a DataLoader
    worker or a Dask block.
key : str, int or list of them, default=None
    Where a record's images are. With it, X may also be a mapping, an ``.npz`` or a data frame.
"""


class Transformer(Step):
    """The methods that follow from a ``Plan``."""

    __metadata_request__transform: ClassVar = {"out": UNUSED}
    __metadata_request__inverse_transform: ClassVar = {"dtype": UNUSED}
    _can_jitter: ClassVar = False  # whether it has the mean and std that JitterNormalizer needs
    # Private state beside the statistics, with its type. JSON holds it without the underscore.
    _notes: ClassVar[dict[str, type]] = {"_channel_labels": list}
    _private_state = tuple(_notes)
    layout: str
    key: Any
    _channel_labels: list[str]
    _statistics = NOTHING  # until a normaliser that learns has been fitted

    def __init_subclass__(cls, saved_as: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if saved_as is not None:
            NORMALIZERS[saved_as] = cls

    def _build_plan(self) -> Plan:
        raise NotImplementedError

    def _plan(self) -> Plan:
        return cached_plan(self, None, self._build_plan)

    def transform(self, X: Any, *, out: Any = None) -> Any:
        """Normalise images.

        Parameters
        ----------
        X : images
            A batch or one image, as an array, a tensor, a PIL image, or an h5py, zarr, Dask or
            xarray array; or a list of images, a folder, a glob or paths.
        out : array, tensor, h5py dataset or zarr array, default=None
            Where to write the result. It may be a strided view, but must not overlap X.

        Returns
        -------
        images
            The same kind of thing as X, on the same device.
        """
        plan = self._plan()
        self._check_columns(X)
        return open_source(X, plan.source_layout, key=plan.key).apply(plan, out)

    def inverse_transform(self, Y: Any, *, dtype: Any = None) -> Any:
        """Find the input that would give Y, in the input's layout and channel order.

        Parameters
        ----------
        Y : images
            Results of ``transform``.
        dtype : str, NumPy dtype or torch dtype, default=None
            The type of that input; floats by default. Integers are rounded and clipped.

        Returns
        -------
        images
            The same kind of thing as Y, with ``nodata`` in the place of NaN.
        """
        name = parse_dtype(dtype, INVERSE_TYPES)
        plan = cached_plan(
            self, ("inverse", name), lambda: replace(self._plan(), inverse=True, inverse_type=name)
        )
        return open_source(Y, plan.source_layout, key=plan.key).apply(plan)

    def to_torch(self) -> "Normalize":
        """Make a torch module that does what ``transform`` does now.

        Returns
        -------
        imgnorm.nn.Normalize
            It computes wherever its input is, and never in place.
        """
        from imgnorm._modules.normalize import Normalize

        plan = self._plan()
        return Normalize._from_formula(plan.formula, plan.backend.n_threads)

    def mean_std(self, max_value: float | None = 1) -> Constants:
        """Give the constants for torchvision, timm, albumentations, Hugging Face and the like.

        Parameters
        ----------
        max_value : float or None, default=1
            Full brightness in the RGB pixels that the other library will normalise. None gives
            the constants in the units and the channel order that they are held in.

        Returns
        -------
        mean, std : tuple of float
            ``(x - mean) / std`` equals ``transform``. It is an error where no two constants can
            do that, and where full brightness is not known.
        """
        return mean_std(self._plan().formula, self._fitted_statistics(), max_value)

    def to_display(self, Y: Any) -> Any:
        """Undo the normalising, and give images for ``imshow``.

        Parameters
        ----------
        Y : images
            Results of ``transform``, with one, three or four channels.

        Returns
        -------
        ndarray of uint8
            RGB with the channels last, or a list of those for a list. Full brightness is 255;
            where that is not known, the fitted minimum and maximum are 0 and 255. Missing pixels
            are 0.
        """
        return to_display(self._plan(), self._fitted_statistics(), Y)

    def _fitted_statistics(self) -> Statistics:
        return self._statistics

    def _check_columns(self, X: Any) -> None:
        if hasattr(self, "feature_names_in_") and _has_features(X):
            validate_data(self, X, reset=False, skip_check_array=True)
        if hasattr(self, "_channel_labels"):
            _check_labels([self._channel_labels, *channel_labels(X, self.layout)])

    def _columns_of(self, X: Any, resume: bool) -> dict[str, Any]:
        """What the channels are called, if a data frame or a ``DataArray`` has said."""
        source = self
        if resume:
            self._check_columns(X)
        elif _has_features(X) and self.key is None:
            source = copy.copy(self)._replace_fitted({})
            validate_data(source, X, skip_check_array=True)
        else:
            labels = channel_labels(X, self.layout)
            _check_labels(labels)
            return {"_channel_labels": labels[0]} if labels else {}
        names = vars(source).keys() & {"feature_names_in_", "_channel_labels"}
        return {name: getattr(source, name) for name in names} if names else {}

    def _check_alike(self, others: tuple[Any, ...]) -> None:
        ours = self._meaning()
        for other in others:
            if type(other) is not type(self):
                raise TypeError(
                    f"Cannot merge a {type(other).__name__} into a {type(self).__name__}. "
                    "Pass normalisers of one class, as separate arguments."
                )
            for name, theirs in other._meaning().items():
                if not _same(ours.get(name), theirs):
                    raise ValueError(
                        f"Cannot merge normalisers with different parameters: {name} is "
                        f"{ours.get(name)!r} in one and {theirs!r} in another. Make them the same."
                    )

    def _meaning(self) -> dict[str, Any]:
        return {
            name: parse_dtype(value, OUTPUT_TYPES) if name.endswith("dtype") else value
            for name, value in self.get_params().items()
            if name.split("__")[-1] not in _EXECUTION_PARAMETERS and not isinstance(value, Step)
        }


def _check_labels(labels: list[list[str]]) -> None:
    """The first are those that are fitted."""
    if others := [each for each in labels if each != labels[0]]:
        fitted, given = labels[0], others[0]
        cure = "Select them in that order" if set(given) >= set(fitted) else "Fit on these"
        warn(
            f"The channels are labelled {given!r:.200}, but those that were fitted were "
            f"{fitted!r:.200}. They are matched by position. {cure}, or drop the coordinate.",
            DataWarning,
        )


def _same(a: Any, b: Any) -> bool:
    a, b = to_numpy(a), to_numpy(b)
    numbers = a.dtype.kind in "biuf" and b.dtype.kind in "biuf"
    return np.array_equal(a, b, equal_nan=True) if numbers else a.tolist() == b.tolist()


@dataclass(eq=False, repr=False)
class Normalizer(Transformer):
    """The shared parameters, and fitting for the normalisers that learn nothing."""

    _: KW_ONLY
    layout: str = "NCHW"
    output_layout: str | None = None
    dtype: Any = None
    nodata: float | None = None
    fill_value: float | None = None
    copy: bool = True
    backend: str = "auto"
    device: Any = None
    n_threads: int | None = None
    key: Any = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        before, marker, after = (cls.__doc__ or "").partition("{shared parameters}")
        if marker:
            indent = before[before.rfind("\n") :]
            cls.__doc__ = before + indent.join(_SHARED_PARAMETERS.splitlines()) + after

    def _formula(self, options: Options) -> Formula:
        """Check the parameters of this class, and say what they and the statistics mean."""
        raise NotImplementedError

    def _options(self) -> Options:
        return Options.checked(
            self.layout, self.output_layout, self.dtype, self.nodata, self.fill_value, self.key
        )

    def _backend(self) -> Backend:
        parameters.check_flag("copy", self.copy)
        return Backend.checked(self.backend, self.device, self.n_threads)

    def _build_plan(self) -> Plan:
        formula = self._formula(self._options())
        n_channels = formula.n_channels or getattr(self, "n_features_in_", None)
        formula = replace(formula, n_channels=n_channels, owner=type(self).__name__)
        return Plan(formula, self._backend(), copy=bool(self.copy))

    def fit(self: Self, X: Any, y: Any = None) -> Self:
        """Check the parameters and record the number of channels. There is nothing to learn.

        Parameters
        ----------
        X : images
            Anything that ``transform`` takes. Streams and files are not read.
        y : None
            Ignored.

        Returns
        -------
        self
        """
        return self._replace_fitted(self._recorded(X, resume=False))

    def partial_fit(self: Self, X: Any, y: Any = None) -> Self:
        """As ``fit``, but X must have the channels that earlier calls had."""
        return self._replace_fitted(self._recorded(X, resume=hasattr(self, "n_features_in_")))

    def _recorded(self, X: Any, resume: bool) -> dict[str, Any]:
        plan = (self if resume else copy.copy(self)._replace_fitted({}))._build_plan()
        plan.backend.check_device()
        n_channels = _count_channels(X, plan, may_be_empty=resume)
        recorded = {} if n_channels is None else {"n_features_in_": n_channels}
        return recorded | self._columns_of(X, resume)

    def merge(self: Self, *others: Self) -> Self:
        """Make a new normaliser, as if fitted on all the data that these have seen.

        Parameters
        ----------
        *others : normalisers
            Of the same class and parameters, but for those that say where and how to compute.
            One that has seen no data adds nothing.

        Returns
        -------
        normaliser
            None of the originals is changed.
        """
        self._check_alike(others)
        fitted = [each for each in (self, *others) if hasattr(each, "n_features_in_")]
        _check_same("feature_names_in_", fitted)
        _check_labels([each._channel_labels for each in fitted if hasattr(each, "_channel_labels")])
        return copy.copy(self)._replace_fitted(self._merged_state(fitted))

    def _merged_state(self, fitted: list[Any]) -> dict[str, Any]:
        _check_same("n_features_in_", fitted)
        return copy.deepcopy(fitted[0]._fitted_state()) if fitted else {}


def no_data() -> ValueError:
    return ValueError("X has 0 sample(s), but fit needs at least one image.")


def _count_channels(X: Any, plan: Plan, may_be_empty: bool) -> int | None:
    """Those of X's first batch. Streams and files stay unread."""
    layout, expected = plan.source_layout, plan.formula.n_channels
    for batch in open_source(X, layout, key=plan.key).peek():
        if batch is None or batch.colour is not None:  # a grey picture may count as RGB
            return expected
        batch.check_channels(layout, expected, plan.formula.owner)
        batch.warn_if_wide_table(layout)
        batch.warn_if_other_layout(layout)
        if batch.length("N") or batch.name != "X" or may_be_empty:
            return batch.length("C")
    if not may_be_empty:
        raise no_data()
    return expected


def _check_same(name: str, normalizers: list[Any]) -> None:
    values = [getattr(each, name) for each in normalizers if hasattr(each, name)]
    if not all(_same(values[0], value) for value in values):
        raise ValueError(
            f"Cannot merge normalisers fitted on different channels: {name} is {values}."
        )


def _has_features(X: Any) -> bool:
    """The columns of a data frame are channels, unless it is one column of paths."""
    return hasattr(X, "columns") and not is_column_of_files(X)
