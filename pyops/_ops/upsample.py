"""Bilinear and trilinear resizing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyops._arrays.view import Array, Shape
from pyops._core.batching import Batching
from pyops._core.call import single
from pyops._core.options import Floats, Ints
from pyops._core.record import Apply, Arrays, Derivative, Made, Operator


def _shape(input: Shape, size: Any, scale_factor: Any, scales: Any, **_: Any) -> Shape:
    if scale_factor is not None:
        size = [math.trunc(n * s) for n, s in zip(input[2:], scale_factor, strict=True)]
    elif size is None:  # No framework has symbols for float32 arithmetic, so this fixes the sizes.
        axes = zip(input[2:], scales, strict=True)
        size = [int(np.float32(int(n)) * np.float32(s)) for n, s in axes]
    return (*input[:2], *size)


def _second_derivative(apply: Apply, made: Made, upstream: Arrays) -> Arrays:
    """The operator is linear, so its backward's backward is itself."""
    scaled = made.options["scale_factor"] is not None or made.options["scales"] is not None
    options = {**made.options, "size": None if scaled else made.shapes["grad_output"][2:]}
    resized = apply(UPSAMPLE.forward, {"input": upstream["input"]}, options, ["output"])
    return {"grad_output": resized["output"]}


UPSAMPLE = Operator(
    "upsample",
    _shape,
    linear=("input",),
    second=Derivative((), _second_derivative),
    batching=Batching(),
    functions={2: "upsample_bilinear", 3: "upsample_trilinear"},
    floating=True,
)


def upsample_bilinear(
    input: Array,
    size: Ints | None = None,
    scale_factor: Floats | None = None,
    align_corners: bool = True,
    *,
    scales: Floats | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Resize images, up or down, with no antialiasing.

    Exactly one of `size`, `scale_factor` and `scales` sets the size. Each is one number, or one
    for each spatial axis. An axis whose size does not change is copied.

    Parameters
    ----------
    input : array_like, (N, C, H, W)
    size : int or sequence of int, optional
    scale_factor : float or sequence of float, optional
        Gives ``floor(n * scale_factor)`` in float64, as in PyTorch.
    align_corners : bool
        Whether the centres of the outermost pixels line up, rather than their edges. PyTorch's
        ``interpolate`` has the opposite default.
    scales : float or sequence of float, optional
        Gives ``trunc(n * scales)`` in float32, as in Caffe2 and ONNX Runtime.
    out : array, optional
        Receives the result.
    backend : str, optional
        Overrides `get_backend`.

    Returns
    -------
    array, (N, C, Ho, Wo)
        With the dtype of `input`, and channels-last if that is.

    Examples
    --------
    >>> pyops.upsample_bilinear([[[[0, 3]]]], (1, 4))
    array([[[[0., 1., 2., 3.]]]])
    >>> pyops.upsample_bilinear([[[[0, 3]]]], (1, 4), align_corners=False)
    array([[[[0.  , 0.75, 2.25, 3.  ]]]])
    """
    options = {
        "dims": 2,
        "size": size,
        "scale_factor": scale_factor,
        "scales": scales,
        "align_corners": align_corners,
    }
    return single(UPSAMPLE.forward, (input,), options, out, backend)


def upsample_bilinear_backward(
    grad_output: Array,
    input_shape: Sequence[int],
    *,
    scale_factor: Floats | None = None,
    align_corners: bool = True,
    scales: Floats | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Compute the gradient of `upsample_bilinear`.

    Parameters
    ----------
    grad_output : array_like
        The gradient of the result.
    input_shape : sequence of int
        (N, C, H, W).
    scale_factor, align_corners, scales, out, backend
        As in `upsample_bilinear`. Leave both scales out if that call was given a size.

    Returns
    -------
    array
        With the dtype of `grad_output`, and channels-last if that is.

    Examples
    --------
    >>> pyops.upsample_bilinear_backward(np.ones((1, 1, 1, 10)), (1, 1, 1, 2))
    array([[[[5., 5.]]]])
    """
    options = {
        "dims": 2,
        "input_shape": input_shape,
        "scale_factor": scale_factor,
        "scales": scales,
        "align_corners": align_corners,
    }
    return single(UPSAMPLE.backward, (grad_output,), options, out, backend)


def upsample_trilinear(
    input: Array,
    size: Ints | None = None,
    scale_factor: Floats | None = None,
    align_corners: bool = True,
    *,
    scales: Floats | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Resize (N, C, D, H, W) volumes as `upsample_bilinear` does images.

    Examples
    --------
    >>> pyops.upsample_trilinear(np.ones((1, 1, 2, 3, 4)), scale_factor=2).shape
    (1, 1, 4, 6, 8)
    """
    options = {
        "dims": 3,
        "size": size,
        "scale_factor": scale_factor,
        "scales": scales,
        "align_corners": align_corners,
    }
    return single(UPSAMPLE.forward, (input,), options, out, backend)


def upsample_trilinear_backward(
    grad_output: Array,
    input_shape: Sequence[int],
    *,
    scale_factor: Floats | None = None,
    align_corners: bool = True,
    scales: Floats | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Compute the gradient of `upsample_trilinear`, as `upsample_bilinear_backward` does in 2-D."""
    options = {
        "dims": 3,
        "input_shape": input_shape,
        "scale_factor": scale_factor,
        "scales": scales,
        "align_corners": align_corners,
    }
    return single(UPSAMPLE.backward, (grad_output,), options, out, backend)
