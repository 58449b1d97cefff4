"""Resizing: one dense (output, input) matrix of weights for each axis."""

import math

import numpy as np

from tests.ops.spline_filter import reference as splines
from tests.support.reference import is_integer, per_axis, widen

NEAREST = ("nearest", "nearest-exact")


def _triangle(x):
    return np.maximum(0, 1 - x)


def _keys(a):
    def kernel(x):
        inner, outer = (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4)
        return np.where(x < 1, inner, np.where(x < 2, outer, 0))

    return kernel


def _lanczos(x):
    return np.where(x < 3, np.sinc(x) * np.sinc(x / 3), 0)


def _kernel(mode, antialias):
    if mode.endswith("cubic"):
        return _keys(-0.5 if antialias else -0.75)
    return _lanczos if mode == "lanczos" else _triangle


def nearest_indices(n, m, scale, mode):
    """PyTorch works these out in float32."""
    by_size = scale is None or m == n or (m == 2 * n and mode == "nearest")
    step = np.float32(n / m if by_size else 1 / scale)
    centres = np.arange(m, dtype=np.float32) + np.float32(mode == "nearest-exact") / 2
    return np.minimum((centres * step).astype(int), n - 1)


def spline_matrix(n, m, scale, align_corners, order, prefilter):
    step = n / m if scale is None else 1 / scale
    positions = np.linspace(0, n - 1, m) if align_corners else (np.arange(m) + 0.5) * step - 0.5
    rules = order, "reflection", align_corners
    weights = splines.sampling_matrix(positions, n, *rules)
    return weights @ splines.matrix(n, *rules) if prefilter else weights


def matrix(n, m, scale, mode, align_corners, antialias, order=3, prefilter=True):
    if mode == "spline":
        return spline_matrix(n, m, scale, align_corners, order, prefilter)
    o, i = np.arange(m)[:, None], np.arange(n)
    if mode in NEAREST:
        return (nearest_indices(n, m, scale, mode)[:, None] == i).astype(float)
    if n == m and (antialias or not mode.endswith("cubic")):
        return np.eye(n)
    if mode == "area":
        weights = (i >= o * n // m) & (i < -(-(o + 1) * n // m))
        return weights / weights.sum(1, keepdims=True)

    step = n / m if scale is None else 1 / scale
    if align_corners:
        step = (n - 1) / (m - 1) if m > 1 else 0
    position = o * step if align_corners and not antialias else (o + 0.5) * step - 0.5
    stretch = max(step, 1) if antialias else 1
    reach = math.ceil(3 * stretch)
    taps = np.floor(position).astype(int) + np.arange(-reach, reach + 1)
    values = _kernel(mode, antialias)(np.abs(taps - position) / stretch)
    # Taps outside are dropped when antialiasing, and otherwise read the pixel at the edge.
    inside = taps.clip(0, n - 1)
    weights = np.zeros((m, n))
    np.add.at(weights, (o, inside), values * (taps == inside) if antialias else values)
    return weights / weights.sum(1, keepdims=True)


def _axes(input_size, output_size, scale_factor):
    return zip(input_size, output_size, _scales(scale_factor, len(input_size)), strict=True)


def _scales(value, rank):
    return (None,) * rank if value is None else per_axis(value, rank)


def along_each_axis(matrices, array):
    # Each product moves its axis to the end, so that the axes end in their old order.
    for weights in matrices:
        array = np.tensordot(array, weights, axes=(2, 1))
    return array


def resize(
    input,
    size=None,
    scale_factor=None,
    mode="bilinear",
    align_corners=False,
    *,
    antialias=True,
    **spline,
):
    """Integers come back saturated, but not rounded."""
    rank = input.ndim - 2
    if size is None:
        factors = zip(input.shape[2:], per_axis(scale_factor, rank), strict=True)
        size = [math.floor(n * s) for n, s in factors]
    axes = list(_axes(input.shape[2:], per_axis(size, rank), scale_factor))
    if mode in NEAREST:
        return input[(..., *np.ix_(*(nearest_indices(*axis, mode) for axis in axes)))]
    result = along_each_axis(
        [matrix(*axis, mode, align_corners, antialias, **spline) for axis in axes], widen(input)
    )
    if is_integer(input.dtype):
        return result.clip(np.iinfo(input.dtype).min, np.iinfo(input.dtype).max)
    return result


def resize_backward(
    grad_output,
    input_shape,
    *,
    scale_factor=None,
    mode="bilinear",
    align_corners=False,
    antialias=True,
    **spline,
):
    axes = _axes(input_shape[2:], grad_output.shape[2:], scale_factor)
    matrices = [matrix(*axis, mode, align_corners, antialias, **spline).T for axis in axes]
    return along_each_axis(matrices, widen(grad_output))
