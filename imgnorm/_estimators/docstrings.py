"""The entries that the normalisers' docstrings share, for the parameters that they all have."""

import re

_PLACEHOLDER = "{shared parameters}"

_SHARED_PARAMETERS = """\
stretch : str, Stretch or a list with one or None for each channel, default=None
    A curve to apply first: ``"log"``, ``"log1p"``, ``"db"``, ``"sqrt"`` or ``"asinh"``. The
    statistics, and any bounds to clip to, are then of the stretched values.
layout : str, default="NCHW"
    The input's axes, one letter each, such as ``"NHWC"``, ``"NHW"``, ``"CHW"`` or ``"NCDHW"``.
    N counts images. Without C there is one channel.
output_layout : str, default=None
    The same letters in another order, to which C may be added. The result is contiguous in it.
input_order : str, default=None
    ``"BGR"`` for OpenCV's arrays. The statistics and the result are then RGB, as for files.
dtype : str, NumPy dtype or torch dtype, default=None
    The result's type. By default floats keep theirs, and integers give float32. ``"uint8"``
    and ``"uint16"`` give an image: 0..1 becomes the type's full range, rounded and clipped.
nodata : float or list of float, default=None
    The input values that mark a missing pixel, as NaN always does. The inverse writes the first.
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
on_mismatch : {"raise", "warn", "ignore"}, default="raise"
    What to do about input that is all but certainly not as described, such as 0..255 for 0..1.
verbose : bool, default=False
    Whether to show a progress bar while fitting.
"""


def with_shared_parameters(cls: type) -> str | None:
    """Return a class's docstring, with the shared entries in the place of the placeholder.

    An entry is left out if the class lacks that parameter, or has described it in its own words.
    """
    if cls.__doc__ is None or _PLACEHOLDER not in cls.__doc__:
        return cls.__doc__
    before, _, after = cls.__doc__.partition(_PLACEHOLDER)

    lines: list[str] = []
    for entry in re.split(r"\n(?=\w)", _SHARED_PARAMETERS):  # each starts on an unindented line
        name = entry.split()[0]
        if hasattr(cls, name) and f" {name} : " not in before:
            lines += entry.splitlines()
    newline_and_indent = before[before.rfind("\n") :]
    return before + newline_and_indent.join(lines) + after
