"""Each of the GPU's kernels for grid_sample keeps the digits of faint sums, and holes in place."""

import numpy as np
import pytest

import pyops
from tests.ops.grid_sample import reference
from tests.support.memory import arrange

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.usefixtures("backend")]

FIVE_DIGITS = 1e-5
# The image's shape and layout, and how far points move. They are wide enough for warps that see
# no edge.
KERNELS = {
    "window": ((2, 4, 40, 130), "contiguous", 1),
    "window-3d": ((1, 2, 12, 14, 70), "contiguous", 1),
    "window-channels-last": ((2, 3, 40, 130), "channels_last", 1),
    "scattered": ((1, 2, 200, 230), "contiguous", 60),
    "teams": ((2, 12, 30, 70), "channels_last", 2),
    "teams-3d": ((1, 8, 12, 14, 40), "contiguous", 1),
    "few-points": ((9, 2, 6, 10), "contiguous", 1),
}
each_kernel = pytest.mark.parametrize(("shape", "layout", "reach"), KERNELS.values(), ids=KERNELS)
each_order = pytest.mark.parametrize("deterministic", [False, True])


def flow_for(rng, shape, reach, fractions):
    """Return displacements of up to `reach` pixels, with fractions from the given ones."""
    full = (shape[0], *shape[2:], len(shape) - 2)
    return np.float32(rng.integers(-reach, reach + 1, full) + rng.choice(fractions, full))


@each_order
@each_kernel
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_each_sum_is_right_for_its_own_terms(mode, shape, layout, reach, deterministic):
    """Neighbouring gradients differ by up to 10^12, and their weights by up to 10^7 an axis."""
    rng = np.random.default_rng(0)
    upstream = np.float32(rng.standard_normal(shape) * 10 ** rng.uniform(-6, 6, shape))
    image = arrange(np.zeros(shape, np.float32), layout)
    flow = flow_for(rng, shape, reach, [1e-7, -2e-4, 0.3, 0.7])
    options = {"mode": mode, "coords": "displacement"}
    expected = reference.grid_sample_backward(upstream, image, flow, **options)["input"]
    size = reference.grid_sample_backward(np.abs(upstream), image, flow, **options)["input"]
    arrays = arrange(upstream, layout), image, flow
    grad = pyops.grid_sample_backward(*arrays, **options, deterministic=deterministic).input
    assert (np.abs(grad - expected) <= FIVE_DIGITS * size).all()


@each_order
@each_kernel
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("shift", [2e-4, -2e-4])
def test_a_faint_weight_keeps_its_digits(shift, mode, shape, layout, reach, deterministic):
    """Every fourth point along each axis has a gradient, so that a pixel has one term at most."""
    rng, lattice = np.random.default_rng(0), (..., *[slice(2, None, 4)] * (len(shape) - 2))
    upstream = np.zeros(shape, np.float32)
    upstream[lattice] = rng.standard_normal(upstream[lattice].shape)
    flow = flow_for(rng, shape, reach, [shift])
    flow[(*lattice, slice(None))] = shift
    arrays = arrange(upstream, layout), arrange(upstream, layout), flow
    options = {"mode": mode, "coords": "displacement"}
    grad = pyops.grid_sample_backward(*arrays, **options, deterministic=deterministic).input
    expected = reference.grid_sample_backward(*arrays, **options)["input"]
    np.testing.assert_allclose(grad, expected, FIVE_DIGITS)


@each_kernel
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_holes_reach_only_what_weighs_them(mode, dtype, shape, layout, reach):
    rng = np.random.default_rng(0)
    clean = rng.standard_normal(shape).astype(dtype)
    holes = rng.choice([np.nan, np.inf, -np.inf], shape)
    holed = np.where(rng.random(shape) < 0.01, holes, clean).astype(dtype)
    clean, holed = arrange(clean, layout), arrange(holed, layout)
    flow = flow_for(rng, shape, reach, [0, 0, 0.25]).astype(dtype)
    options, backward = {"mode": mode, "coords": "displacement"}, pyops.grid_sample_backward

    def check(actual, expected):
        finite = np.isfinite(expected)
        assert 0.3 < finite.mean() < 1
        np.testing.assert_array_equal(np.isfinite(actual), finite)
        np.testing.assert_allclose(actual[finite], expected[finite], np.finfo(dtype).eps, 2e-5)

    output = reference.grid_sample(holed, flow, **options)
    slopes = reference.grid_sample_backward(clean, holed, flow, **options)["grid"]
    sums = reference.grid_sample_backward(holed, clean, flow, **options)["input"]
    check(pyops.grid_sample(holed, flow, **options), output)
    for deterministic in False, True:
        options["deterministic"] = deterministic
        check(backward(clean, holed, flow, **options).grid, slopes)
        check(backward(holed, clean, flow, **options).input, sums)


