"""What the GPU's deformable convolution adds: sums on guessed scales, merged groups and batches."""

import numpy as np
import pytest

import pyops
from tests.ops.deform_conv.cases import DEPTHWISE, LAYER, VOLUME, WIDE
from tests.ops.deform_conv.reference import tap_positions
from tests.support.accuracy import epsilon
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
    upstream[:, :, 9, 9] = np.nan  # This marks the pixels that it touches.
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


PATHS = {
    "dense": LAYER.but(batch=1, size=(64, 40)),
    "three-octets": WIDE.but(channels=24, filters=24, size=(40, 20), layout="channels_last"),
    "grouped": LAYER.but(batch=1, groups=2, offset_groups=4, size=(40, 20)),
    "depthwise": DEPTHWISE.but(size=(40, 20)),
    "3d": VOLUME.but(batch=1, channels=16, filters=16, size=(16, 6, 8)),
    "direct": DEPTHWISE.but(channels=5, filters=5, groups=5, size=(40, 20)),
}


def faint(rng, *shape):
    return 10 ** (-6 * rng.random(shape))


@pytest.mark.parametrize("case", PATHS.values(), ids=list(PATHS))
class TestEveryRowOfEveryChannel:
    @staticmethod
    def check(call, allowed, **changes):
        arrays = call.arrays | {n: a.astype(call.arrays[n].dtype) for n, a in changes.items()}
        exact = reference.deform_conv_backward(**arrays, padding=1)["input"]
        within = tuple(range(3, exact.ndim))
        for deterministic in False, True:
            actual = call.run(**arrays, deterministic=deterministic)["input"].astype(float)
            error, size = (np.abs(a).max(within) for a in (actual - exact, exact))
            assert (error <= allowed * size).all(), (deterministic, np.nanmax(error / size))

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_weights_that_decay_has_left_uneven(self, case, dtype):
        call, rng = case.but(dtype=dtype).calls()[1], np.random.default_rng(0)
        weight = call.arrays["weight"].astype(float)
        scales = faint(rng, case.groups, weight.shape[1]).repeat(len(weight) // case.groups, axis=0)
        self.check(call, max(1e-5, epsilon(dtype)), weight=(weight.T * scales.T).T)

    def test_each_with_a_size_of_its_own(self, case):
        """Each channel has one filter, so no scale that channels or rows share can serve."""
        call, rng = case.calls()[1], np.random.default_rng(0)
        weight, upstream = call.arrays["weight"], call.arrays["grad_output"]
        filters, channels = np.indices(weight.shape)[:2]
        scales = faint(rng, *upstream.shape[:2], upstream.shape[2] // 8).repeat(8, axis=2)
        self.check(
            call,
            1e-5,
            weight=weight * (filters % weight.shape[1] == channels),
            grad_output=(upstream.T * scales.T).T,
        )

    @pytest.mark.parametrize("shift", [2**-12, -(2**-12), 2**-30])
    def test_reached_only_by_a_tiny_weight(self, case, shift):
        call = case.calls()[1]
        upstream = call.arrays["grad_output"].copy()
        upstream[:, :, np.arange(upstream.shape[2]) % 8 != 3] = 0
        offset = np.full_like(call.arrays["offset"], shift)
        self.check(call, 1e-5, grad_output=upstream, offset=offset)


@pytest.mark.parametrize("case", PATHS.values(), ids=list(PATHS))
@pytest.mark.parametrize("name", ["input", "weight", "grad_output"])
def test_tf32_keeps_an_infinity(case, name):
    for call in case.but(allow_tf32=True).calls():
        if name not in call.arrays:
            continue
        arrays = call.arrays | {"weight": np.full_like(call.arrays["weight"], 0.01)}
        arrays[name] = arrays[name].copy()
        arrays[name][(0, 0, *(n // 2 for n in arrays[name].shape[2:]))] = np.inf
        precise = call.run(**arrays, allow_tf32=False)
        assert not all(np.isfinite(result).all() for result in precise.values())
        for label, result in call.run(**arrays).items():
            np.testing.assert_array_equal(np.isfinite(result), np.isfinite(precise[label]), label)


def test_products_of_three_terms_keep_floats_whole():
    """A permutation of the channels moves each sample, and each upstream gradient, unchanged."""
    rng = np.random.default_rng(0)
    image = np.float32(rng.standard_normal((1, 64, 9, 9)) * faint(rng, 1, 64, 9, 9))
    order = rng.permutation(64)
    layer = image, np.zeros((1, 2, 9, 9), np.float32), np.eye(64, dtype="f")[order, :, None, None]
    np.testing.assert_allclose(pyops.deform_conv2d(*layer), image[:, order], 2**-23)
    grad = pyops.deform_conv2d_backward(image[:, order], *layer).input
    np.testing.assert_allclose(grad, image, 1e-5)


@pytest.mark.parametrize(("channels", "groups"), [(16, 1), (16, 16), (1, 1)])
def test_a_weight_gradient_of_a_million_like_terms(channels, groups):
    image = np.full((4, channels, 500, 500), np.float32(0.7))
    offset = np.zeros((4, 2, 500, 500), np.float32)
    weight = np.ones((channels, channels // groups, 1, 1), np.float32)
    grads = pyops.deform_conv2d_backward(
        image, image, offset, weight, weight[:, 0, 0, 0], needs=("weight", "bias")
    )
    np.testing.assert_allclose(grads.weight, 0.49e6, rtol=1e-5)
    np.testing.assert_allclose(grads.bias, 0.7e6, rtol=1e-5)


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
@pytest.mark.parametrize("deterministic", [False, True])
def test_merged_groups_have_room_for_every_term(kernel, mask, deterministic):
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
        deterministic=deterministic,
    ).input
    expected = np.zeros(grad.shape)
    expected[..., 5, 5] = upstream.sum(axis=(2, 3), dtype=float) * taps * mask
    np.testing.assert_allclose(grad, expected, rtol=1e-6 if deterministic else 1e-5)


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
