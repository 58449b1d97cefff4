"""A module for each operator, with its record and its plain functions."""

from pyops._ops.cross import CROSS
from pyops._ops.deform_attention import DEFORM_ATTENTION
from pyops._ops.deform_conv import DEFORM_CONV
from pyops._ops.grid_sample import GRID_SAMPLE
from pyops._ops.max_pool import MAX_POOL
from pyops._ops.max_unpool import MAX_UNPOOL
from pyops._ops.resize import RESIZE
from pyops._ops.upsample import UPSAMPLE
from pyops._ops.warp import WARP

OPERATORS = (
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
