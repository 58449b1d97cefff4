"""pyops for JAX: functions that work under `jit`, `grad`, `jvp` and `vmap`.

Examples
--------
>>> import jax, pyops.jax
>>> image = jax.numpy.array([[1.0, 2.0, 4.0, 8.0]])
>>> def total(matrix):
...     return pyops.jax.warp(image, matrix, (1, 3), layout="HW").sum()
>>> jax.jit(jax.grad(total))(np.array([[1, 0, 0.5], [0, 1, 0]]))[0].tolist()
[10.0, 0.0, 7.0]
"""

try:
    import jax
except ModuleNotFoundError as error:
    if error.name != "jax":
        raise
    message = "pyops.jax needs JAX: install it with `pip install jax`"
    raise ModuleNotFoundError(message, name="jax") from None

if jax.__version_info__ < (0, 10):
    raise ImportError(
        f"pyops.jax needs JAX 0.10 or later, but this is {jax.__version__}: "
        "upgrade it with `pip install --upgrade jax`"
    )

from pyops.jax._functions import FUNCTIONS as _FUNCTIONS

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
