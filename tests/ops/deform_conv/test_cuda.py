"""What the GPU's deformable convolution adds: sums in fixed point, merged groups and batches."""

import numpy as np
import pytest

import pyops
from tests.ops.deform_conv.cases import LAYER
from tests.ops.deform_conv.reference import tap_positions
from tests.support.backends import peer

from . import reference

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.usefixtures("backend")]


def input_gradients(call, deterministic, **changes):
    """Return the input's gradient with some arrays changed, and its reference."""
    actual = call.run(**changes, deterministic=deterministic)["input"]
    arrays = call.arrays | changes
    return actual, reference.deform_conv_backward(arrays.pop("grad_output"), **arrays, padding=1)[
        "input"
    ]


@pytest.fixture(scope="module")
def backward():
    return LAYER.but(batch=3, channels=16, filters=24, offsets="lattice").calls()[1]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", ["grad_output", "mask"])
def test_each_image_keeps_its_own_scale(backward, name, deterministic):
    scaled = backward.arrays[name] * np.float32([1e-30, 1e-3, 1e30]).reshape(3, 1, 1, 1)
    for actual, exact in zip(
        *input_gradients(backward, deterministic, **{name: scaled}), strict=True
    ):
        assert np.abs(actual - exact).max() <= 2e-6 * np.abs(exact).max()


@pytest.mark.parametrize("deterministic", [False, True])
def test_one_huge_gradient_leaves_its_neighbours_precise(backward, deterministic):
    upstream = backward.arrays["grad_output"].copy()
    upstream[:, :, 9, 9] *= 1e9
    actual, exact = input_gradients(backward, deterministic, grad_output=upstream)
    upstream[:, :, 9, 9] = np.nan  # This marks the pixels that it touches with weight 0 too.
    untouched = np.isfinite(input_gradients(backward, deterministic, grad_output=upstream)[1])
    assert np.abs((actual - exact) * untouched).max() <= 2e-6 * np.abs(exact * untouched).max()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("factor", [0, 1e-6])
def test_first_taps_that_mislead_about_the_scale(backward, factor, deterministic):
    weight = backward.arrays["weight"].copy()
    weight[:, :, :2] *= factor
    actual, exact = input_gradients(backward, deterministic, weight=weight)
    assert np.abs(actual - exact).max() <= 2e-6 * np.abs(exact).max()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_gradient_reaches_just_the_pixels_that_it_touches(backward, bad, deterministic):
    upstream = backward.arrays["grad_output"].copy()
    upstream[0, 3, 0, 0] = upstream[2, 20, 11, 17] = bad
    with np.errstate(invalid="ignore"):
        actual, exact = input_gradients(backward, deterministic, grad_output=upstream)
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(np.isfinite(actual), finite)
    assert np.abs(actual[finite] - exact[finite]).max() <= 2e-6 * np.abs(exact[finite]).max()


