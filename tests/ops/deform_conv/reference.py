"""Deformable convolution: sample the columns with grid_sample, then multiply by the weights."""

import math

import numpy as np

from tests.ops.grid_sample.reference import grid_sample, grid_sample_backward
from tests.support.reference import per_axis, widen


def output_size(size, kernel, stride, padding, dilation):
    """Return the spatial size of a convolution's result."""
    options = (per_axis(option, len(size)) for option in (kernel, stride, padding, dilation))
    return tuple(
        (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(size, *options, strict=True)
    )


def tap_positions(offset, kernel, stride, padding, dilation):
    """Return where the taps sample, as (batch, offset group, tap, axis, output position)."""
    rank, taps, out = len(kernel), math.prod(kernel), offset.shape[2:]
    stride, padding, dilation = (
        np.array(per_axis(option, rank))[:, None] for option in (stride, padding, dilation)
    )
    corner = np.indices(out).reshape(rank, -1) * stride - padding
    within = (np.indices(kernel).reshape(rank, -1) * dilation).T[..., None]
    shape = len(offset), offset.shape[1] // (rank * taps), taps, rank, math.prod(out)
    return corner + within + widen(offset).reshape(shape)


class _Layer:
    """The operands, shaped so that the convolution is one batched matrix product."""

    def __init__(self, input, offset, weight, mask, *geometry):
        position = tap_positions(offset, weight.shape[2:], *geometry)
        n, offset_groups, taps, rank, points = position.shape
        groups, depth = input.shape[1] // weight.shape[1], weight.shape[1] * taps
        # Each offset group is an image of its own, sampled on a grid of (tap, output position).
        self.images = widen(input).reshape(
            n * offset_groups, input.shape[1] // offset_groups, *input.shape[2:]
        )
        grid = position.swapaxes(-1, -2)[..., ::-1]
        self.grid = grid.reshape(n * offset_groups, taps, points, rank)
        self.samples = grid_sample(self.images, self.grid, coords="pixel")
        self.mask = 1 if mask is None else widen(mask).reshape(n * offset_groups, 1, taps, points)
        self.columns = (self.samples * self.mask).reshape(n, groups, depth, points)
        self.filters = widen(weight).reshape(groups, len(weight) // groups, depth)


@np.errstate(invalid="ignore")
def deform_conv(input, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None):
    layer = _Layer(input, offset, weight, mask, stride, padding, dilation)
    result = (layer.filters @ layer.columns).reshape(len(input), len(weight), *offset.shape[2:])
    if bias is not None:
        result += widen(bias).reshape(len(weight), *[1] * (input.ndim - 2))
    return result


@np.errstate(invalid="ignore")
def deform_conv_backward(
    grad_output, input, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None
):
    layer = _Layer(input, offset, weight, mask, stride, padding, dilation)
    upstream = widen(grad_output).reshape(
        len(input), *layer.filters.shape[:2], layer.columns.shape[-1]
    )
    grad_columns = (layer.filters.swapaxes(-1, -2) @ upstream).reshape(layer.samples.shape)
    sampled = grid_sample_backward(
        grad_columns * layer.mask, layer.images, layer.grid, coords="pixel"
    )
    grads = {
        "input": sampled["input"].reshape(input.shape),
        "offset": sampled["grid"][..., ::-1].swapaxes(-1, -2).reshape(offset.shape),
        "weight": (upstream @ layer.columns.swapaxes(-1, -2)).sum(axis=0).reshape(weight.shape),
    }
    if bias is not None:
        grads["bias"] = upstream.sum(axis=(0, 3)).ravel()
    if mask is not None:
        grads["mask"] = (grad_columns * layer.samples).sum(axis=1).reshape(mask.shape)
    return grads
