"""For `accelerate`: stand-ins for PyTorch's and torchvision's functions, with their signatures.

A stand-in returns what the original would, with the same dtype and strides. For a call that the
original must get instead it returns the reason: an option that pyops lacks, or arguments that
PyTorch rejects although pyops would accept them. It raises only what a kernel raises.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pyops._core.record import Arrays
from pyops.torch._adapter import Adapter
from pyops.torch._arguments import (
    INTEGERS,
    REALS,
    autocasts,
    chosen_backend,
    in_widest,
    is_channels_last,
    widened,
    wraps_scalar,
)
from pyops.torch._run import DTYPE, INVALID, SCALE
from pyops.torch._table import CROSS, DEFORM_CONV, GRID_SAMPLE, MAX_UNPOOL, RESIZE, UPSAMPLE

# The options for which PyTorch has a kernel, in the order of its codes for them.
ATEN_MODES = ("bilinear", "nearest", "bicubic")
ATEN_PADDINGS = ("zeros", "border", "reflection")


def _serve(adapter: Adapter, tensors: Arrays, cast: bool = True, **options: Any) -> Tensor:
    options = {**options, "backend": chosen_backend(), "counted": True}
    run = adapter.with_autocast if cast else adapter.forward
    return run(tensors, options, ("output",))["output"]


def _are_tensors(*values: Any) -> bool:
    return all(isinstance(value, Tensor) for value in values)


def _is_number(value: Any, kinds: tuple[type, ...] = INTEGERS) -> bool:
    if isinstance(value, bool) or not isinstance(value, kinds):
        return False
    return is_compiling() or not isinstance(value, (int, float)) or abs(value) < 2**63


def _per_axis(value: Any, dims: int, kinds: tuple[type, ...] = INTEGERS) -> tuple[Any, ...] | None:
    """Return a number for each axis, or None for a form that PyTorch may reject."""
    items = value if isinstance(value, (tuple, list)) else [value] * dims
    # In compiled code, `item` gives a size of which too little is known for a backward pass.
    if kinds is REALS or not is_compiling():
        items = [item.item() if wraps_scalar(item) else item for item in items]
    return tuple(items) if len(items) == dims and all(_is_number(n, kinds) for n in items) else None


# ---- grid_sample ----


def _sample(
    input: Tensor, grid: Tensor, mode: Any, padding: Any, corners: Any, cast: bool
) -> Tensor | str:
    known = mode in ATEN_MODES and padding in ATEN_PADDINGS and isinstance(corners, bool)
    if not known or (mode, input.ndim) == ("bicubic", 5) or input.shape[:1] != grid.shape[:1]:
        return INVALID
    tensors: Arrays = {"input": input, "grid": grid}
    tensors = GRID_SAMPLE.cast(tensors) if cast else tensors
    if not input.is_floating_point() or tensors["input"].dtype != tensors["grid"].dtype:
        return DTYPE
    return _serve(
        GRID_SAMPLE,
        tensors,
        cast=False,
        mode=mode,
        padding_mode=padding,
        align_corners=corners,
        coords="normalized",
        fill_value=0,
        channels_last=False,
    )


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor | str:
    if not _are_tensors(input, grid):
        return INVALID
    corners = False if align_corners is None else align_corners
    return _sample(input, grid, mode, padding_mode, corners, cast=True)


def grid_sampler(
    dims: int | None,
    input: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Tensor | str:
    known = all(_is_number(code) and 0 <= code < 3 for code in (interpolation_mode, padding_mode))
    if not known or not _are_tensors(input, grid) or dims not in (None, input.ndim - 2):
        return INVALID
    mode, padding = ATEN_MODES[interpolation_mode], ATEN_PADDINGS[padding_mode]
    # CUDA autocast leaves the forms for one rank alone.
    return _sample(input, grid, mode, padding, align_corners, cast=dims is None or input.is_cpu)


# ---- interpolate ----


def _saved_tensors_are_hooked() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("a probe"):
            return False
    except RuntimeError:
        return True


def keeps_an_axis(input: Tensor, scales: Sequence[float]) -> bool:
    """Without aligned corners, PyTorch's kernels differ on whether such an axis is copied."""
    return any(n < n * s < n + 1 for n, s in zip(input.shape[2:], scales, strict=True))


def composed_is_channels_last(input: Tensor) -> bool:
    """For a deterministic gradient on a GPU, PyTorch composes `interpolate` from other operators.

    That form ignores autocast, and has this rule for its layout.
    """
    return is_channels_last(input) and input.shape[1] >= 16


