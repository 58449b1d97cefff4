"""pyops for PyTorch: `enable` and `accelerate`, differentiable functions, and deformable layers."""

try:  # This comes first, since it also says if PyTorch is too old.
    from pyops._core import torch_bridge as _bridge  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    message = "pyops.torch needs PyTorch: install it with `pip install torch`"
    raise ModuleNotFoundError(message, name="torch") from None

from pyops.torch._accelerate import accelerate
from pyops.torch._enable import disable, enable
from pyops.torch._functions import (
    cross,
    deform_attention,
    deform_conv2d,
    deform_conv3d,
    grid_sample,
    max_pool2d,
    max_pool3d,
    max_unpool2d,
    max_unpool3d,
    resize,
    splat,
    spline_filter,
    upsample_bilinear,
    upsample_trilinear,
    warp,
)
from pyops.torch._fuse import fuse
from pyops.torch._modules import DeformAttention, DeformConv2d, DeformConv3d
from pyops.torch._run import Run

__all__ = [
    "DeformAttention",
    "DeformConv2d",
    "DeformConv3d",
    "Run",
    "accelerate",
    "cross",
    "deform_attention",
    "deform_conv2d",
    "deform_conv3d",
    "disable",
    "enable",
    "fuse",
    "grid_sample",
    "max_pool2d",
    "max_pool3d",
    "max_unpool2d",
    "max_unpool3d",
    "resize",
    "splat",
    "spline_filter",
    "upsample_bilinear",
    "upsample_trilinear",
    "warp",
]
