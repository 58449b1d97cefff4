"""Sampling images and volumes at arbitrary points."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pyops._arrays.view import Array
from pyops._call import Needs, call, gradients, single
from pyops._library import lib
from pyops._options import choice, fill, flag
from pyops._plan import Operator


class GridSampleGrads(NamedTuple):
    """The gradients of `grid_sample`. One that was not asked for is None."""

    input: Array
    grid: Array


_MODES = {
    "bilinear": lib.PYOPS_MODE_LINEAR,
    "linear": lib.PYOPS_MODE_LINEAR,
    "trilinear": lib.PYOPS_MODE_LINEAR,
    "nearest": lib.PYOPS_MODE_NEAREST,
    "bicubic": lib.PYOPS_MODE_CUBIC,
    "cubic": lib.PYOPS_MODE_CUBIC,
}
_PADDINGS = {
    "zeros": lib.PYOPS_PADDING_ZEROS,
    "border": lib.PYOPS_PADDING_BORDER,
    "reflection": lib.PYOPS_PADDING_REFLECTION,
    "constant": lib.PYOPS_PADDING_CONSTANT,
    "wrap": lib.PYOPS_PADDING_WRAP,
}
_COORDS = {
    "normalized": lib.PYOPS_COORDS_NORMALIZED,
    "pixel": lib.PYOPS_COORDS_PIXEL,
    "displacement": lib.PYOPS_COORDS_DISPLACEMENT,
}

_FORWARD = Operator("grid_sample", "grid_sample", ("input", "grid"), floating=("input", "grid"))
# Under `nearest`, a list of integers is an image of labels.
_NEAREST = Operator("grid_sample", "grid_sample", ("input", "grid"), floating=("grid",))
_BACKWARD = Operator(
    "grid_sample_backward",
    "grid_sample_backward",
    ("grad_output", "input", "grid"),
    lambda query: [query.views[1].like(), query.views[2].contiguous()],
    floating=("grad_output", "input", "grid"),
)


def _options(
    caller: str,
    mode: str,
    padding_mode: str,
    align_corners: bool,
    coords: str,
    fill_value: float,
    deterministic: bool = False,
) -> tuple[Any, ...]:
    return (
        choice(caller, "mode", mode, _MODES),
        choice(caller, "padding_mode", padding_mode, _PADDINGS),
        flag(caller, "align_corners", align_corners),
        choice(caller, "coords", coords, _COORDS),
        flag(caller, "deterministic", deterministic),
        *fill(caller, fill_value),
    )


def grid_sample(
    input: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    coords: str = "normalized",
    fill_value: float = 0,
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
    mode : {"bilinear", "nearest", "bicubic"}
        For both ranks. ``"linear"``, ``"trilinear"`` and ``"cubic"`` are other spellings.
    padding_mode : {"zeros", "border", "reflection", "constant", "wrap"}
        What lies outside the image.
    align_corners : bool
        Whether -1 and 1, and the mirrors of ``"reflection"``, lie at the centres of the outermost
        pixels rather than at their edges.
    coords : {"normalized", "pixel", "displacement"}
        The grid runs from -1 to 1, counts pixels from the first one's centre, or holds pixels to
        add to each output's own position.
    fill_value : number
        The value outside under ``"constant"``, and an integer image's result at a NaN coordinate.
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
    options = _options("grid_sample", mode, padding_mode, align_corners, coords, fill_value)
    operator = _NEAREST if mode == "nearest" else _FORWARD
    return call(operator, (input, grid), options, single(out), backend)[0]


def grid_sample_backward(
    grad_output: Array,
    input: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    coords: str = "normalized",
    fill_value: float = 0,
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
    input, grid, mode, padding_mode, align_corners, coords, fill_value, backend
        As in `grid_sample`. The image must be floating.
    needs : str or collection of str, optional
        The wanted ones of ``"input"`` and ``"grid"``. The default is both.
    deterministic : bool
        Give the same bits on every run on ``cuda`` too.
    out : mapping, optional
        Arrays that receive gradients, by name.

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
    name = _BACKWARD.name
    options = _options(name, mode, padding_mode, align_corners, coords, fill_value, deterministic)
    outs = gradients(name, {"input": input, "grid": grid}, needs, out)
    return GridSampleGrads(*call(_BACKWARD, (grad_output, input, grid), options, outs, backend))
