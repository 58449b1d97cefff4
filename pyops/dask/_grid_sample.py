"""grid_sample, with a task for each chunk of the grid."""

import math
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

import pyops
from pyops._backends import choose
from pyops._core.arguments import numpy_argument
from pyops._core.options import Floats
from pyops.dask._sampler import Points, Sampler, is_float64, own_fill, position_type, refuse_splines
from pyops.dask._sources import Array, Source, lazy, places_of, sliceable

# More is lost only by positions that are millions of pixels away, or not finite.
_LARGEST_RESIDUAL = 2.0**-30


@dataclass(frozen=True)
class _Task:
    sampler: Sampler
    coords: str

    def __call__(self, source: Source, grid: Any, *places: Array) -> Array:
        """Sample the chunk whose indices along each axis of the result are `places`."""
        batch, channels, *spatial = places
        if any(place.size == 0 for place in places):
            return np.empty([place.size for place in places], source.dtype)
        grid = numpy_argument("grid_sample", "grid", grid)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.coords == "displacement":
                points = self._displaced(grid, spatial, source.dtype)
            else:
                points = Points(grid.astype(self.sampler.real, order="C"))
            if self.coords == "normalized":
                for axis, size in enumerate(source.shape[2:]):
                    self._to_pixels(points.along(axis), size)
            if self.sampler.repeats:
                points.positions[np.isinf(grid)] = np.nan
            return self.sampler.sample(source, batch, channels, points)

    def _to_pixels(self, coordinates: Array, size: int) -> None:
        start, span = self.sampler.span(size)
        coordinates += 1
        scaled = span > 0 or np.isfinite(coordinates)
        np.multiply(coordinates, span / 2, out=coordinates, where=scaled)
        coordinates += start

    def _displaced(self, grid: Array, spatial: list[Array], dtype: np.dtype[Any]) -> Points:
        """Add each point's own position. A displacement keeps its fraction, as in the kernels."""
        points = Points(grid.astype(np.float64, order="C"))
        for axis, own in enumerate(np.ix_(*spatial)):
            points.along(axis)[...] += own
        nearest = self.sampler.mode == "nearest"
        if not (is_float64(grid.dtype) if nearest else is_float64(dtype)):
            return points
        own = np.stack(np.broadcast_arrays(*np.ix_(*spatial)[::-1]), axis=-1)
        residuals = grid - (points.positions - own)
        residuals[~(np.abs(residuals) < _LARGEST_RESIDUAL)] = 0
        if nearest:  # Rounding must not make a tie.
            return Points(np.nextafter(points.positions, points.positions + np.sign(residuals)))
        return Points.exactly(points.positions, residuals)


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
    fill_value: Floats = 0,
    ties: str = "even",
    backend: str | None = None,
) -> da.Array:
    """Sample a chunked image or volume at the points of a grid, lazily.

    Each chunk of the result reads only the parts of `input` that its points reach.

    Parameters
    ----------
    input : dask.array.Array, or any array that can be sliced
        Shape (N, C, H, W) or (N, C, D, H, W). Zarr arrays and memory maps go in as they are.
    grid : dask.array.Array or array_like
        Shape (N, Ho, Wo, 2) or (N, Do, Ho, Wo, 3). Its chunks become the result's.
    mode, padding_mode, align_corners, coords, fill_value, ties, backend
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
    input = sliceable("grid_sample", "input", input)
    grid = lazy("grid_sample", "grid", grid)
    _check_shapes(input.shape, grid.shape)
    dims = len(input.shape) - 2
    refuse_splines("grid_sample", mode)
    backend = choose("grid_sample", backend)
    options = (mode, padding_mode, align_corners)

    # A call on one pixel reports bad options and types now, not when the graph runs.
    pixel = np.zeros((1, input.shape[1], *(1,) * dims), input.dtype)
    point = np.zeros((1, *pixel.shape[2:], dims), grid.dtype)
    meta = pyops.grid_sample(
        pixel, point, *options, coords=coords, fill_value=fill_value, ties=ties, backend="cpu"
    )

    own = grid.shape[1:-1] if coords == "displacement" else ()
    real = position_type(input.shape, [pixel.dtype, point.dtype], own)
    sampler = Sampler(*options, own_fill(fill_value), ties, backend, real)

    is_dask = isinstance(input, da.Array)
    batches, channels = input.chunks[:2] if is_dask else [(n,) for n in input.shape[:2]]
    chunks = (batches if grid.shape[0] == 1 else grid.chunks[0], channels, *grid.chunks[1:-1])
    axes = "nc" + "zyx"[-dims:]
    result: da.Array = da.blockwise(
        _Task(sampler, coords),
        axes,
        *(Source.of("grid_sample", input).as_dependency(), None),
        *(grid.rechunk({dims + 1: dims}), f"n{axes[2:]}k"),
        *places_of(axes, chunks),
        concatenate=True,
        token="grid_sample",
        meta=meta[:0],
    )
    return result
