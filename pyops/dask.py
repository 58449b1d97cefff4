"""Warp arrays that are larger than memory, chunk by chunk, with Dask.

Which part of the input a chunk needs is known only once its coordinates are. So the input is no
dependency of the chunk's task: the task finds the window that it reaches, and reads that itself.
"""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pyops
from pyops._backends import choose

try:
    import dask.array as da
    from dask.delayed import delayed
except ModuleNotFoundError as error:
    message = "pyops.dask needs Dask: install it with `pip install 'dask[array]'`"
    raise ModuleNotFoundError(message, name=error.name) from error

__all__ = ["grid_sample"]

Array = NDArray[Any]

# Past these, pyops works out positions in float64, whatever the types of its arguments.
_LONGEST_FLOAT32_AXIS = 2**21
_LARGEST_FLOAT32_IMAGE = 2**31 - 1


class _Source:
    """The input, wrapped so that Dask passes it to each task without computing it."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def _read_box(self, box: tuple[slice, ...]) -> Array:
        part = self.array[box]
        if not isinstance(part, da.Array):
            return np.asarray(part)
        if _is_persisted(part):
            from distributed import worker_client

            with worker_client() as client:
                return np.asarray(client.compute(part).result())
        return np.asarray(part.compute(scheduler="synchronous"))

    def read(self, indices: list[Array], box: tuple[slice, ...] = ()) -> Array:
        """Return the elements at the given indices of each axis, reading no others."""
        axis = len(box)
        if axis == len(indices):
            return self._read_box(box)
        wanted, order = np.unique(indices[axis], return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        parts = [self.read(indices, (*box, slice(int(run[0]), int(run[-1]) + 1))) for run in runs]
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
        return joined if np.array_equal(wanted, indices[axis]) else joined.take(order, axis)


def _is_persisted(array: da.Array) -> bool:
    """Tell whether some chunks exist only in the memory of a cluster's workers."""
    if "distributed" not in sys.modules:
        return False
    from distributed import futures_of

    return bool(futures_of(array))


@dataclass(frozen=True)
class _Sampler:
    """Samples one chunk from a window of the input.

    Positions are rounded step by step as in the kernels, then moved towards zero by whole pixels,
    which is exact. So the window gives the same taps and weights as the whole input would.
    """

    mode: str
    padding_mode: str
    align_corners: bool
    coords: str
    fill_value: float
    backend: str
    real: type[np.floating[Any]]

    @property
    def cubic(self) -> bool:
        return self.mode in ("bicubic", "cubic")

    @property
    def periodic(self) -> bool:
        """These paddings act on each tap's index, so the window is padded ahead of sampling."""
        return self.padding_mode == "wrap" or (self.padding_mode == "reflection" and self.cubic)

    def _span(self, size: int) -> tuple[float, int]:
        """Return where the normalized coordinate -1 lies, and how far it is from there to 1."""
        return (0, size - 1) if self.align_corners else (-0.5, size)

    def _positions(self, coordinate: Array, own: Array, size: int) -> Array:
        """Return pixel positions on one axis. NaN marks a point that has none."""
        positions = coordinate.astype(self.real)
        start, span = self._span(size)
        if self.coords == "displacement":
            positions += own.astype(self.real)
        elif self.coords == "normalized":
            positions += 1
            np.multiply(
                positions, span / 2, out=positions, where=span > 0 or np.isfinite(positions)
            )
            positions += start
        if self.padding_mode not in ("reflection", "wrap"):
            return positions

        far = 2.0 ** (24 if self.real is np.float32 else 52)
        positions.clip(-far, far, out=positions)
        positions[np.isinf(coordinate)] = np.nan
        if self.padding_mode == "reflection":
            frequency = self.real(1) / self.real(2 * span) if span else 0
            for _ in range(2):  # the second fold removes what the first lost to rounding
                positions -= np.rint((positions - start) * frequency) * (2 * span)
            if not self.cubic:
                positions = np.where(positions < start, 2 * start - positions, positions)
                end = start + span
                positions = np.where(positions > end, 2 * end - positions, positions)
        return positions

    def _reach(self, positions: Array, size: int) -> tuple[float, float]:
        """Return the least and the greatest position that reads the input."""
        low, high = np.fmin.reduce(positions, None), np.fmax.reduce(positions, None)
        if self.padding_mode in ("zeros", "constant") and (low < -2 or high > size + 1):
            near = positions[(positions >= -2) & (positions <= size + 1)]
            low, high = (near.min(), near.max()) if near.size else (0, 0)
        if not self.periodic:
            low, high = np.clip([low, high], 0, size - 1)
        return (0, 0) if np.isnan(low) else (float(low), float(high))

    def _window(self, positions: Array, size: int) -> tuple[Array, int]:
        """Return the input's indices that make up the window, and the position of its first."""
        low, high = self._reach(positions, size)
        first, last = math.floor(low) - self.cubic, math.floor(high) + 1 + self.cubic
        parity = 2 if self.mode == "nearest" else 1  # an odd shift would change how ties round
        if not self.periodic:
            origin = max(first, 0) // parity * parity
            return np.arange(origin, min(last + 1, size)), origin

        # The kernel wraps around the window, so pixels before the origin are found at its end.
        period = size if self.padding_mode == "wrap" else max(2 * self._span(size)[1], 1)
        origin = int(min(max(low, 0), high) / parity) * parity
        length = min(last + 1 - first, period)
        pixels = (first + (np.arange(length) + origin - first) % length) % period
        mirrored = period - pixels - (not self.align_corners)
        return np.where(pixels < size, pixels, mirrored), origin

    def __call__(self, source: _Source, grid: Array, *places: Array) -> Array:
        """Sample the chunk whose indices along each axis of the result are `places`."""
        batch, channels, *spatial = places
        shape = source.array.shape
        if any(place.size == 0 for place in places):
            return np.empty([place.size for place in places], source.array.dtype)
        window = [batch if shape[0] > 1 else np.zeros(1, int), channels]
        local = np.empty(grid.shape, self.real)
        with np.errstate(over="ignore", invalid="ignore"):
            for axis, own in enumerate(np.ix_(*spatial)):  # z, y, x; the grid has x, y, z
                positions = self._positions(grid[..., -1 - axis], own, shape[2 + axis])
                indices, origin = self._window(positions, shape[2 + axis])
                window.append(indices)
                np.subtract(positions, origin, out=local[..., -1 - axis])
        padding_mode = "border" if self.padding_mode == "reflection" else self.padding_mode
        result: Array = pyops.grid_sample(
            source.read(window),
            local,
            self.mode,
            "wrap" if self.periodic else padding_mode,
            coords="pixel",
            fill_value=self.fill_value,
            backend=self.backend,
        )
        return result


