"""What pyops needs to know of an array, whichever library it comes from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from struct import Struct
from typing import Any, NamedTuple, TypeAlias

from pyops._backends import DEVICE_TYPES, Device
from pyops._library import ffi, lib

Array: TypeAlias = Any
"""A NumPy, PyTorch, CuPy or DLPack array, a `DeviceArray`, or a nested list."""

Shape: TypeAlias = tuple[int, ...]

Geometry: TypeAlias = tuple[Shape, Shape | None]
"""A shape, and its strides in elements. None stands for those of C order."""

Inspected: TypeAlias = tuple[Hashable, Geometry, Any, Array]


_FAMILIES = {
    "float": (lib.PYOPS_FLOAT, 16, 32, 64),
    "bfloat": (lib.PYOPS_BFLOAT, 16),
    "complex": (lib.PYOPS_COMPLEX, 64, 128),
    "int": (lib.PYOPS_INT, 8, 16, 32, 64),
    "uint": (lib.PYOPS_UINT, 8, 16, 32, 64),
}
# The code and the bits of each dtype, by the name that all the libraries share.
DTYPES: dict[str, tuple[int, int]] = {
    f"{family}{bits}": (code, bits)
    for family, (code, *widths) in _FAMILIES.items()
    for bits in widths
} | {"bool": (lib.PYOPS_BOOL, 8)}
DTYPE_NAMES = {fields: name for name, fields in DTYPES.items()}


class View(NamedTuple):
    """An array without its data. Strides count elements."""

    shape: Shape
    strides: Shape
    dtype: str
    device: Device

    @staticmethod
    def dense(shape: Shape, dtype: str, device: Device, innermost: int | None = None) -> "View":
        """Lay `shape` out in C order, but for one axis that may be moved to the end."""
        strides, stride = [0] * len(shape), 1
        for axis in sorted(range(len(shape)), key=lambda axis: (axis != innermost, -axis)):
            strides[axis] = stride
            stride *= max(shape[axis], 1)
        return View(shape, tuple(strides), dtype, device)

    def copied_to(self, device: Device) -> "View":
        """Describe a dense copy, which is channels-last if this array is."""
        shape = self.shape
        last = (
            len(shape) in (4, 5)
            and self.strides[1] == 1
            and shape[1] > 1
            and math.prod(shape[2:]) > 1
        )
        return View.dense(shape, self.dtype, device, 1 if last else None)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][1] // 8

    def memory_order(self) -> list[int]:
        """List the axes from the outermost to the innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])


class Tensor:
    """A pyops_tensor, with the shape and strides that it points to."""

    def __init__(self, view: View, pointer: Any = ffi.NULL) -> None:
        device = (DEVICE_TYPES[view.device.backend], view.device.id)
        dtype = (*DTYPES[view.dtype], 1)
        self.struct: Any = ffi.new("pyops_tensor *", (pointer, device, 0, dtype))
        self._form = -1, False
        self.reshape((view.shape, view.strides))

    def reshape(self, geometry: Geometry) -> None:
        shape, strides = geometry
        if (form := (len(shape), strides is None)) != self._form:
            self._make_room(*form)
        self._pack(self._buffer, 0, *shape, *(strides or ()))

    def _make_room(self, rank: int, in_c_order: bool) -> None:
        """Packing into this memory takes a third of the time that new memory would."""
        sizes = ffi.new("int64_t[]", rank if in_c_order else 2 * rank)
        self.struct.ndim, self.struct.shape = rank, sizes
        self.struct.strides = ffi.NULL if in_c_order else sizes + rank
        self._buffer, self._pack = ffi.buffer(sizes), Struct(f"{len(sizes)}q").pack_into
        self._form = rank, in_c_order


class RefusedError(Exception):
    """An array cannot be used. The caller, who knows its name, raises `kind` in place of this."""

    def __init__(self, kind: type[Exception], predicate: str) -> None:
        self.kind = kind
        self.predicate = predicate

    def about(self, caller: str, name: str) -> Exception:
        return self.kind(f"{caller}: {name} {self.predicate}")


def known_dtype(name: str) -> str:
    if name not in DTYPES:
        raise RefusedError(TypeError, f"has dtype {name}, which is none of {', '.join(DTYPES)}")
    return name


class Library(ABC):
    """How to read and to make the arrays of one library."""

    pools_memory = False
    """Whether workspace on a GPU should come from the library too."""

    @abstractmethod
    def inspect(self, array: Array) -> Inspected:
        """Return a key, the geometry, the data pointer, and the array that they describe.

        That is a copy if `array` cannot be read in place. Arrays with equal keys have the same
        dtype and device. This runs on every call, so it leaves all that it can to `view`.
        """

    @abstractmethod
    def view(self, array: Array) -> View: ...

    @abstractmethod
    def maker(self, view: View) -> Callable[[], tuple[Array, Any]]:
        """Return a function that allocates a dense array and gives its data pointer too."""

    def stream(self, device: Device) -> int:
        """Return the CUDA stream on which the library would queue work now."""
        return 0

    def exportable(self, array: Array) -> Array:
        """Return a view of what `inspect` returned, which DLPack can export."""
        return array

    def is_writable(self, array: Array) -> bool:
        return True

    def written(self, array: Array, inspected: Array) -> None:
        """Complete a write to `array` that went through what `inspect` returned for it."""
        if inspected is not array:
            array[...] = inspected
