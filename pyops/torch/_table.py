"""What PyTorch needs to know of each operator beyond its record.

A checkpoint may record a call under `accelerate` and recompute it on PyTorch. So an operator that
is taken over saves the same tensors as PyTorch's does, in the same order.
"""

from pyops._core.record import Derivative
from pyops._ops import (
    cross,
    deform_attention,
    deform_conv,
    grid_sample,
    max_pool,
    max_unpool,
    resize,
    splat,
    spline_filter,
    upsample,
    warp,
)
from pyops.torch import _rules
from pyops.torch._adapter import Adapter
from pyops.torch._arguments import in_float32, in_widest

CROSS = Adapter(
    cross.CROSS,
    images=False,
    first=Derivative(("y", "x"), _rules.cross_first),
    saved_for={"y": "x", "x": "y"},
)
DEFORM_ATTENTION = Adapter(deform_attention.DEFORM_ATTENTION, images=False)
DEFORM_CONV = Adapter(
    deform_conv.DEFORM_CONV,
    autocast={"cuda": in_float32},
    casts_back=True,
    first=deform_conv.DEFORM_CONV.first._replace(
        saves=("input", "weight", "offset", "mask", "bias")
    ),
)
GRID_SAMPLE = Adapter(
    grid_sample.GRID_SAMPLE,
    autocast={"cpu": in_float32, "cuda": in_widest},
    first=grid_sample.GRID_SAMPLE.first._replace(saves=("grid", "input")),
)
GRID_SAMPLE_TANGENT = Adapter(grid_sample.GRID_SAMPLE_TANGENT)
MAX_POOL = Adapter(max_pool.MAX_POOL)
MAX_UNPOOL = Adapter(
    max_unpool.MAX_UNPOOL,
    autocast={"cpu": in_float32},
    second=Derivative(("indices",), _rules.max_unpool_second),
)
RESIZE = Adapter(resize.RESIZE, autocast={"cuda": in_float32}, follows_upstream=True)
SPLAT = Adapter(splat.SPLAT)
SPLINE_FILTER = Adapter(
    spline_filter.SPLINE_FILTER, autocast={"cuda": in_float32}, follows_upstream=True
)
UPSAMPLE = Adapter(upsample.UPSAMPLE, autocast={"cuda": in_float32}, follows_upstream=True)
WARP = Adapter(warp.WARP)
WARP_TANGENT = Adapter(warp.WARP_TANGENT)
