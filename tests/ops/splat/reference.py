"""Splatting: the gradient of grid sampling by its image, in which undefined points take no part."""

import numpy as np

from tests.ops.grid_sample import reference as sampling


def splat(input, grid, size=None, **options):
    image = np.zeros((*input.shape[:2], *(size or input.shape[2:])))
    return sampling.grid_sample_backward(input, image, grid, **options)["input"]


def splat_backward(grad_output, input, grid, **options):
    image = np.zeros((1, 1, *grad_output.shape[2:]))
    undefined = np.isnan(sampling.grid_sample(image, grid, **options))
    samples = sampling.grid_sample(grad_output, grid, **options)
    slopes = sampling.grid_sample_backward(input, grad_output, grid, **options)["grid"]
    return {
        "input": np.where(undefined, 0, samples),
        "grid": np.where(undefined[:, 0, ..., None], 0, slopes),
    }
