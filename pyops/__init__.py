"""Fast spatial sampling operators, forward and backward.

Shapes are written channels-first. Arguments may be NumPy arrays of any layout, nested lists, or
PyTorch, CuPy and other DLPack arrays. Results come back in the library of the first argument.
"""

from pyops import xpu
from pyops._arrays.device import DeviceArray
from pyops._arrays.recycling import release_memory
from pyops._backends import BackendInfo, available_backends, backend_info, get_backend, use_backend
from pyops._library import VERSION, BackendError
from pyops._ops.cross import CrossGrads, cross, cross_backward
from pyops._ops.deform_attention import (
    DeformAttentionGrads,
    deform_attention,
    deform_attention_backward,
)
from pyops._ops.deform_conv import (
    DeformConvGrads,
    deform_conv2d,
    deform_conv2d_backward,
    deform_conv3d,
    deform_conv3d_backward,
)
from pyops._ops.grid_sample import GridSampleGrads, grid_sample, grid_sample_backward
from pyops._ops.max_pool import max_pool2d, max_pool2d_backward, max_pool3d, max_pool3d_backward
from pyops._ops.max_unpool import (
    max_unpool2d,
    max_unpool2d_backward,
    max_unpool3d,
    max_unpool3d_backward,
)
from pyops._ops.resize import resize, resize_backward
from pyops._ops.splat import SplatGrads, splat, splat_backward
from pyops._ops.spline_filter import spline_filter, spline_filter_backward
from pyops._ops.upsample import (
    upsample_bilinear,
    upsample_bilinear_backward,
    upsample_trilinear,
    upsample_trilinear_backward,
)
from pyops._ops.warp import WarpGrads, warp, warp_backward
from pyops._to_device import to_device

__version__ = VERSION

__all__ = [
    "BackendError",
    "BackendInfo",
    "CrossGrads",
    "DeformAttentionGrads",
    "DeformConvGrads",
    "DeviceArray",
    "GridSampleGrads",
    "SplatGrads",
    "WarpGrads",
    "available_backends",
    "backend_info",
    "cross",
    "cross_backward",
    "deform_attention",
    "deform_attention_backward",
    "deform_conv2d",
    "deform_conv2d_backward",
    "deform_conv3d",
    "deform_conv3d_backward",
    "get_backend",
    "grid_sample",
    "grid_sample_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "max_pool3d_backward",
    "max_unpool2d",
    "max_unpool2d_backward",
    "max_unpool3d",
    "max_unpool3d_backward",
    "release_memory",
    "resize",
    "resize_backward",
    "splat",
    "splat_backward",
    "spline_filter",
    "spline_filter_backward",
    "to_device",
    "upsample_bilinear",
    "upsample_bilinear_backward",
    "upsample_trilinear",
    "upsample_trilinear_backward",
    "use_backend",
    "warp",
    "warp_backward",
    "xpu",
]
