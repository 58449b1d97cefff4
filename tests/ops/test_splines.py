"""Splines in grid_sample and warp: known values, bad arguments, and the boundary rules of SciPy."""

import itertools

import numpy as np
import pytest

import pyops
from pyops._core.call import single
from pyops._core.options import fill_options
from pyops._ops.grid_sample import MAP_COORDINATES
from pyops._ops.warp import AFFINE_TRANSFORM
from tests.support.accuracy import assert_same_bits
from tests.support.backends import peer
from tests.support.checks import refused

ORDERS = range(2, 6)
PADDINGS = {
    "grid-constant": {"padding_mode": "constant", "fill_value": 1.5},
    "nearest": {"padding_mode": "border"},
    "grid-wrap": {"padding_mode": "wrap"},
    "reflect": {"padding_mode": "reflection"},
    "mirror": {"padding_mode": "reflection", "align_corners": True},
}
SCIPY_MODES = (*PADDINGS, "constant", "wrap")
in_float64 = pytest.mark.backends("cpu", "cuda")


def as_grid(coordinates):
    """View SciPy's (axis, *size) as a grid."""
    return np.moveaxis(coordinates[::-1], 0, -1)[None]


def as_scipy(order, mode, prefilter=True):
    return {
        "mode": {0: "nearest", 1: "linear"}.get(order, "spline"),
        "order": order,
        "prefilter": prefilter,
        "padding_mode": mode,
        **fill_options(1.5),
    }


def map_coordinates(image, coordinates, *options):
    arrays = image[None, None], as_grid(coordinates)
    return single(MAP_COORDINATES.forward, arrays, as_scipy(*options), None, None)[0, 0]


@pytest.mark.parametrize("order", ORDERS)
def test_a_spline_passes_through_its_pixels(order, backend):
    image = np.random.default_rng(order).standard_normal((1, 2, 5, 7), np.float32)
    for options in PADDINGS.values():
        same = pyops.warp(image, np.eye(3, dtype="f4"), mode="spline", order=order, **options)
        np.testing.assert_allclose(same, image, atol=5e-6)


@in_float64
def test_smooth_data_is_followed_far_better_than_by_keys_kernel(backend):
    def errors(function, x, **options):
        row, grid = function(np.arange(64.0))[None, None, None], np.stack([x, 0 * x], -1)
        found = pyops.grid_sample(row, grid[None, None], coords="pixel", **options)
        return np.abs(found - function(x)).max()

    def wave(x):
        return np.sin(2 * np.pi * x / 32)

    x = np.linspace(0, 64, 1001)
    assert errors(wave, x, mode="spline", padding_mode="wrap") < 4e-6
    assert errors(wave, x, mode="cubic", padding_mode="wrap") > 4e-3
    assert errors(lambda x: x, np.array([31.25]), mode="spline", padding_mode="border") < 1e-13


def test_without_the_prefilter_the_input_is_the_coefficients(backend):
    pulse = np.zeros((1, 7), np.float32)
    pulse[0, 3] = 6
    options = {"mode": "spline", "padding_mode": "border", "layout": "HW", "prefilter": False}
    blurred = pyops.warp(pulse, np.eye(3, dtype="f4"), **options)
    np.testing.assert_allclose(blurred, [[0, 0, 1, 4, 1, 0, 0]], atol=1e-6)


def test_a_margin_costs_a_position_no_digits(backend):
    """Beyond 2048, float32 has no room for the last bit of this position."""
    row = np.resize(np.float32([0, 1]), (1, 1, 1, 2100))
    x = np.float32(2040.5 + 2.0**-13)
    options = {"mode": "spline", "padding_mode": "border", "coords": "pixel"}
    found = pyops.grid_sample(row, np.float32([[[[x, 0]]]]), **options)
    assert abs(found.item() - (0.5 + 1.5 * 2.0**-13)) < 2e-6


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("order", [3, 5])
def test_the_prefilter_leaves_long_sums_five_digits(order, backend):
    rng = np.random.default_rng(0)
    grid = rng.uniform(0, 9, (1, 40, 40, 40, 3)).astype(np.float32)
    arrays = rng.random((1, 1, 40, 40, 40), np.float32), np.ones((1, 1, 10, 10, 10), "f4"), grid
    options = {"mode": "spline", "padding_mode": "wrap", "coords": "pixel", "order": order}
    found, exact = (
        pyops.grid_sample_backward(*(a.astype(dtype) for a in arrays), **options).input
        for dtype in (np.float32, np.float64)
    )
    assert np.abs(found - exact).max() < 1e-5 * np.abs(exact).max()


@pytest.mark.parametrize("order", [3, 5])
@pytest.mark.parametrize("size", [(9, 70), (3, 5, 37)])
def test_coordinates_may_lie_in_planes(size, order, backend):
    rng, dims = np.random.default_rng(order), len(size)
    image = rng.standard_normal((2, 9, *size), np.float32)
    planes = rng.uniform(-1.2, 1.2, (2, dims, *size)).astype(np.float32)
    for some, step in itertools.product((planes, planes[:1]), (1, -1)):
        grid = np.moveaxis(some[:, ::step], 1, -1)
        options = {"mode": "spline", "order": order, "padding_mode": "wrap"}
        expected = pyops.grid_sample(image, grid.copy(), **options)
        assert_same_bits(pyops.grid_sample(image, grid, **options), expected)


