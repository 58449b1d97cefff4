"""SciPy's prefilter, by way of pyops' own."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pyops._arrays.view import Array
from pyops._ops.spline_filter import spline_filter
from pyops.ndimage._arguments import EXTENSIONS, Spline
from pyops.ndimage._arrays import as_type, beside, empty, namespace, precision, write

MARGIN = 12
"""By so many pixels SciPy pads an image before it filters it, under nearest and grid-constant."""

# Each order's B-spline at the whole positions, up to a factor.
_SAMPLES = {2: (1, 6, 1), 3: (1, 4, 1), 4: (1, 76, 230, 76, 1), 5: (1, 26, 66, 26, 1)}
# From this length on, the term of `_short_axis_rows` is below float64's rounding at every order.
_LONG_AXIS = 24


@functools.cache
def _scipy_is_inexact() -> bool:
    """Tell whether the installed SciPy has the fault of `_short_axis_rows`, which 1.18 mended.

    Changing the import should change no value, so that release is the one to follow.
    """
    from importlib import metadata

    try:
        return tuple(map(int, metadata.version("scipy").split(".")[:2])) < (1, 18)
    except metadata.PackageNotFoundError:
        return False


@functools.cache
def _short_axis_rows(n: int, order: int) -> Array:
    """Return what the first two pixels of a line become, as sums over all `n` of them.

    On a reflected line, SciPy starts each pole z from a sum that reads its own partial total in
    place of the first pixel. That moves the coefficients by about z ** (2 n), as a change of that
    pixel would.
    """
    change, so_far, unit = np.eye(n), np.eye(n), np.eye(n)
    neighbours = np.eye(n, k=1) + np.eye(n, k=-1)
    neighbours[[0, -1], [0, -1]] = 1
    for z in sorted(root for root in np.roots(_SAMPLES[order]) if abs(root) < 1):
        partial_total = z ** np.arange(n - 1) @ (unit + z**n * unit[::-1])[:-1]
        error = z ** (2 * n) * (partial_total - unit[0]) / (1 + z)
        change = change + np.outer(so_far[:, 0], error @ np.linalg.solve(so_far, change))
        so_far = so_far @ ((1 + z * z) * unit - z * neighbours)
    return change[:2]


def as_scipy_reads(input: Array, out: Array, spline: Spline, axes: Sequence[int]) -> Array:
    """Return the input, changed if need be so that the kernels find SciPy's coefficients."""
    if spline.filters and EXTENSIONS[spline.mode] == "reflect":
        return _as_scipy_reflects(input, spline.order, axes, precision(input.dtype, out.dtype))
    return input


def _as_scipy_reflects(
    input: Array, order: int, axes: Sequence[int], dtype: np.dtype[Any]
) -> Array:
    """Return the image whose exact coefficients are those that SciPy finds for a reflected `input`.

    It is `input` itself unless one of the axes is short.
    """
    xp, result = namespace(input), input
    for axis in axes:
        n = input.shape[axis]
        if not (1 < n < _LONG_AXIS and _scipy_is_inexact()):
            continue
        rows = _short_axis_rows(n, order)
        if np.abs(rows - np.eye(2, n)).max() < np.finfo(dtype).eps:
            continue
        if result is input:
            result = input.copy() if input.dtype == dtype else as_type(input, dtype)
        lines = xp.moveaxis(result, axis, 0)
        with np.errstate(invalid="ignore"):
            lines[:2] = xp.tensordot(beside(lines, rows.astype(dtype)), lines, 1)
    return result


def pads_unlike_kernels(input: Array, spline: Spline) -> bool:
    """Tell whether the margin differs from `cval`, because SciPy casts it to the input's type."""
    if not spline.filters or spline.mode != "grid-constant" or input.dtype.kind == "f":
        return False
    return bool(_cast(spline.cval, input) != spline.cval)


def _cast(value: float, like: Array) -> Any:
    """Cast to the type of `like` with `np.pad`, as SciPy does, so that it fails alike."""
    return np.pad(np.zeros(1, like.dtype), 1, constant_values=value)[0].item()


def padded_coefficients(
    input: Array, spline: Spline, axes: Collection[int], dtype: np.dtype[Any]
) -> Array:
    """Filter with a MARGIN on these axes, where the kernels cannot be left to do it."""
    margins = [(MARGIN * (axis in axes),) * 2 for axis in range(input.ndim)]
    if spline.mode == "nearest":
        padded = namespace(input).pad(input, margins, "edge")
    else:
        padded = namespace(input).pad(input, margins, constant_values=_cast(spline.cval, input))
    coefficients = empty(padded, padded.shape, dtype)
    prefilter(padded, coefficients, spline.order, spline.mode, list(axes))
    return coefficients


def prefilter(input: Array, out: Array, order: int, mode: str, axes: Sequence[int]) -> None:
    """Write the coefficients of a real input, with no margin."""
    if out.dtype.kind != "f":  # SciPy truncates to the output's type after each axis.
        for axis in axes:
            exact = empty(out, out.shape, np.dtype(np.float64))
            prefilter(input, exact, order, mode, [axis])
            out[...], input = exact, out
        return
    dtype, extension = precision(input.dtype, out.dtype), EXTENSIONS[mode]
    reflects = extension in ("reflect", "edge")
    input = as_type(_as_scipy_reflects(input, order, axes, dtype) if reflects else input, dtype)
    padding = "wrap" if extension == "wrap" else "reflection"

    def fill(target: Array) -> None:
        spline_filter(input, order, padding, not reflects, axes=axes, out=target)

    write(out, out.shape, dtype, fill)
