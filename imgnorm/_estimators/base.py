"""The two base classes of the normalisers.

``Transformer`` has the methods that follow from a ``Plan``, which the wrappers share too.
``Normalizer`` adds the shared parameters, and makes the plan from a subclass's ``Formula``.
"""

import copy
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, overload

import numpy as np
from sklearn.utils.metadata_routing import UNUSED

from imgnorm._backends.backend import Backend
from imgnorm._core import migrations, mismatch, parameters
from imgnorm._core.arrays import INVERSE_TYPES, OUTPUT_TYPES, parse_dtype, to_numpy
from imgnorm._core.formula import Formula
from imgnorm._core.layout import Names
from imgnorm._core.messages import RangeWarning, report
from imgnorm._core.options import Options
from imgnorm._core.serialization import check_keys, read_count
from imgnorm._core.statistics import NOTHING, Statistics
from imgnorm._core.stretch import check_stretch, stretch_to_plain
from imgnorm._core.typing import Batched, Device, DType, Images, Keys
from imgnorm._core.units import Units
from imgnorm._engine.transform import Plan
from imgnorm._estimators.caches import cached_plan, history_of
from imgnorm._estimators.docstrings import with_shared_parameters
from imgnorm._estimators.step import State, Step, is_frame, no_data
from imgnorm._export import Constants, mean_std, to_display
from imgnorm._sources import open_source
from imgnorm._sources.base import Source
from imgnorm._sources.xarray import aligned, names_of, other_labels

if TYPE_CHECKING:
    from imgnorm._estimators.onnx_export import Conversion
    from imgnorm._modules.normalize import Normalize
    from imgnorm._modules.plain import PlainNormalize

Self = TypeVar("Self", bound="Normalizer")
AnyTransformer = TypeVar("AnyTransformer", bound="Transformer")

# Every normaliser, by its name in saved files. A class joins by giving ``saved_as``.
NORMALIZERS: dict[str, Any] = {}

# The fitted attributes that name the axes and the channels.
NAMES = ("feature_names_in_", "_channel_labels", "_dimensions")
# The public ones that describe the channels, which a wrapper shows as its own.
CHANNELS = ("n_features_in_", "feature_names_in_")

# These say how to compute and where to look, so normalisers that differ in them can still merge.
_EXECUTION_PARAMETERS = ("copy", "backend", "device", "n_threads", "verbose", "key", "on_mismatch")


