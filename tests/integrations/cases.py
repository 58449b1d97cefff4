"""Small calls of the differentiable functions, which the tests of every framework share."""

import math
from typing import Any, NamedTuple

import numpy as np
import pytest

import pyops


class DrawArrays:
    """Draws seeded NumPy arrays."""

    def __init__(self, seed=0, dtype="float64"):
        self.rng, self.dtype = np.random.default_rng(seed), dtype

    def uniform(self, *shape, scale=1.2):
        return self.rng.uniform(-scale, scale, shape).astype(self.dtype)

    image = uniform

    def indices(self, *shape, dims=2, among):
        """Distinct indices within each plane."""
        order = self.rng.random((*shape[:-dims], among)).argsort(-1)
        return order[..., : math.prod(shape[-dims:])].reshape(shape)


class Case(NamedTuple):
    function: str
    draw: Any  # takes a `Draw`, and gives the arrays by name
    options: dict

    def on(self, module, arrays):
        """Return a module's function as one of the arrays alone, and the arrays."""
        function = getattr(module, self.function)

        def call(*values):
            return function(**dict(zip(arrays, values, strict=True)), **self.options)

        return call, tuple(arrays.values())

    def expected(self, arrays):
        """Return what the plain function gives."""
        call, values = self.on(pyops, arrays)
        return call(*values)

    @property
    def is_deformable(self):
        """Such a function has only first derivatives, and only in reverse mode."""
        return self.function.startswith("deform")


def sampling(image, grid, **options):
    def draw(d):
        return {"input": d.image(*image), "grid": d.uniform(*grid)}

    return Case("grid_sample", draw, options)


def warping(image, matrix, **options):
    def draw(d):
        return {"input": d.image(*image), "matrix": d.uniform(*matrix)}

    return Case("warp", draw, options)


def splatting(image, grid, **options):
    return sampling(image, grid, **options)._replace(function="splat")


def deforming(dims, extras, batch=1, **options):
    def draw(d):
        points, taps = (2,) * dims, 2**dims
        arrays = {
            "input": d.image(batch, 2, *(3,) * dims),
            "offset": d.uniform(batch, dims * taps, *points),
            "weight": d.uniform(2, 2, *points),
        }
        return arrays | (
            {"bias": d.uniform(2), "mask": d.uniform(batch, taps, *points)} if extras else {}
        )

    return Case(f"deform_conv{dims}d", draw, options)


def attending(**options):
    def draw(d):
        locations, weights = d.uniform(2, 3, 2, 2, 1, 2, scale=0.9), d.uniform(2, 3, 2, 2, 1)
        return {"value": d.uniform(2, 8, 2, 2), "locations": locations, "weights": weights}

    return Case("deform_attention", draw, {"shapes": [(2, 3), (1, 2)], **options})


def on_image(function, shape, **options):
    return Case(function, lambda d: {"input": d.image(*shape)}, options)


def unpooling(dims, shape, among, **options):
    def draw(d):
        return {"input": d.image(*shape), "indices": d.indices(*shape, dims=dims, among=among)}

    return Case(f"max_unpool{dims}d", draw, options)


def crossing(x, y, **options):
    return Case("cross", lambda d: {"x": d.uniform(*x), "y": d.uniform(*y)}, options)


