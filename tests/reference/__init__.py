"""What each operator computes, in plain float64 NumPy.

The functions take the arguments of their pyops namesakes and serve 2-D and 3-D alike. They check
nothing, and a backward function returns every gradient, in a dict if there are several.
"""

from .cross import cross, cross_backward
from .deform_conv import deform_conv, deform_conv_backward
from .grid_sample import grid_sample, grid_sample_backward
from .max_pool import max_pool, max_pool_backward
from .max_unpool import max_unpool, max_unpool_backward
from .upsample import upsample, upsample_backward

__all__ = [
    "cross",
    "cross_backward",
    "deform_conv",
    "deform_conv_backward",
    "grid_sample",
    "grid_sample_backward",
    "max_pool",
    "max_pool_backward",
    "max_unpool",
    "max_unpool_backward",
    "upsample",
    "upsample_backward",
]
