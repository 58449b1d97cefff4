"""The public functions. Each checks its arguments as SciPy does, and chooses how to resample."""

import math
import operator
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pyops._arrays.view import Array
from pyops._core.options import Floats
from pyops.ndimage import _points, _separable
from pyops.ndimage._arguments import (
    Spline,
    apart_from,
    as_array,
    check_order,
    check_ranks,
    check_type,
    make_output,
    per_axis,
    real,
    resample,
)
from pyops.ndimage._arrays import FLOAT32, beside, namespace
from pyops.ndimage._prefilter import prefilter as _prefilter
from pyops.ndimage._rotation import check_plane, placement
from pyops.ndimage._schedule import FARTHEST, Line, is_separable


def map_coordinates(
    input: Array,
    coordinates: Array,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
) -> Array:
    """Sample an array at given positions, as `scipy.ndimage.map_coordinates` does.

    Parameters
    ----------
    input : array_like
        Of 1 to 3 axes: bool, integer, float32, float64, or complex.
    coordinates : array_like, (input.ndim, ...)
        Positions in pixels, in the order of the input's axes.
    output : array or dtype, optional
        Receives the result, or gives its type. By default that is the input's.
    order : int
        Of the spline, from 0 to 5.
    mode : str
        How the input goes on past its edges: ``"constant"``, ``"grid-constant"``, ``"nearest"``,
        ``"reflect"``, ``"grid-mirror"``, ``"mirror"``, ``"grid-wrap"`` or ``"wrap"``.
    cval : scalar
        The value there under the two constant modes.
    prefilter : bool
        If false, `input` holds the spline's coefficients already, as `spline_filter` gives them.

    Returns
    -------
    array
        Of shape ``coordinates.shape[1:]``.

    Examples
    --------
    >>> pyops.ndimage.map_coordinates([[0, 10], [20, 30]], [[0.5, 2], [0.5, 0]], order=1, cval=-1)
    array([15, -1])
    """
    caller = "map_coordinates"
    order, input = check_order(caller, order), as_array(caller, "input", input)
    coordinates = as_array(caller, "coordinates", coordinates, namespace(input))
    if coordinates.dtype.kind == "c":
        raise TypeError(f"{caller}: complex type not supported for coordinates")
    check_ranks(caller, input.shape, coordinates.shape[1:])
    if len(coordinates) != input.ndim:
        raise RuntimeError(
            f"{caller}: invalid shape for coordinate array: {coordinates.shape} must begin with "
            f"the input's {input.ndim} axes"
        )
    check_type(caller, "coordinates", coordinates)
    out = make_output(caller, output, input, coordinates.shape[1:])
    run = partial(_points.at_coordinates, coordinates=apart_from(output, coordinates))
    return resample(caller, apart_from(output, input), out, (order, mode, cval, prefilter), run)


def affine_transform(
    input: Array,
    matrix: Array,
    offset: Floats = 0.0,
    output_shape: Sequence[int] | None = None,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
) -> Array:
    """Sample an array at ``matrix @ o + offset``, as `scipy.ndimage.affine_transform` does.

    Parameters
    ----------
    input : array_like
        The matrix may move up to 3 of its axes.
    matrix : array_like
        From an output position to an input position: (d, d), its diagonal (d,), or with the
        offset as a last column (d, d + 1) or (d + 1, d + 1).
    offset : float or sequence of float
    output_shape : tuple of int, optional
        By default, that of an `output` array, or else the input's.
    output, order, mode, cval, prefilter
        As in `map_coordinates`.

    Examples
    --------
    >>> pyops.ndimage.affine_transform([[1, 2], [3, 4]], [[0, 1], [1, 0]])
    array([[1, 3],
           [2, 4]])
    """
    caller = "affine_transform"
    order, input = check_order(caller, order), as_array(caller, "input", input)
    if output_shape is None:
        is_array = isinstance(output, namespace(input).ndarray)
        output_shape = output.shape if is_array else input.shape
    check_ranks(caller, input.shape, tuple(output_shape))
    out = make_output(caller, output, input, tuple(output_shape))
    linear, offsets = _split_matrix(caller, matrix, offset, input.ndim, out.ndim)
    if linear.ndim == 1:
        run = partial(_by_diagonal, steps=linear, offsets=offsets)
    else:
        rows = [[*row, at] for row, at in zip(linear.tolist(), offsets.tolist(), strict=True)]
        run = partial(_points.by_matrix, caller, rows=rows, axes=list(range(input.ndim)))
    return resample(caller, apart_from(output, input), out, (order, mode, cval, prefilter), run)


