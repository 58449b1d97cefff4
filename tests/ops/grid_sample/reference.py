"""Grid sampling: each point is a weighted sum of taps, and a tap is a product over the axes."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from tests.ops.grid_sample import splines
from tests.support.reference import is_integer, sum_to_shape, weighted, widen

KEYS_A = -0.75
# This many pixels outside the image, no tap of any mode is inside any more.
OUT_OF_REACH = 4


class AxisTap(NamedTuple):
    """One of the 1, 2, 4 or 6 taps that every point has along one axis."""

    pixel: np.ndarray  # its index, times the axis's step within a plane
    inside: np.ndarray
    weight: np.ndarray
    slope: np.ndarray  # of the weight, with respect to the position


class Tap:
    """One tap of every point, from one along each of x, y and z."""

    def __init__(self, axes):
        pixels, insides, self._weights, self._slopes = zip(*axes, strict=True)
        self.inside = functools.reduce(np.logical_and, insides)
        self.pixel = functools.reduce(np.add, pixels) * self.inside  # flat within a plane
        self.weight = functools.reduce(np.multiply, self._weights)

    def slopes(self):
        """Return the weight's, with x, y and z in the last axis."""
        others = [self._weights[:a] + self._weights[a + 1 :] for a in range(len(self._weights))]
        return np.stack([s * math.prod(w) for s, w in zip(self._slopes, others, strict=True)], -1)


def own_positions(shape):
    """Return the x, y, z position of each element of an array of `shape`."""
    return np.stack(np.indices(shape)[::-1], axis=-1)


def pixel_positions(grid, size, align_corners, coords):
    """Return the grid in pixels, and the number of pixels in one of its units."""
    grid = np.asarray(grid).astype(np.float64)
    if coords == "pixel":
        return grid, 1.0
    if coords == "displacement":
        return grid + own_positions(grid.shape[1:-1]), 1.0
    extent = np.array(size[::-1])
    unit = (extent - 1) / 2 if align_corners else extent / 2
    with np.errstate(invalid="ignore"):
        return np.where(np.isinf(grid), grid, grid * unit + (extent - 1) / 2), unit


def _mirror(x, n, align_corners):
    low, span = (0.0, n - 1) if align_corners else (-0.5, n)
    if span == 0:
        return np.zeros_like(x), np.zeros_like(x)
    phase = np.mod(x - low, 2 * span)
    back = phase > span
    return low + np.where(back, 2 * span - phase, phase), np.where(back, -1.0, 1.0)


def _keys(distance):
    a, d = KEYS_A, np.abs(distance)
    weight = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    slope = np.where(d <= 1, (3 * (a + 2) * d - 2 * (a + 3)) * d, a * ((3 * d - 10) * d + 8))
    return weight, slope * np.sign(distance)


