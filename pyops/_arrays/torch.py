"""PyTorch tensors. This module is imported only once the caller has passed one."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._C import _functorch
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

from pyops._arrays.view import Array, Inspected, Library, RefusedError, View, known_dtype
from pyops._backends import HOST, Device
from pyops._library import ffi

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_cast = ffi.cast
_POINTER = ffi.typeof("void *")
# The address of a tensor without memory is its offset from null. Real ones are mostly far higher.
_LARGEST_OFFSET = 1 << 40
_is_tracing = torch._C._is_tracing
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_modes = torch._C._is_torch_function_mode_enabled
_has_transforms = torch._C._are_functorch_transforms_active


class OutOfMemoryError(MemoryError, torch.OutOfMemoryError):
    """Caught by handlers for either library."""


def may_be_watched() -> bool:
    """Ask the few questions that spare an ordinary call those of the full check."""
    return bool(
        _is_tracing()
        or _count_dispatch_modes()
        or _has_function_modes()
        or _has_transforms()
        or forward_ad._current_level >= 0
    )


def _is_traced() -> bool:
    """Tell whether something records operators or transforms them, and would miss a kernel."""
    keys = torch._C._TorchDispatchModeKey
    # Under vmap alone, the tensors that are not batched are ordinary ones.
    transforms = {layer.key() for layer in _functorch.get_interpreter_stack() or ()}
    return (
        torch._C._is_tracing()
        or any(map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)))
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or bool(transforms - {_functorch.TransformType.Vmap})
    )


def _refuse_unless_plain(tensor: torch.Tensor) -> None:
    if isinstance(tensor, FakeTensor) or _functorch.is_batchedtensor(tensor) or _is_traced():
        raise RefusedError(
            TypeError, "is being traced or transformed, which only pyops.torch's functions can be"
        )
    if tensor.is_nested:
        raise RefusedError(TypeError, "must be a dense tensor, got a nested one: pad or unbind it")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise RefusedError(
            ValueError, "has a tangent: call pyops.torch to carry it, or pass it detached"
        )


@cache
def _torch_device(device: Device) -> torch.device:
    return torch.device("cpu" if device == HOST else str(device))


class PyTorch(Library):
    pools_memory = True

    def inspect(self, array: Array) -> Inspected:
        if type(array) is not torch.Tensor or may_be_watched():
            _refuse_unless_plain(array)
        if array.requires_grad and torch.is_grad_enabled():
            raise RefusedError(
                ValueError, "requires grad: call pyops.torch to record it, or pass it detached"
            )
        if array.is_conj() or array.is_neg():
            array = array.resolve_conj().resolve_neg()
        try:
            geometry, address = (array.shape, array.stride()), array.data_ptr()
        except RuntimeError as error:
            _refuse_unless_plain(array)
            raise RefusedError(TypeError, f"must be a dense tensor with data ({error})") from None
        if (
            address < _LARGEST_OFFSET
            and address == array.storage_offset() * array.itemsize
            and array.numel()
        ):
            self.view(array)  # names a meta device
            raise RefusedError(TypeError, f"is a {type(array).__name__} with no data of its own")
        return (array.dtype, array.device), geometry, _cast(_POINTER, address), array

    def view(self, array: Array) -> View:
        if array.device.type not in ("cpu", "cuda"):
            raise RefusedError(ValueError, f"must be on cpu or cuda, got {array.device}")
        device = Device("cuda", array.device.index) if array.is_cuda else HOST
        dtype = known_dtype(str(array.dtype).removeprefix("torch."))
        return View(tuple(array.shape), array.stride(), dtype, device)

    def maker(self, view: View) -> Callable[[], tuple[Array, Any]]:
        shape, strides, dtype = view.shape, view.strides, getattr(torch, view.dtype)
        device = _torch_device(view.device)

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

    def exportable(self, array: Array) -> Array:
        return array.detach()

    def written(self, array: Array, inspected: Array) -> None:
        if inspected is not array:
            array.copy_(inspected)
        else:  # Autograd must notice if it had saved the old values.
            torch.autograd.graph.increment_version(array)
