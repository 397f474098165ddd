"""Choosing where to compute, behind one interface."""

from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends.cpu import apply as cpu_apply
from imgnorm._backends.cpu import covariance as cpu_covariance
from imgnorm._backends.cpu import curves as cpu_curves
from imgnorm._backends.cpu import histogram as cpu_histogram
from imgnorm._backends.cpu import moments as cpu_moments
from imgnorm._backends.cpu import per_image as cpu_per_image
from imgnorm._backends.cpu.chains import ChainWriter
from imgnorm._backends.cpu.threads import default_thread_count
from imgnorm._backends.host import view_as_array, view_as_tensor
from imgnorm._core import parameters
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import Array, is_instance
from imgnorm._core.chain import Chain
from imgnorm._core.covariance import Covariance
from imgnorm._core.formula import PerImageMethod, PerImageScaling
from imgnorm._core.histogram import Histogram
from imgnorm._core.moments import Moments, PixelSums
from imgnorm._core.pixels import Pixels, are_single_pixels, as_one_image

# Writes the mapped pixels to an array. Its map is of the kind that it was bound with.
Write = Callable[[Pixels, Any, Array], None]


class Backend(NamedTuple):
    """The user's choice of where to compute. Each method goes to the CPU kernels or to torch.

    The methods take arrays and tensors that have been through ``view``.
    """

    name: str = "auto"
    device: str | int | None = None
    n_threads: int | None = None

    @classmethod
    def checked(cls, name: Any, device: Any, n_threads: Any) -> "Backend":
        """Check the parameters ``backend``, ``device`` and ``n_threads``. A device means torch."""
        parameters.check_choice("backend", name, ("auto", "numpy", "torch"))
        if is_instance(device, "torch", "device"):
            device = str(device)
        if device is not None:
            if type(device) not in (str, int):
                raise ValueError(f"device must be a torch device, such as 'cuda'; got {device!r}.")
            if name == "numpy":
                raise ValueError(
                    f"backend='numpy' runs on the CPU, so it cannot use device={device!r}. "
                    "Drop one of the two."
                )
            name = "torch"
        if n_threads is not None:
            n_threads = parameters.check_count("n_threads", n_threads)
        return cls(name, device, n_threads)

    def thread_count(self) -> int:
        return self.n_threads or default_thread_count()

    def on_one_thread(self) -> "Backend":
        """Use one thread, unless the user chose a number. Dask runs a block on each core."""
        return self._replace(n_threads=self.n_threads or 1)

    def check_device(self) -> None:
        """Check that the device exists here, if one was chosen."""
        if self.device is not None:
            _torch().devices.find_device(self.device)

    def torch_device(self, values: Array) -> Any:
        """Return the device to compute on with torch, or None for the CPU kernels."""
        on_host = isinstance(values, np.ndarray)
        if self.name == "numpy" or (self.name == "auto" and on_host):
            return None
        if self.device is None and not on_host:
            return values.device
        return _torch().devices.find_device(self.device)

    def view(self, array: Array) -> Array:
        """View a CPU tensor as a NumPy array, unless torch is to compute on it where it is."""
        if isinstance(array, np.ndarray) or not array.is_cpu:
            return array
        if self.name == "torch" and self.device in (None, "cpu"):
            return array
        return view_as_array(array)

    def bind(self, pixels: Pixels, mapping: Affine | Chain, out: Array, in_place: bool) -> Write:
        """Return a function that writes the mapped pixels to ``out``, which is where they are.

        It serves any arguments of the same form: arrays of the same shapes, strides and types,
        and a map with the same steps.
        """
        device = self.torch_device(pixels.values)
        if device is None and not isinstance(out, np.ndarray):
            return self._write_by_way_of_host
        if isinstance(mapping, Chain):
            if device is None:
                return ChainWriter(self.n_threads, in_place)
            return partial(_torch_chains().write, device=device)
        if device is None:
            return cpu_apply.Launcher(pixels, mapping, out, self.n_threads, in_place)
        return _torch().bind(pixels, mapping, out, device, in_place)

    @staticmethod
    def with_map(write: Write, mapping: Affine | Chain) -> Callable[[Array, Array], None]:
        """Fix the map of what ``bind`` gave, for pixels without a mask."""
        if type(write) is cpu_apply.Launcher and isinstance(mapping, Affine):
            direct = write.with_affine(mapping)
            if direct is not None:
                return direct
        return lambda values, out: write(Pixels(values), mapping, out)

    def _write_by_way_of_host(self, pixels: Pixels, mapping: Affine | Chain, out: Array) -> None:
        """Compute with the CPU kernels, and copy the result to a tensor on a device."""
        pixels = _on_host(pixels)
        result = view_as_array(out.new_empty(out.shape, device="cpu"))
        write = self.bind(pixels, mapping, result, in_place=False)
        write(pixels, mapping, result)
        out.copy_(view_as_tensor(result))

    def stretched(self, pixels: Pixels, chain: Chain) -> Pixels:
        """Return the pixels after a chain, in float64 and where they are, to be measured.

        Missing pixels are NaN there, so only the mask of valid ones is kept.
        """
        unmasked = pixels._replace(valid=None)
        values = pixels.values
        if isinstance(values, np.ndarray):
            floats = np.empty(values.shape)
            ChainWriter(self.n_threads)(unmasked, chain, floats)
        else:
            real = "float64" if _torch().devices.has_float64(values.device) else "float32"
            floats = _torch_chains().apply(unmasked, chain, real)
        return Pixels(floats, valid=pixels.valid)

    def covariance(
        self, pixels: Pixels, nodata: float | None, weights: np.ndarray | None, shift: np.ndarray
    ) -> Covariance:
        """Measure the covariance of the channels, given a ``shift`` that is near their mean."""
        device = self.torch_device(pixels.values)
        if device is None:
            return cpu_covariance.covariance(_on_host(pixels), nodata, weights, shift)
        return _torch_chains().covariance(pixels, nodata, weights, shift, device)

    @staticmethod
    def landmarks(pixels: Pixels, nodata: float | None) -> np.ndarray:
        """Measure each image's landmarks on the host, where a fit keeps them anyway."""
        return cpu_curves.landmarks(_on_host(pixels), nodata)

    def moments(self, pixels: Pixels, nodata: float | None, each_image: bool) -> Iterable[Moments]:
        """Measure groups of ``(n, C)`` moments. Unless ``each_image``, a row may cover several."""
        if not each_image and are_single_pixels(pixels.values):
            pixels = pixels.map(as_one_image)  # far faster, where only channels matter
        device = self.torch_device(pixels.values)
        if device is None:
            return cpu_moments.moments(_on_host(pixels), nodata, self.n_threads, each_image)
        return [_torch().moments(pixels, nodata, device, each_image)]

    def bind_running_moments(
        self, like: np.ndarray, divisor: float
    ) -> Callable[[np.ndarray, Moments], Moments] | None:
        """Return a function that adds pixels of this form to the moments so far, or None."""
        if self.name == "torch":
            return None
        return cpu_moments.bind_running(like, divisor)

    def pixel_sums(
        self, pixels: Pixels, nodata: float | None, weights: np.ndarray | None
    ) -> PixelSums:
        """Sum the images pixel by pixel, for a mean image."""
        device = self.torch_device(pixels.values)
        if device is None:
            return cpu_moments.pixel_sums(_on_host(pixels), nodata, weights, self.n_threads)
        return _torch().pixel_sums(pixels, nodata, weights, device)

    def histogram(
        self, pixels: Pixels, nodata: float | None, weights: np.ndarray | None
    ) -> Histogram:
        """Count the pixels where they are, since sending them takes longer than counting."""
        on_torch = self.name != "numpy" and not isinstance(pixels.values, np.ndarray)
        if on_torch and _torch().devices.has_float64(pixels.values.device):
            return _torch().plain.histogram(pixels, nodata, weights)
        return cpu_histogram.histogram(_on_host(pixels), nodata, weights, self.n_threads)

    def per_image_scaling(
        self, pixels: Pixels, nodata: float | None, method: PerImageMethod
    ) -> PerImageScaling:
        """Measure each image where it is, and return arrays or tensors that are there too."""
        if not isinstance(pixels.values, np.ndarray):
            return _torch().per_image_scaling(pixels, nodata, method)
        return cpu_per_image.per_image_scaling(pixels, nodata, method, self.n_threads)


def _torch() -> ModuleType:
    """Import the torch back end on first use, since torch is optional and slow to import."""
    from imgnorm._backends.torch import operations

    return operations


def _torch_chains() -> ModuleType:
    """Import the torch back end's maps that are not affine, on first use."""
    from imgnorm._backends.torch import chains

    return chains


def _on_host(pixels: Pixels) -> Pixels:
    """Return the pixels as NumPy arrays, which copies them if they are on a device."""
    return pixels if isinstance(pixels.values, np.ndarray) else pixels.map(view_as_array)
