"""cross as a differentiable PyTorch operator."""

from typing import Any

import torch
from torch import Tensor

import pyops
from pyops.torch import _library as lib
from pyops.torch._operator import operator


# The operands have one rank and one dtype.
@operator("cross")
def forward(x: Tensor, y: Tensor, axis: int, backend: str, counted: bool) -> Tensor:
    result = pyops.cross(x, y, axis, backend=backend)
    if counted:
        lib.count("cross")
    return lib.laid_out(result)


@forward.register_fake
def _(x: Tensor, y: Tensor, *options: Any) -> Tensor:
    return lib.empty(x, torch.broadcast_shapes(x.shape, y.shape))


@operator("cross_backward")
def backward(
    grad_output: Tensor, x: Tensor, y: Tensor, axis: int, backend: str
) -> tuple[Tensor, Tensor]:
    grads = pyops.cross_backward(grad_output, x, y, axis, backend=backend)
    return lib.laid_out(grads.x), lib.laid_out(grads.y)


@backward.register_fake
def _(grad_output: Tensor, x: Tensor, y: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return lib.empty(x, x.shape), lib.empty(y, y.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, y, *ctx.options, _counted = inputs
    ctx.shapes = x.shape, y.shape
    # Each gradient needs the other operand alone. Checkpointing relies on PyTorch's order.
    ctx.save_for_backward(y if x.requires_grad else None, x if y.requires_grad else None)


def _derivative(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    lib.require_tensors("cross", grad_output=grad_output)
    y, x = ctx.saved_tensors
    if x is not None and y is not None and not torch.is_grad_enabled():
        return lib.for_autograd(ctx, *backward(grad_output, x, y, *ctx.options))

    # One gradient is one cross product, which can be differentiated again.
    def product(first: Tensor, second: Tensor, shape: torch.Size) -> Tensor:
        result: Tensor = forward(first, second, *ctx.options, False)
        return result.sum_to_size(shape)

    grad_x = None if y is None else product(y.conj(), grad_output, ctx.shapes[0])
    grad_y = None if x is None else product(grad_output, x.conj(), ctx.shapes[1])
    return lib.for_autograd(ctx, grad_x, grad_y)


forward.register_autograd(_derivative, _save)


def first_axis_of_3(x: Tensor) -> int:
    for axis, length in enumerate(x.shape):
        if length == 3:
            return axis
    raise ValueError(f"cross: x must have an axis of length 3, got shape {tuple(x.shape)}")


def cross(x: Tensor, y: Tensor, axis: int | None = -1, *, backend: str | None = None) -> Tensor:
    """Return the cross product of two tensors of 3-vectors, differentiably.

    Parameters and result are those of `pyops.cross`, as tensors. Types promote as in PyTorch.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> pyops.torch.cross(torch.tensor([1, 0, 0]), torch.tensor([0, 1, 0]))
    tensor([0, 0, 1])
    """
    lib.require_tensors("cross", x=x, y=y)
    axis = None if axis is None else lib.number("cross", "axis", axis)
    backend = lib.chosen_backend(backend)
    if x.dtype != y.dtype:
        dtype = torch.promote_types(x.dtype, y.dtype)
        x, y = x.to(dtype), y.to(dtype)
    if x.ndim == y.ndim:
        result: Tensor = forward(x, y, first_axis_of_3(x) if axis is None else axis, backend, False)
        return result

    # The axis counts in each operand alone, so the vectors are lined up last before broadcasting.
    least, rank = sorted((x.ndim, y.ndim))
    if axis is None or not -least <= axis < least:
        raise ValueError(
            f"cross: operands of different ranks need an axis that both have, got axis {axis} "
            f"for shapes {tuple(x.shape)} and {tuple(y.shape)}"
        )
    x, y = (t.movedim(axis, -1)[(None,) * (rank - t.ndim)] for t in (x, y))
    lined_up: Tensor = forward(x, y, -1, backend, False)
    return lined_up.movedim(-1, axis).contiguous()
