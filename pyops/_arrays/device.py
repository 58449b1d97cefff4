"""pyops' own arrays on a device."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from pyops._arrays import dlpack
from pyops._arrays.numpy import NumPy, numpy_dtype
from pyops._arrays.recycling import with_room
from pyops._arrays.view import Array, Inspected, Library, Shape, Tensor, View
from pyops._backends import DEVICE_TYPES, HOST, Context, Device
from pyops._library import ffi, lib


@dataclass
class _Allocation:
    context: Context
    pointer: Any
    exported: bool = False

    def free(self) -> None:
        """Free the memory in the default stream's order. A consumer may be using any stream."""
        if self.exported:
            self.context.call("free", lib.pyops_synchronize_device)
        self.context.call("free", lib.pyops_free, self.pointer)


class DeviceArray:
    """An array that stays on a device between calls. `to_device` makes one.

    Operators return these when they are given them. Other libraries take them with no copy, through
    DLPack. On CUDA, their work is queued on the default stream.
    """

    __module__ = "pyops"

    def __init__(
        self,
        address: int,
        view: View,
        owner: object,
        writable: bool = True,
        written: Callable[[], None] | None = None,
    ) -> None:
        self._address = address
        self._view = view
        self._owner = owner
        self._writable = writable
        self._written = written  # tells the library that the array is borrowed from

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
        host = self._view.copied_to(HOST)
        array, pointer = with_room(NumPy().maker(host))
        _copy("numpy", self._view, self._pointer, host, pointer)
        return np.asarray(array)

    @property
    def _pointer(self) -> Any:
        return ffi.cast("void *", self._address)

    def _order_before(self, stream: int | None) -> None:
        """Make what has been queued for this array visible to later work on `stream`."""
        if self.backend == "cuda" and stream and stream > dlpack.LEGACY_STREAM:
            Context(self._view.device).call("DeviceArray", lib.pyops_synchronize)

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
        here = dl_device is None or tuple(dl_device) == self.__dlpack_device__()
        if not here and tuple(dl_device or ()) != (DEVICE_TYPES["cpu"], 0):
            raise BufferError(f"a DeviceArray goes to the host or stays, got device {dl_device}")
        if not here and copy is not None and not copy:
            raise BufferError(
                f"a DeviceArray on {self._view.device} reaches the host only by a copy"
            )
        device = self._view.device if here else HOST
        dlpack.check_stream(stream, device)
        array = (
            copy_to("__dlpack__", self._view, self._pointer, device) if copy or not here else self
        )
        array._order_before(stream)
        if isinstance(array._owner, _Allocation):
            array._owner.exported = True
        return dlpack.export(array._address, array._view, array, max_version, array is not self)

    def __repr__(self) -> str:
        view = self._view
        return f"DeviceArray(shape={view.shape}, dtype={view.dtype}, device={view.device})"


def _copy(caller: str, source: View, read: Any, target: View, write: Any) -> None:
    """Copy within a device, or between it and the host."""
    tensors = Tensor(source, read), Tensor(target, write)
    context = Context(target.device if source.device == HOST else source.device)
    with_room(context.call, caller, lib.pyops_copy, *(tensor.struct for tensor in tensors))


def copy_to(caller: str, view: View, pointer: Any, device: Device) -> DeviceArray:
    """Copy an array from any device to any other, through the host if need be."""
    if HOST not in (view.device, device) and view.device != device:
        staged = copy_to(caller, view, pointer, HOST)
        return copy_to(caller, staged._view, staged._pointer, device)
    target = view.copied_to(device)
    result, memory = with_room(DeviceArrays().maker(target))
    _copy(caller, view, pointer, target, memory)
    return result


class DeviceArrays(Library):
    def inspect(self, array: Array) -> Inspected:
        shape, strides, dtype, device = array._view
        return (dtype, device), (shape, strides), ffi.cast("void *", array._address), array

    def view(self, array: DeviceArray) -> View:
        return array._view

    def maker(self, view: View) -> Callable[[], tuple[DeviceArray, Any]]:
        context, size = Context(view.device), math.prod(view.shape) * view.itemsize

        def make() -> tuple[DeviceArray, Any]:
            memory = ffi.new("void **")
            context.call("DeviceArray", lib.pyops_malloc, size, memory)
            allocation = _Allocation(context, memory[0])
            array = DeviceArray(int(ffi.cast("uintptr_t", memory[0])), view, allocation)
            # At exit the device may be gone already, and takes its memory with it.
            weakref.finalize(array, allocation.free).atexit = False
            return array, memory[0]

        return make

    def is_writable(self, array: DeviceArray) -> bool:
        return array._writable

    def written(self, array: DeviceArray, inspected: DeviceArray) -> None:
        if array._written:
            array._written()
