"""MXNet's contrast, illumination and mirror jitter, in the same pass as the normalising."""

import copy
import threading
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils import check_random_state

from imgnorm._core import parameters
from imgnorm._core.formula import JitterDraws
from imgnorm._core.jitter import Jitter, generator_for_call
from imgnorm._core.layout import Names
from imgnorm._core.serialization import check_keys, read_count
from imgnorm._core.statistics import Statistics
from imgnorm._core.typing import Images, Keys
from imgnorm._core.units import Units
from imgnorm._engine.transform import Plan
from imgnorm._estimators.base import CHANNELS, NORMALIZERS, Normalizer, Transformer
from imgnorm._estimators.caches import keep_plans, lock_of
from imgnorm._estimators.learner import Learner
from imgnorm._estimators.step import State

# The wrapper's parameters that, if they are set, overrule those of its normaliser.
_PASSED_ON = ("key", "input_order", "on_mismatch")

# Each image draws a contrast, an illumination and a mirror.
_DRAWS_PER_IMAGE = 3

# Gives each call of ``augment`` a number of its own, whichever thread makes it.
_counter_lock = threading.Lock()


@dataclass(eq=False, repr=False)
class JitterNormalizer(Transformer, saved_as="JitterNormalizer"):
    """Compute ``((x - mean) * contrast + illumination) * scale / std``, and then mirror.

    ``transform`` is deterministic, so a Pipeline never jitters: only ``augment`` draws.

    Parameters
    ----------
    normalizer : normaliser
        A ``ZNormalizer``, ``RobustNormalizer``, ``FixedNormalizer``, ``ImageNetNormalizer``,
        ``VGG16MeanSubtractor`` or ``MeanImageSubtractor``. It supplies the mean and std, the layout
        and the rest. If it is ready to transform, so is this. It is never changed.
    max_contrast : float, default=0.0
        The contrast is uniform in ``1 ± max_contrast``. At most 1.
    max_illumination : float, default=0.0
        The illumination is uniform in ``± max_illumination``, in the mean's units.
    scale : float, default=1.0
        A positive factor on the result.
    mirror : bool or "random", default=False
        Reverse the W axis always, or in ``augment`` on the toss of a fair coin.
    random_state : int, RandomState or Generator, default=None
        The seed. By default NumPy's global one, and torch's for the module from ``to_torch``.
        Draws differ between calls, DataLoader workers, epochs and ranks.
    key, input_order, on_mismatch : default=None
        As for the other normalisers, if not as ``normalizer`` says.

    Attributes
    ----------
    normalizer_ : normaliser
        The fitted copy of ``normalizer``. Set parameters on ``normalizer``, not on this.
    n_features_in_ : int
        The number of channels.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import ImageNetNormalizer, JitterNormalizer
    >>> jitter = JitterNormalizer(ImageNetNormalizer(), max_contrast=0.2, mirror="random")
    >>> Y, drawn = jitter.augment(np.zeros((8, 3, 4, 4), np.uint8), return_params=True)
    >>> Y.shape, drawn["mirror"].shape
    ((8, 3, 4, 4), (8,))
    """

    normalizer: Normalizer
    _: KW_ONLY
    max_contrast: float = 0.0
    max_illumination: float = 0.0
    scale: float = 1.0
    mirror: bool | str = False
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    key: Keys = None
    input_order: str | None = None
    on_mismatch: str | None = None

    if TYPE_CHECKING:
        normalizer_: Normalizer = field(init=False)

    _private_state = ("_n_draws",)
    _n_draws = 0  # the calls of ``augment`` so far, which seed the next with ``random_state``

    def fit(
        self,
        X: Images,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        mask: Images | None = None,
    ) -> "JitterNormalizer":
        """Fit a fresh copy of ``normalizer``. Only one that learns uses weights and masks."""
        self._jitter()
        inner = self._with_overrides(clone(self.normalizer))
        return self._set_inner(inner.fit(X, y, **_fit_arguments(inner, sample_weight, mask)))

    def partial_fit(
        self,
        X: Images,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        mask: Images | None = None,
    ) -> "JitterNormalizer":
        """Learn from more data, going on from whatever ``normalizer`` had learned."""
        self._jitter()
        with lock_of(self):
            inner = copy.copy(self._inner())
            inner.partial_fit(X, y, **_fit_arguments(inner, sample_weight, mask))
            return self._set_inner(inner, self._n_draws)

    def merge(self, *others: "JitterNormalizer") -> "JitterNormalizer":
        """Merge as ``normalizer`` does. The others may have another ``random_state``."""
        self._check_alike(others)
        merged = self._inner().merge(*[each._inner() for each in others])
        return self._detached()._set_inner(merged)

    def augment(self, X: Images, return_params: bool = False) -> Any:
        """Normalise images, each with a contrast, an illumination and a mirror of its own.

        Parameters
        ----------
        X : images
            As for ``transform``.
        return_params : bool, default=False
            Whether to return the draws too, so that labels can be mirrored.

        Returns
        -------
        Y : images
            As from ``transform``.
        params : dict of ndarray
            ``"contrast"``, ``"illumination"`` and ``"mirror"``, with a value for each image, and
            for each None in a list. Only with ``return_params``.
        """
        plan = self._plan()
        jitter = self._jitter()
        with _counter_lock:
            self._n_draws += 1
            call = self._n_draws
            keep_plans(self)
        generator = generator_for_call(self._seed(), call)
        drawn = [np.empty((_DRAWS_PER_IMAGE, 0))]

        def draw(n_images: int) -> JitterDraws:
            # Image by image, so that the draws do not depend on how X is cut into batches.
            uniform = generator.random((n_images, _DRAWS_PER_IMAGE)).T
            drawn.append(uniform)
            return jitter.from_uniform(uniform)

        try:
            Y = self._open(X, plan).apply(plan, next_terms=draw)
        except BaseException:
            with _counter_lock:  # a call that fails uses up no draws
                if self._n_draws == call:  # no later call has started
                    self._n_draws -= 1
            raise
        if not return_params:
            return Y
        params = jitter.from_uniform(np.hstack(drawn))._asdict()
        if params["mirror"] is None:
            params["mirror"] = np.zeros(len(params["contrast"]), bool)
        return Y, params

    def _module(self, plain: bool) -> Any:
        """Make the torch module, which jitters in training mode unless it is plain."""
        from imgnorm._modules.normalize import module_from

        plan = self._plan()
        jitter = self._jitter()
        if not plain:
            seed = None if self.random_state is None else self._seed()
            return module_from(plan, jitter, seed)
        if jitter.max_contrast or jitter.max_illumination or jitter.mirror == "random":
            raise ValueError("A plain module cannot jitter. Use to_torch() without plain.")
        return super()._module(plain)

    def _inner(self) -> Normalizer:
        """Return a normaliser with the parameters of ``normalizer``, and its copy's statistics."""
        fitted = getattr(self, "normalizer_", None)
        if fitted is None or type(fitted) is not type(self.normalizer):
            return self._with_overrides(self.normalizer)
        return self._with_overrides(self.normalizer._with_state_of(fitted))

    def _check_columns(self, X: Images) -> None:
        """Check a data frame against the columns that the wrapped normaliser was fitted on."""
        if hasattr(X, "columns"):
            self._inner()._check_columns(X)

    def _names(self, units: Units | None) -> Names:
        """Return the names of the axes and channels that the wrapped normaliser has seen."""
        return vars(self).get("normalizer_", self.normalizer)._names(units)

    def _with_overrides(self, inner: Normalizer) -> Normalizer:
        """Return the normaliser, or a copy with the parameters that this wrapper overrules."""
        values = {name: getattr(self, name) for name in _PASSED_ON}
        given = {name: value for name, value in values.items() if value is not None}
        if not given:
            return inner
        return copy.copy(inner).set_params(**given)

    def _saved_params(self) -> State:
        """Save only the normaliser that is in use, so that there is no other to edit by mistake."""
        return {"normalizer": self._inner()}

    def _saved_state(self) -> tuple[State, State]:
        """Save the count of draws. What was learned is saved with the wrapped normaliser."""
        return {}, {"n_draws": self._n_draws}

    def _restore(self, fitted: State, internal: State) -> "JitterNormalizer":
        """Restore the count of draws, and ``normalizer_`` if the saved normaliser was fitted."""
        self._jitter()
        check_keys("the fitted state of a JitterNormalizer", fitted)
        check_keys("internal", internal, optional=["n_draws"])
        n_draws = read_count("n_draws", internal.get("n_draws", 0))
        inner = self.normalizer
        if inner._has_seen_data():
            return self.set_params(normalizer=clone(inner))._set_inner(inner, n_draws)
        return self._replace_fitted({"_n_draws": n_draws} if n_draws else {})

    def _fitted_type(self) -> str | None:
        """Return the type that the wrapped normaliser's inverse gives by default."""
        return self._inner()._fitted_type()

    def _fitted_statistics(self) -> Statistics:
        """Return what the wrapped normaliser has learned."""
        return self._inner()._statistics

    def _set_inner(self, inner: Normalizer, n_draws: int = 0) -> "JitterNormalizer":
        """Become fitted with ``inner`` as ``normalizer_``, and return this wrapper."""
        state = {"normalizer_": inner, "_n_draws": n_draws}
        return self._replace_fitted(state | inner._picked(CHANNELS))

    def _with_state_of(self, other: "JitterNormalizer") -> "JitterNormalizer":
        """Return a copy with these parameters, and with what ``other`` has learned."""
        return self._detached()._set_inner(self._inner()._with_state_of(other._inner()))

    def _seed(self) -> int:
        """Return ``random_state`` if it is a number, and else draw a seed from it."""
        state = self.random_state
        if isinstance(state, Integral):
            return int(state)
        if isinstance(state, np.random.Generator):
            return int(state.integers(2**63))
        return int(check_random_state(state).randint(2**63, dtype=np.int64))

    def _wraps_a_normalizer(self) -> bool:
        """Tell whether ``normalizer`` is of a class that has a mean and a std to jitter."""
        return isinstance(self.normalizer, Transformer) and self.normalizer._can_jitter

    def _jitter(self) -> Jitter:
        """Check this wrapper's parameters, and return those that say how to draw."""
        if not self._wraps_a_normalizer():
            names = [name for name, cls in NORMALIZERS.items() if cls._can_jitter]
            raise TypeError(
                f"normalizer must be one of {', '.join(names)}; got {self.normalizer!r}."
            )
        _check_random_state(self.random_state)
        parameters.check_positive("scale", self.scale)
        contrast = parameters.check_positive("max_contrast", self.max_contrast, or_zero=True)
        if contrast > 1:
            raise ValueError(
                f"max_contrast must be at most 1, or images would invert; got {contrast}."
            )
        if not (isinstance(self.mirror, bool | np.bool_) or self.mirror == "random"):
            raise ValueError(f"mirror must be True, False or 'random'; got {self.mirror!r}.")
        if self.mirror and "W" not in str(self.normalizer.layout):
            raise ValueError(f"mirror needs a layout with W; got {self.normalizer.layout!r}.")
        illumination = parameters.check_positive(
            "max_illumination", self.max_illumination, or_zero=True
        )
        mirror = "random" if self.mirror == "random" else bool(self.mirror)
        return Jitter(contrast, illumination, mirror)

    def _build_plan(self) -> Plan:
        """Make the plan of ``transform``: the normaliser's, scaled and perhaps mirrored."""
        mirror = self._jitter().mirror is True
        plan = self._inner()._plan()
        owner = type(self).__name__
        formula = replace(plan.formula, scale=float(self.scale), mirror=mirror, owner=owner)
        return replace(plan, formula=formula)

    def _meaning(self) -> State:
        """Return the parameters that must agree in a merge, which the seed need not."""
        return {name: value for name, value in super()._meaning().items() if name != "random_state"}

    def _requires_fit(self) -> bool:
        """Tell whether the wrapped normaliser needs a fit before ``transform``."""
        return self._wraps_a_normalizer() and self.normalizer._requires_fit()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self._inner(), "n_features_in_") or not self._requires_fit()


def _check_random_state(state: object) -> None:
    """Check that a value can seed the draws."""
    is_seed = isinstance(state, Integral) and not isinstance(state, bool) and int(state) >= 0
    if not (is_seed or isinstance(state, np.random.RandomState | np.random.Generator | None)):
        raise ValueError(
            "random_state must be None, an integer that is not negative, a RandomState or a "
            f"Generator; got {state!r}."
        )


def _fit_arguments(inner: Normalizer, sample_weight: object, mask: object) -> State:
    """Return the weights and the mask as keywords, unless the normaliser learns nothing."""
    if not isinstance(inner, Learner):
        return {}
    return {"sample_weight": sample_weight, "mask": mask}
