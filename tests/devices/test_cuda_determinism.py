"""The GPU's reproducible gradients, which are summed as integers and must stay precise."""

import numpy as np
import pytest

import pyops
from tests.support.accuracy import assert_same_bits

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.usefixtures("backend")]


@pytest.mark.parametrize("channels", [1, 32])
@pytest.mark.parametrize("operator", ["grid_sample", "deform_conv2d"])
def test_deterministic_gradients_over_many_magnitudes(operator, channels):
    """Each band of rows keeps float32 accuracy on its own scale, and each run has the same bits."""
    rng = np.random.default_rng(0)
    image, upstream = rng.standard_normal((2, 2, channels, 64, 48), np.float32)
    scales = np.float32([1e-12, 1e-4, 1e4, 1e12])
    upstream *= scales.repeat(16)[:, None]
    shifts = rng.uniform(-2, 2, (2, 64, 48, 2)).astype(np.float32)
    if operator == "grid_sample":
        arrays, options = [upstream, image, shifts], {"coords": "displacement"}
    else:
        weight = rng.standard_normal((channels, channels, 1, 1), np.float32)
        arrays, options = [upstream, image, shifts.transpose(0, 3, 1, 2), weight], {}
    backward = getattr(pyops, f"{operator}_backward")

    first, *others = (backward(*arrays, **options, deterministic=True) for _ in range(4))
    for other in others:
        for name, grad in first._asdict().items():
            if grad is not None:
                assert_same_bits(getattr(other, name), grad, name)
    exact = backward(*(a.astype(float) for a in arrays), **options, backend="cpu").input
    for band in range(len(scales)):
        rows = np.s_[:, :, 16 * band + 3 : 16 * band + 13]
        assert np.abs(first.input[rows] - exact[rows]).max() <= 1e-5 * np.abs(exact[rows]).max()


def scattered(upstream, grid, size, mode):
    """Return the input's deterministic gradient, for a grid in pixels."""
    image = np.zeros((*upstream.shape[:2], *size), np.float32)
    options = {"mode": mode, "coords": "pixel", "needs": ("input",), "deterministic": True}
    return pyops.grid_sample_backward(upstream, image, grid, **options).input


@pytest.mark.parametrize(
    ("mode", "channels"), [("nearest", 3), ("nearest", 9), ("bilinear", 3), ("bicubic", 3)]
)
@pytest.mark.parametrize("octaves", [1, 8, 9, 24, 25, 40])
@pytest.mark.parametrize("largest", [-85, -80, 0, 127])
def test_deterministic_gradients_keep_every_digit(mode, channels, octaves, largest):
    """Each pixel has one term, whose neighbours are up to 2^octaves times as large."""
    rng, shape = np.random.default_rng(0), (2, channels, 40, 70)
    digits = rng.integers(2**23, 2**24, shape) * rng.choice([-1, 0, 1], shape)
    upstream = np.ldexp(digits, largest - 23 - rng.integers(0, octaves, shape)).astype(np.float32)
    grid = np.indices(shape[2:], np.float32)[::-1].transpose(1, 2, 0)[None]
    np.testing.assert_array_equal(scattered(upstream, grid, shape[2:], mode), upstream)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("points", [2000, 2**14, 2**14 + 1, 70_000])
def test_deterministic_sums_far_beyond_their_terms(points, sign, mode):
    """All points land on one pixel. The first three channels differ in size, the last in itself."""
    rng = np.random.default_rng(0)
    upstream = sign * rng.uniform(1.9, 1.99, (1, 4, 1, points))
    upstream[0, :3] *= np.reshape([1, 2.0**-8, 2.0**-16], (3, 1, 1))
    upstream[0, 3] *= rng.choice([1, 2.0**-8, -(2.0**-16)], points)
    upstream = upstream.astype(np.float32)
    expected = np.zeros((1, 4, 300, 300))
    expected[..., 5, 5] = upstream.sum(axis=(2, 3), dtype=float)
    grad = scattered(upstream, np.full((1, 1, points, 2), 5, np.float32), (300, 300), mode)
    np.testing.assert_allclose(grad, expected, rtol=2.0**-23)
