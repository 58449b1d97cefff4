"""grid_sample and its gradients."""

from functools import partial

import numpy as np
import pytest

import pyops
from tests.ops.grid_sample.cases import COORDS, MODES, PADDINGS, PLANE
from tests.support.cases import PACKINGS
from tests.support.checks import assert_values, refused
from tests.support.memory import arrange

from . import reference

ROW = np.float32([[[[1, 2, 4, 8]]]])
HUGE = [1e30, -1e30, 3e38, -3e38]
INFINITE = [np.inf, -np.inf]


def row_grid(xs):
    return np.float32([[[[x, 0] for x in xs]]])


def sample_row(xs, image=ROW, **options):
    return pyops.grid_sample(image, row_grid(xs), **options).ravel()


def row_gradients(xs, **options):
    upstream = np.ones((1, 1, 1, len(xs)), np.float32)
    return pyops.grid_sample_backward(upstream, ROW, row_grid(xs), **options)


def row_slopes(xs, **options):
    return row_gradients(xs, **options).grid[..., 0]


class TestValues:
    def test_align_corners(self, backend):
        assert_values(sample_row([-1, 0.5]), [0.5, 6])
        assert_values(sample_row([-1, 0.5], align_corners=True), [1, 5])

    @pytest.mark.parametrize("padding_mode", ["border", "reflection"])
    def test_no_slope_on_the_border(self, padding_mode, backend):
        grads = row_gradients([-1, 1], padding_mode=padding_mode, align_corners=True)
        assert_values(grads.grid, [0, 0, 0, 0])

    def test_a_pixel_centre_has_the_slope_to_its_right(self, backend):
        centres = [-2, -1, 0, 1, 2, 3, 4, 5]
        for options, slopes in [
            ({}, [0, 1, 1, 2, 4, -8, 0, 0]),
            ({"padding_mode": "constant", "fill_value": 10}, [0, -9, 1, 2, 4, 2, 0, 0]),
            ({"padding_mode": "wrap"}, [4, -7, 1, 2, 4, -7, 1, 2]),
            ({"padding_mode": "border"}, [0, 0, 0, 2, 4, 0, 0, 0]),
            ({"padding_mode": "reflection"}, [-2, 0, 0, 2, 4, 0, 0, -4]),
            ({"padding_mode": "reflection", "align_corners": True}, [-4, -2, 0, 2, 4, 0, -4, -2]),
        ]:
            assert_values(row_slopes(centres, coords="pixel", **options), slopes)

    def test_nearest_rounds_ties_to_even(self, backend):
        ties, options = [-0.5, 0.5, 1.5, 2.5], {"mode": "nearest", "coords": "pixel"}
        assert_values(sample_row(ties, **options), [1, 1, 4, 4])
        assert not row_gradients(ties, **options).grid.any()

    def test_wrap(self, backend):
        assert_values(sample_row([3.5], padding_mode="wrap", coords="pixel"), 4.5)

    def test_constant(self, backend):
        options = {"padding_mode": "constant", "coords": "pixel"}
        assert_values(sample_row([3.25], fill_value=10, **options), 8.5)
        assert_values(sample_row([0, 3, 3.25], fill_value=np.nan, **options), [1, 8, np.nan])

    def test_only_constant_padding_reads_the_fill(self, backend):
        assert_values(sample_row([3.25, 9], fill_value=10, coords="pixel"), [6, 0])

    def test_modes_have_other_names(self, backend):
        names = {"linear": "bilinear", "trilinear": "bilinear", "cubic": "bicubic"}
        for alias, mode in names.items():
            assert_values(sample_row([0.1], mode=alias), sample_row([0.1], mode=mode))

    @pytest.mark.parametrize("mode", MODES)
    def test_zero_displacement_returns_the_input(self, mode, backend):
        rng = np.random.default_rng(0)
        for shape in (2, 3, 7, 37), (1, 17, 3, 5), (1, 2, 3, 4, 19):
            image = rng.standard_normal(shape, np.float32)
            flow = np.zeros((shape[0], *shape[2:], len(shape) - 2), np.float32)
            for padding_mode in PADDINGS:
                options = {"coords": "displacement", "fill_value": 3}
                warped = pyops.grid_sample(image, flow, mode, padding_mode, **options)
                np.testing.assert_array_equal(warped, image, padding_mode)

    def test_an_aligned_axis_of_one_pixel_takes_every_finite_coordinate(self, backend):
        grid = np.float32([[[[-1, y] for y in (7, -7, *HUGE)]]])
        assert_values(pyops.grid_sample(ROW, grid, align_corners=True), [1] * 6)

    @pytest.mark.backends("cpu", "cuda")
    def test_integers_round_halves_to_even_and_saturate(self, backend):
        for dtype in np.uint8, np.int8, np.uint16, np.int16:
            ramp = np.array([[[[0, 1, 2, 3]]]], dtype)
            assert_values(sample_row([0.5, 1.5, 2.5, 0.6], ramp, coords="pixel"), [0, 2, 2, 1])
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            edge = np.array([[[[low, low, low, high, high, high]]]], dtype)
            assert_values(sample_row([1.5, 3.5], edge, mode="cubic", coords="pixel"), [low, high])

    def test_labels_past_the_precision_of_float64(self, backend):
        labels = np.int64([[[[2**62 + 1, -(2**63)]]]])
        options = {"mode": "nearest", "padding_mode": "constant", "coords": "pixel"}
        result = sample_row([0, 1, 2], labels, fill_value=2**63 - 1, **options)
        assert result.tolist() == [2**62 + 1, -(2**63), 2**63 - 1]