def _size_or_scale(
    input: Tensor, output_size: Any, scale_factors: Any, align_corners: Any
) -> dict[str, Any] | str:
    """Return the options that set the size, for a tensor that has a batch and channels."""
    dims = input.ndim - 2
    size = None if output_size is None else _per_axis(output_size, dims)
    scale = None if scale_factors is None else _per_axis(scale_factors, dims, REALS)
    if (output_size is None) == (scale_factors is None) or (size is None and scale is None):
        return INVALID
    if not isinstance(align_corners, bool):
        return INVALID
    if scale is not None and not align_corners and keeps_an_axis(input, scale):
        return SCALE
    return {"size": size, "scale_factor": scale, "align_corners": align_corners}


def upsample(
    dims: int,
    input: Tensor,
    output_size: Any,
    align_corners: bool,
    scale_factors: Any,
    composed: bool = False,
) -> Tensor | str:
    if not _are_tensors(input) or input.ndim != dims + 2:
        return INVALID
    if not input.is_floating_point():
        return DTYPE
    options = _size_or_scale(input, output_size, scale_factors, align_corners)
    if isinstance(options, str):
        return options
    return _serve(
        UPSAMPLE,
        {"input": input},
        cast=not composed,
        dims=dims,
        scales=None,
        channels_last=composed_is_channels_last(input) if composed else is_channels_last(input),
        **options,
    )


def resize(
    mode: str,
    dims: int,
    antialias: bool,
    input: Tensor,
    output_size: Any,
    align_corners: bool,
    scale_factors: Any,
) -> Tensor | str:
    if not _are_tensors(input) or input.ndim != dims + 2:
        return INVALID
    # PyTorch interpolates bytes in fixed point, and their levels would change.
    nearest = mode.startswith("nearest")
    if not input.is_floating_point() and not (nearest and input.dtype == torch.uint8):
        return DTYPE
    options = _size_or_scale(input, output_size, scale_factors, align_corners)
    if isinstance(options, str):
        return options
    # PyTorch's kernels differ on whether the scale counts if it doubles a size.
    axes = zip(input.shape[2:], options["scale_factor"] or (), strict=False)
    if nearest and any(2 * n < n * s < 2 * n + 1 for n, s in axes):
        return SCALE
    return _serve(
        RESIZE,
        {"input": input},
        cast=mode != "area",
        mode=mode,
        antialias=antialias,
        layout=None,
        order=None,
        prefilter=None,
        channels_last=is_channels_last(input) and (mode, dims) != ("area", 3),
        **options,
    )


def pick(mode: str, dims: int, input: Tensor, output_size: Any, scale_factors: Any) -> Tensor | str:
    return resize(mode, dims, False, input, output_size, False, scale_factors)


def _average(input: Tensor, size: Any) -> Tensor | str:
    """PyTorch pools adaptively, and takes a signal as an image one pixel high."""
    dims = input.ndim - 2
    size = _per_axis(size, dims)
    if size is None:
        return INVALID
    if all(n == 1 for n in size):
        return "mean"
    if not is_compiling() and _saved_tensors_are_hooked():  # Its pooling saves the input.
        return "checkpoint"
    if dims == 1:
        result = resize("area", 2, False, input.unsqueeze(2), (1, *size), False, None)
        return result if isinstance(result, str) else result.squeeze(2)
    if dims == 3 and autocasts(input, "cpu"):
        input = widened(input)
    return resize("area", dims, False, input, size, False, None)


INTERPOLATIONS = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "area": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "trilinear": (3,),
    "bicubic": (2,),
    **({"lanczos": (2,)} if hasattr(torch._C._nn, "_upsample_lanczos2d_aa") else {}),
}
"""PyTorch's modes, and the numbers of spatial axes that each takes."""


def _is_interpolation(input: Tensor, mode: str, align_corners: Any, antialias: Any) -> bool:
    if not _are_tensors(input) or input.ndim - 2 not in INTERPOLATIONS[mode]:
        return False
    if mode == "lanczos":
        return bool(antialias) and not align_corners and input.is_cpu
    if mode in ("nearest", "nearest-exact", "area") and align_corners is not None:
        return False
    return not antialias or mode in ("bilinear", "bicubic")


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | str:
    if not _is_interpolation(input, mode, align_corners, antialias):
        return INVALID
    dims, corners = input.ndim - 2, False if align_corners is None else align_corners
    if recompute_scale_factor or (mode == "area" and scale_factor is not None):
        if size is not None or _per_axis(scale_factor, dims, REALS) is None:
            return INVALID
        # PyTorch multiplies in the factor's own type: 10 * 0.7 is 7 in float32.
        scale = scale_factor if isinstance(scale_factor, (tuple, list)) else [scale_factor] * dims
        size = [torch.sym_int(n * s) for n, s in zip(input.shape[2:], scale, strict=True)]
        scale_factor = None
    if mode == "area":
        return _average(input, size)
    if antialias or mode not in ("bilinear", "trilinear"):
        return resize(mode, dims, bool(antialias), input, size, corners, scale_factor)
    # The composed form saves tensors that a checkpoint's recomputation would expect of us.
    composed = not input.is_cpu and torch.are_deterministic_algorithms_enabled()
    if composed and not is_compiling() and _saved_tensors_are_hooked():
        return "checkpoint"
    return upsample(dims, input, size, corners, scale_factor, composed)


