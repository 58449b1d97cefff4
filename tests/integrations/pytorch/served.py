"""PyTorch's own calls that `enable` and `accelerate` must serve, and how to draw their tensors."""

from functools import partial
from typing import Any, NamedTuple

from tests.support.backends import peer

from .support import torch

F = torch.nn.functional
deform_conv2d = peer("torchvision").ops.deform_conv2d
bilinear, trilinear = (partial(F.interpolate, mode=mode) for mode in ("bilinear", "trilinear"))
sample = partial(F.grid_sample, align_corners=False)


class Call(NamedTuple):
    name: str  # under which it is counted
    function: Any
    draw: Any  # Draw -> tensors
    contiguous_gradient: bool = False  # in PyTorch, even from a channels-last upstream gradient


def image(*shape):
    return lambda d: [d.image(*shape)]


def resizing(dims, mode, contiguous_gradient=False, **options):
    function = partial(F.interpolate, mode=mode, **options)
    return Call("resize", function, image(2, 3, *(3, 4, 5)[-dims:]), contiguous_gradient)


def image_and_grid(d):
    return [d.image(2, 3, 4, 5), d.uniform(2, 6, 7, 2)]


def attention_values(d):
    return [d.uniform(4, 5, 2, 3).permute(2, 3, 0, 1), d.uniform(2, 2, 3, 2).permute(0, 2, 3, 1)]


def volume_and_grid(d):
    return [d.image(2, 3, 2, 4, 5), d.uniform(2, 2, 3, 4, 3)]


def pooled(dims, *shape):
    among = 2**dims * torch.Size(shape[-dims:]).numel()
    return lambda d: [d.image(*shape), d.indices(*shape, dims=dims, among=among)]


def vectors(d):
    return [d.image(2, 3, 4, 3), d.image(1, 3, 4, 3)]


def layer(d):
    return [d.image(2, 4, 5, 6), d.uniform(2, 16, 4, 5), d.uniform(6, 2, 2, 2)]


def masked_layer(d):
    return [
        d.image(2, 4, 5, 6),
        d.image(2, 8, 3, 4),
        d.image(6, 4, 2, 2),
        d.uniform(6),
        d.image(2, 4, 3, 4),
    ]


def everything(x, grid):
    """Calls each kind of operator once."""
    x = bilinear(F.grid_sample(x, grid, align_corners=True), scale_factor=2)
    x = F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
    x = deform_conv2d(x, x[:, :2], x.new_ones(3, 3, 1, 1))
    return torch.linalg.cross(x, x.roll(1, 1).sin(), dim=1)


KINDS = ("grid_sample", "upsample_bilinear", "max_unpool2d", "deform_conv2d", "cross")
IMAGE = image(2, 3, 4, 5)
SERVED = {
    "sample": Call("grid_sample", sample, image_and_grid),
    "sample_aligned": Call("grid_sample", partial(sample, align_corners=True), image_and_grid),
    "sample_cubic": Call(
        "grid_sample", partial(sample, mode="bicubic", padding_mode="reflection"), image_and_grid
    ),
    "sample_views": Call("grid_sample", sample, attention_values),
    "sample_volume": Call("grid_sample", partial(sample, padding_mode="border"), volume_and_grid),
    "sampler": Call(
        "grid_sample", lambda x, g: torch.grid_sampler(x, g, 0, 1, True), image_and_grid
    ),
    "sampler_2d": Call(
        "grid_sample", lambda x, g: torch.grid_sampler_2d(x, g, 0, 2, False), image_and_grid
    ),
    "sample_few_points": Call(
        "grid_sample", sample, lambda d: [d.image(2, 3, 4, 5), d.uniform(2, 2, 3, 2)]
    ),
    "resize": Call("upsample_bilinear", partial(bilinear, size=(7, 3)), IMAGE),
    "resize_one_channel": Call("upsample_bilinear", partial(bilinear, size=6), image(2, 1, 4, 5)),
    "resize_one_pixel": Call("upsample_bilinear", partial(bilinear, size=6), image(2, 3, 1, 1)),
    "resize_to_same": Call("upsample_bilinear", partial(bilinear, size=(4, 5)), IMAGE),
    "resize_factor": Call("upsample_bilinear", partial(bilinear, scale_factor=(1.7, 1)), IMAGE),
    "resize_recomputed": Call(
        "upsample_bilinear", partial(bilinear, scale_factor=1.7, recompute_scale_factor=True), IMAGE
    ),
    "resize_module": Call(
        "upsample_bilinear", torch.nn.UpsamplingBilinear2d(scale_factor=2), IMAGE
    ),
    "resize_volume": Call(
        "upsample_trilinear", partial(trilinear, scale_factor=1.5), image(2, 3, 2, 4, 5)
    ),
    "nearest": resizing(2, "nearest", scale_factor=2),
    "nearest_row": resizing(1, "nearest", size=8),
    "nearest_exact_volume": resizing(3, "nearest-exact", True, scale_factor=(0.7, 1, 1.5)),
    "linear_row": resizing(1, "linear", size=8, align_corners=True),
    "cubic": resizing(2, "bicubic", True, scale_factor=1.7),
    "antialiased": resizing(2, "bilinear", size=(2, 3), antialias=True),
    "antialiased_cubic": resizing(2, "bicubic", True, scale_factor=0.7, antialias=True),
    "area": resizing(2, "area", scale_factor=0.7),
    "area_row": resizing(1, "area", size=3),
    "area_volume": resizing(3, "area", size=2),
    "unpool_row": Call("max_unpool2d", torch.nn.MaxUnpool1d(2), pooled(1, 2, 3, 4)),
    "unpool": Call("max_unpool2d", torch.nn.MaxUnpool2d(2), pooled(2, 2, 3, 4, 5)),
    "unpool_sized": Call(
        "max_unpool2d",
        partial(F.max_unpool2d, kernel_size=2, output_size=(9, 11)),
        pooled(2, 1, 3, 4, 5),
    ),
    "unpool_overlapping": Call("max_unpool2d", torch.nn.MaxUnpool2d(3, 2), pooled(2, 2, 3, 4, 5)),
    "unpool_unbatched": Call("max_unpool2d", torch.nn.MaxUnpool2d(2), pooled(2, 3, 1, 5)),
    "unpool_volume": Call("max_unpool3d", torch.nn.MaxUnpool3d(2), pooled(3, 2, 3, 2, 2, 3)),
    "cross": Call("cross", torch.linalg.cross, vectors),
    "cross_first_axis": Call("cross", torch.cross, vectors),
    "cross_method": Call("cross", lambda x, y: x.cross(other=y.detach(), dim=3) + y, vectors),
    "deform": Call("deform_conv2d", deform_conv2d, layer),
    "deform_masked": Call(
        "deform_conv2d",
        lambda x, o, w, b, m: deform_conv2d(x, o, w, b, 2, 1, (2, 1), m),
        masked_layer,
    ),
}