class Transformer(Step):
    """The base of all normalisers and wrappers, with the methods that follow from a ``Plan``."""

    __metadata_request__transform: ClassVar = {"out": UNUSED}
    __metadata_request__inverse_transform: ClassVar = {"dtype": UNUSED}
    _can_jitter: ClassVar = False  # whether it has the mean and std that JitterNormalizer needs
    # Private fitted attributes of plain types. JSON holds them without the leading underscore.
    _notes: ClassVar[dict[str, type]] = {"_channel_labels": list, "_dimensions": dict}
    _private_state = tuple(_notes)
    _statistics = NOTHING  # until a normaliser that learns has been fitted

    def __init_subclass__(cls, saved_as: str | None = None, **kwargs: Any) -> None:
        """Register a class that gives the name which saved files know it by."""
        super().__init_subclass__(**kwargs)
        if saved_as is not None:
            NORMALIZERS[saved_as] = cls

    def _build_plan(self) -> Plan:
        """Check the parameters, and make the plan of ``transform``."""
        raise NotImplementedError

    def _plan(self) -> Plan:
        """Return the plan of ``transform``, which is kept until the estimator changes."""
        return cached_plan(self, None, self._build_plan_with_history)

    def _build_plan_with_history(self) -> Plan:
        """Make the plan, with the memory of the ranges that earlier plans were given."""
        plan = self._build_plan()
        return replace(plan, history=history_of(self, plan.formula.units.max_value))

    @overload
    def transform(self, X: Batched, *, out: None = None) -> Batched: ...
    @overload
    def transform(self, X: Images, *, out: Any = None) -> Any: ...
    def transform(self, X: Images, *, out: Any = None) -> Any:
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
        if out is None:
            result = plan.repeat(X)
            if result is not None:
                return result
        return self._open(X, plan).apply(plan, out)

    @overload
    def inverse_transform(self, Y: Batched, *, dtype: DType = None) -> Batched: ...
    @overload
    def inverse_transform(self, Y: Images, *, dtype: DType = None) -> Any: ...
    def inverse_transform(self, Y: Images, *, dtype: DType = None) -> Any:
        """Find the input that would give Y, in the input's layout and channel order.

        Parameters
        ----------
        Y : images
            Results of ``transform``.
        dtype : str, NumPy dtype or torch dtype, default=None
            The type of that input. Integers are rounded and clipped. The default is floats, or,
            after a fit on arrays of one integer type under ``max_value="auto"``, that type.

        Returns
        -------
        images
            The same kind of thing as Y, with ``nodata`` in the place of NaN.
        """
        plan = self._inverse_plan(dtype)
        return self._open(Y, plan).apply(plan)

    def _inverse_plan(self, dtype: DType) -> Plan:
        """Return the plan of ``inverse_transform`` to the type ``dtype``."""
        name = parse_dtype(dtype, INVERSE_TYPES)

        def build() -> Plan:
            plan = replace(self._plan(), inverse=True, inverse_type=name)
            if name is None and plan.formula.units.max_value == "auto":
                return replace(plan, inverse_type=self._fitted_type(), type_is_implied=True)
            return plan

        return cached_plan(self, ("inverse", name), build)

    def _fitted_type(self) -> str | None:
        """Return the integer type that the inverse gives under "auto", or None for floats."""
        return self._fitted_statistics().input_type

    @overload
    def to_torch(self, *, plain: Literal[False] = False) -> "Normalize": ...
    @overload
    def to_torch(self, *, plain: Literal[True]) -> "PlainNormalize": ...
    def to_torch(self, *, plain: bool = False) -> "Normalize | PlainNormalize":
        """Make a torch module that does what ``transform`` does now.

        Parameters
        ----------
        plain : bool, default=False
            Make an ordinary module of float32 buffers and torch's own operations, with no checks,
            for tools such as ``torch.jit.script``. What it cannot express is an error.

        Returns
        -------
        imgnorm.nn.Normalize or imgnorm.nn.PlainNormalize
            That of a ``JitterNormalizer`` jitters in training mode.
        """
        check_result_type(self._plan())
        return self._module(parameters.check_flag("plain", plain))

    def _module(self, plain: bool) -> "Normalize | PlainNormalize":
        """Make the torch module. Its classes are imported here, since arrays need no torch."""
        from imgnorm._modules.normalize import module_from
        from imgnorm._modules.plain import PlainNormalize

        if plain:
            return PlainNormalize([self._plan().formula])
        return module_from(self._plan())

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
        return mean_std(self._plan().formula, max_value)

    def to_display(self, Y: Images) -> Any:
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

    def _onnx_conversion(self) -> "Conversion":
        """Describe the plan for skl2onnx, which is imported only now."""
        from imgnorm._estimators.onnx_export import Normalizing

        return Normalizing(self._plan())

    def _fitted_statistics(self) -> Statistics:
        """Return what has been learned, which for a wrapper is what its normaliser has."""
        return self._statistics

    def _open(self, X: Images, plan: Plan) -> Source:
        """Open X as a source, with any named axes and channels in the fitted order."""
        if not plan.inverse:
            self._check_columns(X)
        align = self._aligner(plan)
        return open_source(align(X), plan.source_layout, key=plan.key, align=align)

    def _aligner(self, plan: Plan) -> Callable[[Any], Any]:
        """Make the function that puts a ``DataArray``'s axes and channels in the fitted order."""
        # The input of an inverse is a result, and so has the model's channel order already.
        units = None if plan.inverse else plan.formula.units
        return partial(
            aligned,
            layout=plan.source_layout,
            names=self._names(units),
            on_mismatch=plan.formula.options.on_mismatch,
        )

    def _names(self, units: Units | None) -> Names:
        """Return what ``fit`` found the axes and the channels to be called.

        The channels are in the order of input in these ``units``, or else in the model's order.
        """
        state = vars(self)
        labels = state.get("_channel_labels", ())
        if labels and units is not None:
            order = units.channel_order(len(labels))
            if order is not None:
                labels = [labels[channel] for channel in np.argsort(order)]
        return Names(state.get("_dimensions", {}), labels)

    def _names_after(self, X: Images, names: Names, units: Units, resume: bool) -> State:
        """Return the fitted attributes that name the axes and channels, once X has been seen.

        A data frame or a ``DataArray`` gives names. With ``resume``, any earlier names stay.
        """
        if resume:
            self._check_columns(X)
            earlier = self._picked(NAMES)
            if earlier:
                return earlier
        elif is_frame(X) and getattr(self, "key", None) is None:
            return self._columns_of(X)

        state: State = {}
        if names.dimensions or names.labels:
            state["_dimensions"] = dict(names.dimensions)
        if names.labels:
            order = units.channel_order(len(names.labels)) or range(len(names.labels))
            state["_channel_labels"] = [names.labels[channel] for channel in order]
        return state

    def _saved_params(self) -> State:
        """Return the parameters that JSON holds in another form than they were given in."""
        return {}

    def _saved_state(self) -> tuple[State, State]:
        """Return the ``"fitted"`` and ``"internal"`` sections of the JSON."""
        raise NotImplementedError

    def _restore(self: AnyTransformer, fitted: State, internal: State) -> AnyTransformer:
        """Become fitted as the two sections of the JSON say, checking them and the parameters."""
        raise NotImplementedError

    def _part_to_verify(self) -> "Transformer":
        """Return what ``save`` must load again, to be sure that its whole file will load."""
        return self

    def _check_alike(self, others: Sequence["Transformer"]) -> None:
        """Check that the others have this class, and parameters that allow a merge."""
        ours = self._meaning()
        for other in others:
            if type(other) is not type(self):
                raise TypeError(
                    f"Cannot merge a {type(other).__name__} into a {type(self).__name__}. "
                    "Pass normalisers of one class, as separate arguments."
                )
            for name, theirs in other._meaning().items():
                if not _are_equal(ours.get(name), theirs):
                    raise ValueError(
                        f"Cannot merge normalisers with different parameters: {name} is "
                        f"{ours.get(name)!r} in one and {theirs!r} in another. Make them the same."
                    )

    def _meaning(self) -> State:
        """Return the parameters that must agree in a merge, each in one spelling."""
        meaning = {}
        for name, value in self.get_params().items():
            inner_name = name.split("__")[-1]  # a wrapper lists "normalizer__dtype"
            if inner_name == "dtype":
                meaning[name] = parse_dtype(value, OUTPUT_TYPES)
            elif inner_name == "stretch":
                meaning[name] = stretch_to_plain(check_stretch(value))
            elif inner_name not in _EXECUTION_PARAMETERS and not isinstance(value, Step):
                meaning[name] = value
        return meaning