@pytest.mark.parametrize("mode", MODES)
class TestNonFinite:
    def test_far_outside_is_the_fill(self, mode, backend):
        for padding_mode, fill in ("zeros", 0), ("constant", 10):
            for coords in COORDS:
                options = {"padding_mode": padding_mode, "fill_value": fill, "coords": coords}
                assert_values(sample_row(HUGE + INFINITE, mode=mode, **options), [fill] * 6)
                grads = row_gradients(HUGE + INFINITE, mode=mode, **options)
                assert not grads.input.any() and not grads.grid.any()

    def test_far_outside_is_the_border(self, mode, backend):
        for coords in COORDS:
            result = sample_row(HUGE + INFINITE, mode=mode, padding_mode="border", coords=coords)
            assert_values(result, [8, 1] * 3)

    @pytest.mark.parametrize("padding_mode", ["reflection", "wrap"])
    def test_periodic_paddings_stay_in_the_image(self, padding_mode, mode, backend):
        for coords in COORDS:
            options = {"mode": mode, "padding_mode": padding_mode, "coords": coords}
            assert_values(sample_row(HUGE, np.full_like(ROW, 5), **options), [5] * 4, atol=1e-5)
            assert_values(row_gradients(HUGE, **options).input.sum(), 4, atol=1e-5)
            assert np.isnan(sample_row(INFINITE, **options)).all()

    def test_nan_coordinate(self, mode, backend):
        for padding_mode in PADDINGS:
            options = {"mode": mode, "padding_mode": padding_mode}
            assert np.isnan(sample_row([np.nan], **options)).all()
            grads = row_gradients([np.nan], **options)
            assert not grads.input.any()
            assert_values(grads.grid, [0 if mode == "nearest" else np.nan] * 2)

    @pytest.mark.parametrize("bad", [np.nan, np.inf])
    def test_a_bad_pixel_reaches_just_the_points_that_touch_it(self, bad, mode, backend):
        lattice = PLANE.but(mode=mode, pattern="lattice", coords="pixel", out=(30, 33))
        for case in lattice.vary(padding_mode=PADDINGS, channels=(1, 16)):
            forward = case.calls()[0]
            image = forward.arrays["input"].copy()
            image[0, 0, 0, 0] = image[1, -1, -1, -1] = image[0, -1, -2, 1] = image[1, 0, 4, -2] = (
                bad
            )
            expected = reference.grid_sample(image, forward.arrays["grid"], **forward.options)
            for layout in PACKINGS:
                result = forward.run(input=arrange(image, layout))["output"]
                np.testing.assert_array_equal(np.isfinite(result), np.isfinite(expected), str(case))

    @pytest.mark.parametrize("deterministic", [False, True])
    def test_a_bad_upstream_gradient_outside_adds_nothing(self, mode, deterministic, backend):
        options = {"mode": mode, "coords": "pixel", "deterministic": deterministic}
        for channels in 1, 16:
            image = np.ones((1, channels, 3, 4), np.float32)
            upstream = np.full((1, channels, 1, 4), np.nan, np.float32)
            grid = row_grid([-9, 12, np.inf, np.nan])
            assert not pyops.grid_sample_backward(upstream, image, grid, **options).input.any()