def _split_matrix(
    caller: str, matrix: Array, offset: Floats, rank: int, out_rank: int
) -> tuple[Array, Array]:
    """Return the linear part, or its diagonal, and the offsets."""
    matrix = np.asarray(as_array(caller, "matrix", matrix, np), np.float64)
    if matrix.ndim not in (1, 2) or len(matrix) == 0:
        raise RuntimeError(f"{caller}: no proper affine matrix provided, got shape {matrix.shape}")
    if matrix.shape in ((rank, rank + 1), (rank + 1, rank + 1)):
        if len(matrix) > rank and matrix[rank].tolist() != [0] * rank + [1]:
            raise ValueError(
                f"{caller}: the bottom row of a homogeneous matrix must be {[0] * rank + [1]}, "
                f"got {matrix[rank].tolist()}"
            )
        matrix, offset = matrix[:rank, :rank], matrix[:rank, rank].tolist()
    if len(matrix) != rank:
        raise RuntimeError(f"{caller}: affine matrix has wrong number of rows for {rank} axes")
    if matrix.shape[-1] != out_rank:
        raise RuntimeError(
            f"{caller}: affine matrix has wrong number of columns for {out_rank} axes"
        )
    offsets = np.asarray(per_axis(caller, "offset", offset, rank), np.float64)
    if offsets.ndim != 1:
        raise RuntimeError(f"{caller}: no proper offset provided, got shape {offsets.shape}")
    return matrix, offsets


def _by_diagonal(input: Array, out: Array, spline: Spline, steps: Array, offsets: Array) -> None:
    """Here SciPy divides the offset by the step, and its roundings decide edges and ties."""
    with np.errstate(divide="ignore", invalid="ignore"):
        lines = [*map(Line, (offsets / steps).tolist(), steps.tolist())]
    if is_separable(spline, lines, input.shape, out.shape):
        _separable.resample(input, out, spline, lines)
    elif input.ndim > 3 or all(line.is_exact for line in lines):
        rows, axes = np.column_stack([np.diag(steps), offsets]).tolist(), list(range(input.ndim))
        _points.by_matrix("affine_transform", input, out, spline, rows, axes)
    else:
        xp, lengths = namespace(input), zip(lines, out.shape, strict=True)
        with np.errstate(invalid="ignore"):
            along = [beside(input, line.position(np.arange(m))) for line, m in lengths]
        _points.at_coordinates(input, out, spline, xp.stack(xp.meshgrid(*along, indexing="ij")))


def shift(
    input: Array,
    shift: Floats,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
) -> Array:
    """Move an array by any distance, as `scipy.ndimage.shift` does.

    Parameters
    ----------
    input : array_like
        Of any rank.
    shift : float or sequence of float
        In pixels, for all axes or for each.
    output, order, mode, cval, prefilter
        As in `map_coordinates`.

    Examples
    --------
    >>> pyops.ndimage.shift([0.0, 4.0, 8.0], 0.25, order=1, mode="nearest")
    array([0., 3., 7.])
    """
    caller = "shift"
    order, input = check_order(caller, order), as_array(caller, "input", input)
    check_ranks(caller, input.shape)
    out = make_output(caller, output, input, input.shape)
    distances = per_axis(caller, "shift", shift, input.ndim)
    lines = [Line(-real(caller, "shift", distance)) for distance in distances]
    if not all(abs(line.lead) < FARTHEST for line in lines):
        raise NotImplementedError(f"{caller}: shift must be finite and below 2**50, got {shift}")
    run = partial(_separable.resample, lines=lines)
    return resample(caller, apart_from(output, input), out, (order, mode, cval, prefilter), run)


