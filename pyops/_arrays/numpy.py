"""NumPy arrays."""

import math
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from pyops._arrays.masks import refuse_masked
from pyops._arrays.recycling import leaser, with_room
from pyops._arrays.view import Array, Inspected, Library, RefusedError, Shape, View, known_dtype
from pyops._backends import HOST
from pyops._library import ffi

_from_buffer = ffi.from_buffer
_FIRST = (slice(1),)
_dtype: Callable[[str], np.dtype[Any]] = cache(np.dtype)

# Larger results do not come from malloc. It aligns to 16 bytes, so that most vector stores would
# straddle two cache lines, and it keeps returning memory to the system and asking for fresh pages.
_RECYCLED_FROM = 1 << 18


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return _dtype(name)
    try:
        import ml_dtypes
    except ModuleNotFoundError as error:
        message = "NumPy has bfloat16 only through ml_dtypes: `pip install ml_dtypes`"
        raise ModuleNotFoundError(message, name=error.name) from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def element_strides(array: Array) -> Shape:
    size = array.itemsize
    return tuple([stride // size for stride in array.strides])


def as_numpy(values: Array) -> Array:
    """Convert as `np.asarray` does, but drop no mask."""
    if hasattr(values, "__dask_graph__"):  # Its `__array__` would drop one.
        values = values.compute()
    refuse_masked(values)
    try:
        array = with_room(np.asanyarray, values)
    except ValueError as error:
        raise RefusedError(ValueError, f"is not a regular array: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise RefusedError(TypeError, f"cannot be read as an array: {error}") from None
    if array.ndim == 0 and array.dtype.kind in "OSU" and array is not values:
        raise RefusedError(TypeError, f"must be an array, got {type(values).__name__}")
    if array is not values:  # Its `__array__` may have made a masked one, as netCDF's does.
        refuse_masked(array)
    return np.asarray(array)


def over_memory(address: int, view: View, owner: object, writable: bool) -> Array:
    """Wrap memory that `owner` keeps alive, as unsigned integers if NumPy lacks its dtype."""
    interface = {
        "version": 3,
        "data": (address or 1, not writable),  # NumPy reads 0 as "no address given".
        "shape": view.shape,
        "strides": tuple(stride * view.itemsize for stride in view.strides),
        "typestr": np.dtype(view.dtype.replace("bfloat", "uint")).str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


class NumPy(Library):
    def inspect(self, array: Array) -> Inspected:
        flags, dtype = array.flags, array.dtype
        if flags.aligned and dtype.isnative:
            if flags.c_contiguous:
                return dtype, (array.shape, None), _from_buffer(array), array
            size = dtype.itemsize
            if size == dtype.alignment or not any(stride % size for stride in array.strides):
                first = array[_FIRST * array.ndim]  # `array.ctypes` takes five times as long.
                return dtype, (array.shape, element_strides(array)), _from_buffer(first), array
        known_dtype(dtype.name)
        return self.inspect(with_room(array.astype, dtype.newbyteorder("=")))

    def view(self, array: Array) -> View:
        return View(array.shape, element_strides(array), known_dtype(array.dtype.name), HOST)

    def maker(self, view: View) -> Callable[[], tuple[Array, Any]]:
        shape, strides, name, _ = view
        dtype, axes = numpy_dtype(name), None
        if sorted(strides, reverse=True) != [*strides]:
            order = view.memory_order()
            shape = tuple(map(shape.__getitem__, order))
            axes = tuple(map(order.index, range(len(order))))
        size = math.prod(shape) * dtype.itemsize
        lease = leaser(size) if size >= _RECYCLED_FROM else None

        def make() -> tuple[Array, Any]:
            array = np.ndarray(shape, dtype, lease()) if lease else np.empty(shape, dtype)
            return array if axes is None else array.transpose(axes), _from_buffer(array)

        return make

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)