@pytest.mark.parametrize("padding_mode", ["zeros", "border"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("image", "points", "dtype"),
    [
        ((1, 3, 48, 48), (8, 256, 256), "float32"),  # too scattered for a window
        ((2, 2, 3, 4), (2, 300, 300), "float32"),
        ((1, 2, 5, 5), (20_000, 2, 3), "float32"),  # several grids to a block
        ((1, 8, 6, 6), (1, 1, 150_000), "float32"),  # teams
        ((1, 1, 4, 5, 6), (3, 40, 40, 40), "float32"),
        ((1, 2, 8, 8), (1, 300, 300), "float16"),
    ],
    ids=str,
)
def test_long_sums_of_like_terms(image, points, dtype, mode, padding_mode):
    """Under `border`, a corner gets a sixteenth of the points of a 2-D grid."""
    rng = np.random.default_rng(0)
    side = image[-1]
    grid = np.float32(rng.integers(-side // 2, 3 * side // 2, (*points, len(image) - 2)) + 0.25)
    upstream = np.full((points[0], image[1], *points[1:]), 0.7, dtype)
    arrays = upstream, np.zeros(image, dtype), grid
    options = {"mode": mode, "padding_mode": padding_mode, "coords": "pixel"}
    expected = reference.grid_sample_backward(*arrays, **options)["input"]
    allowed = max(FIVE_DIGITS, np.finfo(dtype).eps) * np.abs(expected).max()
    grad = pyops.grid_sample_backward(*arrays, **options).input
    np.testing.assert_allclose(grad, expected, 0, allowed)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("size", [np.nextafter(np.float32(1), 0), 1, -1.7, 1e-30, 1e30])
def test_a_whole_block_on_one_pixel_of_a_wide_window(size, mode):
    """Taps that wrap reach both ends of the row, and all rows of taps are that one row."""
    upstream, image = np.full((1, 1, 8, 32), size, np.float32), np.zeros((1, 1, 1, 200), np.float32)
    arrays = upstream, image, np.full((1, 8, 32, 2), [199.5, 0.5], np.float32)
    options = {"mode": mode, "padding_mode": "wrap", "coords": "pixel"}
    expected = reference.grid_sample_backward(*arrays, **options)["input"]
    np.testing.assert_allclose(pyops.grid_sample_backward(*arrays, **options).input, expected, 1e-6)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("image", "points", "layout"),
    [
        ((2, 2, 300, 280), (2, 300, 280), "contiguous"),
        ((1, 2, 1, 90_000), (3, 1, 20_000), "contiguous"),
        ((1, 9, 200, 210), (2, 1, 40_000), "contiguous"),  # teams
        ((2, 8, 24, 26, 28), (2, 24, 26, 28), "channels_last"),
    ],
    ids=str,
)
def test_corners_of_a_large_image(image, points, layout, mode):
    """Most points lie far outside, and `border` piles them on the corners."""
    rng, size = np.random.default_rng(0), np.array(image[:1:-1])
    grid = np.float32(rng.integers(-4 * size, 5 * size, (*points, len(size))) + 0.25)
    upstream = np.full((points[0], image[1], *points[1:]), 0.7, np.float32)
    arrays = upstream, arrange(rng.standard_normal(image, np.float32), layout), grid
    options = {"mode": mode, "padding_mode": "border", "coords": "pixel"}
    grads = pyops.grid_sample_backward(*arrays, **options)
    for name, expected in reference.grid_sample_backward(*arrays, **options).items():
        allowed = FIVE_DIGITS * np.abs(expected).max()
        np.testing.assert_allclose(getattr(grads, name), expected, 0, allowed, err_msg=name)
