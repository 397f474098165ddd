"""An array of another library, such as JAX or CuPy, which shares its memory through DLPack."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from imgnorm._core import dlpack
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._sources.array import ArraySource
from imgnorm._sources.base import NextTerms, Source


class ForeignArraySource(Source):
    """X is computed on where it is, and the result goes back to its library if that can take it."""

    @staticmethod
    def accepts(X: object) -> bool:
        if not dlpack.is_foreign(X):
            return False
        # If the result could not go back, NumPy's own conversion does as well and takes more types.
        return hasattr(_library_of(X), "from_dlpack") or not hasattr(X, "__array__")

    def _imported(self) -> ArraySource:
        """Return a source of the same images, as an array or a tensor."""
        return ArraySource(dlpack.from_dlpack(self.X), self.layout, self.name, self.is_entry)

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        self._imported().measure(accumulator, mask)

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        if not plan.copy:
            plan = replace(plan, copy=True)  # its memory may be immutable
        result = self._imported().apply(plan, out, next_terms)
        if out is not None:
            return out
        library = _library_of(self.X)
        if hasattr(library, "from_dlpack"):
            return library.from_dlpack(result)
        return result

    def images(self, plan: Plan | None = None) -> Iterator[ArraySource | None]:
        yield self._imported()

    def peek(self) -> Iterator[Batch | None]:
        return self._imported().peek()

    def count(self) -> int | None:
        return self._imported().count()


def _library_of(X: object) -> Any:
    """Return an array's namespace under the array API, or else the package of its class."""
    if hasattr(X, "__array_namespace__"):
        return X.__array_namespace__()
    package = type(X).__module__.partition(".")[0]
    return sys.modules.get(package)