def zoom(
    input: Array,
    zoom: Floats,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
    *,
    grid_mode: bool = False,
) -> Array:
    """Resize an array, as `scipy.ndimage.zoom` does.

    Parameters
    ----------
    input : array_like
        Of any rank.
    zoom : float or sequence of float
        For all axes or for each. An axis of length n gets ``round(n * zoom)``.
    output, order, mode, cval, prefilter
        As in `map_coordinates`.
    grid_mode : bool
        Whether the edges of the outermost pixels line up, rather than their centres. As in SciPy,
        a complex input ignores it.

    Examples
    --------
    >>> pyops.ndimage.zoom(np.array([0, 100, 0], np.int16), 5 / 3)
    array([  0,  50, 100,  50,   0], dtype=int16)
    """
    caller = "zoom"
    order, input = check_order(caller, order), as_array(caller, "input", input)
    check_ranks(caller, input.shape)
    factors = per_axis(caller, "zoom", zoom, input.ndim)
    if not all(math.isfinite(real(caller, "zoom", factor)) for factor in factors):
        raise ValueError(f"{caller}: zoom must be finite, got {zoom}")
    shape = tuple([round(n * factor) for n, factor in zip(input.shape, factors, strict=True)])
    out = make_output(caller, output, input, shape)
    if prefilter and factors == [1] * input.ndim:
        out[...] = input
        return out
    grid_mode = grid_mode and input.dtype.kind != "c"  # as in SciPy
    if grid_mode and mode in ("constant", "wrap"):
        message = f"It is recommended to use mode = grid-{mode} instead of {mode} when grid_mode is"
        warnings.warn(f"{message} True.", stacklevel=2)
    lines = [
        Line(0.5, n / max(m, 1), -0.5)
        if grid_mode
        else Line(step=(n - 1) / (m - 1) if m > 1 else 1)
        for n, m in zip(input.shape, shape, strict=True)
    ]
    run = partial(_separable.resample, lines=lines)
    return resample(caller, apart_from(output, input), out, (order, mode, cval, prefilter), run)


def rotate(
    input: Array,
    angle: float,
    axes: Sequence[int] = (1, 0),
    reshape: bool = True,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
) -> Array:
    """Turn an array about its centre, as `scipy.ndimage.rotate` does.

    Parameters
    ----------
    input : array_like
        Of two axes or more.
    angle : float
        In degrees.
    axes : pair of int
        The plane that turns.
    reshape : bool
        Whether the result grows to hold all of the input.
    output, order, mode, cval, prefilter
        As in `map_coordinates`.

    Examples
    --------
    >>> pyops.ndimage.rotate([[1, 2, 3], [4, 5, 6]], 90)
    array([[3, 6],
           [2, 5],
           [1, 4]])
    """
    caller = "rotate"
    input = as_array(caller, "input", input)
    plane = check_plane(caller, list(axes), input.ndim)
    degrees, in_float32 = real(caller, "angle", angle), getattr(angle, "dtype", None) == FLOAT32
    shape, (a, b) = list(input.shape), plane
    (shape[a], shape[b]), rows = placement(degrees, in_float32, (shape[a], shape[b]), bool(reshape))
    out = make_output(caller, output, input, tuple(shape))
    run = partial(_points.by_matrix, caller, rows=rows, axes=plane)
    options = check_order(caller, order), mode, cval, prefilter
    return resample(caller, apart_from(output, input), out, options, run)


def spline_filter(
    input: Array, order: int = 3, output: Any = np.float64, mode: str = "mirror"
) -> Array:
    """Compute an array's spline coefficients, as `scipy.ndimage.spline_filter` does.

    Parameters
    ----------
    input : array_like
        Of any rank.
    order : int
        From 2 to 5.
    output, mode
        As in `map_coordinates`.

    Examples
    --------
    >>> pyops.ndimage.spline_filter([1, 0])
    array([ 2., -1.])
    """
    caller = "spline_filter"
    order, input = check_order(caller, order, 2), as_array(caller, "input", input)
    out = make_output(caller, output, input, input.shape)
    return _filter(caller, apart_from(output, input), out, order, mode, range(input.ndim))


def spline_filter1d(
    input: Array, order: int = 3, axis: int = -1, output: Any = np.float64, mode: str = "mirror"
) -> Array:
    """Compute spline coefficients along one axis, as `scipy.ndimage.spline_filter1d` does.

    Parameters
    ----------
    input : array_like
        Of any rank.
    order : int
        From 0 to 5. Orders 0 and 1 copy the input.
    axis : int
    output, mode
        As in `map_coordinates`.

    Examples
    --------
    >>> pyops.ndimage.spline_filter1d([[1, 0], [3, 3]])
    array([[ 2., -1.],
           [ 3.,  3.]])
    """
    caller = "spline_filter1d"
    order, input = check_order(caller, order), as_array(caller, "input", input)
    out = make_output(caller, output, input, input.shape)
    if order > 1 and not -input.ndim <= operator.index(axis) < input.ndim:
        raise np.exceptions.AxisError(axis, input.ndim, caller)
    return _filter(caller, apart_from(output, input), out, order, mode, [axis] if order > 1 else [])


def _filter(
    caller: str, input: Array, out: Array, order: int, mode: str, axes: Sequence[int]
) -> Array:
    if not axes or input.size == 0:
        out[...] = input
        return out
    return resample(
        caller,
        input,
        out,
        (order, mode, 0, True),
        lambda source, target, _: _prefilter(source, target, order, mode, list(axes)),
    )
