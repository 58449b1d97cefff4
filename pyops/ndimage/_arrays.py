"""Arrays on their way to the kernels and back: their library, precision and rounding."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pyops._arrays import LIBRARIES
from pyops._arrays.view import Array, Shape, View
from pyops._backends import HOST
from pyops._core.call import single
from pyops._ops.resize import ZOOM

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# What the kernels read and write as it is.
NATIVE = {np.dtype(code): np.dtype(code).name for code in "fdbBhH"}

_MANY_ELEMENTS = 1 << 16

# The options of a zoom that moves nothing.
_UNMOVED = {
    **dict.fromkeys(("lead", "step", "start")),
    "order": 0,
    "prefilter": False,
    "extension": "edge",
    "fill_value": 0,
}


def namespace(array: Array) -> Any:
    """Return CuPy for one of its arrays, and NumPy for anything else."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy and isinstance(array, cupy.ndarray) else np


def empty(like: Array, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Make a C-ordered array beside `like`. Fresh pages would cost as much as filling them does."""
    xp = namespace(like)
    if xp is not np:
        with like.device:
            return xp.empty(shape, dtype)
    plain = dtype.char in "?bBhHiIlLfdFD" and dtype.isnative
    if math.prod(shape) < _MANY_ELEMENTS or not plain or min(shape) < 0:
        return np.empty(shape, dtype)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return LIBRARIES[np.ndarray].maker(View(shape, strides, dtype.name, HOST))()[0]


def beside(like: Array, values: Array) -> Array:
    """Bring a NumPy array to where `like` is."""
    xp = namespace(like)
    if xp is np:
        return values
    with like.device:
        return xp.asarray(values)


def precision(source: np.dtype[Any], target: np.dtype[Any]) -> np.dtype[Any]:
    """Integer results are worked out in float64, so that they round as SciPy's do."""
    return FLOAT32 if target.char == "f" and source.char in "f?bBhH" else FLOAT64


def copy(source: Array, target: Array) -> Array:
    """Copy between any layouts, with threads. Types that differ must both be NATIVE."""
    if not 1 <= source.ndim <= 5 or source.size == 0:
        if source.size == 0 or source.dtype == target.dtype:
            target[...] = source
            return target
        flat = copy(source.reshape(-1), empty(target, (target.size,), target.dtype))
        return copy(flat.reshape(target.shape), target)
    layout = ("W", "HW", "DHW", "NDHW", "NCDHW")[source.ndim - 1]
    dtype = None if source.dtype == target.dtype else NATIVE[target.dtype]
    options = {**_UNMOVED, "size": source.shape[-3:], "layout": layout, "dtype": dtype}
    return single(ZOOM.forward, (source,), options, target, None)


def as_type(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return the array itself if it has that type, and otherwise a C-ordered copy."""
    if array.dtype == dtype:
        return array
    if not array.dtype.isnative:
        return as_type(array.astype(array.dtype.newbyteorder("=")), dtype)
    if array.dtype not in NATIVE:
        return in_c_order(array).astype(dtype)
    return copy(array, empty(array, array.shape, dtype))


def in_c_order(array: Array) -> Array:
    """Return the values in C order and the machine's byte order."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.flags.c_contiguous:
        return array
    return copy(array, empty(array, array.shape, array.dtype))


def rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    """Convert floats as SciPy does: integers saturate, and halves go away from 0."""
    xp = namespace(values)
    if dtype.kind == "b":
        return xp.abs(values) >= 1
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    away = xp.nan_to_num(values + xp.copysign(0.5, values))
    # As a float, the largest 64-bit integer is one too large.
    whole = xp.clip(away, float(least), math.nextafter(most + 1, 0)).astype(dtype)
    whole[away >= float(most)] = most
    return whole


def stored(value: float, dtype: np.dtype[Any]) -> Any:
    """Return the number that an array of that type gets for `value`."""
    return value if dtype == FLOAT64 else rounded(np.array([value]), dtype)[0].item()


def write(out: Array, shape: Shape, dtype: np.dtype[Any], fill: Callable[[Array], Any]) -> None:
    """Have `fill` write to an array of that shape and type, whose values end up in `out`.

    The shape differs from that of `out` by merged axes, or by axes of length 1.
    """
    xp = namespace(out)
    writable = out.dtype.isnative and (xp is not np or out.flags.aligned)
    if writable and out.dtype == dtype:
        view = out if out.shape == shape else out.reshape(shape)
        if view is out or out.flags.c_contiguous or xp.may_share_memory(view, out):
            fill(view)
            return
    values = empty(out, shape, dtype)
    fill(values)
    values = values.reshape(out.shape)
    if writable and dtype in NATIVE and out.dtype in NATIVE:
        copy(values, out)
    else:
        out[...] = values if dtype.char == out.dtype.char else rounded(values, out.dtype)
