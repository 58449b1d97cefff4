"""Sampling images and volumes at arbitrary points."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pyops._arrays.view import Array, Shape
from pyops._core.batching import Batching, Fold
from pyops._core.call import Needs, gradients, single
from pyops._core.options import Floats, fill_options
from pyops._core.record import Operator
from pyops._ops.sampler import SAMPLING, Sampler


class GridSampleGrads(NamedTuple):
    """The gradients of `grid_sample`. One that was not asked for is None."""

    input: Array
    grid: Array


def _shape(input: Shape, grid: Shape, **_: Any) -> Shape:
    return (grid[0] if input[0] == 1 else input[0], input[1], *grid[1:-1])


_BATCHING = Batching(
    (
        Fold(shared=("input", "grid")),
        Fold({"grid": 1, "output": 2}, fits=lambda options: options["coords"] != "displacement"),
        Fold({"input": 1, "output": 1}, fits=lambda options: options["fill_values"] is None),
    ),
    alike={"direction": "grid"},
)

GRID_SAMPLE = Sampler("grid_sample", _shape, adjoint="splat", batching=_BATCHING)
GRID_SAMPLE_TANGENT = GRID_SAMPLE.along
MAP_COORDINATES = Operator("map_coordinates", _shape, batching=_BATCHING, **SAMPLING)
"""The same in pixels, with the modes of `scipy.ndimage` for `padding_mode`."""


def grid_sample(
    input: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    coords: str = "normalized",
    fill_value: Floats = 0,
    ties: str = "even",
    order: int = 3,
    prefilter: bool = True,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Sample images or volumes at the points of a grid.

    Parameters
    ----------
    input : array_like, (N, C, H, W) or (N, C, D, H, W)
        Floating. 8- and 16-bit integers are interpolated with rounding, and ``"nearest"`` takes
        any integer or bool.
    grid : array_like, (N, Ho, Wo, 2) or (N, Do, Ho, Wo, 3)
        Floating, with x, y and z along the last axis. Either batch may be 1, and is then shared.
    mode : {"bilinear", "nearest", "bicubic", "spline"}
        For both ranks. ``"linear"``, ``"trilinear"`` and ``"cubic"`` are other spellings.
    padding_mode : {"zeros", "border", "reflection", "constant", "wrap"}
        What lies outside the image.
    align_corners : bool
        Whether -1 and 1, and the mirrors of ``"reflection"``, lie at the centres of the outermost
        pixels rather than at their edges.
    coords : {"normalized", "pixel", "displacement"}
        The grid runs from -1 to 1, counts pixels from the first one's centre, or holds pixels to
        add to each output's own position.
    fill_value : number, or one for each channel
        The value outside under ``"constant"``, and an integer image's result at a NaN coordinate.
    ties : {"even", "up"}
        Where ``"nearest"`` rounds a position that lies halfway between two pixels.
    order : int
        Of the B-spline, from 2 to 5.
    prefilter : bool
        Whether the spline passes through the pixels. Otherwise they are its coefficients.
    out : array, optional
        Receives the result.
    backend : str, optional
        Overrides `get_backend`.

    Returns
    -------
    array, (N, C, Ho, Wo) or (N, C, Do, Ho, Wo)
        With the dtype of `input`, and channels-last if that is.

    Examples
    --------
    >>> image = np.array([[[[1.0, 2.0, 4.0, 8.0]]]])
    >>> flow = np.full((1, 1, 4, 2), [0.5, 0.0])
    >>> pyops.grid_sample(image, flow, padding_mode="wrap", coords="displacement")
    array([[[[1.5, 3. , 6. , 4.5]]]])
    """
    options = {
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": align_corners,
        "coords": coords,
        "ties": ties,
        "order": order,
        "prefilter": prefilter,
        **fill_options(fill_value),
    }
    return single(GRID_SAMPLE.forward, (input, grid), options, out, backend)


def grid_sample_backward(
    grad_output: Array,
    input: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    coords: str = "normalized",
    fill_value: Floats = 0,
    ties: str = "even",
    order: int = 3,
    prefilter: bool = True,
    needs: Needs = None,
    deterministic: bool = False,
    out: Mapping[str, Array] | None = None,
    backend: str | None = None,
) -> GridSampleGrads:
    """Compute the gradients of `grid_sample`.

    Parameters
    ----------
    grad_output : array_like
        The gradient of the result.
    input, grid, mode, padding_mode, align_corners, coords, fill_value, ties, order, prefilter
        As in `grid_sample`. The image must be floating.
    needs : str or collection of str, optional
        The wanted ones of ``"input"`` and ``"grid"``. The default is both.
    deterministic : bool
        Give the same bits on every run on ``cuda`` too.
    out : mapping, optional
        Arrays that receive gradients, by name.
    backend : str, optional
        Overrides `get_backend`.

    Returns
    -------
    GridSampleGrads
        Each with its argument's shape and dtype. That of a shared batch is summed.

    Examples
    --------
    >>> image = np.array([[[[1.0, 2.0, 4.0, 8.0]]]])
    >>> grads = pyops.grid_sample_backward([[[[1]]]], image, [[[[1.25, 0]]]], coords="pixel")
    >>> grads.input
    array([[[[0.  , 0.75, 0.25, 0.  ]]]])
    >>> grads.grid[..., 0]
    array([[[2.]]])
    """
    options = {
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": align_corners,
        "coords": coords,
        "ties": ties,
        "deterministic": deterministic,
        "order": order,
        "prefilter": prefilter,
        **fill_options(fill_value),
    }
    grads = gradients(GRID_SAMPLE, (grad_output, input, grid), options, needs, out, backend)
    return GridSampleGrads(*grads)
