"""The benchmarks of deform_attention."""

import math
from functools import partial

import numpy as np

from tests.benchmarks.records import Benchmark, Workload, near_integer, normal


class DeformAttention(Workload):
    operator = "deform_attention"
    images = ()
    scatters = "backward"
    specialists = ("deformops",)

    @property
    def levels(self):
        return self.options["shapes"]

    @property
    def result_shape(self):
        batch, pixels, heads, channels = self.shape
        return (batch, self.recipe["queries"] or pixels, heads * channels)

    def draw(self, rng):
        """Each head looks its own way from its query's centre, and each point further out."""
        (batch, queries, _), heads, points = self.result_shape, self.shape[2], self.recipe["points"]
        sizes = np.float32(self.levels)[:, ::-1]
        if self.recipe["queries"]:
            centres = rng.random((batch, queries, 2), np.float32)
        else:
            pixels = [np.argwhere(np.ones(level))[:, ::-1] for level in self.levels]
            centres = np.concatenate([(p + 0.5) / s for p, s in zip(pixels, sizes, strict=True)])
        shape = (batch, queries, heads, len(sizes), points)
        rays = np.exp(2j * np.pi * np.arange(heads) / heads)[:, None] * np.arange(1, points + 1)
        steps = np.float32(np.stack([rays.real, rays.imag], -1))[:, None]
        steps = steps + 1.5 * normal(rng, (*shape, 2))
        weights = np.exp(normal(rng, shape))
        return {
            "value": normal(rng, self.shape),
            "locations": np.float32(centres)[..., None, None, None, :] + steps / sizes[:, None],
            "weights": weights / weights.sum((-2, -1), keepdims=True),
        }

    def least_bytes(self, arrays, direction):
        """A few queries leave most of a fine level unread."""
        taps = 4 * self.result_shape[1] * self.recipe["points"]
        unread = sum(max(math.prod(level) - taps, 0) for level in self.levels) / self.shape[1]
        return super().least_bytes(arrays, direction) - unread * arrays["value"].nbytes

    def torch_forward(self):
        from tests.ops.deform_attention import loop

        return partial(loop.deform_attention, **self.options)

    def deformops(self):
        import torch
        from deformops.registry import msda

        shapes = torch.tensor(self.levels, device="cuda")
        starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
        method = "softmax" if self.options.get("softmax") else "linear"

        def forward(value, locations, weights):
            return msda(value, shapes, starts, locations, weights.flatten(-2), method=method)

        return forward

    def kinks(self, tensors, name):
        if name != "locations":
            return None
        locations = tensors["locations"].float()
        return near_integer(locations * locations.new_tensor(self.levels).flip(1)[:, None] - 0.5)

    @property
    def runtimes(self):
        return []


def _layer(name, batch, levels, queries=None, heads=8, channels=32, points=4):
    """Without `queries` there is one for each pixel, as in an encoder."""
    shape = (batch, sum(map(math.prod, levels)), heads, channels)
    return DeformAttention(name, shape, {"shapes": levels}, {"queries": queries, "points": points})


_DETR = ((100, 150), (50, 75), (25, 38), (13, 19))
_SQUARES = ((80, 80), (40, 40), (20, 20))
MAIN = [
    _layer("detr_encoder", 2, _DETR),
    _layer("detr_decoder", 2, _DETR, queries=900),
    _layer("mask2former_encoder", 2, ((32, 32), (64, 64), (128, 128))),
    _layer("rt_detr_decoder", 16, _SQUARES, queries=500),
    _layer("bev_self_attention", 2, ((200, 200),)),
    _layer("vit_adapter", 2, _SQUARES, queries=1600, heads=16, channels=64),
]
SHAPES = [
    _layer("odd_attention", 3, ((47, 61), (24, 31), (12, 16)), heads=3, channels=21, points=3),
    _layer("narrow_heads", 4, _SQUARES[1:], heads=8, channels=16, points=6),
    _layer("one_wide_head", 1, _DETR[1:], heads=1, channels=256, points=8),
    _layer("few_queries", 1, _DETR, queries=100),
]

RECORD = Benchmark(
    main=MAIN,
    shapes=SHAPES,
    options=[MAIN[0].vary("softmax", {"softmax": True})],
    large=[MAIN[1]],
    threads=[MAIN[1]],
    targets={
        ("cpu", "float32"): (12, 8),
        ("cuda", "float32"): (1.2, 1.5),
        ("cuda", "float16"): (1.2, 1.5),
    },
)