# ---- max_unpool ----


def max_unpool(
    dims: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Tensor | str:
    kernel, pads = _per_axis(kernel_size, dims), _per_axis(padding, dims)
    steps = kernel if stride is None else _per_axis(stride, dims)
    if kernel is None or steps is None or pads is None or not _are_tensors(input, indices):
        return INVALID
    if input.ndim <= dims or not (output_size is None or isinstance(output_size, (tuple, list))):
        return INVALID
    if indices.dtype != torch.int64 or not input.is_floating_point():
        return DTYPE
    axes = zip(input.shape[-dims:], kernel, steps, pads, strict=True)
    size = tuple([(n - 1) * step + k - 2 * pad for n, k, step, pad in axes])
    if output_size is not None:
        asked = _per_axis(output_size[2:] if len(output_size) == dims + 2 else output_size, dims)
        if asked is None or any(
            abs(a - n) >= step for a, n, step in zip(asked, size, steps, strict=True)
        ):
            return INVALID
        size = asked
    if not all(_is_number(n) for n in size):
        return INVALID
    if dims == 1:  # as an image one pixel wide
        input, indices = input.unsqueeze(-1), indices.unsqueeze(-1)
        size, kernel, steps, pads = (*size, 1), (*kernel, 1), (*steps, 1), (*pads, 0)
    result = _serve(
        MAX_UNPOOL,
        {"input": input, "indices": indices},
        dims=len(size),
        kernel_size=kernel,
        stride=steps,
        padding=pads,
        output_size=size,
        check_indices=True,
        # Of PyTorch's kernels, only the CPU's for images keeps that layout.
        channels_last=input.is_cpu and dims < 3 and is_channels_last(input),
    )
    return result.squeeze(-1) if dims == 1 else result


# ---- cross ----


def linalg_cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor | str:
    if not _are_tensors(input, other) or input.ndim != other.ndim or not _is_number(dim):
        return INVALID
    if input.dtype != other.dtype or input.dtype in (torch.int8, torch.uint8, torch.int16):
        return DTYPE
    return _serve(CROSS, {"x": input, "y": other}, cast=False, axis=dim)


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor | str:
    if not _are_tensors(input, other):
        return INVALID
    if autocasts(input, "cuda"):
        input, other = in_widest({"x": input, "y": other}).values()
    if dim is None:
        axes = [axis for axis, length in enumerate(input.shape) if length == 3]
        return linalg_cross(input, other, dim=axes[0]) if axes else INVALID
    return linalg_cross(input, other, dim=dim)


# ---- deform_conv2d ----


def deform_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor | str:
    tensors = {"input": input, "offset": offset, "weight": weight, "bias": bias, "mask": mask}
    stride, padding = _per_axis((stride_h, stride_w), 2), _per_axis((pad_h, pad_w), 2)
    dilation = _per_axis((dilation_h, dilation_w), 2)
    if stride is None or padding is None or dilation is None or not _are_tensors(*tensors.values()):
        return INVALID
    if (input.ndim, weight.ndim, offset.ndim) != (4, 4, 4):
        return INVALID
    dtypes = {tensor.dtype for tensor in tensors.values()}
    if len(dtypes) > 1 and (torch.float64 in dtypes or not autocasts(input, "cuda")):
        return DTYPE
    taps = weight.shape[2] * weight.shape[3]
    if (input.shape[1], offset.shape[1]) != (groups * weight.shape[1], offset_groups * 2 * taps):
        return INVALID
    return _serve(
        DEFORM_CONV,
        tensors,
        dims=2,
        masked=bool(use_mask),  # torchvision saves a placeholder for a missing mask
        stride=stride,
        padding=padding,
        dilation=dilation,
        im2col_step=None,
        allow_tf32=False,
        channels_last=False,
    )
