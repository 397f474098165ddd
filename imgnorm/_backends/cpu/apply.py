"""Applying an ``Affine`` to host arrays."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.apply_kernel import Variant, apply_kernel
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import to_numpy
from imgnorm._core.dtypes import type_name
from imgnorm._core.pixels import Pixels, are_single_pixels, as_one_image, as_rows, split


class _Terms(NamedTuple):
    """An ``Affine`` as the kernel's arguments."""

    real: str
    table: np.ndarray
    image: np.ndarray | None
    image_role: str | None
    order: np.ndarray
    mirror: np.ndarray | None
    nodata: float | None
    fill: float
    guarded: bool

    def select(self, images: slice) -> "_Terms":
        if self.mirror is not None and len(self.mirror) > 1:
            self = self._replace(mirror=self.mirror[images])
        return self._replace(table=self.table[:, images]) if self.table.shape[1] > 1 else self


class _Task(NamedTuple):
    """A block of the work, with its arrays as rows."""

    terms: _Terms
    out: np.ndarray
    values: np.ndarray
    missing: np.ndarray | None
    image: np.ndarray | None


def apply(
    pixels: Pixels, affine: Affine, out: np.ndarray, n_threads: int | None, in_place: bool = False
) -> None:
    """Write the mapped pixels to ``out``, which overlaps them only if it is ``in_place``."""
    if out.size == 0:
        return
    direct = blocks.is_readable(pixels) and blocks.is_direct(out)
    n_threads = blocks.thread_count(n_threads, out.size, not direct)
    run = _run_kernel if direct else _run_converted
    limit = blocks.task_size(out.size, n_threads) if direct else blocks.CONVERTED_SIZE
    tasks = _tasks(pixels, affine, out, limit)
    run_tasks(lambda task: run(task, in_place), tasks, n_threads)


def bind(
    pixels: Pixels, affine: Affine, out: np.ndarray, n_threads: int | None
) -> Callable[[np.ndarray, np.ndarray], None] | None:
    """``apply`` with every decision made, for other contiguous arrays of just these forms.

    Returns None where the kernels cannot take the arrays as they are.
    """
    if not (blocks.is_readable(pixels) and blocks.is_direct(out)):
        return None
    size = out.size
    limit = blocks.task_size(size, blocks.thread_count(n_threads, size))
    calls = [_bound(task, pixels.values, out) for task in _tasks(pixels, affine, out, limit)]
    if len(calls) == 1:
        return calls[0]
    return lambda x, y: run_tasks(
        lambda call: call(x, y), calls, blocks.thread_count(n_threads, size)
    )


def _bound(task: _Task, x: np.ndarray, y: np.ndarray) -> Callable[..., None]:
    """The task for the same parts of other arrays like x and y. It holds on to neither of those."""
    kernel, (source, *constants, target) = _kernel_call(task, False)
    source_form, target_form = (source.shape, source.dtype), (target.shape, target.dtype)
    source_place = _address(source) - _address(x), source.strides
    target_place = _address(target) - _address(y), target.strides
    return lambda x, y: kernel(
        np.ndarray(*source_form, x, *source_place),
        *constants,
        np.ndarray(*target_form, y, *target_place),
    )


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _tasks(pixels: Pixels, affine: Affine, out: np.ndarray, limit: int) -> Iterator[_Task]:
    if are_single_pixels(out) and affine.per_channel:
        pixels, out = pixels.map(as_one_image), as_one_image(out)
    terms = _prepare(affine, type_name(pixels.values), type_name(out), out.shape[1])
    mirrors = terms.mirror is not None
    arrays = (out, pixels.values, pixels.missing, affine.cropped(terms.image, out.shape[2:]))
    for target, values, missing, image in as_rows(
        arrays, keep_order=terms.image is not None, keep_last=mirrors
    ):
        if target.size <= limit:
            yield _Task(terms, target, values, missing, image)
            continue
        for index in split(target.shape, limit, whole=(1, 3) if mirrors else (1,)):
            yield _Task(
                terms.select(index[0]),
                target[index],
                values[index],
                None if missing is None else missing[index],
                None if image is None else image[(slice(None), *index[1:])],
            )


def _prepare(affine: Affine, source: str, target: str, n_channels: int) -> _Terms:
    key = ("cpu", source, target, n_channels)
    if key not in affine.prepared:
        host = affine.converted(to_numpy)
        real = host.arithmetic_type(source, target)
        table, image = host.rounded(np.dtype(real))
        affine.prepared[key] = _Terms(
            real=real,
            table=np.ascontiguousarray(np.broadcast_to(table, (*table.shape[:2], n_channels))),
            image=image,
            image_role=host.image_role,
            order=np.array(host.order or range(n_channels), dtype=np.intp),
            mirror=host.mirror,
            nodata=host.nodata,
            fill=host.fill,
            guarded=host.clip is not None or host.fills,
        )
    return affine.prepared[key]


def _run_kernel(task: _Task, in_place: bool) -> None:
    kernel, arguments = _kernel_call(task, in_place)
    kernel(*arguments)


def _kernel_call(task: _Task, in_place: bool) -> tuple[Callable[..., None], tuple[Any, ...]]:
    terms, out, values, missing, image = task
    source, target = type_name(values), type_name(out)
    target_step = blocks.literal_step(out)
    if target_step > 1 and (target_step != out.shape[1] or out.strides[1] != out.itemsize):
        target_step = 0
    mirrors = terms.mirror is not None
    variant = Variant(
        source,
        target,
        terms.real,
        blocks.literal_step(values),
        target_step,
        None if missing is None else blocks.literal_step(missing),
        terms.nodata is not None,
        terms.guarded or missing is not None,
        terms.image_role,
        in_place or mirrors or target_step != 1,
        mirrors,
    )
    return apply_kernel(variant), (
        blocks.storage(values, source),
        None if missing is None else missing.view(np.uint8),
        None if terms.nodata is None else float(terms.nodata),
        terms.table,
        image,
        terms.order,
        terms.mirror,
        float(terms.fill),
        blocks.storage(out, target),
    )


def _run_converted(task: _Task, in_place: bool) -> None:
    terms, out, values, missing, image = task
    floats = blocks.as_floats(Pixels(values, missing), terms.nodata)
    terms = terms._replace(nodata=None)
    if blocks.is_direct(out):
        _run_kernel(_Task(terms, out, floats, None, image), False)
    else:
        results = np.empty(out.shape)
        _run_kernel(_Task(terms._replace(fill=math.nan), results, floats, None, image), False)
        blocks.store(results, out, terms.fill)
