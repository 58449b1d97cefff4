"""Linear resizing: one (output, input) matrix of weights per axis."""

import math

import numpy as np

from tests.support.reference import per_axis, widen


def _output_size(input_size, size, scale_factor, scales):
    rank = len(input_size)
    if size is not None:
        return per_axis(size, rank)
    if scales is not None:
        return [int(np.float32(n) * np.float32(s)) for n, s in zip(input_size, scales, strict=True)]
    factors = per_axis(scale_factor, rank)
    return [math.floor(n * s) for n, s in zip(input_size, factors, strict=True)]


def _matrix(n, m, scale, align_corners):
    if n == m:
        return np.eye(n)
    if align_corners:
        position = np.arange(m) * ((n - 1) / (m - 1) if m > 1 else 0)
    else:
        position = (np.arange(m) + 0.5) * (n / m if scale is None else 1 / scale) - 0.5
    whole = np.rint(position)
    position = np.where(np.abs(position - whole) < 1e-14 * (whole + 1), whole, position)
    position = np.clip(position, 0, n - 1)
    weights = np.zeros((m, n))
    for pixel in np.floor(position), np.ceil(position):
        weights[np.arange(m), pixel.astype(int)] = 1 - np.abs(position - pixel)
    return weights


def _matrices(input_size, output_size, scale_factor, align_corners, scales):
    rank = len(input_size)
    given = scale_factor if scales is None else scales
    given = [None] * rank if given is None else per_axis(given, rank)
    axes = zip(input_size, output_size, given, strict=True)
    return [_matrix(n, m, scale, align_corners) for n, m, scale in axes]


def _product(array, matrix):
    """Resize the first spatial axis and move it to the end. A weight of 0 adds nothing."""
    finite = np.isfinite(array)
    result = np.tensordot(np.where(finite, array, 0), matrix, axes=(2, 1))
    for value in () if finite.all() else (np.inf, -np.inf, np.nan):
        places = np.isnan(array) if np.isnan(value) else array == value
        result += np.where(np.tensordot(places, matrix, axes=(2, 1)) > 0, value, 0)
    return result


@np.errstate(invalid="ignore")
def _apply(matrices, array):
    # After all the products, the axes are in their old order.
    for matrix in matrices:
        array = _product(array, matrix)
    return array


def upsample(input, size=None, scale_factor=None, align_corners=True, *, scales=None):
    size = _output_size(input.shape[2:], size, scale_factor, scales)
    matrices = _matrices(input.shape[2:], size, scale_factor, align_corners, scales)
    return _apply(matrices, widen(input))


def upsample_backward(
    grad_output, input_shape, *, scale_factor=None, align_corners=True, scales=None
):
    size = grad_output.shape[2:]
    matrices = _matrices(input_shape[2:], size, scale_factor, align_corners, scales)
    return _apply([matrix.T for matrix in matrices], widen(grad_output))
