"""CuPy arrays. This module is imported only once the caller has passed one."""

from collections.abc import Callable
from typing import Any

import cupy

from pyops._arrays.numpy import element_strides, numpy_dtype
from pyops._arrays.view import Array, Inspected, Library, View, known_dtype
from pyops._backends import Device
from pyops._library import ffi


class CuPy(Library):
    pools_memory = True

    def inspect(self, array: Array) -> Inspected:
        if any(stride % array.itemsize for stride in array.strides):
            array = array.copy()
        memory, geometry = array.data, (array.shape, element_strides(array))
        return (array.dtype, memory.device_id), geometry, ffi.cast("void *", memory.ptr), array

    def view(self, array: Array) -> View:
        device = Device("cuda", array.device.id)
        return View(array.shape, element_strides(array), known_dtype(array.dtype.name), device)

    def maker(self, view: View) -> Callable[[], tuple[Array, Any]]:
        dtype = numpy_dtype(view.dtype)
        strides = tuple(stride * view.itemsize for stride in view.strides)

        def make() -> tuple[Array, Any]:
            with cupy.cuda.Device(view.device.id):
                memory = cupy.empty(view.shape, dtype).data
                array = cupy.ndarray(view.shape, dtype, memory, strides)
            return array, ffi.cast("void *", memory.ptr)

        return make

    def stream(self, device: Device) -> int:
        return int(cupy.cuda.get_current_stream(device.id).ptr)
