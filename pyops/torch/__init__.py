"""pyops for PyTorch: differentiable functions, deformable layers, and `accelerate`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    message = "pyops.torch needs PyTorch: install it with `pip install torch`"
    raise ModuleNotFoundError(message, name="torch") from None

from pyops.torch._accelerate import Run, accelerate
from pyops.torch._cross import cross
from pyops.torch._deform_conv import deform_conv2d, deform_conv3d
from pyops.torch._grid_sample import grid_sample
from pyops.torch._max_pool import max_pool2d, max_pool3d
from pyops.torch._max_unpool import max_unpool2d, max_unpool3d
from pyops.torch._modules import DeformConv2d, DeformConv3d
from pyops.torch._upsample import upsample_bilinear, upsample_trilinear

__all__ = [
    "DeformConv2d",
    "DeformConv3d",
    "Run",
    "accelerate",
    "cross",
    "deform_conv2d",
    "deform_conv3d",
    "grid_sample",
    "max_pool2d",
    "max_pool3d",
    "max_unpool2d",
    "max_unpool3d",
    "upsample_bilinear",
    "upsample_trilinear",
]
