"""A displacement or an offset keeps its fraction, however far into the image its pixel is."""

import numpy as np
import pytest

import pyops
from tests.ops.deform_conv.reference import deform_conv, deform_conv_backward
from tests.ops.grid_sample.reference import grid_sample, grid_sample_backward
from tests.support.checks import assert_values
from tests.support.memory import arrange

WIDTH = 7680
STRIPES = np.float32(np.arange(WIDTH) % 2).reshape(1, 1, 1, WIDTH)
# Floats are 5e-4 apart at the end of a row. Some of these are closer to a whole or a half pixel.
SHIFTS = np.float32([0, 2e-4, 1e-10, 0.3, 0.49999997, 0.5, 0.50000006, 0.9999, 1, 2.0001, 7680.3])


def shifts(rng, shape):
    return rng.choice(SHIFTS, shape) * rng.choice(np.float32([-1, 1]), shape)


def assert_close(actual, expected, label):
    np.testing.assert_allclose(actual, expected, 0, 3e-6 * np.abs(expected).max(), err_msg=label)


@pytest.mark.parametrize("shift", [2e-4, -2e-4, 1e-10, -1e-10])
def test_a_tiny_shift_of_stripes(shift, backend):
    """Even pixels are 0 between two of 1, so they become the shift's size, and slope with it."""
    even, ones = np.s_[..., 2::2], np.ones_like(STRIPES)
    flow = np.zeros((1, 1, WIDTH, 2), np.float32)
    flow[..., 0] = shift
    for padding_mode in "zeros", "border", "reflection", "wrap":
        options = {"coords": "displacement", "padding_mode": padding_mode}
        result = pyops.grid_sample(STRIPES, flow, **options)
        np.testing.assert_allclose(result[even], abs(shift), rtol=1e-6)
        grads = pyops.grid_sample_backward(ones, STRIPES, flow, **options)
        np.testing.assert_array_equal(grads.grid[..., 0][even], np.sign(shift))

    layer = flow.transpose(0, 3, 1, 2)[:, ::-1], np.ones((1, 1, 1, 1), np.float32)
    # The card's matrix engine rounds to 2^-31 of the largest sample.
    allowed = 2.0**-31 * (backend.name == "xpu")
    np.testing.assert_allclose(
        pyops.deform_conv2d(STRIPES, *layer)[even], abs(shift), 1e-6, allowed
    )
    grads = pyops.deform_conv2d_backward(ones, STRIPES, *layer)
    np.testing.assert_allclose(grads.offset[:, 1][even], np.sign(shift), rtol=1e-6)


def test_nearest_ties_go_to_the_even_pixel_and_not_the_even_shift(backend):
    ramp = np.arange(WIDTH, dtype=np.float32).reshape(STRIPES.shape)
    flow = np.zeros((1, 1, WIDTH, 2), np.float32)
    expected = {0.5: [0, 2, 2], -0.5: [0, 0, 2], 0.4999: [0, 1, 2], -0.5001: [-1, 0, 1]}
    for shift, pixels in expected.items():
        flow[..., 0] = shift
        result = pyops.grid_sample(ramp, flow, "nearest", coords="displacement")
        assert_values(result[..., 7000:7003] - 7000, pixels)


@pytest.mark.parametrize("padding_mode", ["zeros", "constant", "border", "reflection", "wrap"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_displacements(mode, padding_mode, backend):
    rng = np.random.default_rng(0)
    kinds = [
        (1, (1, 4400), (1, 4400), "contiguous", False),
        (3, (4400, 1), (4400, 1), "channels_last", True),
        (1, (5, 6), (1, 4400), "contiguous", True),  # far outside, and many periods away
        (1, (1, 1, 4400), (1, 1, 4400), "contiguous", False),
    ]
    for channels, size, points, layout, align_corners in kinds:
        image = arrange(rng.standard_normal((1, channels, *size), np.float32), layout)
        upstream = rng.standard_normal((1, channels, *points), np.float32)
        flow = shifts(rng, (1, *points, len(size)))
        options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        options |= {"coords": "displacement", "fill_value": 2 * (padding_mode == "constant")}
        expected = grid_sample(image, flow, **options)
        assert_close(pyops.grid_sample(image, flow, **options), expected, str(size))
        grads = pyops.grid_sample_backward(upstream, image, flow, **options)
        for name, expected in grid_sample_backward(upstream, image, flow, **options).items():
            assert_close(getattr(grads, name), expected, f"{name}, {size}")


@pytest.mark.parametrize("size", [(2, 4400), (4400, 1), (1, 2, 4400)], ids=str)
def test_offsets(size, backend):
    rank = len(size)
    if backend.name == "xpu" and rank == 3:
        pytest.skip("past the card's limits")
    rng = np.random.default_rng(0)
    for channels in 1, 16:
        image, upstream = rng.standard_normal((2, 1, channels, *size), np.float32)
        weight = rng.standard_normal((channels, channels, *[1] * rank), np.float32)
        layer = image, shifts(rng, (1, rank, *size)), weight
        assert_close(getattr(pyops, f"deform_conv{rank}d")(*layer), deform_conv(*layer), "output")
        grads = getattr(pyops, f"deform_conv{rank}d_backward")(upstream, *layer)
        for name, expected in deform_conv_backward(upstream, *layer).items():
            assert_close(getattr(grads, name), expected, name)
