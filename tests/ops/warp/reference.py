"""Warping: grid sampling at the positions that a matrix gives."""

import numpy as np

from tests.ops.grid_sample import reference as sampling
from tests.support.reference import sum_to_shape, weighted, widen

FAR = 2.0**52  # where a divisor of 0 sends a point


def units(size, align_corners, coords):
    """Return the pixel at coordinate 0 and the pixels in one unit, for x, y and z."""
    extent = np.array(size[::-1], float)
    if coords == "pixel":
        return 0 * extent, 0 * extent + 1
    return (extent - 1) / 2, (extent - align_corners) / 2


class Transform:
    """Each array is (matrices, *size, ...)."""

    @np.errstate(all="ignore")
    def __init__(self, matrix, input_size, size, align_corners, coords):
        dims = len(size)
        matrices = widen(matrix).reshape(-1, *np.shape(matrix)[-2:])
        centre, radius = units(size, align_corners, coords)
        own = (sampling.own_positions(size) - centre) / np.where(radius > 0, radius, 1)
        self.own = np.concatenate([own, np.ones((*size, 1))], axis=-1)
        rows = matrices.reshape(len(matrices), *(1,) * dims, *matrices.shape[1:])
        products = (rows * self.own[..., None, :]).sum(axis=-1)
        above = products[..., :dims]
        self.projective = matrices.shape[1] > dims
        self.divisor = products[..., dims:] if self.projective else np.ones_like(above[..., :1])
        self.coordinates = above / self.divisor
        centre, self.radius = units(input_size, align_corners, coords)
        far = np.where(np.isnan(above), above, np.where(above < 0, -FAR, FAR))
        self.positions = np.where(self.divisor == 0, far, centre + self.radius * self.coordinates)

    @np.errstate(all="ignore")
    def pull_back(self, slopes):
        """Return the gradient of each matrix from that of its positions."""
        by_row = weighted(slopes * self.radius, np.where(self.divisor == 0, 0, 1 / self.divisor))
        if self.projective:
            last = -weighted(by_row, self.coordinates).sum(axis=-1, keepdims=True)
            by_row = np.concatenate([by_row, last], axis=-1)
        terms = by_row[..., None] * self.own[..., None, :]
        return terms.sum(axis=tuple(range(1, terms.ndim - 2)))


def warp(
    input,
    matrix,
    size=None,
    mode="bilinear",
    padding_mode="constant",
    align_corners=False,
    *,
    coords="pixel",
    fill_value=0,
    ties="up",
    **spline,
):
    size = size or input.shape[2:]
    grid = Transform(matrix, input.shape[2:], size, align_corners, coords).positions
    options = {"coords": "pixel", "fill_value": fill_value, "ties": ties, **spline}
    return sampling.grid_sample(input, grid, mode, padding_mode, align_corners, **options)


def warp_backward(
    grad_output,
    input,
    matrix,
    mode="bilinear",
    padding_mode="constant",
    align_corners=False,
    *,
    coords="pixel",
    fill_value=0,
    ties="up",
    **spline,
):
    transform = Transform(matrix, input.shape[2:], grad_output.shape[2:], align_corners, coords)
    grads = sampling.grid_sample_backward(
        *(grad_output, input, transform.positions, mode, padding_mode, align_corners),
        coords="pixel",
        fill_value=fill_value,
        ties=ties,
        **spline,
    )
    grad_matrix = sum_to_shape(transform.pull_back(grads["grid"]), matrix.shape)
    return {"input": grads["input"], "matrix": grad_matrix}
