"""Max pooling: visit the window's taps in row-major order, for all windows at once."""

import math

import numpy as np

from tests.support.reference import per_axis, widen


def _window_taps(n, kernel, stride, padding, dilation, ceil_mode):
    """Return the input index of each (tap, window) along one axis."""
    room = n + 2 * padding - dilation * (kernel - 1) - 1
    windows = (math.ceil(room / stride) if ceil_mode else room // stride) + 1
    if ceil_mode and (windows - 1) * stride >= n + padding:
        windows -= 1
    return np.arange(kernel)[:, None] * dilation + np.arange(windows) * stride - padding


def max_pool(input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, *, rank):
    """Return the maxima over the last `rank` axes, and their indices."""
    size = input.shape[-rank:]
    planes = widen(input).reshape(*input.shape[:-rank], math.prod(size))
    options = kernel_size, kernel_size if stride is None else stride, padding, dilation
    options = zip(size, *(per_axis(option, rank) for option in options), strict=True)
    axes = [_window_taps(*axis, ceil_mode) for axis in options]

    shape = (*input.shape[:-rank], *(taps.shape[1] for taps in axes))
    best, indices = np.zeros(shape, planes.dtype), np.full(shape, -1, np.int64)
    for tap in np.ndindex(*map(len, axes)):
        at = np.meshgrid(*(taps[k] for taps, k in zip(axes, tap, strict=True)), indexing="ij")
        inside = np.all([(i >= 0) & (i < n) for i, n in zip(at, size, strict=True)], axis=0)
        pixel = np.ravel_multi_index(at, size, mode="clip")
        value = planes[..., pixel]
        wins = inside & ((indices < 0) | (value > best) | np.isnan(value))
        best, indices = np.where(wins, value, best), np.where(wins, pixel, indices)
    return best, indices


def max_pool_backward(grad_output, indices, input_shape, *, rank):
    upstream = widen(grad_output)
    planes, plane = math.prod(input_shape[:-rank]), math.prod(input_shape[-rank:])
    first = np.arange(planes).reshape(*input_shape[:-rank], *[1] * rank) * plane
    grad = np.zeros(planes * plane, upstream.dtype)
    np.add.at(grad, (first + indices).ravel(), upstream.ravel())
    return grad.reshape(input_shape)
