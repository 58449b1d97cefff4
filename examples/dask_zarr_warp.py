"""Warp a Zarr volume of 4 GiB through Dask, in a small part of that memory.

The volume and its warped copy are written to a temporary folder, which needs room for both. Chunks
that several tasks read are kept there too, if there is room. Needs dask, zarr and tabulate.
"""

import argparse
import resource
import tempfile
import time

import dask
import dask.array as da
import numpy as np
import zarr
from dask.diagnostics import ProgressBar
from numpy.typing import NDArray
from tabulate import tabulate

import pyops.dask

STORED_CHUNK = (1, 1, 32, 128, 128)
TASK_CHUNK = (64, 256, 256)  # with its coordinates and its window, a task takes about 250 MB
WORKERS = 2


def pattern(z: NDArray, y: NDArray, x: NDArray) -> NDArray:
    """The volume's value, which is known between its voxels too."""
    return np.sin(z / 23) + np.sin(y / 31) * np.cos(x / 17)


def flow(z: NDArray, y: NDArray, x: NDArray) -> NDArray:
    """The displacement in x, y and z, of up to 8 voxels."""
    return np.stack(np.broadcast_arrays(*(8 * np.sin(axis / 50) for axis in (y, z, x))), axis=-1)


def save(array: da.Array, path: str) -> zarr.Array:
    stored = zarr.create_array(
        path, shape=array.shape, dtype=array.dtype, chunks=STORED_CHUNK, compressors=None
    )
    with ProgressBar(dt=1):
        da.store(array, stored, lock=False)
    return stored


def largest_error(warped: zarr.Array, axis: NDArray) -> float:
    """Compare the middle slice, away from the edges, with the pattern at the displaced points."""
    middle, inner = len(axis) // 2, slice(8, -8)
    z, y, x = axis[middle], axis[inner, None], axis[inner]
    dx, dy, dz = np.moveaxis(flow(z, y, x), -1, 0)
    return float(np.abs(warped[0, 0, middle, inner, inner] - pattern(z + dz, y + dy, x + dx)).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1024, help="voxels along each axis")
    side = parser.parse_args().side
    if side < 32:
        parser.error(f"--side must be at least 32, got {side}")
    dask.config.set(num_workers=WORKERS)
    axis = np.arange(side, dtype=np.float32)
    z, y, x = (da.from_array(a, TASK_CHUNK) for a in np.ix_(axis, axis, axis))
    chunks = z.chunks[0], y.chunks[1], x.chunks[2]

    with tempfile.TemporaryDirectory() as folder:
        print("Writing the volume")
        values = da.map_blocks(pattern, z, y, x, dtype=axis.dtype, chunks=chunks)
        save(values[None, None], f"{folder}/volume.zarr")
        print("Warping it")
        start = time.perf_counter()
        volume = da.from_zarr(f"{folder}/volume.zarr")
        grid = da.map_blocks(flow, z, y, x, dtype=axis.dtype, chunks=(*chunks, 3), new_axis=3)
        lazy = pyops.dask.grid_sample(
            volume, grid[None], padding_mode="border", coords="displacement"
        )
        warped = save(lazy, f"{folder}/warped.zarr")
        seconds, error = time.perf_counter() - start, largest_error(warped, axis)

    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    table = {
        "Volume": f"{volume.nbytes / 1e9:.2f} GB",
        "Peak memory": f"{peak / 1e9:.2f} GB, {peak / volume.nbytes:.0%} of the volume",
        "Time to warp": f"{seconds:.0f} s",
        "Interpolation error": f"{error:.1e}",
    }
    print(tabulate(table.items()))


if __name__ == "__main__":
    main()
