"""upsample_bilinear and upsample_trilinear as differentiable PyTorch operators."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import pyops
from pyops._core.options import Floats, Ints
from pyops._ops import UPSAMPLE
from pyops.torch import _library as lib
from pyops.torch._operator import operator

NAMES = UPSAMPLE.functions or {}


@operator("upsample")
def forward(
    input: Tensor,
    size: list[int] | None,
    dims: int,
    scale_factor: list[float] | None,
    scales: list[float] | None,
    align_corners: bool,
    backend: str,
    channels_last: bool,
    counted: bool,
) -> Tensor:
    function = getattr(pyops, NAMES[dims])
    result = function(input, size, scale_factor, align_corners, scales=scales, backend=backend)
    if counted:
        lib.count(NAMES[dims])
    return lib.laid_out(result, channels_last)


@forward.register_fake
def _(input: Tensor, size: list[int] | None, dims: int, *options: Any) -> Tensor:
    scale_factor, scales, *_, channels_last, _counted = options
    old = input.shape[2:]
    if scale_factor is not None:
        size = [torch.sym_int(n * s) for n, s in zip(old, scale_factor, strict=True)]
    elif size is None:
        size = [int(np.float32(int(n)) * np.float32(s)) for n, s in zip(old, scales, strict=True)]
    return lib.empty(input, (*input.shape[:2], *size), channels_last)


@operator("upsample_backward")
def backward(
    grad_output: Tensor,
    input_shape: list[int],
    dims: int,
    scale_factor: list[float] | None,
    scales: list[float] | None,
    align_corners: bool,
    backend: str,
    channels_last: bool,
) -> Tensor:
    result = getattr(pyops, f"{NAMES[dims]}_backward")(
        grad_output,
        input_shape,
        scale_factor=scale_factor,
        scales=scales,
        align_corners=align_corners,
        backend=backend,
    )
    return lib.laid_out(result, channels_last)


@backward.register_fake
def _(grad_output: Tensor, input_shape: list[int], *options: Any) -> Tensor:
    return lib.empty(grad_output, input_shape, channels_last=options[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.input_shape, ctx.options = list(inputs[0].shape), inputs[2:7]


def _derivative(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    lib.require_tensors("upsample", grad_output=grad_output)
    layout = lib.is_channels_last(grad_output)
    return lib.for_autograd(ctx, backward(grad_output, ctx.input_shape, *ctx.options, layout))


def _second_derivative(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    """The operator is linear, so its backward's backward is itself."""
    _dims, scale_factor, scales, *_ = ctx.options
    size = ctx.input_shape[2:] if scale_factor is None and scales is None else None
    layout = lib.is_channels_last(upstream)
    return lib.for_autograd(ctx, forward(upstream, size, *ctx.options, layout, False))


forward.register_autograd(_derivative, _save)
backward.register_autograd(_second_derivative, _save)


def autocast(input: Tensor) -> Tensor:
    return lib.widened(input) if lib.autocasts(input, "cuda") else input


def _upsample(
    dims: int, input: Tensor, rules: dict[str, Any], align_corners: bool, backend: str | None
) -> Tensor:
    function = NAMES[dims]
    lib.require_tensors(function, input=input)
    size, scale_factor, scales = (
        None if value is None else lib.per_axis(function, name, value, dims, real=name != "size")
        for name, value in rules.items()
    )
    input = autocast(input)
    how = (lib.chosen_backend(backend), lib.is_channels_last(input), False)
    result: Tensor = forward(input, size, dims, scale_factor, scales, bool(align_corners), *how)
    return result


def upsample_bilinear(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: Floats | None = None,
    align_corners: bool = True,
    *,
    scales: Floats | None = None,
    backend: str | None = None,
) -> Tensor:
    """Resize an image by bilinear interpolation, differentiably.

    Parameters and result are those of `pyops.upsample_bilinear`, as tensors. Unlike in
    `torch.nn.functional.interpolate`, `align_corners` is true by default.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> pyops.torch.upsample_bilinear(torch.tensor([[[[0.0, 3.0]]]]), (1, 4))
    tensor([[[[0., 1., 2., 3.]]]])
    """
    rules = {"size": size, "scale_factor": scale_factor, "scales": scales}
    return _upsample(2, input, rules, align_corners, backend)


def upsample_trilinear(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: Floats | None = None,
    align_corners: bool = True,
    *,
    scales: Floats | None = None,
    backend: str | None = None,
) -> Tensor:
    """Resize a volume by trilinear interpolation, differentiably.

    Parameters and result are those of `pyops.upsample_trilinear`, as tensors. Unlike in
    `torch.nn.functional.interpolate`, `align_corners` is true by default.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> pyops.torch.upsample_trilinear(torch.ones(1, 1, 2, 3, 4), scale_factor=2).shape
    torch.Size([1, 1, 4, 6, 8])
    """
    rules = {"size": size, "scale_factor": scale_factor, "scales": scales}
    return _upsample(3, input, rules, align_corners, backend)
