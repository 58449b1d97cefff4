"""A tap of weight 0 adds nothing, so NaN and infinite values reach only what needs them."""

import itertools

import numpy as np
import pytest

import pyops
from tests.ops.deform_conv.reference import deform_conv, deform_conv_backward
from tests.ops.grid_sample.cases import PADDINGS
from tests.ops.grid_sample.reference import grid_sample, grid_sample_backward, own_positions
from tests.ops.upsample.reference import upsample, upsample_backward
from tests.support.accuracy import assert_same_bits, epsilon
from tests.support.backends import determinisms, team_of
from tests.support.cases import PACKINGS
from tests.support.checks import assert_values
from tests.support.memory import arrange
from tests.support.reference import widen


def dtypes_of(backend):
    return ("float32",) if backend.name == "xpu" else ("float32", "float64", "float16")


def with_holes(rng, array, *, margin=0, share=0.03):
    """Return a copy in which some pixels, `margin` or more from the edges, have one bad channel."""
    array = array.copy()
    inner = array[(..., *[slice(margin, n - margin) for n in array.shape[2:]])]
    count = max(3, int(share * inner[:, 0].size))
    places = tuple(rng.integers(0, n, count) for n in inner.shape)
    inner[places] = np.resize([np.nan, np.inf, -np.inf], count)
    return array


def mostly_whole(rng, shape):
    """Return shifts of a few pixels, of which two in three have no fraction."""
    return rng.integers(-2, 3, shape) + rng.choice([0, 0, 0, 0, 0.25, 0.5], shape)


def assert_same_holes(actual, expected, label):
    finite = np.isfinite(expected)
    assert finite.any(), label
    np.testing.assert_array_equal(np.isfinite(widen(actual)), finite, label)
    allowed = max(4 * epsilon(actual.dtype), 1e-5) * np.abs(expected[finite]).max()
    np.testing.assert_allclose(widen(actual)[finite], expected[finite], 0, allowed, err_msg=label)


class TestGridSample:
    def test_a_warp_by_zero_keeps_the_holes_as_they_are(self, backend):
        image, flow = np.float32([[[[1, np.nan]]]]), np.zeros((1, 1, 2, 2), np.float32)
        assert_values(pyops.grid_sample(image, flow, coords="displacement"), [1, np.nan])

        rng = np.random.default_rng(0)
        for channels, mode in itertools.product((1, 3, 20), ("bilinear", "bicubic")):
            image = with_holes(rng, rng.standard_normal((1, channels, 12, 70), np.float32))
            flow = np.zeros((1, 12, 70, 2), np.float32)
            for layout in PACKINGS:
                result = pyops.grid_sample(
                    arrange(image, layout), flow, mode, coords="displacement"
                )
                np.testing.assert_array_equal(result, image)

    def test_a_slope_needs_the_next_pixel_and_not_the_next_row(self, backend):
        image = np.float32([[[[1, 3], [np.nan, np.inf]]]])
        upstream, grid = np.ones((1, 1, 1, 1), np.float32), np.zeros((1, 1, 1, 2), np.float32)
        grads = pyops.grid_sample_backward(upstream, image, grid, coords="pixel")
        assert_values(grads.grid, [2, np.nan])

    @pytest.mark.parametrize("padding_mode", PADDINGS)
    @pytest.mark.parametrize("mode", ["linear", "cubic"])
    @pytest.mark.parametrize("size", [(9, 40), (7, 6, 10)], ids=["2d", "3d"])
    def test_every_pass(self, size, mode, padding_mode, backend):
        rng = np.random.default_rng(0)
        options = {"mode": mode, "padding_mode": padding_mode}
        if padding_mode == "constant":
            options["fill_value"] = 2
        # Cubic taps that these paddings send to one pixel may have slopes that cancel.
        margin = 2 * (mode == "cubic" and padding_mode in ("border", "reflection"))
        for channels, coords, dtype in [
            (1, "displacement", "float32"),
            (3, "pixel", "float32"),
            (20, "displacement", "float32"),
            *((5, "pixel", dtype) for dtype in dtypes_of(backend)[1:]),
        ]:
            clean = rng.standard_normal((1, channels, *size)).astype(dtype)
            image, upstream = with_holes(rng, clean, margin=margin), with_holes(rng, clean)
            grid = mostly_whole(rng, (1, *size, len(size)))
            grid = (grid + own_positions(size) * (coords == "pixel")).astype(dtype)
            options["coords"] = coords
            output = grid_sample(image, grid, **options)
            slopes = grid_sample_backward(clean, image, grid, **options)["grid"]
            spread = grid_sample_backward(upstream, clean, grid, **options)["input"]
            for layout in PACKINGS:
                label = f"{channels} channels, {dtype}, {layout}"
                holed, plain = arrange(image, layout), arrange(clean, layout)
                assert_same_holes(pyops.grid_sample(holed, grid, **options), output, label)
                for exact in determinisms(backend):
                    both = {**options, "deterministic": exact}
                    grads = pyops.grid_sample_backward(plain, holed, grid, **both)
                    assert_same_holes(grads.grid, slopes, f"grid, {label}")
                    grads = pyops.grid_sample_backward(
                        arrange(upstream, layout), plain, grid, **both
                    )
                    assert_same_holes(grads.input, spread, f"input, {label}")

    def test_holes_give_the_same_bits_on_any_team(self, backend):
        rng = np.random.default_rng(0)
        image = with_holes(rng, rng.standard_normal((2, 40, 20, 30), np.float32))
        flow = np.float32(mostly_whole(rng, (2, 20, 30, 2)))
        options, results = {"coords": "displacement", "deterministic": True}, []
        for threads in 1, 5:
            with team_of(threads):
                results.append(pyops.grid_sample_backward(image, image, flow, **options))
        for first, second in zip(*results, strict=True):
            assert_same_bits(first, second)


