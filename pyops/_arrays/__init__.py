"""Finds the library that an argument belongs to, or turns it into an array of one."""

import sys
from functools import partial

import numpy as np

from pyops._arrays import dlpack
from pyops._arrays.device import DeviceArray, DeviceArrays
from pyops._arrays.numpy import NumPy, as_numpy, numpy_dtype, over_memory
from pyops._arrays.view import Array, Library, RefusedError
from pyops._backends import HOST

# By exact type. It grows as PyTorch's and CuPy's types turn up.
LIBRARIES: dict[type, Library] = {np.ndarray: NumPy(), DeviceArray: DeviceArrays()}


def library_of(array: Array) -> Library | None:
    """Return the library that reads `array` as it is, if there is one."""
    if type(array) in LIBRARIES:
        return LIBRARIES[type(array)]
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        from pyops._arrays.torch import PyTorch

        library = LIBRARIES.setdefault(torch.Tensor, PyTorch())
    elif cupy and isinstance(array, cupy.ndarray):
        from pyops._arrays.cupy import CuPy

        library = LIBRARIES.setdefault(cupy.ndarray, CuPy())
    else:
        return None
    return LIBRARIES.setdefault(type(array), library)


def adopt(array: Array, stream: int = 0, floating: bool = False) -> Array:
    """Turn anything into a NumPy array or a DeviceArray, with no copy if it has memory to share.

    Work pending on a GPU array is ordered before `stream`. With `floating`, a list of integers
    becomes float64.
    """
    if isinstance(array, DeviceArray):
        array._order_before(stream)
        return array
    if hasattr(array, "getpalette") and array.mode in ("P", "PA"):
        raise RefusedError(
            TypeError, "has a palette: pass .convert('RGB'), or np.asarray of it for the indices"
        )
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
        converted = as_numpy(array)
        if floating and isinstance(array, list | tuple) and converted.dtype.kind in "iu":
            return converted.astype(np.float64)
        return converted
    if library := library_of(array):
        # DLPack knows nothing of a library's lazy negation, or of its count of writes.
        inspected = library.inspect(array)[-1]
        library.view(inspected)  # refuses a device or a dtype in the library's own words
        address, view, owner, _ = dlpack.borrow(library.exportable(inspected), stream)
        written = partial(library.written, array, inspected)
        return DeviceArray(address, view, owner, library.is_writable(array), written)
    borrowed = dlpack.borrow(array, stream)
    if borrowed.view.device != HOST:
        return DeviceArray(*borrowed)
    try:
        return over_memory(*borrowed).view(numpy_dtype(borrowed.view.dtype))
    except ModuleNotFoundError as error:
        raise RefusedError(ModuleNotFoundError, f"is bfloat16, and {error}") from None
