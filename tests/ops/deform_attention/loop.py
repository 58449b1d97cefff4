"""deform_attention as models compose it from PyTorch's grid_sample, one level at a time."""

import math

import torch


def _samples(images, locations, mode):
    """Take (N, M, D, H, W) and (N, M, Q, P, 2) to (N, M, D, Q, P)."""
    if mode == "discrete":
        sizes = locations.new_tensor(images.shape[:-3:-1])
        pixels = (locations * sizes + 0.5).trunc().clamp(torch.zeros_like(sizes), sizes - 1)
        locations = (pixels + 0.5) / sizes
    samples = torch.nn.functional.grid_sample(
        images.flatten(0, 1),
        2 * locations.flatten(0, 1) - 1,
        "nearest" if mode == "discrete" else mode,
        align_corners=False,
    )
    return samples.unflatten(0, images.shape[:2])


def deform_attention(
    value, shapes, locations, weights, points=None, mode="bilinear", softmax=False
):
    weights = weights.flatten(3).softmax(-1) if softmax else weights.flatten(3)
    levels = value.permute(0, 2, 3, 1).split([math.prod(shape) for shape in shapes], -1)
    locations = locations.transpose(1, 2)
    by_level = locations.unbind(3) if points is None else locations.split(list(points), 3)
    samples = [
        _samples(level.unflatten(-1, shape), places, mode)
        for level, shape, places in zip(levels, shapes, by_level, strict=True)
    ]
    heads = (torch.cat(samples, -1) * weights.transpose(1, 2)[:, :, None]).sum(-1)
    return heads.flatten(1, 2).transpose(1, 2).contiguous()
