"""max_unpool2d and max_unpool3d as differentiable PyTorch operators."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import pyops
from pyops._core.options import Ints
from pyops.torch import _library as lib
from pyops.torch._operator import operator


def default_size(input: Tensor, *window: Sequence[int]) -> list[int]:
    """Return the spatial size that a kernel size, a stride and a padding imply."""
    axes = zip(input.shape[-len(window[0]) :], *window, strict=True)
    return [(n - 1) * stride + kernel - 2 * padding for n, kernel, stride, padding in axes]


@operator("max_unpool")
def forward(
    input: Tensor,
    indices: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    output_size: list[int] | None,
    check_indices: bool,
    channels_last: bool,
    backend: str,
    counted: bool,
) -> Tensor:
    function = f"max_unpool{len(kernel_size)}d"
    result = getattr(pyops, function)(
        *(input, indices, kernel_size, stride, padding, output_size),
        check_indices=check_indices,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        backend=backend,
    )
    if counted:
        lib.count(function)
    return lib.laid_out(result, channels_last)


@forward.register_fake
def _(input: Tensor, indices: Tensor, *options: Any) -> Tensor:
    *window, output_size, _check_indices, channels_last, _backend, _counted = options
    dims = len(window[0])
    size = default_size(input, *window) if output_size is None else output_size[-dims:]
    return lib.empty(input, (*input.shape[:-dims], *size), channels_last)


@operator("max_unpool_backward")
def backward(grad_output: Tensor, indices: Tensor, dims: int, backend: str) -> Tensor:
    # The forward pass has checked the indices, if that was wanted.
    function = getattr(pyops, f"max_unpool{dims}d_backward")
    return lib.laid_out(function(grad_output, indices, check_indices=False, backend=backend))


@backward.register_fake
def _(grad_output: Tensor, indices: Tensor, dims: int, backend: str) -> Tensor:
    return lib.empty(grad_output, indices.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _input, indices, kernel_size, *_, ctx.backend, _counted = inputs
    ctx.dims = len(kernel_size)
    ctx.save_for_backward(indices)


def _derivative(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    lib.require_tensors("max_unpool", grad_output=grad_output)
    return lib.for_autograd(ctx, backward(grad_output, *ctx.saved_tensors, ctx.dims, ctx.backend))


def _save_again(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    grad_output, indices, ctx.dims, _backend = inputs
    ctx.shape = grad_output.shape
    ctx.save_for_backward(indices)


def _second_derivative(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    """A gather's derivative sums over duplicates, where unpooling would keep one."""
    indices, values = (t.flatten(-ctx.dims) for t in (*ctx.saved_tensors, upstream))
    planes = upstream.new_zeros(ctx.shape).flatten(-ctx.dims)
    inside = (indices >= 0) & (indices < planes.shape[-1])
    summed = planes.scatter_add(-1, indices.long() * inside, values.where(inside, 0))
    return lib.for_autograd(ctx, summed.view(ctx.shape))


forward.register_autograd(_derivative, _save)
backward.register_autograd(_second_derivative, _save_again)


def window_of(
    function: str, dims: int, kernel_size: Ints, stride: Ints | None, padding: Ints
) -> list[list[int]]:
    return [
        lib.per_axis(function, "kernel_size", kernel_size, dims),
        lib.per_axis(function, "stride", kernel_size if stride is None else stride, dims),
        lib.per_axis(function, "padding", padding, dims),
    ]


def autocast(input: Tensor) -> Tensor:
    return lib.widened(input) if lib.autocasts(input, "cpu") else input


def _max_unpool(
    dims: int,
    tensors: tuple[Tensor, Tensor],
    window: tuple[Ints, Ints | None, Ints],
    output_size: Ints | None,
    check_indices: bool,
    backend: str | None,
) -> Tensor:
    function, (input, indices) = f"max_unpool{dims}d", tensors
    lib.require_tensors(function, input=input, indices=indices)
    if output_size is not None:
        length = len(output_size) if isinstance(output_size, Iterable) else dims
        output_size = lib.per_axis(function, "output_size", output_size, length)
    input = autocast(input)
    channels_last = input.ndim == dims + 2 and lib.is_channels_last(input)
    how = (bool(check_indices), channels_last, lib.chosen_backend(backend), False)
    result: Tensor = forward(input, indices, *window_of(function, dims, *window), output_size, *how)
    return result


def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
    *,
    check_indices: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Put pooled values back where they came from in an image of zeros, differentiably.

    Parameters and result are those of `pyops.max_unpool2d`, as tensors.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> pyops.torch.max_unpool2d(torch.tensor([[[5.0]]]), torch.tensor([[[2]]]), 2)
    tensor([[[0., 0.],
             [5., 0.]]])
    """
    window = (kernel_size, stride, padding)
    return _max_unpool(2, (input, indices), window, output_size, check_indices, backend)


def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
    *,
    check_indices: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Put pooled values back where they came from in a volume of zeros, differentiably.

    Parameters and result are those of `pyops.max_unpool3d`, as tensors.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> pyops.torch.max_unpool3d(torch.ones(1, 1, 1, 1), torch.tensor([[[[6]]]]), 2).flatten()
    tensor([0., 0., 0., 0., 0., 0., 1., 0.])
    """
    window = (kernel_size, stride, padding)
    return _max_unpool(3, (input, indices), window, output_size, check_indices, backend)
