"""DLPack capsules, in and out. A DLTensor has the layout of a pyops_tensor."""

import ctypes
import operator
from typing import Any, NamedTuple

import numpy as np

from pyops._arrays.numpy import over_memory
from pyops._arrays.view import DTYPE_NAMES, DTYPES, Array, RefusedError, View, known_dtype
from pyops._backends import DEVICE_TYPES, HOST, Device
from pyops._library import ffi

# Pinned memory counts as the host's, and managed memory as the GPU's.
_BACKENDS = {code: name for name, code in DEVICE_TYPES.items()} | {3: "cpu", 13: "cuda"}

# DLPack's name for CUDA's default stream, whose own handle is 0, and its request to wait for none.
LEGACY_STREAM, NO_STREAM = 1, -1

_VERSION = (1, 0)
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
_READ_ONLY, _IS_COPIED = 1, 2


class _Versioned(ctypes.Structure):
    """A DLManagedTensorVersioned, up to its tensor."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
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
    """Whether the producer says that this is its own memory, and that it may be written."""


def _open(capsule: object) -> tuple[Any, _Versioned | None]:
    """Return the tensor in a capsule, and what precedes it from version 1 on."""
    if _is_capsule(capsule, b"dltensor"):
        return ffi.cast("pyops_tensor *", _capsule_pointer(capsule, b"dltensor")), None
    if not _is_capsule(capsule, b"dltensor_versioned"):
        raise RefusedError(TypeError, f"must export an unused DLPack capsule, got {capsule!r}")
    address = _capsule_pointer(capsule, b"dltensor_versioned")
    header = _Versioned.from_address(address)
    if header.major != _VERSION[0]:  # Another major version has another layout.
        found = f"{header.major}.{header.minor}"
        raise RefusedError(ValueError, f"exports DLPack {found}, and pyops reads version 1")
    return ffi.cast("pyops_tensor *", address + ctypes.sizeof(header)), header


def _device(code: int, index: int) -> Device:
    if code not in _BACKENDS:
        raise RefusedError(ValueError, f"must be on the host or a CUDA device, got type {code}")
    return HOST if _BACKENDS[code] == "cpu" else Device(_BACKENDS[code], index)


def device_of(array: Array) -> Device:
    try:
        code, index = array.__dlpack_device__()  # Paddle numbers the host None.
        code, index = operator.index(code), 0 if index is None else operator.index(index)
    except AttributeError:
        raise RefusedError(
            TypeError,
            f"is a {type(array).__name__}, which names no device for DLPack. A tracer, as under "
            "jax.jit, jax.grad or jax.vmap, has no data: pass a concrete array",
        ) from None
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise RefusedError(ValueError, f"cannot be shared by DLPack: {error}") from None
    return _device(code, index)


def _request(array: Array, **options: int) -> tuple[object, bool]:
    """Return a capsule, and whether the producer said that it could not do without a copy."""
    copies = False
    try:
        return array.__dlpack__(**options, max_version=_VERSION, copy=False), copies
    except (BufferError, ValueError):
        copies = True
    except TypeError:  # The protocol's way to find a producer that lacks a keyword.
        pass
    try:
        return array.__dlpack__(**options, max_version=_VERSION), copies
    except TypeError:
        return array.__dlpack__(**options), copies


def borrow(array: Array, stream: int) -> Borrowed:
    """View another library's array, whose pending work is ordered before `stream`."""
    on_gpu = device_of(array).backend == "cuda"
    try:
        capsule, copies = _request(array, **({"stream": stream or LEGACY_STREAM} if on_gpu else {}))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise RefusedError(ValueError, f"cannot be shared by DLPack: {error}") from None
    tensor, header = _open(capsule)
    device = _device(tensor.device.type, tensor.device.id)
    if (device.backend == "cuda") != on_gpu:
        raise RefusedError(ValueError, f"exports memory on {device}, but names another device")
    code, bits = tensor.dtype.code, tensor.dtype.bits * tensor.dtype.lanes
    name = DTYPE_NAMES.get((code, bits)) if tensor.dtype.lanes == 1 else None
    dtype = known_dtype(name or f"code {code} with {bits} bits")
    axes = range(tensor.ndim)
    view = View.dense(tuple(tensor.shape[axis] for axis in axes), dtype, device)
    if tensor.strides:
        view = view._replace(strides=tuple(tensor.strides[axis] for axis in axes))
    if not tensor.data and 0 not in view.shape:
        raise RefusedError(ValueError, "exports no data")
    address = int(ffi.cast("uintptr_t", tensor.data)) + tensor.byte_offset
    # Before version 1 a capsule has no flags, and may hold an immutable array such as JAX's.
    writable = header is not None and not copies and not header.flags & (_READ_ONLY | _IS_COPIED)
    return Borrowed(address, view, capsule, writable)


def check_stream(stream: int | None, device: Device) -> None:
    """Refuse what a consumer on `device` may not pass as its stream."""
    if stream is None or operator.index(stream) == NO_STREAM:
        return
    if device.backend != "cuda":
        raise ValueError(f"__dlpack__: stream must be None on {device}, got {stream}")
    if stream < LEGACY_STREAM:
        raise ValueError(f"__dlpack__: stream must be -1 or at least 1, got {stream}")


def export(
    address: int, view: View, owner: object, max_version: tuple[int, int] | None, copied: bool
) -> object:
    """Make a capsule that keeps `owner` alive.

    A deleter written in Python could be called during an exception or after the interpreter has
    gone. So NumPy makes the capsule, for an array that it never reads, and the device, the dtype
    and the flags are corrected afterwards.
    """
    options = {"max_version": max_version} if _NUMPY_HAS_VERSIONS else {}
    capsule = over_memory(address, view, owner, writable=True).__dlpack__(**options)
    tensor, header = _open(capsule)
    tensor.data = ffi.cast("void *", address)
    tensor.device = (DEVICE_TYPES[view.device.backend], view.device.id)
    tensor.dtype = (*DTYPES[view.dtype], 1)
    if header and copied:
        header.flags |= _IS_COPIED
    return capsule