def plan_of(normalizer: object) -> Plan:
    """Return a normaliser's plan, for other code that transforms as it does."""
    if not isinstance(normalizer, Transformer):
        raise TypeError(f"normalizer must be one of imgnorm's normalisers; got {normalizer!r:.80}.")
    return normalizer._plan()


def check_result_type(plan: Plan) -> None:
    """Report an unsigned ``dtype`` before a module is made, since modules do not check it."""
    formula = plan.formula
    report(formula.options.on_mismatch, mismatch.wrong_result_type(formula), RangeWarning)


def merge_in_order(local: AnyTransformer, parts: list[AnyTransformer]) -> AnyTransformer:
    """Merge the normalisers of all ranks, and give the result the parameters of ``local``.

    Every rank merges them in the same order, and so gets exactly the same statistics.
    """
    first, *others = parts
    for rank, part in enumerate(others, 1):
        try:
            first._check_alike((part,))
        except (TypeError, ValueError) as error:
            raise type(error)(f"Ranks 0 and {rank} differ. {error}") from None
    try:
        return local._with_state_of(first.merge(*others))
    except ValueError as error:
        raise type(error)(f"The data of the ranks cannot be merged. {error}") from None


@dataclass(eq=False, repr=False)
class Normalizer(Transformer):
    """A normaliser with the shared parameters. Its ``fit`` records the channels, and no more."""

    _: KW_ONLY
    layout: str = "NCHW"
    output_layout: str | None = None
    input_order: str | None = None
    dtype: DType = None
    nodata: float | Sequence[float] | None = None
    fill_value: float | None = None
    copy: bool = True
    backend: str = "auto"
    device: Device = None
    n_threads: int | None = None
    key: Keys = None
    on_mismatch: str = "raise"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.__doc__ = with_shared_parameters(cls)

    def _formula(self, options: Options) -> Formula:
        """Check the parameters of this class, and say what they and the statistics mean."""
        raise NotImplementedError

    def _units(self) -> Units:
        """Return how the input's values and channel order relate to the model's."""
        return self._formula(self._options()).units

    def _options(self) -> Options:
        """Check and return the parameters that say how images come in and go out."""
        return Options.checked(
            self.layout,
            self.output_layout,
            self.dtype,
            self.nodata,
            self.fill_value,
            self.key,
            self.on_mismatch,
        )

    def _backend(self) -> Backend:
        """Check and return the parameters that say where to compute."""
        parameters.check_flag("copy", self.copy)
        return Backend.checked(self.backend, self.device, self.n_threads)

    def _build_plan(self) -> Plan:
        """Make the plan from the subclass's formula, adding what the checks and messages need."""
        formula = self._formula(self._options())
        # If each image is mapped by its own pixels, its file may declare any scale and offset.
        scales = () if formula.measures_each_image else tuple(self._statistics.scales)
        formula = replace(
            formula,
            n_channels=formula.n_channels or getattr(self, "n_features_in_", None),
            expected=formula.expected._replace(has_max_value=hasattr(self, "max_value")),
            scales=scales,
            owner=type(self).__name__,
        )
        return Plan(formula, self._backend(), copy=bool(self.copy))

    def fit(self: Self, X: Images, y: object = None) -> Self:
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

    def partial_fit(self: Self, X: Images, y: object = None) -> Self:
        """Do as ``fit`` does, but X must have the channels that earlier calls had."""
        resume = hasattr(self, "n_features_in_")
        return self._replace_fitted(self._recorded(X, resume))

    def _recorded(self, X: Images, resume: bool) -> State:
        """Return the fitted attributes that describe X. With ``resume``, X must suit the last."""
        known = self if resume else self._unfitted()
        plan = known._build_plan()
        plan.backend.check_device()
        n_channels = _count_channels(known._open(X, plan), plan, may_be_empty=resume)

        state: State = {}
        if n_channels is not None:
            state["n_features_in_"] = n_channels
        return state | self._names_after(X, names_of(X, self.layout), plan.formula.units, resume)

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
        return self._merge_of([each for each in (self, *others) if each._has_seen_data()])

    def _has_seen_data(self) -> bool:
        """Tell whether a fit has left anything for a merge."""
        return hasattr(self, "n_features_in_")

    def _merge_of(self: Self, fitted: Sequence[Self]) -> Self:
        """Merge normalisers that are known to have seen data, and to have these parameters."""
        self._check_names(fitted)
        return copy.copy(self)._replace_fitted(self._merged_state(fitted))

    def _check_names(self, fitted: Sequence["Normalizer"]) -> None:
        """Check that the normalisers which have names for their channels have the same."""
        _check_same("feature_names_in_", fitted)
        labels = [each._names(None).labels for each in fitted]
        given = [each for each in labels if each]
        for theirs in given[1:]:
            report(self.on_mismatch, other_labels(given[0], theirs))

    def _merged_state(self: Self, fitted: Sequence[Self]) -> State:
        """Return the fitted attributes of a merge, each from the first normaliser that has it."""
        _check_same("n_features_in_", fitted)
        states = [each._fitted_state() for each in fitted]
        return copy.deepcopy(dict(ChainMap(*states)))

    def _saved_params(self) -> State:
        """Return ``dtype`` and any ``stretch`` in a form that JSON can hold."""
        params = {"dtype": parse_dtype(self.dtype, OUTPUT_TYPES)}
        if hasattr(self, "stretch"):
            params["stretch"] = self._plain_stretch()
        return params

    def _plain_stretch(self) -> Any:
        """Return ``stretch`` as strings, numbers, lists and dicts."""
        return stretch_to_plain(check_stretch(self.stretch))

    def _saved_state(self) -> tuple[State, State]:
        """Return the channels, and the private notes under their saved names."""
        notes = {name.removeprefix("_"): value for name, value in self._picked(self._notes).items()}
        return self._picked(CHANNELS), notes

    def _restore(self: Self, fitted: State, internal: State) -> Self:
        """Set the fitted state from a saved file's two sections, and check that it can be used.

        ``_notes`` names the simple facts about a fit, such as whether it had a mask. Those are
        read here, and the subclass reads the rest.
        """
        internal = dict(internal)
        state = {}
        for name, kind in self._notes.items():
            key = name.removeprefix("_")
            if key in internal:
                state[name] = internal.pop(key)
                if not isinstance(state[name], kind):
                    raise ValueError(f"{key} must be a {kind.__name__}. Delete it, or fit again.")
        # Both are empty if a normaliser that learns nothing was fitted on files: it opens none.
        if fitted or internal:
            state |= self._restored_state(fitted, internal) | _channel_state(fitted)
        self._replace_fitted(state)._check_usable()
        self.__dict__ = migrations.upgrade_channel_labels(self.__dict__, self._units)
        return self

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        self.__dict__ = migrations.upgrade_channel_labels(self.__dict__, self._units)

    def _restored_state(self, fitted: State, internal: State) -> State:
        """Check the keys of a saved file's two sections, and return the attributes to restore.

        The caller restores the channels, so only a subclass that learns more has any to return.
        """
        check_keys("fitted", fitted, ["n_features_in_"], CHANNELS)
        check_keys("internal", internal)
        return {}

    def _check_usable(self) -> None:
        """Raise now what ``transform`` would, unless more data or another file could mend it."""
        self._backend()
        options = self._options()._replace(on_mismatch="ignore")
        n_channels = self._formula(options).n_channels
        n_fitted = getattr(self, "n_features_in_", n_channels)
        if n_channels is not None and n_channels != n_fitted:
            raise ValueError(
                f"n_features_in_ is {n_fitted}, but the parameters are for {n_channels} channels. "
                "Make them agree."
            )


