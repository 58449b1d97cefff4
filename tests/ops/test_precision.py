"""float32 gradients keep five digits in every channel and row, however uneven or long the sums."""

import numpy as np
import pytest

import pyops
from tests.ops.cross.reference import cross_backward
from tests.ops.deform_conv.reference import deform_conv_backward
from tests.ops.grid_sample.reference import grid_sample_backward
from tests.ops.upsample.reference import upsample_backward
from tests.support.accuracy import assert_same_bits
from tests.support.backends import determinisms, team_of
from tests.support.memory import arrange

FIVE_DIGITS = 1e-5
AXES = {"batch": 0, "channels": 1, "rows": 2}


def uneven(rng, array, axis, *, band=1):
    """Scale each band of slices along `axis` by a factor of its own, from 1 down to 1e-6."""
    count = array.shape[axis]
    scales = rng.permutation(np.logspace(0, -6, -(-count // band))).repeat(band)[:count]
    return np.float32(np.moveaxis(np.moveaxis(array, axis, -1) * scales, -1, axis))


def assert_each_slice(actual, expected, axis, label):
    """Each slice along `axis` is measured against its own largest value."""
    others = tuple(a for a in range(expected.ndim) if a != axis)
    error, largest = np.abs(actual - expected).max(others), np.abs(expected).max(others)
    assert largest.any(), label
    worst = (error / np.maximum(largest, 1e-30)).max()
    assert worst < FIVE_DIGITS, f"{label}: the worst slice along axis {axis} is off by {worst:.1e}"


def smooth_flow(rng, batch, size):
    y, x = np.indices(size)
    phase = rng.uniform(0, 6, (batch, 1, 1, 2))
    return np.float32(1.5 * np.sin(np.stack([y / 9 + x / 23, x / 7], axis=-1) + phase))


class TestUnevenMagnitudes:
    @pytest.mark.parametrize("along", AXES)
    @pytest.mark.parametrize("channels", [3, 16])
    def test_grid_sample(self, channels, along, backend):
        rng, axis = np.random.default_rng(0), AXES[along]
        image, upstream = rng.standard_normal((2, 3, channels, 48, 40), np.float32)
        upstream = uneven(rng, upstream, axis, band=8 if along == "rows" else 1)
        arrays, options = (
            (upstream, image, smooth_flow(rng, 3, (48, 40))),
            {"coords": "displacement"},
        )
        for mode in "bilinear", "nearest", "bicubic":
            expected = grid_sample_backward(*arrays, mode, **options)
            for exact in determinisms(backend):
                grads = pyops.grid_sample_backward(*arrays, mode, **options, deterministic=exact)
                assert_each_slice(grads.input, expected["input"], axis, mode)
                if mode != "nearest":
                    assert_each_slice(grads.grid, expected["grid"], min(axis, 1), mode)

    def test_grid_sample_with_a_lattice_of_large_values(self, backend):
        rng = np.random.default_rng(0)
        image, upstream = rng.standard_normal((2, 1, 4, 96, 96), np.float32)
        upstream[..., ::16, ::16] *= 1000
        arrays, options = (
            (upstream, image, smooth_flow(rng, 1, (96, 96))),
            {"coords": "displacement"},
        )
        expected = grid_sample_backward(*arrays, **options)["input"]
        for exact in determinisms(backend):
            grads = pyops.grid_sample_backward(*arrays, **options, deterministic=exact)
            assert_each_slice(grads.input, expected, 2, "input")

    @pytest.mark.parametrize("along", [*AXES, "weights", "input"])
    @pytest.mark.parametrize("groups", [1, 32])
    def test_deform_conv(self, groups, along, backend):
        if groups > 1 and str(backend) == "xpu-kunlun1":
            pytest.skip("past the card's limits")
        rng = np.random.default_rng(0)
        image, upstream = rng.standard_normal((2, 2, 32, 32, 16), np.float32)
        weight = rng.standard_normal((32, 32 // groups, 3, 3), np.float32)
        offset = rng.uniform(-1, 1, (2, 18, 32, 16)).astype(np.float32)
        # The axis of each gradient that the scales survive along.
        if along == "weights":
            weight, axes = uneven(rng, weight, int(groups == 1)), {"input": 1}
        elif along == "input":
            image, axes = uneven(rng, image, 1), {"weight": int(groups == 1)}
        else:
            upstream = uneven(rng, upstream, AXES[along], band=8 if along == "rows" else 1)
            axes = dict.fromkeys(("input", "offset"), AXES[along]) | {"weight": 0}
        layer = upstream, image, offset, weight
        expected = deform_conv_backward(*layer, padding=1)
        for exact in determinisms(backend):
            grads = pyops.deform_conv2d_backward(*layer, padding=1, deterministic=exact)
            for name, axis in axes.items():
                assert_each_slice(getattr(grads, name), expected[name], axis, name)

    @pytest.mark.parametrize("along", AXES)
    def test_upsample(self, along, backend):
        rng, axis = np.random.default_rng(0), AXES[along]
        upstream = rng.standard_normal((3, 5, 64, 50), np.float32)
        upstream, shape = uneven(rng, upstream, axis, band=1 + 7 * (axis == 2)), (3, 5, 24, 17)
        grad = pyops.upsample_bilinear_backward(upstream, shape)
        assert_each_slice(grad, upsample_backward(upstream, shape), axis, "input")

    def test_a_call_does_not_remember_the_one_before(self, backend):
        rng = np.random.default_rng(0)
        image, upstream = rng.standard_normal((2, 1, 8, 16, 16), np.float32)
        layer = [rng.standard_normal(s, np.float32) for s in ((1, 18, 16, 16), (8, 8, 3, 3))]
        flow = smooth_flow(rng, 1, (16, 16))
        for scale in np.float32([1e12, 1e-12]):
            arrays = scale * upstream, image
            expected = grid_sample_backward(*arrays, flow, coords="displacement")["input"]
            grads = pyops.grid_sample_backward(*arrays, flow, coords="displacement")
            assert_each_slice(grads.input, expected, 1, "grid_sample")
            expected = deform_conv_backward(*arrays, *layer, padding=1)["input"]
            grads = pyops.deform_conv2d_backward(*arrays, *layer, padding=1)
            assert_each_slice(grads.input, expected, 1, "deform_conv2d")


class TestLongSums:
    """Equal terms are the hard case: every addition rounds the same way."""

    def test_an_image_that_64_grids_share(self, backend):
        side = 64 if backend.name == "xpu" else 256
        one = np.random.default_rng(0).uniform(-2, 2, (1, side, side, 2)).astype(np.float32)
        image = np.zeros((1, 1, 64, 64), np.float32)
        upstream = np.full((64, 1, side, side), np.float32(0.7))
        expected = (
            64 * grid_sample_backward(upstream[:1], image, one, "bilinear", "border")["input"]
        )
        options = {"padding_mode": "border", "needs": "input"}
        for exact in determinisms(backend):
            grads = pyops.grid_sample_backward(
                upstream, image, one.repeat(64, axis=0), **options, deterministic=exact
            )
            assert_each_slice(grads.input, expected, 2, "input")

    @pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
    @pytest.mark.parametrize(
        ("channels", "size"), [(1, (150, 200)), (3, (150, 200)), (20, (90, 100)), (2, (20, 20, 30))]
    )
    def test_a_grid_that_points_at_one_place(self, channels, size, mode, backend):
        image = np.zeros((1, channels, *size), np.float32)
        upstream = np.full_like(image, 0.7)
        grid = np.full((1, *size, len(size)), 7.3, np.float32)
        one = (slice(None), slice(None), *[slice(1)] * len(size))
        expected = grid_sample_backward(upstream[one], image, grid[one[1:]], mode, coords="pixel")
        options = {"coords": "pixel", "needs": "input"}
        for exact in determinisms(backend):
            grads = pyops.grid_sample_backward(
                upstream, image, grid, mode, **options, deterministic=exact
            )
            assert_each_slice(grads.input, image[0, 0].size * expected["input"], 2, "input")

    def test_long_sums_are_the_same_bits_on_any_team(self, backend):
        rng = np.random.default_rng(0)
        image, upstream = rng.standard_normal((2, 1, 3, 300, 200), np.float32)
        grid = np.float32(rng.integers(0, 300, (1, 300, 1, 2)) + rng.random((1, 300, 200, 2)))
        options, results = {"coords": "pixel", "needs": "input", "deterministic": True}, []
        for threads in 1, 7:
            with team_of(threads):
                results.append(pyops.grid_sample_backward(upstream, image, grid, **options).input)
        assert_same_bits(*results)

    def test_a_grid_that_many_images_share(self, backend):
        image = np.float32([0, 1]).reshape(1, 1, 1, 2).repeat(20_000, axis=0)
        upstream, grid = np.full((20_000, 1, 1, 1), np.float32(0.7)), np.float32([[[[0.5, 0]]]])
        grads = pyops.grid_sample_backward(upstream, image, grid, coords="pixel", needs="grid")
        np.testing.assert_allclose(grads.grid[..., 0], 14_000, rtol=FIVE_DIGITS)

    @pytest.mark.parametrize(
        ("channels", "large", "small"),
        [
            (1, (1, 10**6), (1, 2)),
            (1, (1, 2**25), (1, 1)),
            (1, (200_000, 1), (2, 1)),
            (3, (40_000, 3), (1, 3)),
            (16, (2, 40_000), (2, 2)),
            (1, (100_000, 1, 2), (2, 1, 2)),
            (1, (400, 400, 2), (1, 1, 1)),
        ],
        ids=str,
    )
    def test_upsample(self, channels, large, small, backend):
        if backend.name == "xpu" and max(large) > 10**6:
            large = (1, 2**21)
        backward = getattr(pyops, f"upsample_{'bi' if len(large) == 2 else 'tri'}linear_backward")
        upstream = np.full((1, channels, *large), np.float32(0.1))
        for layout in ("contiguous", "channels_last")[: 1 + (channels > 1)]:
            grad = backward(arrange(upstream, layout), (1, channels, *small))
            expected = 0.1 * np.prod(large) / np.prod(small)
            np.testing.assert_allclose(grad, expected, rtol=FIVE_DIGITS)

    @pytest.mark.parametrize(("batch", "side"), [(1, 1500), (20_000, 1)])
    def test_weight_and_bias(self, batch, side, backend):
        if backend.name == "xpu":
            batch, side = min(batch, 3000), min(side, 200)
        image = np.ones((batch, 1, side, side), np.float32)
        offset, ones = np.zeros((batch, 2, side, side), np.float32), np.ones(1, np.float32)
        layer = image * np.float32(0.7), image, offset, ones.reshape(1, 1, 1, 1), ones
        for exact in determinisms(backend):
            grads = pyops.deform_conv2d_backward(
                *layer, needs=("weight", "bias"), deterministic=exact
            )
            for grad in grads.weight, grads.bias:
                np.testing.assert_allclose(grad, 0.7 * image.size, rtol=FIVE_DIGITS)

    @pytest.mark.parametrize("channels", [1, 16])
    def test_offsets_that_point_at_one_place(self, channels, backend):
        image = np.zeros((1, channels, 200, 300), np.float32)
        offset = np.float32(7.25 - np.indices((200, 300)))[None]
        layer = np.full_like(image[:, :1], 0.7), image, offset, np.ones_like(image[..., :1, :1])
        expected = np.zeros(image.shape)
        expected[..., 7:9, 7:9] = 0.7 * 200 * 300 * np.outer([0.75, 0.25], [0.75, 0.25])
        for exact in determinisms(backend):
            grads = pyops.deform_conv2d_backward(*layer, needs="input", deterministic=exact)
            assert_each_slice(grads.input, expected, 2, "input")

    @pytest.mark.parametrize("mode", ["linear", "cubic"])
    @pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
    def test_a_slope_over_many_channels(self, layout, mode, backend):
        one, grid = np.float32([[[[0, 0.3], [0.1, 0]]]]), np.full((1, 5, 7, 2), np.float32(0.2))
        upstream = np.full((1, 1, 5, 7), np.float32(0.7))
        expected = 4000 * grid_sample_backward(upstream, one, grid, mode)["grid"]
        arrays = (arrange(array.repeat(4000, axis=1), layout) for array in (upstream, one))
        grads = pyops.grid_sample_backward(*arrays, grid, mode, needs="grid")
        assert_each_slice(grads.grid, expected, 1, "grid")

    @pytest.mark.parametrize("groups", [1, 2])
    def test_a_pixel_that_many_filters_read(self, groups, backend):
        if groups > 1 and str(backend) == "xpu-kunlun1":
            pytest.skip("past the card's limits")
        image, offset = np.ones((1, groups, 2, 2), np.float32), np.zeros((1, 2, 2, 2), np.float32)
        weight = np.full((10_000 * groups, 1, 1, 1), np.float32(0.3))
        upstream = np.full((1, len(weight), 2, 2), np.float32(0.7))
        grads = pyops.deform_conv2d_backward(upstream, image, offset, weight, needs="input")
        np.testing.assert_allclose(grads.input, 2100, rtol=FIVE_DIGITS)

    @pytest.mark.parametrize("window", [(1, 20_000), (150, 150), (30, 30, 30)], ids=str)
    @pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
    def test_a_pixel_that_wins_every_window(self, window, layout, backend):
        expected = np.zeros((1, 2, *(2 * side - 1 for side in window)))
        centre = expected[0, 0].size // 2
        expected.reshape(2, -1)[:, centre] = 0.7 * np.prod(window)
        upstream = arrange(np.full((1, 2, *window), np.float32(0.7)), layout)
        backward = getattr(pyops, f"max_pool{len(window)}d_backward")
        grad = backward(upstream, np.full_like(upstream, centre, int), expected.shape, window, 1)
        np.testing.assert_allclose(grad, expected, rtol=FIVE_DIGITS)

    def test_cross_with_a_broadcast_operand(self, backend):
        x, y = np.full((300_000, 3), np.float32([0.7, 0.1, 0.3])), np.float32([1, 2, 3])
        upstream = np.full_like(x, np.float32([0.1, 0.9, -0.7]))
        expected = len(x) * cross_backward(upstream[0], x[0], y)["y"]
        np.testing.assert_allclose(pyops.cross_backward(upstream, x, y).y, expected, FIVE_DIGITS)
