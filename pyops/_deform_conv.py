"""Deformable convolution, v1 and v2."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pyops._arrays.view import Array, View
from pyops._call import Needs, call, gradients, single
from pyops._options import Ints, flag, integer, per_axis
from pyops._plan import Operator, Query, forward


class DeformConvGrads(NamedTuple):
    """The gradients of a deformable convolution. One that is absent or not asked for is None."""

    input: Array
    offset: Array
    weight: Array
    bias: Array
    mask: Array


class _Settings(NamedTuple):
    stride: Ints
    padding: Ints
    dilation: Ints
    im2col_step: int | None
    allow_tf32: bool
    deterministic: bool = False

    def options(self, caller: str, dims: int) -> tuple[Any, ...]:
        step = 0 if self.im2col_step is None else integer(caller, "im2col_step", self.im2col_step)
        if self.im2col_step is not None and step < 1:
            raise ValueError(f"{caller}: im2col_step must be positive or None, got {step}")
        return (
            dims,
            per_axis(caller, "stride", self.stride, dims, integer),
            per_axis(caller, "padding", self.padding, dims, integer),
            per_axis(caller, "dilation", self.dilation, dims, integer),
            step,
            flag(caller, "allow_tf32", self.allow_tf32),
            flag(caller, "deterministic", self.deterministic),
        )


def _describe_gradients(query: Query) -> list[View]:
    _, input, *others = query.views
    return [input.like(), *(view and view.contiguous() for view in others)]


_ARGUMENTS = DeformConvGrads._fields
_KINDS = {"floating": ("grad_output", *_ARGUMENTS), "optional": ("bias", "mask")}
_FORWARD = {
    dims: Operator(f"deform_conv{dims}d", "deform_conv", _ARGUMENTS, forward, **_KINDS)
    for dims in (2, 3)
}
_BACKWARD = {
    dims: Operator(
        f"deform_conv{dims}d_backward",
        "deform_conv_backward",
        ("grad_output", *_ARGUMENTS),
        _describe_gradients,
        **_KINDS,
    )
    for dims in (2, 3)
}


def _forward(
    dims: int, arrays: tuple[Array, ...], settings: _Settings, out: Array, backend: str | None
) -> Array:
    operator = _FORWARD[dims]
    return call(operator, arrays, settings.options(operator.name, dims), single(out), backend)[0]


def _backward(
    dims: int,
    arrays: tuple[Array, ...],
    settings: _Settings,
    needs: Needs,
    out: Mapping[str, Array] | None,
    backend: str | None,
) -> DeformConvGrads:
    operator = _BACKWARD[dims]
    options = settings.options(operator.name, dims)
    outs = gradients(operator.name, dict(zip(_ARGUMENTS, arrays[1:], strict=True)), needs, out)
    return DeformConvGrads(*call(operator, arrays, options, outs, backend))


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
    settings = _Settings(stride, padding, dilation, im2col_step, allow_tf32)
    return _forward(2, (input, offset, weight, bias, mask), settings, out, backend)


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
    arrays = (grad_output, input, offset, weight, bias, mask)
    settings = _Settings(stride, padding, dilation, im2col_step, allow_tf32, deterministic)
    return _backward(2, arrays, settings, needs, out, backend)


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
    settings = _Settings(stride, padding, dilation, im2col_step, allow_tf32)
    return _forward(3, (input, offset, weight, bias, mask), settings, out, backend)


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
    arrays = (grad_output, input, offset, weight, bias, mask)
    settings = _Settings(stride, padding, dilation, im2col_step, allow_tf32, deterministic)
    return _backward(3, arrays, settings, needs, out, backend)
