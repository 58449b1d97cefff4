"""pyops' own arrays on a device."""

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np

from pyops._arrays import dlpack
from pyops._arrays.numpy import NumPy, numpy_dtype
from pyops._arrays.view import Array, Library, Shape, Tensor, View
from pyops._backends import DEVICE_TYPES, HOST, Context, Device
from pyops._library import ffi, lib


class DeviceArray:
    """An array that stays on a device between calls. `to_device` makes one.

    Operators return these when they are given them. Other libraries take them with no copy, through
    DLPack. On CUDA, their work is queued on the default stream.
    """

    __module__ = "pyops"

    def __init__(self, address: int, view: View, owner: object, writable: bool = True) -> None:
        self._address = address
        self._view = view
        self._owner = owner
        self._writable = writable

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self._view.dtype)

    @property
    def backend(self) -> str:
        """The backend whose device holds the array."""
        return self._view.device.backend

    def numpy(self) -> np.ndarray[Any, Any]:
        """Copy the array to the host."""
        host = self._view.like()._replace(device=HOST)
        array, pointer = NumPy().maker(host)()
        source = Tensor(self._view, ffi.cast("void *", self._address))
        copy("numpy", self._view.device, source, Tensor(host, pointer))
        return np.asarray(array)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("a DeviceArray is not copied to the host implicitly: call its numpy()")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceArray cannot be pickled or copied: call its numpy() first")

    def __dlpack_device__(self) -> tuple[int, int]:
        return DEVICE_TYPES[self.backend], self._view.device.id

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is exported only in place: use numpy() for a copy")
        if self.backend == "cuda" and stream not in (None, -1, dlpack.LEGACY_STREAM):
            Context(self._view.device).call("__dlpack__", lib.pyops_synchronize)
        return dlpack.export(self._address, self._view, self)

    def __repr__(self) -> str:
        view = self._view
        return f"DeviceArray(shape={view.shape}, dtype={view.dtype}, device={view.device})"


def copy(caller: str, device: Device, source: Tensor, destination: Tensor) -> None:
    Context(device).call(caller, lib.pyops_copy, source.struct, destination.struct)


class DeviceArrays(Library):
    def inspect(self, array: Array) -> tuple[Hashable, Any, Array]:
        return array._view, ffi.cast("void *", array._address), array

    def view(self, array: DeviceArray) -> View:
        return array._view

    def maker(self, view: View) -> Callable[[], tuple[Array, Any]]:
        context, size = Context(view.device), math.prod(view.shape) * view.itemsize

        def make() -> tuple[Array, Any]:
            memory = ffi.new("void **")
            context.call("DeviceArray", lib.pyops_malloc, size, memory)
            array = DeviceArray(int(ffi.cast("uintptr_t", memory[0])), view, context)
            # At exit the device may be gone already, and takes its memory with it.
            weakref.finalize(array, context.call, "free", lib.pyops_free, memory[0]).atexit = False
            return array, memory[0]

        return make

    def is_writable(self, array: DeviceArray) -> bool:
        return array._writable
