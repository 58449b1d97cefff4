"""NumPy arrays."""

import math
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np

from pyops._arrays.recycling import lease
from pyops._arrays.view import Array, Library, Shape, View, known_dtype
from pyops._backends import HOST
from pyops._library import ffi

_from_buffer = ffi.from_buffer

# malloc aligns to 16 bytes, so most vector stores would straddle two cache lines. From the second
# size on, it keeps returning its memory to the system and asking for fresh pages.
_CACHE_LINE, _CACHE_LINE_FROM = 64, 1 << 18
_RECYCLED_FROM = 4 << 20


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return dtype
    return np.dtype(name)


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


def _empty_aligned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Allocate an array within whole cache lines."""
    size = math.prod(shape) * dtype.itemsize
    if size >= _RECYCLED_FROM:
        return np.ndarray(shape, dtype, lease(size))
    memory = np.empty(size + 2 * _CACHE_LINE, np.uint8)
    address = int(ffi.cast("uintptr_t", _from_buffer(memory)))
    return np.ndarray(shape, dtype, memory, -address % _CACHE_LINE)


class NumPy(Library):
    def inspect(self, array: Array) -> tuple[Hashable, Any, Array]:
        flags, dtype = array.flags, array.dtype
        if flags.aligned and dtype.isnative:
            key = (array.shape, array.strides, dtype)
            if flags.c_contiguous:
                return key, _from_buffer(array), array
            if not any(stride % dtype.itemsize for stride in array.strides):
                return key, ffi.cast("void *", array.ctypes.data), array
        known_dtype(dtype.name)
        return self.inspect(array.astype(dtype.newbyteorder("=")))

    def view(self, array: Array) -> View:
        dtype = known_dtype(array.dtype.name)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(array.shape, strides, dtype, HOST)

    def maker(self, view: View) -> Callable[[], tuple[Array, Any]]:
        dtype, order = numpy_dtype(view.dtype), view.memory_order()
        shape = tuple(view.shape[axis] for axis in order)
        axes = None if order == sorted(order) else tuple(map(order.index, range(len(order))))
        large = math.prod(shape) * dtype.itemsize >= _CACHE_LINE_FROM
        empty = _empty_aligned if large else np.empty

        def make() -> tuple[Array, Any]:
            array = empty(shape, dtype)
            return array if axes is None else array.transpose(axes), _from_buffer(array)

        return make

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)