def test_nan_coordinate_gives_an_integer_image_its_fill(backend):
    for padding_mode in PADDINGS:
        options = {"mode": "nearest", "padding_mode": padding_mode, "fill_value": 7}
        assert_values(sample_row([np.nan], ROW.astype(np.int32), **options), 7)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("channels", "size"), [(4, (50, 70)), (9, (70, 20)), (2, (9, 11))])
def test_wild_upstream_gradients_stay_at_their_own_pixels(backend, channels, size, deterministic):
    rng = np.random.default_rng(0)
    shape = (2, channels, *size)
    scales = [0, 1e-30, 1e-8, 1, 1e20, np.inf, -np.inf, np.nan]
    upstream = rng.choice(scales, shape, p=[0.1, 0.3, 0.3, 0.29, 0.007, 0.001, 0.001, 0.001])
    upstream = np.float32(upstream * rng.uniform(1, 2, shape))
    shifts = np.float32(rng.integers(-4, 4, (2, *size, 2)) / 2 + 0.25)
    arrays = upstream, np.zeros(shape, np.float32), shifts
    grads = pyops.grid_sample_backward(
        *arrays, coords="displacement", needs="input", deterministic=deterministic
    )
    with np.errstate(invalid="ignore"):
        exact = reference.grid_sample_backward(*arrays, coords="displacement")["input"]
    np.testing.assert_allclose(grads.input, exact, rtol=1e-5)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("channels", [1, 5, 9])
@pytest.mark.parametrize(("images", "grids", "points"), [(2, 2, 2500), (90, 90, 5), (1, 90, 5)])
def test_nearest_sums_runs_of_points(backend, images, grids, points, channels, deterministic):
    """Runs of every length share a pixel or lie outside, and go on from one grid to the next."""
    rng = np.random.default_rng(0)
    lengths = rng.permutation(np.arange(1, 101))
    xs = rng.integers(-9, 70, len(lengths)).repeat(lengths)[: grids * points]
    grid = row_grid(xs).reshape(grids, 1, points, 2)
    upstream = np.float32(rng.integers(-99, 100, (grids, channels, 1, points)))
    upstream.flat[rng.integers(0, upstream.size, 12)] = [*INFINITE, np.nan] * 4
    arrays = upstream, np.zeros((images, channels, 1, 60), np.float32), grid
    options = {"mode": "nearest", "coords": "pixel"}
    grads = pyops.grid_sample_backward(*arrays, **options, deterministic=deterministic)
    with np.errstate(invalid="ignore"):
        exact = reference.grid_sample_backward(*arrays, **options)["input"]
    np.testing.assert_array_equal(grads.input, exact)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(
    ("channels", "layout", "dtype", "needs"),
    [
        (1, "contiguous", np.float16, ("input", "grid")),
        (2, "channels_last", np.float32, ("input", "grid")),
        (1, "contiguous", np.float32, ("input",)),
        (1, "contiguous", np.float32, ("grid",)),
        (1, "contiguous", np.float64, ("input", "grid")),
    ],
)
def test_a_large_shared_grid_takes_the_batch_in_groups(channels, layout, dtype, needs, backend):
    """Five images go as three and two, or singly in float64. Small numbers keep the sums exact."""
    rng, points = np.random.default_rng(0), (1201, 1201)
    image = arrange(rng.integers(-2, 3, (5, channels, 300, 301)).astype(dtype), layout)
    upstream = arrange(rng.integers(-2, 3, (5, channels, *points)).astype(dtype), layout)
    grid = (rng.integers(-2, 604, (1, *points, 2)) / 2).astype(dtype)
    backward = partial(pyops.grid_sample_backward, coords="pixel", needs=needs)
    whole = backward(upstream, image, grid)
    parts = [backward(upstream[n : n + 1], image[n : n + 1], grid) for n in range(5)]
    if "input" in needs:
        np.testing.assert_array_equal(whole.input, np.concatenate([part.input for part in parts]))
    if "grid" in needs:
        np.testing.assert_array_equal(whole.grid, sum(part.grid for part in parts))