IMAGE, GRID, VOLUME, GRID_3D = (2, 2, 3, 4), (2, 2, 3, 2), (1, 2, 2, 3, 4), (1, 2, 1, 3, 3)
CASES = {
    "sample": sampling(IMAGE, GRID),
    "sample_one_channel": sampling((2, 1, 3, 4), (2, 5, 3, 2), padding_mode="reflection"),
    "sample_nearest": sampling(IMAGE, GRID, mode="nearest", padding_mode="border"),
    "sample_volume": sampling(VOLUME, GRID_3D, mode="trilinear"),
    "sample_cubic_wrap": sampling(VOLUME, GRID_3D, mode="cubic", padding_mode="wrap"),
    "sample_fill": sampling(IMAGE, GRID, padding_mode="constant", fill_value=0.5, coords="pixel"),
    "sample_flow": sampling(IMAGE, (1, 3, 4, 2), coords="displacement"),
    "sample_shared_image": sampling((1, 2, 3, 4), GRID, align_corners=True),
    "sample_fills": sampling(IMAGE, GRID, padding_mode="constant", fill_value=(1, -0.5), ties="up"),
    "warp": warping(IMAGE, (2, 2, 3), size=(2, 3), coords="normalized", fill_value=[0.5, 2]),
    "warp_shared_volume": warping(VOLUME, (2, 4, 4), mode="cubic", padding_mode="border"),
    "warp_bare": warping((3, 4), (1, 2, 3), layout="HW"),
    "sample_spline": sampling(IMAGE, GRID, mode="spline", padding_mode="reflection"),
    "warp_spline": warping(IMAGE, (2, 3), size=2, mode="spline", order=4, fill_value=0.5),
    "warp_frames": warping((2, 3, 4, 2), (3, 3), size=2, layout="NHWC"),
    "splat": splatting(IMAGE, (2, 3, 4, 2), size=(2, 3)),
    "splat_flow": splatting(IMAGE, (1, 3, 4, 2), coords="displacement", mode="cubic"),
    "splat_volume": splatting(VOLUME, (1, 2, 3, 4, 3), size=3, padding_mode="wrap"),
    "deform": deforming(2, extras=True, batch=2, im2col_step=1),
    "deform_v1_strided": deforming(2, extras=False, stride=2, padding=1, dilation=(2, 1)),
    "deform_volume": deforming(3, extras=True),
    "attend": attending(softmax=True),
    "resize": on_image("resize", IMAGE, size=(2, 5), mode="lanczos"),
    "resize_frame": on_image("resize", (5, 4, 3), scale_factor=0.6, layout="HWC"),
    "resize_signal": on_image("resize", (2, 2, 7), size=3, mode="area"),
    "resize_volume": on_image("resize", (2, 3, 4), size=3, mode="nearest", layout="DHW"),
    "resize_spline": on_image("resize", IMAGE, size=(2, 5), mode="spline", order=4),
    "prefilter": on_image("spline_filter", IMAGE, align_corners=True),
    "prefilter_axes": on_image("spline_filter", IMAGE, order=5, padding_mode="wrap", axes=(0, -1)),
    "upsample": on_image("upsample_bilinear", IMAGE, size=(5, 3)),
    "upsample_factor": on_image("upsample_bilinear", IMAGE, scale_factor=1.7, align_corners=False),
    "upsample_scales": on_image("upsample_bilinear", (1, 1, 1, 25), scales=(1, 1.16)),
    "upsample_volume": on_image("upsample_trilinear", VOLUME, size=3),
    "pool": on_image("max_pool2d", IMAGE, kernel_size=2, padding=1, ceil_mode=True),
    "pool_overlapping": on_image("max_pool2d", (2, 4, 5), kernel_size=2, stride=1, dilation=(1, 2)),
    "pool_volume": on_image("max_pool3d", VOLUME, kernel_size=2, ceil_mode=True),
    "unpool": unpooling(2, IMAGE, 48, kernel_size=2),
    "unpool_sized": unpooling(2, (2, 2, 2), 15, kernel_size=2, output_size=(2, 3, 5)),
    "unpool_volume": unpooling(3, (1, 2, 1, 2, 2), 32, kernel_size=2, check_indices=False),
    "cross": crossing((4, 3), (4, 3)),
    "cross_broadcast": crossing((2, 3, 1), (1, 3, 4), axis=None),
    "cross_ranks": crossing((3, 2, 4), (3, 4), axis=0),
}
on_each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
# One of each function, for the checks that trace.
on_each_function = pytest.mark.parametrize(
    "case",
    {case.function: case for case in reversed(CASES.values())}.values(),
    ids=lambda case: case.function,
)


def ways_to_map(count):
    """Flag the arguments that are mapped: each alone, and all together."""
    alone = [tuple(index == one for index in range(count)) for one in range(count)]
    return sorted({*alone, (True,) * count})


def upstream_like(result):
    return np.cos(np.arange(result.size)).reshape(result.shape).astype(result.dtype)


def assert_gradients(case, arrays, grads):
    """Compare the gradients for `upstream_like` with central differences of the plain function."""
    rng, step, upstream = np.random.default_rng(1), 1e-7, upstream_like(case.expected(arrays))
    assert list(grads) == [name for name, array in arrays.items() if array.dtype.kind == "f"]
    for name, grad in grads.items():
        direction = rng.standard_normal(arrays[name].shape)
        ahead, behind = (
            case.expected(arrays | {name: arrays[name] + h * direction}) for h in (step, -step)
        )
        assert grad.shape == direction.shape, name
        slope = np.vdot(ahead - behind, upstream) / (2 * step)
        assert np.vdot(grad, direction) == pytest.approx(slope, rel=1e-6, abs=1e-6), name
