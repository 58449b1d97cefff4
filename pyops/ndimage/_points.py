"""Resampling at points that are given, or that a matrix gives."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pyops._arrays.view import Array, Shape
from pyops._core.call import single
from pyops._core.options import fill_options
from pyops._core.record import Options, Pass
from pyops._ops.grid_sample import MAP_COORDINATES
from pyops._ops.warp import AFFINE_TRANSFORM
from pyops.ndimage._arguments import EXTENSIONS, Spline
from pyops.ndimage._arrays import FLOAT64, as_type, beside, namespace, precision, stored, write
from pyops.ndimage._prefilter import (
    MARGIN,
    as_scipy_reads,
    padded_coefficients,
    pads_unlike_kernels,
)

_REACH = 3  # of the taps of any order
_Rows = Sequence[Sequence[float]]


class _Image(NamedTuple):
    """An image (1, C, ...) as the kernels sample it."""

    values: Array
    options: dict[str, Any]
    origin: list[int]
    """For each spatial axis, where the input's pixel 0 lies."""


def _image(input: Array, out: Array, spline: Spline, axes: list[int], dims: int) -> _Image:
    """Make channels of all but `axes`, and add leading axes until there are `dims` spatial ones.

    An added axis repeats the image as far as the taps reach, so that its boundary never shows.
    """
    xp, real, extension = namespace(input), len(axes), EXTENSIONS[spline.mode]
    dtype, filters, margin, reach = precision(input.dtype, out.dtype), spline.filters, 0, 0
    if spline.order == 0 and input.dtype.char == out.dtype.char and input.dtype.kind != "b":
        dtype = input.dtype.newbyteorder("=")
    # The kernels would give the added axes a margin too.
    wasteful = real < dims and filters and extension in ("edge", "fill")
    if wasteful or pads_unlike_kernels(input, spline):
        input, filters, margin = padded_coefficients(input, spline, axes, dtype), False, MARGIN
    values = as_type(input, dtype)
    if real < input.ndim:
        values = values.transpose([axis for axis in range(input.ndim) if axis not in axes] + axes)
    size = values.shape[-real:]
    values = values.reshape((1, -1, *[1] * (dims - real), *size))
    if real < dims and extension == "fill" and spline.order > 1:
        reach = _REACH
        values = xp.broadcast_to(
            values, (*values.shape[:2], *[2 * reach + 1] * (dims - real), *size)
        )
    options = {
        "mode": ("nearest", "linear", "spline")[min(spline.order, 2)],
        "order": spline.order if spline.order > 1 else 3,
        "prefilter": filters or spline.order < 2,
        "padding_mode": spline.mode,
        **fill_options(
            spline.cval if values.dtype.kind == "f" else stored(spline.cval, values.dtype)
        ),
    }
    return _Image(values, options, [reach] * (dims - real) + [margin] * real)


def _with_axes(shape: Shape, dims: int) -> Shape:
    """Merge or add leading axes."""
    if len(shape) > dims:
        return (math.prod(shape[: 1 - dims]), *shape[1 - dims :])
    return (1,) * (dims - len(shape)) + shape


def _refuse_axes(caller: str, count: int) -> None:
    if count > 3:
        raise NotImplementedError(f"{caller}: at most 3 axes can be resampled, got {count}")


def at_coordinates(input: Array, out: Array, spline: Spline, coordinates: Array) -> None:
    _refuse_axes("map_coordinates", input.ndim)
    xp, axes, dims = namespace(input), list(range(input.ndim)), max(input.ndim, 2)
    image = _image(as_scipy_reads(input, out, spline, axes), out, spline, axes, dims)
    size = _with_axes(out.shape, dims)
    if coordinates.dtype.kind != "f" or any(image.origin):
        coordinates = as_type(coordinates, FLOAT64)
    planes = coordinates.reshape(input.ndim, *size)
    if input.ndim == 1:
        planes = xp.concatenate([xp.zeros_like(planes), planes])
    if any(image.origin):
        planes = xp.stack([plane + at for plane, at in zip(planes, image.origin, strict=True)])
    arrays = image.values, planes[::-1].transpose(*range(1, dims + 1), 0)[None]
    _sample(out, (1, 1, *size), arrays, MAP_COORDINATES.forward, image.options)


def by_matrix(
    caller: str, input: Array, out: Array, spline: Spline, rows: _Rows, axes: list[int]
) -> None:
    """Resample the input along `axes`. Its other axes are those of the output too.

    `rows` are those of a matrix that takes an output position and a 1 to a position along `axes`.
    """
    input = as_scipy_reads(input, out, spline, axes)
    others = [axis for axis in range(input.ndim) if axis not in axes]
    out_axes = [axis for axis in range(out.ndim) if axis not in others]
    if len(axes) == len(out_axes) > 2 and spline.interpolates:
        # Axes that the matrix leaves alone join the others.
        moved = [a for a in axes if input.shape[a] != out.shape[a] or _moves(rows, a)] or axes[-1:]
        rows = [[rows[a][b] for b in (*moved, -1)] for a in moved]
        others, axes, out_axes = [a for a in axes if a not in moved], moved, moved
    dims = max(len(axes), len(out_axes), 2)
    _refuse_axes(caller, dims)

    image = _image(input, out, spline, axes, dims)
    rows = [*[[0.0] * (len(out_axes) + 1)] * (dims - len(axes)), *rows]
    x_first = [
        [*row[-2::-1], *[0.0] * (dims - len(out_axes)), row[-1] + origin]
        for row, origin in zip(rows[::-1], image.origin[::-1], strict=True)
    ]
    size = _with_axes(tuple([out.shape[axis] for axis in out_axes]), dims)
    arrays = image.values, beside(input, np.array(x_first))
    options = {**image.options, "size": size, "layout": None}
    shape = (*image.values.shape[:2], *size)
    _sample(
        out.transpose(others + out_axes) if others else out,
        shape,
        arrays,
        AFFINE_TRANSFORM.forward,
        options,
    )


def _moves(rows: _Rows, axis: int) -> bool:
    unit = [float(other == axis) for other in range(len(rows))]
    return rows[axis] != [*unit, 0] or [row[axis] for row in rows] != unit


def _sample(
    out: Array, shape: Shape, arrays: tuple[Array, Array], step: Pass, options: Options
) -> None:
    write(out, shape, arrays[0].dtype, lambda target: single(step, arrays, options, target, None))
