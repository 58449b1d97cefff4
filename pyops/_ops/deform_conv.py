"""Deformable convolution, v1 and v2."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pyops._arrays.view import Array, Shape
from pyops._core.batching import Batching, Fold
from pyops._core.call import Needs, gradients, single
from pyops._core.options import Ints
from pyops._core.record import Operator


class DeformConvGrads(NamedTuple):
    """The gradients of a deformable convolution. One that is absent or not asked for is None."""

    input: Array
    offset: Array
    weight: Array
    bias: Array
    mask: Array


def _shape(input: Shape, offset: Shape, weight: Shape, **_: Any) -> Shape:
    return (input[0], weight[0], *offset[2:])


_IMAGES = ("input", "offset", "mask", "output")
_INTO_BATCH = Fold(dict.fromkeys(_IMAGES, 0))
_INTO_GROUPS = Fold(dict.fromkeys(_IMAGES, 1) | {"weight": 0, "bias": 0})

DEFORM_CONV = Operator(
    "deform_conv",
    _shape,
    batching=Batching((_INTO_BATCH, _INTO_GROUPS), needs_an_example=True),
    functions={2: "deform_conv2d", 3: "deform_conv3d"},
    floating=True,
)


def deform_conv2d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Array = None,
    *,
    im2col_step: int | None = None,
    allow_tf32: bool = False,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Convolve images with taps that each output moves by its own offsets.

    Taps are bilinear, with zeros outside. The groups and the offset groups G follow from the
    shapes. Weight, bias and mask are cast to the input's type.

    Parameters
    ----------
    input : array_like, (N, C, H, W)
    offset : array_like, (N, 2 * G * kh * kw, Ho, Wo)
        In pixels: dy, then dx, for each tap of each offset group.
    weight : array_like, (F, C / groups, kh, kw)
    bias : array_like, (F,), optional
    stride, padding, dilation : int, or one for each axis
    mask : array_like, (N, G * kh * kw, Ho, Wo), optional
        Scales each tap, as in Deformable ConvNets v2.
    im2col_step : int, optional
        How many images the ``xpu`` backend handles at a time. Any positive value works.
    allow_tf32 : bool
        Let ``cuda`` round float32 operands to TF32.
    out : array, optional
        Receives the result.
    backend : str, optional
        Overrides `get_backend`.

    Returns
    -------
    array, (N, F, Ho, Wo)
        With the dtype of `input`, and channels-last if that is.

    Examples
    --------
    >>> image = np.array([[[[1.0, 2.0], [4.0, 8.0]]]])
    >>> offset = np.zeros((1, 2, 2, 2))
    >>> offset[:, 1] = 0.5
    >>> pyops.deform_conv2d(image, offset, np.ones((1, 1, 1, 1)))
    array([[[[1.5, 1. ],
             [6. , 4. ]]]])
    """
    options = {
        "dims": 2,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "im2col_step": im2col_step,
        "allow_tf32": allow_tf32,
    }
    return single(DEFORM_CONV.forward, (input, offset, weight, bias, mask), options, out, backend)


def deform_conv2d_backward(
    grad_output: Array,
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Array = None,
    *,
    im2col_step: int | None = None,
    allow_tf32: bool = False,
    needs: Needs = None,
    deterministic: bool = False,
    out: Mapping[str, Array] | None = None,
    backend: str | None = None,
) -> DeformConvGrads:
    """Compute the gradients of `deform_conv2d`.

    Parameters
    ----------
    grad_output : array_like
        The gradient of the result.
    input, offset, weight, bias, stride, padding, dilation, mask, im2col_step, allow_tf32, backend
        As in `deform_conv2d`.
    needs : str or collection of str, optional
        The wanted ones of ``"input"``, ``"offset"``, ``"weight"``, ``"bias"`` and ``"mask"``. The
        default is all.
    deterministic : bool
        Give the same bits on every run on ``cuda`` too.
    out : mapping, optional
        Arrays that receive gradients, by name.

    Returns
    -------
    DeformConvGrads
        Each with its argument's shape and dtype.

    Examples
    --------
    >>> image = np.array([[[[1.0, 2.0], [4.0, 8.0]]]])
    >>> one, offset = np.ones((1, 1, 1, 1)), np.zeros((1, 2, 1, 1))
    >>> pyops.deform_conv2d_backward(one, image, offset, one, stride=2).offset.ravel()
    array([3., 1.])
    """
    options = {
        "dims": 2,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "im2col_step": im2col_step,
        "allow_tf32": allow_tf32,
        "deterministic": deterministic,
    }
    grads = gradients(
        DEFORM_CONV, (grad_output, input, offset, weight, bias, mask), options, needs, out, backend
    )
    return DeformConvGrads(*grads)


def deform_conv3d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Array = None,
    *,
    im2col_step: int | None = None,
    allow_tf32: bool = False,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Convolve volumes as `deform_conv2d` does images.

    `input` is (N, C, D, H, W), `weight` is (F, C / groups, kd, kh, kw), and `offset` has dz, dy and
    dx for each tap.

    Examples
    --------
    >>> ones = np.ones((1, 1, 2, 2, 2))
    >>> pyops.deform_conv3d(ones, np.zeros((1, 24, 1, 1, 1)), ones)
    array([[[[[8.]]]]])
    """
    options = {
        "dims": 3,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "im2col_step": im2col_step,
        "allow_tf32": allow_tf32,
    }
    return single(DEFORM_CONV.forward, (input, offset, weight, bias, mask), options, out, backend)


def deform_conv3d_backward(
    grad_output: Array,
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Array = None,
    *,
    im2col_step: int | None = None,
    allow_tf32: bool = False,
    needs: Needs = None,
    deterministic: bool = False,
    out: Mapping[str, Array] | None = None,
    backend: str | None = None,
) -> DeformConvGrads:
    """Compute the gradients of `deform_conv3d`, as `deform_conv2d_backward` does in 2-D."""
    options = {
        "dims": 3,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "im2col_step": im2col_step,
        "allow_tf32": allow_tf32,
        "deterministic": deterministic,
    }
    grads = gradients(
        DEFORM_CONV, (grad_output, input, offset, weight, bias, mask), options, needs, out, backend
    )
    return DeformConvGrads(*grads)
