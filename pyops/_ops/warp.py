"""Warping images and volumes by a matrix."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pyops._arrays.view import Array, Shape
from pyops._core.batching import Batching, Fold, Shapes, by_layout
from pyops._core.call import Needs, gradients, single
from pyops._core.layout import with_size
from pyops._core.options import Floats, Ints, fill_options
from pyops._core.record import Operator, Options
from pyops._ops.sampler import SAMPLING, Sampler


class WarpGrads(NamedTuple):
    """The gradients of `warp`. One that was not asked for is None."""

    input: Array
    matrix: Array


def _shape(input: Shape, matrix: Shape, size: Any, layout: str | None, **_: Any) -> Shape:
    shape = tuple(input) if size is None else with_size(input, layout, size)
    batched = len(matrix) == 3 and (layout is None or layout.startswith("N"))
    return (matrix[0], *shape[1:]) if batched and shape[0] == 1 else shape


def _unbatched(shapes: Shapes, options: Options) -> tuple[Collection[str], Options]:
    """Only its rank tells whether a matrix has a batch axis."""
    names, options = by_layout(shapes, options)
    return {*names, "matrix"} if len(shapes["matrix"]) == 2 else {*names} - {"matrix"}, options


_BATCHING = Batching((Fold(shared=("input", "matrix")),), _unbatched, {"direction": "matrix"})

WARP = Sampler("warp", _shape, batching=_BATCHING)
WARP_TANGENT = WARP.along
AFFINE_TRANSFORM = Operator("affine_transform", _shape, batching=_BATCHING, **SAMPLING)
"""The same in pixels, with the modes of `scipy.ndimage` for `padding_mode`."""


def warp(
    input: Array,
    matrix: Array,
    size: Ints | None = None,
    mode: str = "bilinear",
    padding_mode: str = "constant",
    align_corners: bool = False,
    *,
    coords: str = "pixel",
    fill_value: Floats = 0,
    ties: str = "up",
    layout: str | None = None,
    order: int = 3,
    prefilter: bool = True,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Apply an affine or projective transform to images or volumes.

    The result is `grid_sample` at the positions that the matrix gives, with no grid in between.

    Parameters
    ----------
    input : array_like, (N, C, H, W) or (N, C, D, H, W), or as `layout` says
        Floating. 8- and 16-bit integers are interpolated with rounding, and ``"nearest"`` takes
        any integer or bool.
    matrix : array_like, (d, d + 1) or (d + 1, d + 1) for d spatial axes, or a batch of those
        Floating, int32 or int64. It takes a position in the **output** to one in the **input**,
        with x first. A square one is projective. Either batch may be 1, and is then shared.
    size : int or sequence of int, optional
        The result's, in the order of the shape: (height, width). The default is the input's.
    mode : {"bilinear", "nearest", "bicubic", "spline"}
        For both ranks. ``"linear"``, ``"trilinear"`` and ``"cubic"`` are other spellings.
    padding_mode : {"constant", "zeros", "border", "reflection", "wrap"}
        What lies outside the image.
    align_corners : bool
        Whether -1 and 1, and the mirrors of ``"reflection"``, lie at the centres of the outermost
        pixels rather than at their edges.
    coords : {"pixel", "normalized"}
        The matrix counts pixels from the first one's centre, as OpenCV's do, or sees both images
        as running from -1 to 1, as those of PyTorch's ``affine_grid`` do.
    fill_value : number, or one for each channel
        The value outside under ``"constant"``, and an integer image's result at a NaN position.
    ties : {"up", "even"}
        Where ``"nearest"`` rounds a position that lies halfway between two pixels.
    layout : str, optional
        The axes of `input` and of the result, such as ``"HWC"``, ``"HW"`` or ``"NDHWC"``: ``HW`` or
        ``DHW``, with or without an ``N`` in front and a ``C`` before or after.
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
    array
        With the dtype and the axes of `input`, and channels-last if that is.

    Examples
    --------
    >>> image = np.array([[1, 2, 3], [4, 5, 6]], np.uint8)
    >>> pyops.warp(image, [[1, 0, -1], [0, 1, 0]], fill_value=9, layout="HW")  # to the right
    array([[9, 1, 2],
           [9, 4, 5]], dtype=uint8)
    >>> pyops.warp(image, [[0, 1, 0], [-1, 0, 1]], (3, 2), layout="HW")  # a quarter turn
    array([[4, 1],
           [5, 2],
           [6, 3]], dtype=uint8)
    """
    options = {
        "size": size,
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": align_corners,
        "coords": coords,
        "ties": ties,
        "layout": layout,
        "order": order,
        "prefilter": prefilter,
        **fill_options(fill_value),
    }
    return single(WARP.forward, (input, matrix), options, out, backend)


def warp_backward(
    grad_output: Array,
    input: Array,
    matrix: Array,
    mode: str = "bilinear",
    padding_mode: str = "constant",
    align_corners: bool = False,
    *,
    coords: str = "pixel",
    fill_value: Floats = 0,
    ties: str = "up",
    layout: str | None = None,
    order: int = 3,
    prefilter: bool = True,
    needs: Needs = None,
    deterministic: bool = False,
    out: Mapping[str, Array] | None = None,
    backend: str | None = None,
) -> WarpGrads:
    """Compute the gradients of `warp`.

    Parameters
    ----------
    grad_output : array_like
        The gradient of the result, whose size it tells.
    input, matrix, mode, padding_mode, align_corners, coords, fill_value, ties, layout
        As in `warp`. The image and the matrix must be floating.
    order, prefilter, backend
        Likewise.
    needs : str or collection of str, optional
        The wanted ones of ``"input"`` and ``"matrix"``. The default is both.
    deterministic : bool
        Give the image's gradient the same bits on every run on ``cuda`` too.
    out : mapping, optional
        Arrays that receive gradients, by name.

    Returns
    -------
    WarpGrads
        Each with its argument's shape and dtype. That of a shared batch is summed.

    Examples
    --------
    >>> row = np.array([[1.0, 2.0, 4.0, 8.0]])
    >>> grads = pyops.warp_backward([[1, 1]], row, [[1, 0, 0.25], [0, 1, 0]], layout="HW")
    >>> grads.input
    array([[0.75, 1.  , 0.25, 0.  ]])
    >>> grads.matrix[0]
    array([2., 0., 3.])
    """
    options = {
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": align_corners,
        "coords": coords,
        "ties": ties,
        "layout": layout,
        "deterministic": deterministic,
        "order": order,
        "prefilter": prefilter,
        **fill_options(fill_value),
    }
    grads = gradients(WARP, (grad_output, input, matrix), options, needs, out, backend)
    return WarpGrads(*grads)
