"""Helpers that several reference operators share."""

import numpy as np


def per_axis(value, rank):
    """Return an option that is a scalar or a sequence as one value per axis."""
    return (value,) * rank if np.isscalar(value) else tuple(value)


def is_integer(dtype):
    """Tell whether `dtype` is an integer or bool."""
    return np.dtype(dtype).kind in "iub"


def widen(array):
    """Return real data as float64 and complex data as complex128. Integers stay as they are."""
    array = np.asarray(array)
    if is_integer(array.dtype):
        return array
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


@np.errstate(invalid="ignore")
def weighted(weight, value):
    """Multiply, except that a weight of 0 gives 0 even if the value is not finite."""
    product = weight * value
    return weight * np.where(weight != 0, value, 0) if np.isnan(product).any() else product


def sum_to_shape(array, shape):
    """Undo broadcasting: sum `array` over the axes that `shape` lacks or holds once."""
    array = array.sum(axis=tuple(range(array.ndim - len(shape))), dtype=array.dtype)
    shared = tuple(axis for axis, length in enumerate(shape) if length == 1)
    return array.sum(axis=shared, keepdims=True, dtype=array.dtype)