def _check_shapes(image: tuple[int, ...], grid: tuple[int, ...]) -> None:
    got = f"got input {image} and grid {grid}"
    if any(math.isnan(n) for n in (*image, *grid)):
        raise ValueError(f"grid_sample: shapes must be known (see compute_chunk_sizes), {got}")
    if len(image) not in (4, 5) or len(grid) != len(image) or grid[-1] != len(image) - 2:
        raise ValueError(
            "grid_sample: expected input (N,C,H,W) with grid (N,Ho,Wo,2), "
            f"or (N,C,D,H,W) with (N,Do,Ho,Wo,3), {got}"
        )
    if image[0] != grid[0] and 1 not in (image[0], grid[0]):
        raise ValueError(f"grid_sample: the batches must be equal or one must be 1, {got}")
    if 0 in image[2:]:
        raise ValueError(f"grid_sample: input must not have an empty spatial axis, {got}")


def grid_sample(
    input: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    coords: str = "normalized",
    fill_value: float = 0,
    backend: str | None = None,
) -> da.Array:
    """Sample a chunked image or volume at the points of a grid, lazily.

    Each chunk of the result reads only the box of `input` that its coordinates reach.

    Parameters
    ----------
    input : dask.array.Array, or any array that can be sliced, such as a Zarr array
        Shape (N, C, H, W) or (N, C, D, H, W).
    grid : dask.array.Array or array_like
        Shape (N, Ho, Wo, 2) or (N, Do, Ho, Wo, 3). Its chunks become the result's.
    mode, padding_mode, align_corners, coords, fill_value, backend
        As for `pyops.grid_sample`. The backend is settled now, not when the result is computed.

    Returns
    -------
    dask.array.Array
        What `pyops.grid_sample` would return.

    Examples
    --------
    >>> import dask.array as da, pyops.dask
    >>> image = da.arange(8.0, chunks=2).reshape(1, 1, 1, 8)
    >>> flow = da.zeros((1, 1, 8, 2), chunks=4) + [0.5, 0]
    >>> pyops.dask.grid_sample(image, flow, padding_mode="wrap", coords="displacement").compute()
    array([[[[0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 3.5]]]])
    """
    input, grid = input if hasattr(input, "shape") else np.asarray(input), da.asarray(grid)
    _check_shapes(input.shape, grid.shape)
    dims = len(input.shape) - 2
    backend = choose("grid_sample", backend)
    options = (mode, padding_mode, align_corners)

    # A call on one pixel reports bad options and types now, not when the graph runs.
    pixel = np.zeros((1,) * (dims + 2), input.dtype)
    point = np.zeros((*pixel.shape[1:], dims), grid.dtype)
    meta = pyops.grid_sample(
        pixel, point, *options, coords=coords, fill_value=fill_value, backend="cpu"
    )

    wide = (
        any(dtype.kind == "f" and dtype.itemsize == 8 for dtype in (pixel.dtype, point.dtype))
        or max(input.shape[2:]) > _LONGEST_FLOAT32_AXIS
        or math.prod(input.shape[1:]) > _LARGEST_FLOAT32_IMAGE
    )
    sampler = _Sampler(*options, coords, fill_value, backend, np.float64 if wide else np.float32)

    is_dask = isinstance(input, da.Array)
    batches, channels = input.chunks[:2] if is_dask else [(n,) for n in input.shape[:2]]
    chunks = (batches if grid.shape[0] == 1 else grid.chunks[0], channels, *grid.chunks[1:-1])
    axes = "nc" + "zyx"[-dims:]
    places = [
        item
        for axis, lengths in zip(axes, chunks, strict=True)
        for item in (da.arange(sum(lengths), chunks=(lengths,)), axis)
    ]
    result: da.Array = da.blockwise(
        sampler,
        axes,
        *(delayed(_Source(input), traverse=False), None),
        *(grid.rechunk({dims + 1: dims}), f"n{axes[2:]}k"),
        *places,
        concatenate=True,
        token="grid_sample",
        meta=meta[:0],
    )
    return result
