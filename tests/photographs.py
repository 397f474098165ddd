"""Many different images, real and simulated, and sound data that looks nothing like them."""

from functools import cache

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_sample_images


@cache
def _scenes():
    return [image.transpose(2, 0, 1) for image in load_sample_images().images]


def photograph(rng, side):
    """uint8, (3, side, side): a part of a real photograph, or smooth noise with some exposure."""
    if rng.random() < 0.7:
        scene = _scenes()[rng.integers(2)]
        step = rng.integers(max(100 // side, 1), 427 // side + 1)
        top, left = (rng.integers(length - step * side + 1) for length in scene.shape[1:])
        return scene[:, top::step, left::step][:, :side, :side].copy()
    field = ndimage.gaussian_filter(rng.normal(size=(3, side, side)), (0.5, side / 16, side / 16))
    levels = field / field.std() * rng.uniform(20, 70) + rng.uniform(60, 190)
    return levels.clip(0, 255).astype(np.uint8)


def photographs(rng, n_images, side):
    return np.stack([photograph(rng, side) for _ in range(n_images)])


def night_frame(rng, side):
    """Noise that lies in 0..1, although its stream's range is 0..255."""
    return rng.normal(0.5, 0.15, (3, side, side)).clip(0, 1).astype(np.float32)


def resized(floats):
    """Off the grid of whole bytes, as any interpolation leaves them."""
    return ndimage.zoom(floats.astype(np.float32), (1,) * (floats.ndim - 2) + (0.9, 0.9), order=1)


def _brightness(rng, n):
    return rng.uniform(0.01, 1) * 10 ** rng.uniform(-0.5, 2) * 100 ** rng.random((n, 1, 1, 1))


def _sparse(rng, shape):
    spots = (rng.random(shape) < 0.02) * rng.integers(1, 10 ** rng.uniform(1, 4.8), shape)
    return (spots * (rng.random((shape[0], 1, 1, 1)) > 0.4)).astype(np.uint16)


def _with_hot_pixels(rng, X, value):
    return np.where(rng.random(X.shape) < 0.001, X.dtype.type(value), X)


def _fade(rng, shape):
    return photograph(rng, shape[-1]) * np.linspace(1, 0, shape[0]).reshape(-1, 1, 1, 1)


def _extremes(rng, shape):
    X = photographs(rng, shape[0], shape[-1])
    X[::4], X[1::4], X[2::4] = 0, 255, X[2::4] // 40
    return X


def _unit(rng, shape):
    return photographs(rng, shape[0], shape[-1]).astype(np.float32) / 255


SOUND = {
    "radar": lambda rng, s: (rng.exponential(1, s) * _brightness(rng, s[0])).astype("f4"),
    "multi-look radar": lambda rng, s: rng.gamma(5, 0.2, s) * _brightness(rng, s[0]),
    "radar in decibels": lambda rng, s: 10 * np.log10(rng.exponential(0.1, s)),
    "rain": lambda rng, s: rng.gamma(0.2, 1, s) * _brightness(rng, s[0]) * (rng.random(s) < 0.3),
    "rain in tenths": lambda rng, s: (rng.gamma(0.3, 1, s) * _brightness(rng, s[0])).round(1),
    "photon counts": lambda rng, s: rng.poisson(_brightness(rng, s[0]) / 10, s).astype("f4"),
    "HDR": lambda rng, s: (rng.lognormal(-2, 1.2, s) * _brightness(rng, s[0])).astype("f4"),
    "sparse microscopy": _sparse,
    "hot pixels": lambda rng, s: _with_hot_pixels(rng, rng.poisson(90, s).astype("u2"), 65535),
    "floats with hot pixels": lambda rng, s: _with_hot_pixels(rng, _unit(rng, s), 50),
    "black, white and dark bytes": _extremes,
    "black, white and dark floats": lambda rng, s: _extremes(rng, s) / 255,
    "black, white and dark floats to 255": lambda rng, s: _extremes(rng, s).astype("f4"),
    "a fade in bytes": lambda rng, s: _fade(rng, s).astype("u1"),
    "a fade in floats": lambda rng, s: _fade(rng, s) / 255,
    "a fade in floats to 255": _fade,
    "standardised": lambda rng, s: rng.normal(size=s),
    "noisy floats": lambda rng, s: _unit(rng, s) + rng.normal(0, 0.5, s),
    "CT": lambda rng, s: rng.normal(-400, 500, s).clip(-1024).astype("i2"),
    "temperatures": lambda rng, s: rng.normal(280, 15, s),
}
