"""The cross product, written out by component."""

import numpy as np

from tests.support.reference import sum_to_shape, widen


def _vectors(axis, *arrays):
    """Return the axis that holds the vectors, and the arrays with that axis last."""
    if axis is None:
        axis = np.broadcast_shapes(*(array.shape for array in arrays)).index(3)
    return axis, *(np.moveaxis(widen(array), axis, -1) for array in arrays)


def _product(a, b):
    following, last = [1, 2, 0], [2, 0, 1]
    return a[..., following] * b[..., last] - a[..., last] * b[..., following]


def cross(x, y, axis=-1):
    axis, x, y = _vectors(axis, x, y)
    return np.moveaxis(_product(x, y), -1, axis)


def cross_backward(grad_output, x, y, axis=-1):
    axis, upstream, x, y = _vectors(axis, grad_output, x, y)
    return {
        "x": np.moveaxis(sum_to_shape(_product(y.conj(), upstream), x.shape), -1, axis),
        "y": np.moveaxis(sum_to_shape(_product(upstream, x.conj()), y.shape), -1, axis),
    }
