"""The spline prefilter: along each axis, the inverse of sampling the spline at the pixels."""

import functools

import numpy as np

from tests.ops.grid_sample.splines import basis
from tests.support.reference import widen


def folded(index, n, padding_mode, align_corners):
    if padding_mode == "wrap" or n == 1:
        return index % n
    period = 2 * (n - align_corners)
    index = index % period
    return np.where(index < n, index, period - index - (not align_corners))


def sampling_matrix(positions, n, order, padding_mode="reflection", align_corners=False):
    """From `n` coefficients to the spline's values."""
    taps = np.floor(positions).astype(int)[:, None] + np.arange(-3, 5)
    weights = np.zeros((len(positions), n))
    where = np.arange(len(positions))[:, None], folded(taps, n, padding_mode, align_corners)
    np.add.at(weights, where, basis(order, taps - positions[:, None]))
    return weights


@functools.lru_cache(maxsize=16)
def matrix(n, *options):
    return np.linalg.inv(sampling_matrix(np.arange(n), n, *options))


def _along(array, axes, matrix_of):
    array = widen(array).astype(float)
    for axis in range(2, array.ndim) if axes is None else axes:
        if array.size:
            array = np.moveaxis(
                np.tensordot(matrix_of(array.shape[axis]), array, (1, axis)), 0, axis
            )
    return array


def spline_filter(input, order=3, padding_mode="reflection", align_corners=False, *, axes=None):
    return _along(input, axes, lambda n: matrix(n, order, padding_mode, align_corners))


def spline_filter_backward(
    grad_output, order=3, padding_mode="reflection", align_corners=False, *, axes=None
):
    return _along(grad_output, axes, lambda n: matrix(n, order, padding_mode, align_corners).T)
