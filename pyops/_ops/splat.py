"""Adding pixels to an image at arbitrary points: the adjoint of `grid_sample`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pyops._arrays.view import Array, Shape
from pyops._core.batching import Batching, Fold
from pyops._core.call import Needs, gradients, single
from pyops._core.options import Ints
from pyops._core.record import Apply, Arrays, Derivative, Made, Operator
from pyops._ops.grid_sample import GRID_SAMPLE
from pyops._ops.sampler import UNFILLED

# What is splatted is grid_sample's upstream gradient, and the other way round.
_AS_SAMPLED = {"input": "grad_output", "grad_output": "input", "grid": "grid"}


class SplatGrads(NamedTuple):
    """The gradients of `splat`. One that was not asked for is None."""

    input: Array
    grid: Array


def _shape(input: Shape, size: Any, **_: Any) -> Shape:
    return tuple(input) if size is None else (*input[:2], *size)


def _second_derivative(apply: Apply, made: Made, upstream: Arrays) -> Arrays:
    def swapped(arrays: Arrays) -> Arrays:
        return {_AS_SAMPLED[name]: array for name, array in arrays.items()}

    needs, options = [_AS_SAMPLED[name] for name in made.needs], {**made.options, **UNFILLED}
    at, moves = swapped(made.saved), swapped(upstream)
    return swapped(GRID_SAMPLE.hessian_product(apply, at, moves, options, needs))


SPLAT = Operator(
    "splat",
    _shape,
    linear=("input",),
    second=Derivative(("grad_output", "input", "grid"), _second_derivative),
    batching=Batching((Fold(shared=("grid",)), Fold({"input": 1, "output": 1}))),
    floating=True,
)


def splat(
    input: Array,
    grid: Array,
    size: Ints | None = None,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    coords: str = "normalized",
    deterministic: bool = False,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Add each pixel of images or volumes to a new one, at its point of a grid.

    This is the adjoint of `grid_sample`, also known as forward warping: a pixel is spread over
    the taps that a sample at its point would read, with their weights.

    Parameters
    ----------
    input : array_like, (N, C, H, W) or (N, C, D, H, W)
        Floating.
    grid : array_like, (N, H, W, 2) or (N, D, H, W, 3)
        Floating, with x, y and z along the last axis. A batch of 1 is shared.
    size : int or sequence of int, optional
        The result's, in the order of the shape: (height, width). The default is the input's.
    mode : {"bilinear", "nearest", "bicubic"}
        For both ranks. ``"linear"``, ``"trilinear"`` and ``"cubic"`` are other spellings.
    padding_mode : {"zeros", "border", "reflection", "wrap"}
        What falls outside is dropped, moved to the edge, mirrored, or wrapped around.
    align_corners, coords
        As in `grid_sample`, with the result as the image.
    deterministic : bool
        Give the same bits on every run on ``cuda`` too.
    out : array, optional
        Receives the result. What it held is not added to.
    backend : str, optional
        Overrides `get_backend`.

    Returns
    -------
    array, (N, C, *size)
        With the dtype of `input`, and channels-last if that is.

    Examples
    --------
    >>> pyops.splat([[[[1.0]]]], [[[[1.25, 0]]]], (1, 4), coords="pixel")
    array([[[[0.  , 0.75, 0.25, 0.  ]]]])
    """
    options = {
        "size": size,
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": align_corners,
        "coords": coords,
        "deterministic": deterministic,
    }
    return single(SPLAT.forward, (input, grid), options, out, backend)


def splat_backward(
    grad_output: Array,
    input: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    coords: str = "normalized",
    needs: Needs = None,
    deterministic: bool = False,
    out: Mapping[str, Array] | None = None,
    backend: str | None = None,
) -> SplatGrads:
    """Compute the gradients of `splat`.

    Parameters
    ----------
    grad_output : array_like
        The gradient of the result, whose size it tells.
    input, grid, mode, padding_mode, align_corners, coords, backend
        As in `splat`.
    needs : str or collection of str, optional
        The wanted ones of ``"input"`` and ``"grid"``. The default is both.
    deterministic : bool
        Changes nothing: both gradients have the same bits on every run.
    out : mapping, optional
        Arrays that receive gradients, by name.

    Returns
    -------
    SplatGrads
        Each with its argument's shape and dtype. That of a shared grid is summed.

    Examples
    --------
    >>> upstream = np.array([[[[1.0, 2.0, 4.0, 8.0]]]])
    >>> grads = pyops.splat_backward(upstream, [[[[3.0]]]], [[[[1.25, 0]]]], coords="pixel")
    >>> grads.input, grads.grid[..., 0]
    (array([[[[2.5]]]]), array([[[6.]]]))
    """
    options = {
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": align_corners,
        "coords": coords,
        "deterministic": deterministic,
    }
    grads = gradients(SPLAT, (grad_output, input, grid), options, needs, out, backend)
    return SplatGrads(*grads)
