"""Arguments that an adapter needs as NumPy arrays."""

from typing import Any

from numpy.typing import NDArray

from pyops._arrays.numpy import as_numpy
from pyops._arrays.view import RefusedError


def numpy_argument(caller: str, name: str, values: Any) -> NDArray[Any]:
    """Convert as `np.asarray` does, but refuse masked elements, and name the argument in errors."""
    try:
        array: NDArray[Any] = as_numpy(values)
    except RefusedError as error:
        raise error.about(caller, name) from None
    return array