@pytest.mark.parametrize("channels", [24, 48, 64])
@pytest.mark.parametrize("band", [1, 4])
class TestMergedGroups:
    @pytest.fixture
    def calls(self, channels, band):
        groups = channels // band
        return LAYER.but(
            channels=channels, filters=channels, groups=groups, offsets="lattice"
        ).calls()

    @pytest.mark.parametrize("name", ["grad_output", "weight"])
    @pytest.mark.parametrize("deterministic", [False, True])
    def test_each_keeps_its_own_scale(self, calls, channels, band, name, deterministic):
        scales = np.resize(np.float32([1e-15, 1, 1e15, 1e-4, 0]).repeat(band), channels)
        scales = scales.reshape(-1, 1, 1, 1) if name == "weight" else scales.reshape(-1, 1, 1)
        scaled = {name: calls[1].arrays[name] * scales}
        actual, exact = input_gradients(calls[1], deterministic, **scaled)
        error, size = (np.abs(a).max(axis=(0, 2, 3)) for a in (actual - exact, exact))
        assert (error <= 2e-6 * size).all()

    @pytest.mark.parametrize("deterministic", [False, True])
    @pytest.mark.parametrize("name", ["grad_output", "mask"])
    @pytest.mark.parametrize("huge", [1e2, 1e4, 1e5, 1e6, 1e12])
    def test_one_huge_value_leaves_the_rest_precise(self, calls, huge, name, deterministic):
        array = calls[1].arrays[name].copy()
        array[0, 0, 9, 9] = np.nan  # This marks the pixels that it touches.
        untouched = np.isfinite(input_gradients(calls[1], deterministic, **{name: array})[1])
        array[0, 0, 9, 9] = huge
        actual, exact = input_gradients(calls[1], deterministic, **{name: array})
        for part in untouched, ~untouched:
            assert np.abs(actual - exact)[part].max() <= 2e-6 * np.abs(exact[part]).max()

    @pytest.mark.parametrize("deterministic", [False, True])
    @pytest.mark.parametrize("scale", [1e-30, 1e-5, 1e-3, 30, 1e30])
    def test_masks_of_any_size(self, calls, scale, deterministic):
        mask = calls[1].arrays["mask"] * np.float32(scale)
        actual, exact = input_gradients(calls[1], deterministic, mask=mask)
        assert np.abs(actual - exact).max() <= 2e-6 * np.abs(exact).max()

    @pytest.mark.parametrize("bad", [np.nan, np.inf])
    def test_bad_values_stay_in_their_group(self, calls, channels, band, bad):
        others = np.arange(channels) // band != 9 // band
        for call, name, result in (
            (calls[0], "input", "output"),
            (calls[1], "grad_output", "input"),
            (calls[1], "grad_output", "weight"),
            (calls[1], "input", "weight"),
        ):
            spoilt = call.arrays[name].copy()
            spoilt[:, ~others] = bad
            values = call.run(**{name: spoilt})[result]
            finite = np.isfinite(values).all(axis=(1, 2, 3) if result == "weight" else (0, 2, 3))
            np.testing.assert_array_equal(finite, others)


@pytest.mark.parametrize("kernel", [1, 3, 7, 11, 13])
@pytest.mark.parametrize("mask", [2, 2.05])
def test_merged_groups_have_room_for_every_term(kernel, mask):
    """All taps of all points land on one pixel, each as large as a term can be."""
    size, taps = (32, 32), kernel * kernel
    upstream = np.full((8, 32, *size), 1.984375, np.float32)
    upstream[:, 1::2] *= -1
    offset = np.zeros((8, 2 * taps, *size))
    offset += 5 - tap_positions(offset, (kernel, kernel), 1, kernel // 2, 1).reshape(offset.shape)
    grad = pyops.deform_conv2d_backward(
        upstream,
        upstream,
        offset.astype(np.float32),
        np.ones((32, 1, kernel, kernel), np.float32),
        mask=np.full((8, taps, *size), mask, np.float32),
        padding=kernel // 2,
        needs=("input",),
        deterministic=True,
    ).input
    expected = np.zeros(grad.shape)
    expected[..., 5, 5] = upstream.sum(axis=(2, 3), dtype=float) * taps * mask
    np.testing.assert_allclose(grad, expected, rtol=1e-6)


@pytest.mark.huge
def test_huge_batch():
    """Only the two ends have an upstream gradient, so they make up the weight's."""
    torch = peer("torch")
    like = {"device": "cuda", "dtype": torch.float16}
    image = torch.randn(1031, 32, 256, 256, **like)
    offset, weight = torch.randn(1031, 2, 256, 256, **like), torch.randn(32, 32, 1, 1, **like)
    ends = [0, -1]
    few = image[ends], offset[ends], weight
    upstream = pyops.deform_conv2d(image, offset, weight)
    assert upstream[ends].equal(pyops.deform_conv2d(*few))

    upstream[1:-1] = 0
    upstream /= 256
    grads = pyops.deform_conv2d_backward(upstream, image, offset, weight)
    expected = pyops.deform_conv2d_backward(upstream[ends], *few)
    for name in "input", "offset", "weight":
        actual = grads.weight if name == "weight" else getattr(grads, name)[ends]
        wanted = getattr(expected, name)
        assert (actual - wanted).abs().max() <= 2**-9 * wanted.abs().max(), name
    assert not grads.input[1:-1].any()
