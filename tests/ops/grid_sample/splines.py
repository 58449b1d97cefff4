"""B-splines from their definition, and their coefficients by solving for them."""

import functools
import math

import numpy as np

MARGIN = 12


def basis(order, distance, derivative=0):
    """Return the centred B-spline, or one of its derivatives, as a sum of truncated powers."""
    power = order - derivative
    reach = (order + 1) / 2 - np.abs(distance)
    terms = (
        (-1) ** j * math.comb(order + 1, j) * np.where(reach > j, (reach - j) ** power, 0)
        for j in range(order // 2 + 1)
    )
    return sum(terms) / math.factorial(power) * (-np.sign(distance) if derivative % 2 else 1)


def noise_gain(order):
    """Return the factor by which the prefilter of one axis amplifies white noise."""
    response = np.fft.fft(basis(order, np.arange(-2.0, 3)), 64)
    return math.sqrt(np.mean(np.abs(response) ** -2))


@functools.cache
def _matrix(length, order, padding_mode, align_corners, margin):
    """Return the matrix that takes the pixels of one axis to its coefficients."""
    outside = "edge" if padding_mode == "border" else "constant"
    own = np.pad(np.eye(length), ((margin, margin), (0, 0)), outside)
    # These are NumPy's names: its `reflect` is about the outer centres.
    about_edges = padding_mode == "border" or (padding_mode == "reflection" and not align_corners)
    ends = "wrap" if padding_mode == "wrap" else "symmetric" if about_edges else "reflect"
    extended = np.pad(np.eye(len(own)), ((2, 2), (0, 0)), ends)
    samples = sum(basis(order, k - 2.0) * extended[k : k + len(own)] for k in range(5))
    return np.linalg.solve(samples, own)


class Prefilter:
    """Takes (N, C, ...) images to their coefficients. Unless `active`, they are their own."""

    def __init__(self, active, order, padding_mode, align_corners):
        self.active, self.options = active, (order, padding_mode, align_corners)
        self.margin = MARGIN if active and padding_mode not in ("reflection", "wrap") else 0

    def coefficients(self, image, fill):
        if not self.active:
            return image
        fill = np.reshape(fill, (-1, *[1] * (image.ndim - 2)))
        image = image - fill
        for length in image.shape[2:]:
            image = np.tensordot(image, _matrix(length, *self.options, self.margin), (2, 1))
        return image + fill

    def carry_back(self, grad):
        for length in grad.shape[2:] if self.active else ():
            matrix = _matrix(length - 2 * self.margin, *self.options, self.margin)
            grad = np.tensordot(grad, matrix, (2, 0))
        return grad
