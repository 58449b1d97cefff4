"""deform_conv2d and deform_conv3d as differentiable PyTorch operators."""

from functools import partial
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

import pyops
from pyops._core.options import Ints
from pyops.torch import _library as lib
from pyops.torch._operator import operator

_Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


# torchvision saves a placeholder in place of a missing mask. With `masked` false, so does this.
@operator("deform_conv")
def forward(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    masked: bool,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    im2col_step: int | None,
    allow_tf32: bool,
    channels_last: bool,
    backend: str,
    counted: bool,
) -> Tensor:
    function = f"deform_conv{len(stride)}d"
    result = getattr(pyops, function)(
        *(input, offset, weight, bias, stride, padding, dilation, mask if masked else None),
        im2col_step=im2col_step,
        allow_tf32=allow_tf32,
        backend=backend,
    )
    if counted:
        lib.count(function)
    return lib.laid_out(result, channels_last)


@forward.register_fake
def _(input: Tensor, offset: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    *_, channels_last, _backend, _counted = rest
    return lib.empty(input, (input.shape[0], weight.shape[0], *offset.shape[2:]), channels_last)


@operator("deform_conv_backward")
def backward(
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    needs: list[bool],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    im2col_step: int | None,
    allow_tf32: bool,
    channels_last: bool,
    backend: str,
) -> _Gradients:
    grads = getattr(pyops, f"deform_conv{len(stride)}d_backward")(
        *(grad_output, input, offset, weight, bias, stride, padding, dilation, mask),
        im2col_step=im2col_step,
        allow_tf32=allow_tf32,
        needs=tuple(compress(pyops.DeformConvGrads._fields, needs)),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        backend=backend,
    )
    offset, weight, bias, mask = map(lib.kernel_gradient, grads[1:])
    return lib.kernel_gradient(grads.input, channels_last), offset, weight, bias, mask


@backward.register_fake
def _(grad_output: Tensor, input: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    others, (needs, *_, channels_last, _backend) = rest[:4], rest[4:]
    gradient = partial(lib.fake_gradient, grad_output)
    return gradient(input, needs[0], channels_last), *map(gradient, others, needs[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, offset, weight, bias, mask, ctx.masked, *ctx.options, _counted = inputs
    # torchvision's order, which checkpointing relies on.
    ctx.save_for_backward(input, weight, offset, mask, bias)


def _derivative(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    lib.require_tensors("deform_conv", grad_output=grad_output)
    input, weight, offset, mask, bias = ctx.saved_tensors
    tensors = (input, offset, weight, bias, mask if ctx.masked else None)
    needs = [*ctx.needs_input_grad[:4], ctx.needs_input_grad[4] and ctx.masked]
    *grads, grad_mask = backward(grad_output, *tensors, needs, *ctx.options)
    return lib.for_autograd(ctx, *grads, grad_mask if ctx.masked else None)


def _second_derivative(ctx: Any, *upstream: Tensor) -> NoReturn:
    raise NotImplementedError("deform_conv: second derivatives are not supported")


forward.register_autograd(_derivative, _save)
backward.register_autograd(_second_derivative, lambda ctx, inputs, output: None)


def run(tensors: tuple[Any, ...], *options: Any) -> Tensor:
    """Call the operator. CUDA autocast runs it in float32 and casts back, as for torchvision's."""
    input = tensors[0]
    if not lib.autocasts(input, "cuda"):
        result: Tensor = forward(*tensors, *options)
        return result
    widened: Tensor = forward(*(None if t is None else lib.widened(t) for t in tensors), *options)
    return widened.to(input.dtype)


def _deform_conv(
    dims: int,
    tensors: tuple[Any, ...],
    window: dict[str, Ints],
    im2col_step: int | None,
    allow_tf32: bool,
    backend: str | None,
) -> Tensor:
    function = f"deform_conv{dims}d"
    input, offset, weight, bias, mask = tensors
    lib.require_tensors(function, input=input, offset=offset, weight=weight)
    if bias is not None:
        lib.require_tensors(function, bias=bias)
    if mask is not None:
        lib.require_tensors(function, mask=mask)
    if im2col_step is not None:
        im2col_step = lib.number(function, "im2col_step", im2col_step)
    steps = [lib.per_axis(function, name, value, dims) for name, value in window.items()]
    how = (lib.is_channels_last(input), lib.chosen_backend(backend), False)
    return run(tensors, mask is not None, *steps, im2col_step, bool(allow_tf32), *how)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Tensor | None = None,
    *,
    im2col_step: int | None = None,
    allow_tf32: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Convolve an image with a kernel whose taps are moved by offsets, differentiably.

    Parameters and result are those of `pyops.deform_conv2d`, as tensors.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> image = torch.tensor([[[[1.0, 2.0], [4.0, 8.0]]]])
    >>> offset = torch.zeros(1, 2, 2, 2, requires_grad=True)
    >>> pyops.torch.deform_conv2d(image, offset, torch.ones(1, 1, 1, 1)).sum().backward()
    >>> offset.grad[0, :, 0, 0]
    tensor([3., 1.])
    """
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    tensors = (input, offset, weight, bias, mask)
    return _deform_conv(2, tensors, window, im2col_step, allow_tf32, backend)


def deform_conv3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Tensor | None = None,
    *,
    im2col_step: int | None = None,
    allow_tf32: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Convolve a volume with a kernel whose taps are moved by offsets, differentiably.

    Parameters and result are those of `pyops.deform_conv3d`, as tensors.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> ones = torch.ones(1, 1, 2, 2, 2)
    >>> pyops.torch.deform_conv3d(ones, torch.zeros(1, 24, 1, 1, 1), ones).item()
    8.0
    """
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    tensors = (input, offset, weight, bias, mask)
    return _deform_conv(3, tensors, window, im2col_step, allow_tf32, backend)
