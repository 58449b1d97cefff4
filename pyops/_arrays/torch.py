"""PyTorch tensors. This module is imported only once the caller has passed one."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from pyops._arrays.view import Array, Library, RefusedError, View, known_dtype
from pyops._backends import HOST, Device
from pyops._library import ffi

_cast = ffi.cast
_POINTER = ffi.typeof("void *")


class OutOfMemoryError(MemoryError, torch.OutOfMemoryError):
    """Caught by handlers for either library."""


class PyTorch(Library):
    pools_memory = True

    def inspect(self, array: Array) -> tuple[Hashable, Any, Array]:
        if array.requires_grad and torch.is_grad_enabled():
            raise RefusedError(
                ValueError, "requires grad: call pyops.torch to record it, or pass it detached"
            )
        if array.is_conj() or array.is_neg():
            array = array.resolve_conj().resolve_neg()
        try:
            key = (array.shape, array.stride(), array.dtype, array.device)
            return key, _cast(_POINTER, array.data_ptr()), array
        except RuntimeError as error:
            raise RefusedError(TypeError, f"must be a dense tensor with data ({error})") from None

    def view(self, array: Array) -> View:
        if array.device.type not in ("cpu", "cuda"):
            raise RefusedError(ValueError, f"must be on cpu or cuda, got {array.device}")
        device = Device("cuda", array.device.index) if array.is_cuda else HOST
        dtype = known_dtype(str(array.dtype).removeprefix("torch."))
        return View(tuple(array.shape), array.stride(), dtype, device)

    def maker(self, view: View) -> Callable[[], tuple[Array, Any]]:
        shape, strides, dtype = view.shape, view.strides, getattr(torch, view.dtype)
        device = torch.device("cpu" if view.device == HOST else str(view.device))

        def make() -> tuple[Array, Any]:
            try:
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            except RuntimeError as error:
                # On the host, running out of memory is a plain RuntimeError.
                if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                    raise OutOfMemoryError(*error.args) from None
                raise
            return tensor, _cast(_POINTER, tensor.data_ptr())

        return make

    def stream(self, device: Device) -> int:
        # `current_stream` builds an object, which takes a quarter of a small call's time.
        return torch._C._cuda_getCurrentRawStream(device.id)

    def written(self, array: Array, inspected: Array) -> None:
        if inspected is not array:
            array.copy_(inspected)
        else:  # Autograd must notice if it had saved the old values.
            torch.autograd.graph.increment_version(array)