def _channel_state(fitted: State) -> State:
    """Check the saved number and names of the channels, and return them as attributes."""
    n_channels = read_count("n_features_in_", fitted["n_features_in_"], least=1)
    if "feature_names_in_" not in fitted:
        return {"n_features_in_": n_channels}
    names = fitted["feature_names_in_"]
    if not isinstance(names, list) or list(map(type, names)) != [str] * n_channels:
        raise ValueError(f"feature_names_in_ must be {n_channels} strings; got {names!r:.80}.")
    return {"n_features_in_": n_channels, "feature_names_in_": np.array(names, dtype=object)}


def _count_channels(source: Source, plan: Plan, may_be_empty: bool) -> int | None:
    """Return the number of channels in X's first image, and check it against the formula's.

    Streams and files are not read. For them it is the formula's number, which may be None.
    """
    formula = plan.formula
    for batch in source.peek():
        if batch is None or batch.colour is not None:  # a grey picture may count as RGB
            return formula.n_channels
        batch.check_channels(plan.source_layout, formula.n_channels, formula.owner)
        if formula.n_channels is None and formula.per_image is not None:
            batch.check_shape(formula.options, per_image=formula.per_image.per_channel)
        is_all_of_x = batch.name == "X"
        if batch.length("N") > 0 or not is_all_of_x or may_be_empty:
            return batch.length("C")
    if not may_be_empty:
        raise no_data()
    return formula.n_channels


def _check_same(name: str, normalizers: Sequence[Normalizer]) -> None:
    """Check that an attribute is equal in all the normalisers that have it."""
    values = [getattr(each, name) for each in normalizers if hasattr(each, name)]
    if not all(_are_equal(values[0], value) for value in values):
        raise ValueError(
            f"Cannot merge normalisers fitted on different channels: {name} is {values}."
        )


def _are_equal(a: object, b: object) -> bool:
    """Tell whether two values are equal, be they lists, arrays or tensors. NaN equals NaN."""
    ours = to_numpy(a)
    theirs = to_numpy(b)
    if ours.dtype.kind in "biuf" and theirs.dtype.kind in "biuf":
        return np.array_equal(ours, theirs, equal_nan=True)
    return ours.tolist() == theirs.tolist()
