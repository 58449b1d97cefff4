"""DLPack capsules, in and out. A DLTensor has the layout of a pyops_tensor."""

import ctypes
from typing import Any, NamedTuple

from pyops._arrays.numpy import over_memory
from pyops._arrays.view import DTYPE_NAMES, DTYPES, Array, RefusedError, View, known_dtype
from pyops._backends import DEVICE_TYPES, HOST, Device
from pyops._library import ffi

# Pinned memory counts as the host's, and managed memory as the GPU's.
_BACKENDS = {code: name for name, code in DEVICE_TYPES.items()} | {3: "cpu", 13: "cuda"}

# DLPack's name for CUDA's default stream, whose own handle is 0.
LEGACY_STREAM = 1

# In a DLManagedTensorVersioned, a version and two pointers come before the flags and the tensor.
_FLAGS_OFFSET = 8 + 2 * ffi.sizeof("void *")
_READ_ONLY = 1

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed(NamedTuple):
    address: int
    view: View
    owner: object
    """The capsule. It is never marked as used, so it releases the memory when it is dropped."""
    writable: bool


def _open(capsule: object) -> tuple[Any, int]:
    """Return the tensor in a capsule, and its flags."""
    name = _capsule_name(capsule)
    address, flags = _capsule_pointer(capsule, name), 0
    if name == b"dltensor_versioned":
        flags = ffi.cast("uint64_t *", address + _FLAGS_OFFSET)[0]
        address += _FLAGS_OFFSET + 8
    return ffi.cast("pyops_tensor *", address), flags


def device_of(array: Array) -> Device:
    code, index = array.__dlpack_device__()
    if code not in _BACKENDS:
        raise RefusedError(ValueError, f"must be on the host or a CUDA device, got type {code!r}")
    return HOST if _BACKENDS[code] == "cpu" else Device(_BACKENDS[code], index)


def borrow(array: Array, stream: int) -> Borrowed:
    """View another library's array, whose pending work is ordered before `stream`."""
    device = device_of(array)
    options = {"stream": stream or LEGACY_STREAM} if device.backend == "cuda" else {}
    try:
        try:
            capsule = array.__dlpack__(**options, max_version=(1, 0))
        except TypeError:  # The protocol's way to find a producer from before version 1.
            capsule = array.__dlpack__(**options)
    except BufferError as error:
        raise RefusedError(ValueError, f"cannot be shared by DLPack: {error}") from None
    tensor, flags = _open(capsule)
    code, bits = tensor.dtype.code, tensor.dtype.bits * tensor.dtype.lanes
    name = DTYPE_NAMES.get((code, bits)) if tensor.dtype.lanes == 1 else None
    dtype = known_dtype(name or f"code {code} with {bits} bits")
    axes = range(tensor.ndim)
    view = View.dense(tuple(tensor.shape[axis] for axis in axes), dtype, device)
    if tensor.strides:
        view = view._replace(strides=tuple(tensor.strides[axis] for axis in axes))
    address = int(ffi.cast("uintptr_t", tensor.data)) + tensor.byte_offset
    return Borrowed(address, view, capsule, not flags & _READ_ONLY)


def export(address: int, view: View, owner: object) -> object:
    """Make a capsule that keeps `owner` alive.

    A deleter written in Python could be called during an exception or after the interpreter has
    gone. So NumPy makes the capsule, for an array that it never reads, and the device and the
    dtype are corrected afterwards.
    """
    capsule = over_memory(address, view, owner, writable=True).__dlpack__()
    tensor, _ = _open(capsule)
    tensor.data = ffi.cast("void *", address)
    tensor.device = (DEVICE_TYPES[view.device.backend], view.device.id)
    tensor.dtype = (*DTYPES[view.dtype], 1)
    return capsule
