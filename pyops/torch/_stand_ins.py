"""Stand-ins for PyTorch's and torchvision's functions, with their signatures.

A stand-in returns what the original would, with the same dtype and strides, and saves the same
tensors for backward. It returns None for a call that the original must get instead: one with an
option that pyops lacks, or one that PyTorch rejects although pyops would accept it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from pyops.torch import _cross, _deform_conv, _grid_sample, _max_unpool, _upsample
from pyops.torch import _library as lib
from pyops.torch._grid_sample import ATEN_MODES, ATEN_PADDINGS


def _one_floating_type(first: Tensor, *others: Tensor) -> bool:
    return first.is_floating_point() and all(other.dtype == first.dtype for other in others)


def _is_usual_size(value: Any) -> bool:
    """PyTorch rejects most of the other forms that pyops takes: arrays, ranges and bools."""
    return isinstance(value, (tuple, list)) or not isinstance(value, (bool, Iterable))


# ---- grid_sample ----


def _sample(input: Tensor, grid: Tensor, mode: str, padding: str, corners: bool) -> Tensor | None:
    known = mode in ATEN_MODES and padding in ATEN_PADDINGS and isinstance(corners, bool)
    if not known or (mode, input.ndim) == ("bicubic", 5) or input.shape[0] != grid.shape[0]:
        return None
    if not _one_floating_type(input, grid):
        return None
    options = (mode, padding, corners, "normalized", 0)
    result: Tensor = _grid_sample.forward(input, grid, *options, False, lib.chosen_backend(), True)
    return result


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor | None:
    corners = False if align_corners is None else align_corners
    return _sample(*_grid_sample.autocast(input, grid), mode, padding_mode, corners)


def grid_sampler(
    dims: int | None,
    input: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Tensor | None:
    if dims not in (None, input.ndim - 2) or min(interpolation_mode, padding_mode) < 0:
        return None
    if dims is None or input.is_cpu:  # CUDA autocast leaves the forms for one rank alone
        input, grid = _grid_sample.autocast(input, grid)
    options = (ATEN_MODES[interpolation_mode], ATEN_PADDINGS[padding_mode], align_corners)
    return _sample(input, grid, *options)


# ---- interpolate ----


def _saved_tensors_are_hooked() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("a probe"):
            return False
    except RuntimeError:
        return True


def upsample(
    dims: int,
    input: Tensor,
    output_size: Any,
    align_corners: bool,
    scale_factors: Any,
    cast: bool = True,
) -> Tensor | None:
    if (
        input.ndim != dims + 2
        or not input.is_floating_point()
        or not isinstance(align_corners, bool)
    ):
        return None
    size = scale = None
    if output_size is not None:
        size = lib.per_axis("interpolate", "size", output_size, dims)
    if scale_factors is not None:
        scale = lib.per_axis("interpolate", "scale_factor", scale_factors, dims, real=True)
        # PyTorch's kernels differ on whether an axis that keeps its size is copied.
        axes = zip(input.shape[2:], scale, strict=True)
        if not align_corners and any(n < n * s < n + 1 for n, s in axes):
            return None
    input = _upsample.autocast(input) if cast else input
    how = (lib.chosen_backend(), lib.is_channels_last(input), True)
    result: Tensor = _upsample.forward(input, size, dims, scale, None, align_corners, *how)
    return result


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    dims = 2 if mode == "bilinear" else 3
    # For a deterministic gradient on a GPU, PyTorch composes this from other operators. That form
    # ignores autocast, and saves tensors that a checkpoint's recomputation would expect of us.
    composed = not input.is_cpu and torch.are_deterministic_algorithms_enabled()
    if composed and not is_compiling() and _saved_tensors_are_hooked():
        return None
    if antialias or not (_is_usual_size(size) and _is_usual_size(scale_factor)):
        return None
    if recompute_scale_factor:
        if size is not None:
            return None
        scale = lib.per_axis("interpolate", "scale_factor", scale_factor, dims, real=True)
        size = [torch.sym_int(n * s) for n, s in zip(input.shape[2:], scale, strict=True)]
        scale_factor = None
    corners = False if align_corners is None else align_corners
    return upsample(dims, input, size, corners, scale_factor, cast=not composed)


# ---- max_unpool ----


def max_unpool(
    dims: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor | None:
    # Checking the indices waits for the device, which a CUDA graph cannot do.
    if input.is_cuda and not is_compiling() and torch.cuda.is_current_stream_capturing():
        return None
    if indices.dtype != torch.int64 or not (
        input.is_floating_point() and _is_usual_size(output_size)
    ):
        return None
    window = _max_unpool.window_of("max_unpool", dims, kernel_size, stride, padding)
    size = default = _max_unpool.default_size(input, *window)
    if output_size is not None:
        size = list(output_size[2:] if len(output_size) == dims + 2 else output_size)
        if any(abs(n - d) >= step for n, d, step in zip(size, default, window[1], strict=True)):
            return None
    if dims == 1:  # as an image one pixel wide
        input, indices, size = input.unsqueeze(-1), indices.unsqueeze(-1), [*size, 1]
        window = [[*steps, last] for steps, last in zip(window, (1, 1, 0), strict=True)]
    input = _max_unpool.autocast(input)
    # Of PyTorch's kernels, only the CPU's for images keeps that layout.
    channels_last = input.is_cpu and dims < 3 and lib.is_channels_last(input)
    how = (True, channels_last, lib.chosen_backend(), True)
    result: Tensor = _max_unpool.forward(input, indices, *window, size, *how)
    return result.squeeze(-1) if dims == 1 else result


# ---- cross ----


def linalg_cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor | None:
    if input.ndim != other.ndim or input.dtype != other.dtype:
        return None
    result: Tensor = _cross.forward(input, other, dim, lib.chosen_backend(), True)
    return result


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor | None:
    if lib.autocasts(input, "cuda"):
        input, other = lib.promoted(input, other)
    return linalg_cross(input, other, dim=_cross.first_axis_of_3(input) if dim is None else dim)


# ---- deform_conv2d ----


def deform_conv2d(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> Tensor | None:
    *window, groups, offset_groups, use_mask = options
    tensors = (input, offset, weight, bias, mask)
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) > 1 and (torch.float64 in dtypes or not lib.autocasts(input, "cuda")):
        return None
    taps = weight.shape[2] * weight.shape[3]
    if (input.shape[1], offset.shape[1]) != (groups * weight.shape[1], offset_groups * 2 * taps):
        return None
    how = (None, False, False, lib.chosen_backend(), True)
    return _deform_conv.run(tensors, use_mask, window[0:2], window[2:4], window[4:6], *how)


# ---- The table ----

StandIn = tuple[str, Callable[..., Tensor | None]]  # the pyops function's name, and the stand-in
_aten = torch.ops.aten

_STAND_INS: dict[Any, StandIn] = {
    functional.grid_sample: ("grid_sample", grid_sample),
    torch.grid_sampler: ("grid_sample", partial(grid_sampler, None)),
    torch.grid_sampler_2d: ("grid_sample", partial(grid_sampler, 2)),
    torch.grid_sampler_3d: ("grid_sample", partial(grid_sampler, 3)),
    functional.max_unpool1d: ("max_unpool2d", partial(max_unpool, 1)),
    functional.max_unpool2d: ("max_unpool2d", partial(max_unpool, 2)),
    functional.max_unpool3d: ("max_unpool3d", partial(max_unpool, 3)),
    torch.cross: ("cross", cross),
    Tensor.cross: ("cross", cross),
    torch.linalg.cross: ("cross", linalg_cross),
    # The forms that an exported program calls.
    _aten.grid_sampler.default: ("grid_sample", partial(grid_sampler, None)),
    _aten.upsample_bilinear2d.vec: ("upsample_bilinear", partial(upsample, 2)),
    _aten.upsample_trilinear3d.vec: ("upsample_trilinear", partial(upsample, 3)),
    _aten.cross.default: ("cross", cross),
    _aten.linalg_cross.default: ("cross", linalg_cross),
}
_INTERPOLATE = functional.interpolate
# torchvision need not be installed, and may be imported later, so its operator is known by name.
_DEFORM_CONV_NAMES = ("deform_conv2d", "deform_conv2d.default")
NAMES = {*(function.__name__ for function in (*_STAND_INS, _INTERPOLATE)), *_DEFORM_CONV_NAMES}


def find(function: Any, options: dict[str, Any]) -> StandIn | None:
    """Return the stand-in for a call, or None if the call is none of pyops' business."""
    if function is _INTERPOLATE:
        mode = options.get("mode")
        return (f"upsample_{mode}", interpolate) if mode in ("bilinear", "trilinear") else None
    if function.__name__ in _DEFORM_CONV_NAMES:
        is_torchvision = str(function).startswith("torchvision.")
        return ("deform_conv2d", deform_conv2d) if is_torchvision else None
    return _STAND_INS.get(function)
