"""Resizing signals, images and volumes, with antialiasing."""

import math
from collections.abc import Sequence
from typing import Any

from pyops._arrays.view import Array, Shape
from pyops._core.batching import Batching
from pyops._core.call import single
from pyops._core.layout import spatial_size, with_size
from pyops._core.options import Floats, Ints
from pyops._core.record import Apply, Arrays, Derivative, Made, Operator


def _shape(input: Shape, size: Any, scale_factor: Any, layout: str | None, **_: Any) -> Shape:
    if size is None:
        axes = zip(spatial_size(input, layout), scale_factor, strict=True)
        size = [math.trunc(n * s) for n, s in axes]
    return with_size(input, layout, size)


def _second_derivative(apply: Apply, made: Made, upstream: Arrays) -> Arrays:
    """The operator is linear, so its backward's backward is itself."""
    size = spatial_size(made.shapes["grad_output"], made.options["layout"])
    options = {**made.options, "size": size if made.options["scale_factor"] is None else None}
    resized = apply(RESIZE.forward, {"input": upstream["input"]}, options, ["output"])
    return {"grad_output": resized["output"]}


RESIZE = Operator(
    "resize",
    _shape,
    linear=("input",),
    second=Derivative((), _second_derivative),
    batching=Batching(),
    floating=True,
    labels=lambda options: options["mode"] in ("nearest", "nearest-exact"),
)
ZOOM = Operator("zoom", lambda input, size, layout, **_: with_size(input, layout, size))
"""The resize behind `pyops.ndimage`. It has no gradient."""


def resize(
    input: Array,
    size: Ints | None = None,
    scale_factor: Floats | None = None,
    mode: str = "bilinear",
    align_corners: bool = False,
    *,
    antialias: bool = True,
    layout: str | None = None,
    order: int = 3,
    prefilter: bool = True,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Resize signals, images or volumes, as PyTorch's ``interpolate`` and Pillow do.

    Exactly one of `size` and `scale_factor` sets the size. Each is one number, or one for each
    spatial axis in the order of the shape: (height, width) for an image.

    Parameters
    ----------
    input : array_like, (N, C, W), (N, C, H, W) or (N, C, D, H, W), or as `layout` says
        Floating. 8- and 16-bit integers are interpolated with rounding, and the nearest modes take
        any dtype.
    size : int or sequence of int, optional
    scale_factor : float or sequence of float, optional
        Gives ``floor(n * scale_factor)``, and a step of ``1 / scale_factor``.
    mode : {"bilinear", "bicubic", "lanczos", "spline", "area", "nearest", "nearest-exact"}
        For every rank. ``"linear"``, ``"trilinear"`` and ``"cubic"`` are other spellings.
        ``"nearest"`` is OpenCV's, which shifts the image, and ``"nearest-exact"`` is Pillow's.
        ``"spline"`` is SciPy's B-spline, with the image reflected at its edges.
    align_corners : bool
        Whether the centres of the outermost pixels line up, rather than their edges. For the
        linear, cubic and spline modes. As in PyTorch, the first two line them up exactly only with
        ``antialias=False``.
    antialias : bool
        Whether the linear, cubic and Lanczos kernels widen when they shrink an axis, so that every
        input counts. PyTorch's ``interpolate`` has the opposite default.
    layout : str, optional
        The axes of `input` and of the result, such as ``"HWC"``, ``"HW"`` or ``"NDHWC"``: ``W``,
        ``HW`` or ``DHW``, with or without an ``N`` in front and a ``C`` before or after.
    order : {3, 2, 4, 5}
        The degree of the spline.
    prefilter : bool
        If false, `input` holds the spline's coefficients already, as `spline_filter` gives them.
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
    >>> photo = np.zeros((480, 640, 3), np.uint8)
    >>> pyops.resize(photo, (120, 160), mode="bicubic", layout="HWC").shape
    (120, 160, 3)
    >>> stripes = [0, 0, 9, 0, 0, 9, 0, 0, 9]
    >>> pyops.resize(stripes, 3, layout="W")
    array([2.25 , 3.   , 3.375])
    >>> pyops.resize(stripes, 3, antialias=False, layout="W")
    array([0., 0., 0.])
    """
    options = {
        "size": size,
        "scale_factor": scale_factor,
        "mode": mode,
        "align_corners": align_corners,
        "antialias": antialias,
        "layout": layout,
        "order": order,
        "prefilter": prefilter,
    }
    return single(RESIZE.forward, (input,), options, out, backend)


def resize_backward(
    grad_output: Array,
    input_shape: Sequence[int],
    *,
    scale_factor: Floats | None = None,
    mode: str = "bilinear",
    align_corners: bool = False,
    antialias: bool = True,
    layout: str | None = None,
    order: int = 3,
    prefilter: bool = True,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Compute the gradient of `resize`. It has the same bits on every run, on every backend.

    Parameters
    ----------
    grad_output : array_like
        The gradient of the result. Floating.
    input_shape : sequence of int
        The whole shape of the input.
    scale_factor, mode, align_corners, antialias, layout, order, prefilter, out, backend
        As in `resize`. Leave `scale_factor` out if that call was given a size.

    Returns
    -------
    array
        With the dtype of `grad_output`, and channels-last if that is.

    Examples
    --------
    >>> pyops.resize_backward([6, 3], (6,), mode="area", layout="W")
    array([2., 2., 2., 1., 1., 1.])
    """
    options = {
        "input_shape": input_shape,
        "scale_factor": scale_factor,
        "mode": mode,
        "align_corners": align_corners,
        "antialias": antialias,
        "layout": layout,
        "order": order,
        "prefilter": prefilter,
    }
    return single(RESIZE.backward, (grad_output,), options, out, backend)
