"""Warp arrays that are larger than memory, chunk by chunk, with Dask.

Which part of the input a chunk needs is known only once its coordinates are. So the input's chunks
are no dependencies of a task: it finds the windows that it reaches, and reads those itself.
"""

try:
    import dask.array  # noqa: F401
except ModuleNotFoundError as error:
    message = "pyops.dask needs Dask: install it with `pip install 'dask[array]'`"
    raise ModuleNotFoundError(message, name=error.name) from error

from pyops.dask._grid_sample import grid_sample
from pyops.dask._warp import warp

__all__ = ["grid_sample", "warp"]
