"""max_pool2d and max_pool3d as differentiable PyTorch operators."""

from typing import Any

import torch
from torch import Tensor

import pyops
from pyops._core.options import Ints
from pyops.torch import _library as lib
from pyops.torch import _max_unpool
from pyops.torch._operator import operator


@operator("max_pool")
def forward(
    input: Tensor,
    with_indices: bool,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    channels_last: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    arguments = (input, kernel_size, stride, padding, dilation, ceil_mode, with_indices)
    result = getattr(pyops, f"max_pool{len(kernel_size)}d")(*arguments, backend=backend)
    if not with_indices:
        return lib.laid_out(result, channels_last), input.new_empty(0, dtype=torch.int64)
    return lib.laid_out(result[0], channels_last), lib.laid_out(result[1], channels_last)


def _windows(ceil_mode: bool, n: int, kernel: int, stride: int, padding: int, dilation: int) -> Any:
    travel = n + 2 * padding - dilation * (kernel - 1) - 1
    if not ceil_mode:
        return travel // stride + 1
    # The last window must not start in the padding.
    return torch.sym_min((travel + stride - 1) // stride, (n + padding - 1) // stride) + 1


@forward.register_fake
def _(input: Tensor, with_indices: bool, *options: Any) -> tuple[Tensor, Tensor]:
    *window, ceil_mode, channels_last, _backend = options
    dims = len(window[0])
    size = [_windows(ceil_mode, *axis) for axis in zip(input.shape[-dims:], *window, strict=True)]
    output = lib.empty(input, (*input.shape[:-dims], *size), channels_last)
    indices = input.new_empty(0, dtype=torch.int64)
    return output, lib.empty(indices, output.shape, channels_last) if with_indices else indices


@operator("max_pool_backward")
def backward(
    grad_output: Tensor,
    indices: Tensor,
    input_shape: list[int],
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    channels_last: bool,
    backend: str,
) -> Tensor:
    result = getattr(pyops, f"max_pool{len(kernel_size)}d_backward")(
        *(grad_output, indices, input_shape, kernel_size, stride, padding, dilation, ceil_mode),
        check_indices=False,  # they come from the forward pass
        backend=backend,
    )
    return lib.laid_out(result, channels_last)


@backward.register_fake
def _(grad_output: Tensor, indices: Tensor, input_shape: list[int], *options: Any) -> Tensor:
    *_, channels_last, _backend = options
    return lib.empty(grad_output, input_shape, channels_last)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, _with_indices, *ctx.options = inputs
    ctx.input_shape = list(input.shape)
    ctx.save_for_backward(output[1])


def _derivative(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    lib.require_tensors("max_pool", grad_output=grad_output)
    grad = backward(grad_output, *ctx.saved_tensors, ctx.input_shape, *ctx.options)
    return lib.for_autograd(ctx, grad)


def _save_again(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _grad_output, indices, _input_shape, kernel_size, *_, ctx.backend = inputs
    ctx.dims = len(kernel_size)
    ctx.save_for_backward(indices)


def _second_derivative(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    gathered = _max_unpool.backward(upstream, *ctx.saved_tensors, ctx.dims, ctx.backend)
    return lib.for_autograd(ctx, gathered)


forward.register_autograd(_derivative, _save)
backward.register_autograd(_second_derivative, _save_again)


def _max_pool(
    dims: int,
    input: Tensor,
    window: tuple[Ints, Ints | None, Ints, Ints],
    ceil_mode: bool,
    return_indices: bool,
    backend: str | None,
) -> Any:
    function = f"max_pool{dims}d"
    lib.require_tensors(function, input=input)
    steps = _max_unpool.window_of(function, dims, *window[:3])
    steps.append(lib.per_axis(function, "dilation", window[3], dims))
    if dims == 3 and not return_indices and lib.autocasts(input, "cpu"):  # PyTorch's one rule
        input = lib.widened(input)
    # An exported program may be differentiated although it was traced without gradients.
    differentiable = torch.compiler.is_compiling() or (
        input.requires_grad and torch.is_grad_enabled()
    )
    channels_last = input.ndim == dims + 2 and lib.is_channels_last(input)
    how = (bool(ceil_mode), channels_last, lib.chosen_backend(backend))
    output, indices = forward(input, bool(return_indices or differentiable), *steps, *how)
    return (output, indices) if return_indices else output


def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Take the maximum of each window of an image, differentiably.

    Parameters and results are those of `pyops.max_pool2d`, as tensors.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> pyops.torch.max_pool2d(torch.tensor([[[1.0, 2.0], [5.0, 3.0]]]), 2, return_indices=True)
    (tensor([[[5.]]]), tensor([[[2]]]))
    """
    window = (kernel_size, stride, padding, dilation)
    return _max_pool(2, input, window, ceil_mode, return_indices, backend)


def max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Take the maximum of each window of a volume, differentiably.

    Parameters and results are those of `pyops.max_pool3d`, as tensors.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> pyops.torch.max_pool3d(torch.arange(8.0).view(1, 2, 2, 2), 2)
    tensor([[[[7.]]]])
    """
    window = (kernel_size, stride, padding, dilation)
    return _max_pool(3, input, window, ceil_mode, return_indices, backend)
