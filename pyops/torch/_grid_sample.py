"""grid_sample as a differentiable PyTorch operator."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

import pyops
from pyops.torch import _library as lib
from pyops.torch._operator import operator

# The options for which PyTorch has a kernel, in the order of its codes for them.
ATEN_MODES = ("bilinear", "nearest", "bicubic")
ATEN_PADDINGS = ("zeros", "border", "reflection")
_SPELLINGS = {"linear": "bilinear", "trilinear": "bilinear", "cubic": "bicubic"}


def _readable(input: Tensor, grid: Tensor, channels_last: bool) -> Tensor:
    """A result has its input's layout. Where it must not, rearrange the smaller of the two."""
    if channels_last or input.stride()[1:2] != (1,):
        return input
    return input.contiguous() if input.shape[2:].numel() < grid.shape[1:-1].numel() else input


@operator("grid_sample")
def forward(
    input: Tensor,
    grid: Tensor,
    mode: str,
    padding_mode: str,
    align_corners: bool,
    coords: str,
    fill_value: Number,
    channels_last: bool,
    backend: str,
    counted: bool,
) -> Tensor:
    arguments = (_readable(input, grid, channels_last), grid, mode, padding_mode, align_corners)
    result = pyops.grid_sample(*arguments, coords=coords, fill_value=fill_value, backend=backend)
    if counted:
        lib.count("grid_sample")
    return lib.laid_out(result, channels_last)


@forward.register_fake
def _(input: Tensor, grid: Tensor, *options: Any) -> Tensor:
    *_, channels_last, _backend, _counted = options
    batch = grid.shape[0] if input.shape[0] == 1 else input.shape[0]
    return lib.empty(input, (batch, input.shape[1], *grid.shape[1:-1]), channels_last)


@operator("grid_sample_backward")
def backward(
    grad_output: Tensor,
    input: Tensor,
    grid: Tensor,
    needs: list[bool],
    mode: str,
    padding_mode: str,
    align_corners: bool,
    coords: str,
    fill_value: Number,
    channels_last: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    grads = pyops.grid_sample_backward(
        *(grad_output, input, grid, mode, padding_mode, align_corners),
        coords=coords,
        fill_value=fill_value,
        needs=tuple(compress(pyops.GridSampleGrads._fields, needs)),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        backend=backend,
    )
    return lib.kernel_gradient(grads.input, channels_last), lib.kernel_gradient(grads.grid)


@backward.register_fake
def _(
    grad_output: Tensor, input: Tensor, grid: Tensor, needs: list[bool], *options: Any
) -> tuple[Tensor, Tensor]:
    *_, channels_last, _backend = options
    return (
        lib.fake_gradient(grad_output, input, needs[0], channels_last),
        lib.fake_gradient(grad_output, grid, needs[1]),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, grid, *ctx.options, _counted = inputs
    ctx.save_for_backward(grid, input)  # PyTorch's order, which checkpointing relies on


def _derivative(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    lib.require_tensors("grid_sample", grad_output=grad_output)
    grid, input = ctx.saved_tensors
    needs = list(ctx.needs_input_grad[:2])
    return lib.for_autograd(ctx, *backward(grad_output, input, grid, needs, *ctx.options))


def _save_again(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.needs, *ctx.options = inputs[3:8]


def _second_derivative(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
    """Differentiate PyTorch's own backward kernel, which raises if it has no formula."""
    mode, padding_mode, align_corners, coords = ctx.options
    mode = _SPELLINGS.get(mode, mode)
    saved = ctx.saved_tensors
    dims, shared = saved[1].ndim - 2, saved[1].shape[0] != saved[2].shape[0]
    cubic_volume = (mode, dims) == ("bicubic", 3)
    if coords != "normalized" or padding_mode not in ATEN_PADDINGS or shared or cubic_volume:
        raise NotImplementedError(
            "grid_sample: second derivatives need options that PyTorch's grid_sample has: "
            "normalized coordinates, equal batches, one of its paddings, and no cubic in 3-D"
        )
    kernel = getattr(torch.ops.aten, f"grid_sampler_{dims}d_backward")
    codes = ATEN_MODES.index(mode), ATEN_PADDINGS.index(padding_mode)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # The three may depend on each other. Aliases keep those paths out of this derivative.
        aliases = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in saved]
        firsts = kernel(*aliases, *codes, align_corners, ctx.needs)
    kept = [index for index, needed in enumerate(ctx.needs) if needed]
    seconds = torch.autograd.grad(
        [firsts[index] for index in kept],
        aliases,
        [upstream[index] for index in kept],
        create_graph=create_graph,
        allow_unused=True,
    )
    return lib.for_autograd(ctx, *seconds)


forward.register_autograd(_derivative, _save)
backward.register_autograd(_second_derivative, _save_again)


def autocast(input: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    if lib.autocasts(input, "cpu"):
        return lib.widened(input), lib.widened(grid)
    return lib.promoted(input, grid) if lib.autocasts(input, "cuda") else (input, grid)


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    coords: str = "normalized",
    fill_value: float = 0,
    backend: str | None = None,
) -> Tensor:
    """Sample an image or a volume at the points of a grid, differentiably.

    Parameters and result are those of `pyops.grid_sample`, as tensors.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> image = torch.tensor([[[[1.0, 2.0, 4.0, 8.0]]]])
    >>> point = torch.tensor([[[[1.5, 0.0]]]], requires_grad=True)
    >>> value = pyops.torch.grid_sample(image, point, padding_mode="border", coords="pixel")
    >>> value.backward()
    >>> value.item(), point.grad.flatten().tolist()
    (3.0, [2.0, 0.0])
    """
    lib.require_tensors("grid_sample", input=input, grid=grid)
    lib.require_strings("grid_sample", mode=mode, padding_mode=padding_mode, coords=coords)
    fill_value = lib.number("grid_sample", "fill_value", fill_value, real=True)
    input, grid = autocast(input, grid)
    options = (mode, padding_mode, bool(align_corners), coords, fill_value)
    how = (lib.is_channels_last(input), lib.chosen_backend(backend), False)
    result: Tensor = forward(input, grid, *options, *how)
    return result
