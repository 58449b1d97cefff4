"""Memory-mapped arrays, which travel to other processes as the path of their file."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray


def file_of(array: NDArray[Any]) -> tuple[str, int] | None:
    """Return the path and the offset at which others can find an array's first element.

    The system's list of mappings knows what `np.memmap` does not: where a view starts, and whether
    the file has been renamed, replaced or deleted. A copy-on-write mapping may differ from it.
    """
    address = array.ctypes.data
    with open("/proc/self/maps", errors="surrogateescape") as mappings:
        for line in mappings:
            span, permissions, offset, _device, _inode, *name = line[:-1].split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address < end:
                shared = permissions.endswith("s") and name and os.path.isfile(name[0])
                return (name[0], int(offset, 16) + address - start) if shared else None
    return None


def is_proxy(array: Any) -> bool:
    """Tell NiBabel's arrays, which name the dtype of their file but may give scaled floats."""
    return getattr(array, "is_proxy", False) is True


class Sliceable:
    """An array that Dask can only slice, and so neither copies nor hashes."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.shape, self.ndim = tuple(array.shape), len(array.shape)
        self.dtype = self[(slice(0, 0),) * self.ndim].dtype if is_proxy(array) else array.dtype
        self.chunks = getattr(array, "chunks", None)

    def __getitem__(self, box: tuple[slice, ...]) -> NDArray[Any]:
        part: NDArray[Any] = np.asanyarray(self.array[box])  # A mask stays, to be refused.
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        array = self.array
        if type(array) in (np.ndarray, np.memmap) and array.size and (place := file_of(array)):
            return _map_again, (*place, array.shape, array.dtype, array.strides)
        return Sliceable, (array,)


def _map_again(
    path: str, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
) -> Sliceable:
    return Sliceable(np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides))
