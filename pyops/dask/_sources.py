"""The input, as something that a task can read any window of."""

import copy
import itertools
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from dask.delayed import Delayed, delayed
from numpy.typing import NDArray

from pyops._core.arguments import numpy_argument
from pyops.dask._files import Sliceable, file_of, is_proxy
from pyops.dask._graph import Graph, Results

Array = NDArray[Any]
Box = tuple[slice, ...]

# The elements of a window that is not worth cutting up, in an input without chunks. Slicing a NumPy
# array reads nothing, and slicing anything else reads it all.
_NUMPY_WINDOW, _OTHER_WINDOW = 1 << 22, 1 << 12


def _is_tensor(values: Any) -> bool:
    """Tell whether an array lies in memory, and has a dtype that Dask would not understand."""
    return hasattr(values, "__dlpack__") and not isinstance(
        getattr(values, "dtype", None), np.dtype
    )


def sliceable(caller: str, name: str, values: Any) -> da.Array | Array | Sliceable:
    """Return an array as one of three kinds, and read none of it if it is stored elsewhere.

    Other kinds, such as `np.matrix` and xarray's, have rules of their own for their axes.
    """
    if is_dask_collection(values):
        array: da.Array = da.asarray(values)
        return array
    if isinstance(values, np.ndarray) or not hasattr(values, "shape") or _is_tensor(values):
        return numpy_argument(caller, name, values)
    if not hasattr(values, "__getitem__") or not (hasattr(values, "dtype") or is_proxy(values)):
        kind = type(values).__name__
        raise TypeError(f"{caller}: {name} must be an array that can be sliced, got {kind}")
    return Sliceable(values)


def lazy(caller: str, name: str, values: Any) -> da.Array:
    """Return values as a Dask array, with no copy of what is mapped from a file."""
    mapped = isinstance(values, np.memmap) or (type(values) is np.ndarray and file_of(values))
    values = Sliceable(values) if mapped else sliceable(caller, name, values)
    if isinstance(values, Sliceable):
        values = da.from_array(values, name=False, meta=np.ndarray)
    array: da.Array = da.asarray(values)
    return array


def places_of(axes: str, chunks: Sequence[tuple[int, ...]]) -> list[Any]:
    """Return arguments of `da.blockwise` that give a task its chunk's indices along each axis."""
    return [
        item
        for axis, lengths in zip(axes, chunks, strict=True)
        for item in (da.arange(sum(lengths), chunks=(lengths,)), axis)
    ]


class Source(ABC):
    """An image or a volume, (N, C, ...)."""

    def __init__(self, caller: str, array: Any, cell: Sequence[int]) -> None:
        self.caller, self.shape, self.dtype = caller, tuple(array.shape), array.dtype
        self.cell = cell
        """For each spatial axis, a length below which a smaller window saves little."""
        self._token = uuid.uuid4().hex

    @staticmethod
    def of(caller: str, array: da.Array | Array | Sliceable) -> "Source":
        if isinstance(array, da.Array):
            return _Chunked(caller, array)
        if isinstance(array, np.ndarray):
            return _Whole(caller, Sliceable(array), _NUMPY_WINDOW)
        if array.chunks:  # Zarr and HDF5 decode whole chunks.
            return _Chunked(caller, da.from_array(array, array.chunks, name=False, meta=np.ndarray))
        return _Whole(caller, array, _OTHER_WINDOW)

    def __dask_tokenize__(self) -> str:
        return self._token

    def as_dependency(self) -> Delayed:
        """Return a task that opens the source, once for each computation."""
        opened: Delayed = delayed(type(self).open)(delayed(self, traverse=False))
        return opened

    def open(self) -> "Source":
        """Return the source with whatever the tasks of one computation share."""
        return self

    @abstractmethod
    def _read_box(self, box: Box) -> Array: ...

    def read(self, indices: Sequence[Array], box: Box = ()) -> Array:
        """Return the elements at the given indices of each axis, reading no others."""
        axis = len(box)
        if axis == len(indices):
            return self._read_box(box)
        wanted, order = np.unique(indices[axis], return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        parts = [self.read(indices, (*box, slice(int(run[0]), int(run[-1]) + 1))) for run in runs]
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
        return joined if np.array_equal(wanted, indices[axis]) else joined.take(order, axis)


class _Whole(Source):
    def __init__(self, caller: str, array: Sliceable, window: int) -> None:
        dims = len(array.shape[2:])
        super().__init__(caller, array, [round(window ** (1 / dims)) for _ in range(dims)])
        self._array = array

    def _read_box(self, box: Box) -> Array:
        return numpy_argument(self.caller, "input", self._array[box])


class _Chunked(Source):
    _results: Results

    def __init__(self, caller: str, array: da.Array) -> None:
        super().__init__(caller, array, [np.median(lengths) for lengths in array.chunks[2:]])
        self._name, self._graph = array.name, Graph(array)
        self._bounds = [np.cumsum([0, *lengths]) for lengths in array.chunks]

    def open(self) -> Source:
        opened = copy.copy(self)
        opened._results = Results(self._graph)
        return opened

    def _pieces(self, axis: int, wanted: slice) -> list[tuple[int, slice, slice]]:
        """List the chunks along an axis that a range meets, and its part in each and in itself."""
        bounds = self._bounds[axis]
        first, last = np.searchsorted(bounds, [wanted.start, wanted.stop - 1], "right") - 1
        pieces = []
        for index in range(first, last + 1):
            start, stop = max(wanted.start, bounds[index]), min(wanted.stop, bounds[index + 1])
            if start < stop:
                inside = slice(start - bounds[index], stop - bounds[index])
                pieces.append((index, inside, slice(start - wanted.start, stop - wanted.start)))
        return pieces

    def _read_box(self, box: Box) -> Array:
        window = np.empty([axis.stop - axis.start for axis in box], self.dtype)
        with self._graph.waiting():
            for pieces in itertools.product(*itertools.starmap(self._pieces, enumerate(box))):
                index, inside, place = zip(*pieces, strict=True)
                chunk = self._results[(self._name, *index)]
                self._store(numpy_argument(self.caller, "input", chunk[inside]), window[place])
        return window

    def _store(self, part: Array, place: Array) -> None:
        """Dask never checks that chunks have their array's dtype."""
        place[...] = part
        may_differ = self.dtype.kind in "biu" and not np.can_cast(part.dtype, self.dtype)
        if may_differ and not np.array_equal(place, part):
            raise TypeError(
                f"{self.caller}: input is a Dask array of {self.dtype}, which cannot hold the "
                f"{part.dtype} values in its chunks; give it their dtype"
            )