def _axis_taps(x, n, step, mode, padding_mode, align_corners, order):
    cubic = mode in ("bicubic", "cubic", "spline")  # each tap is padded
    sign = np.ones_like(x)
    if padding_mode not in ("reflection", "wrap"):
        x = np.clip(x, -OUT_OF_REACH, n - 1 + OUT_OF_REACH)
    if not cubic and padding_mode == "reflection":
        x, sign = _mirror(x, n, align_corners)
    if not cubic and padding_mode in ("border", "reflection"):
        sign = np.where((x <= 0) | (x >= n - 1), 0.0, sign)
        x = np.clip(x, 0, n - 1)

    left = np.floor(x)
    t = x - left
    if mode == "spline":
        near = range(-(order // 2), order // 2 + 2)
        taps = [(left + k, *(splines.basis(order, t - k, d) for d in (0, 1))) for k in near]
    elif cubic:
        taps = [(left + k, *_keys(t - k)) for k in (-1, 0, 1, 2)]
    elif mode == "nearest":
        taps = [(np.rint(x), np.ones_like(x), np.zeros_like(x))]
    else:
        taps = [(left, 1 - t, -sign), (left + 1, t, sign)]

    for index, weight, slope in taps:
        if padding_mode == "wrap":
            index = np.mod(index, n)
        elif cubic and padding_mode == "reflection":
            index = _mirror(index, n, align_corners)[0]
        elif cubic and padding_mode == "border":
            index = np.clip(index, 0, n - 1)
        index = index.astype(np.int64)
        yield AxisTap(index * step, (index >= 0) & (index < n), weight, slope)


def _taps(position, size, *options):
    extent = size[::-1]
    axes = [
        _axis_taps(position[..., axis], n, math.prod(extent[:axis]), *options)
        for axis, n in enumerate(extent)
    ]
    return map(Tap, itertools.product(*axes))


class _Sampling:
    """The image as (batch, pixel, channel) and the grid as (batch, point, axis)."""

    @np.errstate(invalid="ignore")
    def __init__(self, input, grid, mode, padding_mode, align_corners, coords, ties, order, margin):
        size = input.shape[2:]
        (batch,) = np.broadcast_shapes(input.shape[:1], grid.shape[:1])
        position, self.unit = pixel_positions(
            grid, [n - 2 * margin for n in size], align_corners, coords
        )
        position = (position + margin if margin else position).reshape(
            len(grid), math.prod(grid.shape[1:-1]), len(size)
        )
        position = np.broadcast_to(position, (batch, *position.shape[1:]))
        periodic = padding_mode in ("reflection", "wrap")
        self.undefined = (~np.isfinite(position) if periodic else np.isnan(position)).any(axis=-1)
        position = np.where(self.undefined[..., None], 0.0, position)
        if mode == "nearest" and ties == "up":
            position = np.where(position % 1 == 0.5, np.ceil(position), np.rint(position))
        self.taps = _taps(position, size, mode, padding_mode, align_corners, order)
        planes = input.reshape(*input.shape[:2], math.prod(size))
        self.pixels = np.ascontiguousarray(planes.swapaxes(1, 2))
        self.first_pixel = np.broadcast_to(np.arange(len(input)), batch)[:, None] * math.prod(size)

    def read(self, tap, outside):
        images, plane, channels = self.pixels.shape
        values = self.pixels.reshape(images * plane, channels).take(self.first_pixel + tap.pixel, 0)
        values[~tap.inside] = outside
        return values


def grid_sample(
    input,
    grid,
    mode="bilinear",
    padding_mode="zeros",
    align_corners=False,
    *,
    coords="normalized",
    fill_value=0,
    ties="even",
    order=3,
    prefilter=True,
):
    """Interpolated integers come back saturated, but not rounded."""
    input = widen(input)
    integer = is_integer(input.dtype)
    fill = fill_value if padding_mode == "constant" else 0
    image = input if mode == "nearest" else input.astype(np.float64)
    spline = splines.Prefilter(mode == "spline" and prefilter, order, padding_mode, align_corners)
    options = mode, padding_mode, align_corners, coords, ties, order, spline.margin
    sampling = _Sampling(spline.coefficients(image, fill), grid, *options)

    if mode == "nearest":
        result = sampling.read(next(sampling.taps), fill)
    else:
        result = outside = 0.0
        with np.errstate(invalid="ignore"):
            for tap in sampling.taps:
                result += weighted(tap.weight[..., None], sampling.read(tap, 0))
                outside += tap.weight * ~tap.inside
            result += weighted(outside[..., None], fill)
        if integer:
            limits = np.iinfo(input.dtype)
            result = np.clip(result, limits.min, limits.max)
    result[sampling.undefined] = fill_value if integer else np.nan
    return result.swapaxes(1, 2).reshape(len(result), input.shape[1], *grid.shape[1:-1])


@np.errstate(invalid="ignore")
def grid_sample_backward(
    grad_output,
    input,
    grid,
    mode="bilinear",
    padding_mode="zeros",
    align_corners=False,
    *,
    coords="normalized",
    fill_value=0,
    ties="even",
    order=3,
    prefilter=True,
):
    fill = fill_value if padding_mode == "constant" else 0
    spline = splines.Prefilter(mode == "spline" and prefilter, order, padding_mode, align_corners)
    options = mode, padding_mode, align_corners, coords, ties, order, spline.margin
    image = spline.coefficients(widen(input), fill)
    sampling = _Sampling(image, grid, *options)
    batch, points = sampling.undefined.shape
    channels = input.shape[1]
    upstream = widen(grad_output).reshape(batch, channels, points).swapaxes(1, 2).copy()
    upstream[sampling.undefined] = 0

    grad_pixels = np.zeros(sampling.pixels.size)
    grad_grid = np.zeros((batch, points, grid.shape[-1]))
    for tap in sampling.taps:
        target = (sampling.first_pixel + tap.pixel)[..., None] * channels + np.arange(channels)
        share = weighted((tap.weight * tap.inside)[..., None], upstream)
        np.add.at(grad_pixels, target.ravel(), share.ravel())
        if mode != "nearest":
            along = np.einsum("npc,npc->np", upstream, sampling.read(tap, fill))
            grad_grid += weighted(tap.slopes() * sampling.unit, along[..., None])
    if mode != "nearest":
        grad_grid[sampling.undefined] = np.nan
    grad_image = grad_pixels.reshape(sampling.pixels.shape).swapaxes(1, 2).reshape(image.shape)
    return {
        "input": spline.carry_back(grad_image),
        "grid": sum_to_shape(grad_grid.reshape(batch, *grid.shape[1:]), grid.shape),
    }
