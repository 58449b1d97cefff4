"""pyops for PaddlePaddle: functions with first derivatives, in eager mode.

Examples
--------
>>> import paddle, pyops.paddle
>>> image = paddle.to_tensor([[1.0, 2.0, 4.0, 8.0]])
>>> matrix = paddle.to_tensor([[1, 0, 0.5], [0, 1, 0]], stop_gradient=False)
>>> pyops.paddle.warp(image, matrix, (1, 3), layout="HW").sum().backward()
>>> matrix.grad[0].tolist()
[10.0, 0.0, 7.0]
"""

try:
    import paddle
except ModuleNotFoundError as error:
    if error.name != "paddle":
        raise
    message = "pyops.paddle needs Paddle: install it with `pip install paddlepaddle`"
    raise ModuleNotFoundError(message, name="paddle") from None

# A development build calls itself 0.0.0.
if (0, 0) < tuple(map(int, paddle.version.full_version.split(".")[:2])) < (3, 3):
    raise ImportError(
        f"pyops.paddle needs Paddle 3.3 or later, but this is {paddle.version.full_version}: "
        "upgrade it with `pip install --upgrade paddlepaddle`"
    )

from pyops.paddle._functions import FUNCTIONS as _FUNCTIONS

cross = _FUNCTIONS.cross
deform_attention = _FUNCTIONS.deform_attention
deform_conv2d = _FUNCTIONS.deform_conv2d
deform_conv3d = _FUNCTIONS.deform_conv3d
grid_sample = _FUNCTIONS.grid_sample
max_pool2d = _FUNCTIONS.max_pool2d
max_pool3d = _FUNCTIONS.max_pool3d
max_unpool2d = _FUNCTIONS.max_unpool2d
max_unpool3d = _FUNCTIONS.max_unpool3d
resize = _FUNCTIONS.resize
splat = _FUNCTIONS.splat
spline_filter = _FUNCTIONS.spline_filter
upsample_bilinear = _FUNCTIONS.upsample_bilinear
upsample_trilinear = _FUNCTIONS.upsample_trilinear
warp = _FUNCTIONS.warp

__all__ = [
    "cross",
    "deform_attention",
    "deform_conv2d",
    "deform_conv3d",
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
