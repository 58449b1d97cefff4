"""The differentiable functions. Each names its arguments, and hands them to its operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pyops._core.options import Floats, Ints, fill_options
from pyops._core.record import Options
from pyops._ops.deform_attention import Shapes, flat_shapes
from pyops.torch._arguments import autocasts, number, require_tensors, widened
from pyops.torch._table import (
    CROSS,
    DEFORM_ATTENTION,
    DEFORM_CONV,
    GRID_SAMPLE,
    MAX_POOL,
    MAX_UNPOOL,
    RESIZE,
    UPSAMPLE,
    WARP,
)


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    coords: str = "normalized",
    fill_value: Floats = 0,
    ties: str = "even",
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
    options = {
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": align_corners,
        "coords": coords,
        "ties": ties,
        **fill_options(fill_value),
    }
    return GRID_SAMPLE({"input": input, "grid": grid}, options, backend)["output"]


def warp(
    input: Tensor,
    matrix: Tensor,
    size: Ints | None = None,
    mode: str = "bilinear",
    padding_mode: str = "constant",
    align_corners: bool = False,
    *,
    coords: str = "pixel",
    fill_value: Floats = 0,
    ties: str = "up",
    layout: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """Apply an affine or projective transform to an image or a volume, differentiably.

    Parameters and result are those of `pyops.warp`, as tensors.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> image = torch.tensor([[1.0, 2.0, 4.0, 8.0]])
    >>> matrix = torch.tensor([[1, 0, 0.5], [0, 1, 0]], requires_grad=True)
    >>> shifted = pyops.torch.warp(image, matrix, (1, 3), layout="HW")
    >>> shifted.sum().backward()
    >>> shifted.tolist(), matrix.grad[0].tolist()
    ([[1.5, 3.0, 6.0]], [10.0, 0.0, 7.0])
    """
    options = {
        "size": size,
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": align_corners,
        "coords": coords,
        "ties": ties,
        "layout": layout,
        **fill_options(fill_value),
    }
    return WARP({"input": input, "matrix": matrix}, options, backend)["output"]


def deform_attention(
    value: Tensor,
    shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    *,
    points: Sequence[int] | None = None,
    mode: str = "bilinear",
    softmax: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Sum weighted samples of a feature pyramid for each head of each query, differentiably.

    Parameters and result are those of `pyops.deform_attention`, as tensors. Give `shapes` as a list
    of pairs where you can: a tensor is read back, which waits for its device.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> value = torch.tensor([1.0, 2.0, 4.0, 8.0]).view(1, 4, 1, 1)
    >>> centre, weight = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
    >>> pyops.torch.deform_attention(value, [(1, 4)], centre, weight)
    tensor([[[3.]]])
    """
    tensors = {"value": value, "locations": locations, "weights": weights}
    levels = flat_shapes("deform_attention", shapes)
    options = {"shapes": levels, "points": points, "mode": mode, "softmax": softmax}
    return DEFORM_ATTENTION(tensors, options, backend)["output"]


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
    tensors = {"input": input, "offset": offset, "weight": weight, "bias": bias, "mask": mask}
    options = {
        "dims": 2,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "im2col_step": im2col_step,
        "allow_tf32": allow_tf32,
    }
    return DEFORM_CONV(tensors, options, backend)["output"]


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
    tensors = {"input": input, "offset": offset, "weight": weight, "bias": bias, "mask": mask}
    options = {
        "dims": 3,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "im2col_step": im2col_step,
        "allow_tf32": allow_tf32,
    }
    return DEFORM_CONV(tensors, options, backend)["output"]