@pytest.mark.parametrize("name", ["grid_sample", "warp"])
def test_bad_orders_are_refused(name):
    function, image = getattr(pyops, name), np.zeros((1, 1, 2, 2))
    points = np.eye(3) if name == "warp" else np.zeros((1, 1, 1, 2))
    for order in (-1, 0, 1, 6, 2**32 + 3):
        with refused(ValueError, name, "order", str(order)):
            function(image, points, mode="spline", order=order)
    with refused(ValueError, name, "order=5", "mode='spline'"):
        function(image, points, order=5)
    with refused(ValueError, name, "order", "'nearest'"):
        function(image, points, order=0)
    with refused(ValueError, name, "order", "2.5"):
        function(image, points, mode="spline", order=2.5)
    with refused(TypeError, name, "int32"):
        function(image.astype(np.int32), points, mode="spline")


@in_float64
@pytest.mark.parametrize("mode", PADDINGS)
def test_paddings_are_scipys_modes(mode, backend):
    ndimage, rng = peer("scipy.ndimage"), np.random.default_rng(0)
    image, points = rng.standard_normal((21, 24)), rng.uniform(-30, 55, (2, 20, 30))
    for order, prefilter in itertools.product(ORDERS, (True, False)):
        spline = {"order": order, "prefilter": prefilter}
        expected = ndimage.map_coordinates(image, points, mode=mode, cval=1.5, **spline)
        found = pyops.grid_sample(
            image[None, None], as_grid(points), "spline", coords="pixel", **spline, **PADDINGS[mode]
        )
        np.testing.assert_allclose(found[0, 0], expected, atol=1e-11)


@in_float64
@pytest.mark.parametrize("mode", SCIPY_MODES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scipys_rules_hold_on_every_edge_and_tie(mode, dtype, backend):
    ndimage, rng = peer("scipy.ndimage"), np.random.default_rng(0)
    for size, order in itertools.product([(1, 2), (3, 4), (20, 40), (2, 7, 5)], range(6)):
        image = rng.standard_normal(size).astype(dtype)
        shape = (len(size), *[2] * (len(size) - 1), 400)
        extent = np.reshape(size, (-1, *[1] * len(size)))
        reach = rng.choice([0, 0, 3], shape) * extent
        points = (rng.integers(-2 * reach - 1, 2 * (extent + reach), shape) / 2).astype(dtype)
        points += rng.choice([0, 0, 1], shape) * rng.random(shape)
        nudged = np.nextafter(points, rng.choice([-np.inf, np.inf], shape).astype(dtype))
        points = np.where(rng.random(shape) < 0.2, nudged, points)
        # SciPy's own prefilter is not exact for short axes that are reflected.
        prefilter = mode != "reflect" or min(size) >= 20
        options = {"order": order, "mode": mode, "cval": 1.5, "prefilter": prefilter}
        expected = ndimage.map_coordinates(image, points, **options)
        found = map_coordinates(image, points, order, mode, prefilter)
        allowed = np.abs(image).max() * (1e-5 if dtype == "float32" else 1e-11)
        np.testing.assert_allclose(found, expected, 0, allowed, err_msg=f"{size}, {order=}")


@in_float64
def test_scipy_takes_a_nan_coordinate_for_one_outside(backend):
    image, point = np.ones((4, 4)), np.array([[[np.nan]], [[1.0]]])
    for order, mode in itertools.product(range(6), ("constant", "wrap", "mirror", "grid-wrap")):
        assert map_coordinates(image, point, order, mode) == 1.5


@in_float64
@pytest.mark.parametrize("dims", [2, 3])
def test_scipys_positions_are_matched_to_the_last_bit(dims, backend):
    """Tenths put many points within a rounding of an edge or a tie."""
    ndimage, rng = peer("scipy.ndimage"), np.random.default_rng(dims)
    image = rng.standard_normal((6, 17, 33)[-dims:], np.float32)
    for order, mode in itertools.product((0, 1, 3, 4), ("constant", "wrap", "mirror")):
        matrix = rng.integers(-9, 10, (dims, dims + 1)) / 10
        expected = ndimage.affine_transform(image, matrix, order=order, mode=mode, cval=1.5)
        x_first = np.hstack([matrix[::-1, -2::-1], matrix[::-1, -1:]])
        options = {**as_scipy(order, mode), "size": None, "layout": "DHW"[-dims:]}
        found = single(AFFINE_TRANSFORM.forward, (image, x_first), options, None, None)
        np.testing.assert_allclose(found, expected, 0, 2e-5, err_msg=f"{mode}, {order=}")


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("order", [3, 5])
@pytest.mark.parametrize("padding_mode", ["zeros", "border"])
def test_a_nan_coordinate_among_inner_points_adds_nothing(order, padding_mode, backend):
    """These paddings give the coefficients a margin, so pixel 0 is far from any edge."""
    image, grid = np.ones((1, 1, 16, 16), np.float32), np.full((1, 1, 32, 2), 7.25, np.float32)
    upstream = np.ones((1, 1, 1, 32), np.float32)
    options = {"mode": "spline", "order": order, "padding_mode": padding_mode, "coords": "pixel"}
    one_point = pyops.grid_sample_backward(upstream[..., :1], image, grid[:, :, :1], **options)
    grid[0, 0, 5, 0] = np.nan
    grads = pyops.grid_sample_backward(upstream, image, grid, **options)
    np.testing.assert_allclose(grads.input, 31 * one_point.input, rtol=1e-5, atol=1e-4)