class TestDeformConv:
    def test_offsets_of_zero_keep_the_holes_as_they_are(self, backend):
        image = np.float32([[[[1, np.nan], [np.nan, 2]]]])
        offset, weight = np.zeros((1, 2, 2, 2), np.float32), np.ones((1, 1, 1, 1), np.float32)
        assert_values(pyops.deform_conv2d(image, offset, weight), image, atol=1e-6)

    @pytest.mark.parametrize(
        ("channels", "filters", "groups", "size", "stride"),
        [
            (1, 2, 1, (9, 20), 1),
            (6, 20, 1, (9, 20), 1),
            (64, 32, 1, (12, 20), 1),
            (16, 16, 16, (9, 20), 1),
            (8, 8, 1, (60, 80), 26),
            (8, 8, 1, (6, 7, 9), 1),
        ],
        ids=["grey", "narrow", "wide", "depthwise", "sparse", "3d"],
    )
    def test_every_pass(self, channels, filters, groups, size, stride, backend):
        rank = len(size)
        if backend.name == "xpu" and (rank == 3 or (groups > 1 and backend.variant == "kunlun1")):
            pytest.skip("past the card's limits")
        forward = getattr(pyops, f"deform_conv{rank}d")
        backward = getattr(pyops, f"deform_conv{rank}d_backward")
        rng = np.random.default_rng(0)
        kernel = (1,) * (rank - 1) + (3,)
        points = [(n - k) // stride + 1 for n, k in zip(size, kernel, strict=True)]
        for dtype in dtypes_of(backend):
            clean = rng.standard_normal((2, channels, *size)).astype(dtype)
            upstream = rng.standard_normal((2, filters, *points)).astype(dtype)
            layer = {
                "offset": mostly_whole(rng, (2, 3 * rank, *points)).astype(dtype),
                "weight": rng.standard_normal((filters, channels // groups, *kernel)).astype(dtype),
                "mask": rng.uniform(0.5, 1, (2, 3, *points)).astype(dtype),
                "stride": stride,
            }
            image, spoilt = with_holes(rng, clean), with_holes(rng, upstream)
            if channels < 8:  # or no weight would be left with a finite gradient
                image = with_holes(rng, clean, share=0)
            expected = deform_conv_backward(upstream, image, **layer)
            spread = deform_conv_backward(spoilt, clean, **layer)["input"]
            assert_same_holes(forward(image, **layer), deform_conv(image, **layer), dtype)
            for exact in determinisms(backend):
                for needs in ("input", "offset", "mask", "weight"), ("weight",):
                    grads = backward(upstream, image, **layer, needs=needs, deterministic=exact)
                    for name in needs:
                        if np.isfinite(expected[name]).any():
                            assert_same_holes(getattr(grads, name), expected[name], name)
                        else:
                            assert not np.isfinite(getattr(grads, name)).any()
                for needs in ("input", "offset"), ("input",):
                    grads = backward(spoilt, clean, **layer, needs=needs, deterministic=exact)
                    assert_same_holes(grads.input, spread, f"input, {dtype}")

    def test_a_hole_beside_every_sample_leaves_the_weight_gradient_finite(self, backend):
        image = np.ones((1, 16, 8, 8), np.float32)
        image[:, :, 1::2] = image[..., 1::2] = np.nan
        offset, weight = np.zeros((1, 2, 4, 4), np.float32), np.ones((4, 16, 1, 1), np.float32)
        upstream = np.ones((1, 4, 4, 4), np.float32)
        grads = pyops.deform_conv2d_backward(upstream, image, offset, weight, stride=2)
        assert_values(grads.weight, np.full(64, 16), atol=1e-5)
        assert np.isnan(grads.offset).all()


class TestUpsample:
    def test_an_infinity_reaches_only_its_neighbours(self, backend):
        result = pyops.upsample_bilinear(np.float32([[[[3, 5, np.inf, 9]]]]), (1, 7))
        assert_values(result, [3, 4, 5, np.inf, np.inf, np.inf, 9])

    @pytest.mark.parametrize(
        ("small", "large", "align_corners"),
        [
            ((5, 21), (9, 81), True),
            ((4, 6), (4, 246), True),  # 49 steps of 1 / 49 fall short of 1
            ((6, 20), (18, 60), False),
            ((3, 4, 9), (5, 10, 17), True),
            ((3, 4, 6), (9, 12, 18), False),
        ],
    )
    def test_every_pass(self, small, large, align_corners, backend):
        rng = np.random.default_rng(0)
        name = "upsample_bilinear" if len(small) == 2 else "upsample_trilinear"
        forward, backward = getattr(pyops, name), getattr(pyops, f"{name}_backward")
        options = {"align_corners": align_corners}
        kinds = zip((2, 20, 3, 16), itertools.cycle(dtypes_of(backend)))
        for (channels, dtype), (size, other) in itertools.product(
            kinds, [(small, large), (large, small)]
        ):
            image = with_holes(rng, rng.standard_normal((1, channels, *size)).astype(dtype))
            shape = (1, channels, *other)
            output = upsample(image, other, **options)
            spread = upsample_backward(image, shape, **options)
            for layout in PACKINGS:
                label = f"{size} to {other}, {channels} channels, {dtype}, {layout}"
                holed = arrange(image, layout)
                assert_same_holes(forward(holed, other, **options), output, label)
                assert_same_holes(backward(holed, shape, **options), spread, f"gradient, {label}")
