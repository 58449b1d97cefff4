"""The one table of what `enable` and `accelerate` take over."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import pyops
from pyops.torch import _stand_ins as stand_ins

StandIn = Callable[..., Tensor | str]


class Served(NamedTuple):
    forward: tuple[str, ...]
    """The operators that get kernels of the bridge under `enable`, and whose calls are counted."""
    backward: tuple[str, ...]
    """The same, not counted. PyTorch composes some gradients from other operators instead."""
    functions: dict[Any, StandIn]
    """What leads to those operators, with the stand-in that `accelerate` calls in its place.

    `interpolate` is known by its mode. torchvision need not be there, so it is known by name.
    """


_aten = torch.ops.aten  # for the forms that an exported program calls

# The operators behind the other modes of `interpolate`, with the stand-ins for their `vec` forms.
_RESIZES: dict[str, StandIn] = {
    **{f"upsample_nearest{n}d": partial(stand_ins.pick, "nearest", n) for n in (1, 2, 3)},
    **{
        f"_upsample_nearest_exact{n}d": partial(stand_ins.pick, "nearest-exact", n)
        for n in (1, 2, 3)
    },
    "upsample_linear1d": partial(stand_ins.resize, "linear", 1, False),
    "upsample_bicubic2d": partial(stand_ins.resize, "bicubic", 2, False),
    **{
        f"_upsample_{mode}2d_aa": partial(stand_ins.resize, mode, 2, True)
        for mode in ("bilinear", "bicubic", "lanczos")
        if mode in stand_ins.INTERPOLATIONS
    },
}
_RESIZING = (*_RESIZES, "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")

SERVED = {
    "grid_sample": Served(
        ("aten::grid_sampler_2d", "aten::grid_sampler_3d", "aten::cudnn_grid_sampler"),
        (
            "aten::grid_sampler_2d_backward",
            "aten::grid_sampler_3d_backward",
            "aten::cudnn_grid_sampler_backward",
        ),
        {
            functional.grid_sample: stand_ins.grid_sample,
            torch.grid_sampler: partial(stand_ins.grid_sampler, None),
            torch.grid_sampler_2d: partial(stand_ins.grid_sampler, 2),
            torch.grid_sampler_3d: partial(stand_ins.grid_sampler, 3),
            _aten.grid_sampler.default: partial(stand_ins.grid_sampler, None),
        },
    ),
    "upsample_bilinear": Served(
        ("aten::upsample_bilinear2d",),
        ("aten::upsample_bilinear2d_backward",),
        {
            "interpolate bilinear": stand_ins.interpolate,
            _aten.upsample_bilinear2d.vec: partial(stand_ins.upsample, 2),
        },
    ),
    "upsample_trilinear": Served(
        ("aten::upsample_trilinear3d",),
        ("aten::upsample_trilinear3d_backward",),
        {
            "interpolate trilinear": stand_ins.interpolate,
            _aten.upsample_trilinear3d.vec: partial(stand_ins.upsample, 3),
        },
    ),
    "resize": Served(
        tuple(f"aten::{name}" for name in _RESIZING),
        tuple(f"aten::{name}_backward" for name in _RESIZING),
        {
            "interpolate antialiased": stand_ins.interpolate,
            **{
                f"interpolate {mode}": stand_ins.interpolate
                for mode in stand_ins.INTERPOLATIONS
                if mode not in ("bilinear", "trilinear")
            },
            **{getattr(_aten, name).vec: stand_in for name, stand_in in _RESIZES.items()},
        },
    ),
    "max_unpool2d": Served(
        ("aten::max_unpool2d",),
        (),
        {
            functional.max_unpool1d: partial(stand_ins.max_unpool, 1),
            functional.max_unpool2d: partial(stand_ins.max_unpool, 2),
        },
    ),
    "max_unpool3d": Served(
        ("aten::max_unpool3d",), (), {functional.max_unpool3d: partial(stand_ins.max_unpool, 3)}
    ),
    "cross": Served(
        ("aten::linalg_cross",),
        (),
        {
            torch.cross: stand_ins.cross,
            Tensor.cross: stand_ins.cross,
            torch.linalg.cross: stand_ins.linalg_cross,
            _aten.cross.default: stand_ins.cross,
            _aten.linalg_cross.default: stand_ins.linalg_cross,
        },
    ),
    "deform_conv2d": Served(
        ("torchvision::deform_conv2d",),
        ("torchvision::_deform_conv2d_backward",),
        {
            "torchvision.deform_conv2d": stand_ins.deform_conv2d,
            "torchvision.deform_conv2d.default": stand_ins.deform_conv2d,
        },
    ),
}
"""By the name of pyops' function, under which `Run` counts."""

_STAND_INS = {
    function: (name, stand_in)
    for name, served in SERVED.items()
    for function, stand_in in served.functions.items()
}
_INTERPOLATE = functional.interpolate
_BY_NAME = {key.partition(".")[2] for key in _STAND_INS if isinstance(key, str) and "." in key}
NAMES = {"interpolate", *_BY_NAME, *(f.__name__ for f in _STAND_INS if not isinstance(f, str))}
"""The `__name__` of every function that may have a stand-in."""


def find(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, StandIn] | None:
    """Return the name and the stand-in for a call, or None if it is none of pyops' business."""
    if function is _INTERPOLATE:
        # An eager call names all options. Compiled code passes them as its caller did.
        mode = args[3] if len(args) > 3 else kwargs.get("mode", "nearest")
        antialias = args[6] if len(args) > 6 else kwargs.get("antialias")
        if not isinstance(mode, str) or mode not in stand_ins.INTERPOLATIONS:
            return None
        smooth = mode == "bilinear" and antialias
        return _STAND_INS["interpolate antialiased" if smooth else f"interpolate {mode}"]
    return _STAND_INS.get(str(function) if function.__name__ in _BY_NAME else function)


@cache
def has_cuda() -> bool:
    return pyops.backend_info("cuda").available
