"""Max unpooling: a scatter in which the last writer wins, and a gather for its gradient.

Indices outside the plane are skipped, as with ``check_indices=False``.
"""

import math

import numpy as np

from tests.support.reference import per_axis, widen


def _targets(indices, size):
    """Return which indices lie in their plane, and where those point in the whole array."""
    leading, plane = indices.shape[: -len(size)], math.prod(size)
    first = np.arange(math.prod(leading)).reshape(*leading, *[1] * len(size)) * plane
    valid = (indices >= 0) & (indices < plane)
    return valid, (first + indices)[valid]


def max_unpool(input, indices, kernel_size, stride=None, padding=0, output_size=None, *, rank):
    if output_size is None:
        options = kernel_size, kernel_size if stride is None else stride, padding
        axes = zip(input.shape[-rank:], *(per_axis(o, rank) for o in options), strict=True)
        output_size = [(n - 1) * s + k - 2 * p for n, k, s, p in axes]
    size = tuple(output_size[-rank:])
    valid, targets = _targets(indices, size)
    values = widen(input)[valid]
    written, last = np.unique(targets[::-1], return_index=True)
    result = np.zeros(input.shape[:-rank] + size, values.dtype)
    result.flat[written] = values[::-1][last]
    return result


def max_unpool_backward(grad_output, indices, *, rank):
    upstream = widen(grad_output)
    valid, targets = _targets(indices, upstream.shape[-rank:])
    grad = np.zeros(indices.shape, upstream.dtype)
    grad[valid] = upstream.ravel()[targets]
    return grad