IMAGE, GRID = np.ones((2, 3, 4, 5), np.float32), np.zeros((2, 6, 7, 2), np.float32)
UPSTREAM = np.ones((2, 3, 6, 7), np.float32)
BAD_ARGUMENTS = [
    (ValueError, {"input": IMAGE[0]}, ["input", "(3, 4, 5)"]),
    (ValueError, {"input": IMAGE[:, :, :0]}, ["input", "(2, 3, 0, 5)"]),
    (ValueError, {"input": IMAGE[:, :, None]}, ["grid"]),
    (ValueError, {"grid": GRID[0]}, ["grid", "(6, 7, 2)"]),
    (ValueError, {"grid": GRID[0], "coords": "displacement"}, ["grid"]),
    (ValueError, {"grid": GRID[..., :1]}, ["grid", "(2, 6, 7, 1)"]),
    (ValueError, {"grid": GRID[[0, 0, 0]]}, ["grid", "3"]),
    (ValueError, {"mode": "lanczos"}, ["mode", "lanczos", *MODES]),
    (ValueError, {"padding_mode": "reflect"}, ["padding_mode", *PADDINGS]),
    (ValueError, {"coords": "flow"}, ["coords", "flow", *COORDS]),
    (TypeError, {"input": IMAGE.astype(np.complex64)}, ["input", "complex64"]),
    (TypeError, {"input": IMAGE.astype(str)}, ["input"]),
    (TypeError, {"input": IMAGE.astype(np.int64)}, ["input", "int64"]),
    (TypeError, {"input": IMAGE.astype(bool)}, ["input", "bool"]),
    (TypeError, {"grid": GRID.astype(np.int32)}, ["grid", "int32"]),
]


class TestBadInput:
    @pytest.mark.parametrize(("exception", "changes", "words"), BAD_ARGUMENTS)
    def test_both_directions(self, exception, changes, words):
        arguments = {"input": IMAGE, "grid": GRID, **changes}
        with refused(exception, "grid_sample", *words):
            pyops.grid_sample(**arguments)
        with refused(exception, "grid_sample_backward", *words):
            pyops.grid_sample_backward(UPSTREAM, **arguments)

    def test_interpolating_labels_points_to_nearest(self):
        with refused(TypeError, "grid_sample", "nearest"):
            pyops.grid_sample(IMAGE.astype(np.int32), GRID)

    @pytest.mark.parametrize("fill_value", [-1, 256, 0.5, 1.0000001, np.nan, np.inf])
    def test_fill_that_the_image_cannot_hold(self, fill_value):
        with refused(ValueError, "grid_sample", "fill_value", "uint8", f"got {fill_value}"):
            pyops.grid_sample(
                IMAGE.astype(np.uint8), GRID, padding_mode="constant", fill_value=fill_value
            )

    def test_gradient_of_an_integer_image(self):
        with refused(TypeError, "grid_sample_backward", "input", "uint8"):
            pyops.grid_sample_backward(UPSTREAM, IMAGE.astype(np.uint8), GRID)

    def test_upstream_of_another_shape(self):
        with refused(ValueError, "grid_sample_backward", "grad_output", "(2, 3, 6, 7)"):
            pyops.grid_sample_backward(UPSTREAM[:, :2], IMAGE, GRID)