def resize(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: Floats | None = None,
    mode: str = "bilinear",
    align_corners: bool = False,
    *,
    antialias: bool = True,
    layout: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """Resize signals, images or volumes, differentiably.

    Parameters and result are those of `pyops.resize`, as tensors. Unlike in
    `torch.nn.functional.interpolate`, the default is linear and antialiased.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> pyops.torch.resize(torch.ones(48, 64, 3), (12, 16), mode="lanczos", layout="HWC").shape
    torch.Size([12, 16, 3])
    """
    options = {
        "size": size,
        "scale_factor": scale_factor,
        "mode": mode,
        "align_corners": align_corners,
        "antialias": antialias,
        "layout": layout,
    }
    return RESIZE({"input": input}, options, backend)["output"]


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
    options = {
        "dims": 2,
        "size": size,
        "scale_factor": scale_factor,
        "scales": scales,
        "align_corners": align_corners,
    }
    return UPSAMPLE({"input": input}, options, backend)["output"]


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
    options = {
        "dims": 3,
        "size": size,
        "scale_factor": scale_factor,
        "scales": scales,
        "align_corners": align_corners,
    }
    return UPSAMPLE({"input": input}, options, backend)["output"]


def _max_pool(input: Tensor, options: Options, return_indices: bool, backend: str | None) -> Any:
    # A traced program may be differentiated although it was traced without gradients.
    traced = is_compiling() or torch._C._is_tracing()
    trains = isinstance(input, Tensor) and input.requires_grad and torch.is_grad_enabled()
    needs = ("output", "indices") if return_indices or traced or trains else ("output",)
    results = MAX_POOL({"input": input}, options, backend, needs)
    return (results["output"], results["indices"]) if return_indices else results["output"]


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
    options = {
        "dims": 2,
        "kernel_size": kernel_size,
        "stride": kernel_size if stride is None else stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
    }
    return _max_pool(input, options, return_indices, backend)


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
    if isinstance(input, Tensor) and not return_indices and autocasts(input, "cpu"):
        input = widened(input)  # PyTorch's one rule for pooling
    options = {
        "dims": 3,
        "kernel_size": kernel_size,
        "stride": kernel_size if stride is None else stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
    }
    return _max_pool(input, options, return_indices, backend)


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
    options = {
        "dims": 2,
        "kernel_size": kernel_size,
        "stride": kernel_size if stride is None else stride,
        "padding": padding,
        "output_size": output_size,
        "check_indices": check_indices,
    }
    return MAX_UNPOOL({"input": input, "indices": indices}, options, backend)["output"]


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
    options = {
        "dims": 3,
        "kernel_size": kernel_size,
        "stride": kernel_size if stride is None else stride,
        "padding": padding,
        "output_size": output_size,
        "check_indices": check_indices,
    }
    return MAX_UNPOOL({"input": input, "indices": indices}, options, backend)["output"]


def _first_axis_of_3(x: Tensor, y: Tensor) -> int:
    for axis in range(x.ndim):
        if x.shape[axis] == 3 and y.shape[axis] == 3:
            return axis
    raise ValueError(
        "cross: axis=None needs an axis of length 3 in both x and y, "
        f"got shapes {tuple(x.shape)} and {tuple(y.shape)}"
    )


def cross(x: Tensor, y: Tensor, axis: int | None = -1, *, backend: str | None = None) -> Tensor:
    """Return the cross product of two tensors of 3-vectors, differentiably.

    Parameters and result are those of `pyops.cross`, as tensors. Types promote as in PyTorch.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> pyops.torch.cross(torch.tensor([1, 0, 0]), torch.tensor([0, 1, 0]))
    tensor([0, 0, 1])
    """
    require_tensors("cross", {"x": x, "y": y})
    if x.dtype != y.dtype:
        dtype = torch.promote_types(x.dtype, y.dtype)
        x, y = x.to(dtype), y.to(dtype)
    if x.ndim == y.ndim:
        axis = _first_axis_of_3(x, y) if axis is None else axis
        return CROSS({"x": x, "y": y}, {"axis": axis}, backend)["output"]

    # The axis counts in each operand alone, so the vectors are lined up last before broadcasting.
    least, rank = sorted((x.ndim, y.ndim))
    axis = None if axis is None else number("cross", "axis", axis)
    if axis is None or not -least <= axis < least:
        raise ValueError(
            f"cross: operands of different ranks need an axis that both have, got axis {axis} "
            f"for shapes {tuple(x.shape)} and {tuple(y.shape)}"
        )
    x, y = (t.movedim(axis, -1)[(None,) * (rank - t.ndim)] for t in (x, y))
    return cross(x, y, backend=backend).movedim(-1, axis).contiguous()
