"""splat: known values, the adjoint identity with grid_sample, and bad arguments."""

import runpy

import numpy as np
import pytest

import pyops
from tests.ops.splat.record import SMOOTH
from tests.support.backends import peer
from tests.support.checks import refused
from tests.support.processes import ROOT


def along_a_row(values, xs):
    return np.float32([[[values]]]), np.float32([[[[x, 0] for x in xs]]])


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (1.25, {}, [0, 0.75, 0.25, 0]),
        (1.25, {"mode": "nearest"}, [0, 1, 0, 0]),
        (1.5, {"mode": "bicubic"}, [-0.09375, 0.59375, 0.59375, -0.09375]),
        (3.25, {}, [0, 0, 0, 0.75]),
        (3.25, {"padding_mode": "wrap"}, [0.25, 0, 0, 0.75]),
        (9, {"padding_mode": "border"}, [0, 0, 0, 1]),
        (4.25, {"padding_mode": "reflection"}, [0, 0, 0.25, 0.75]),
    ],
)
def test_known_values(x, options, expected, backend):
    result = pyops.splat(*along_a_row([1], [x]), (1, 4), coords="pixel", **options)
    assert result.flatten().tolist() == expected


def test_a_flow_of_zeros_copies_the_input(backend):
    image = np.random.default_rng(0).standard_normal((2, 3, 5, 7), np.float32)
    result = pyops.splat(image, np.zeros((1, 5, 7, 2), np.float32), coords="displacement")
    np.testing.assert_array_equal(result, image)


@pytest.mark.parametrize("padding_mode", ["zeros", "reflection", "wrap"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_a_point_that_is_not_finite_adds_nothing(mode, padding_mode, backend):
    input, grid = along_a_row([1, np.nan, 4, 8], [2, np.nan, np.inf, -np.inf])
    options = {"mode": mode, "padding_mode": padding_mode, "coords": "pixel"}
    assert pyops.splat(input, grid, **options).flatten().tolist() == [0, 0, 1, 0]
    grads = pyops.splat_backward(np.ones_like(input), np.nan_to_num(input), grid, **options)
    assert grads.input.flatten().tolist() == [1, 0, 0, 0]
    assert not grads.grid[0, 0, 1:].any()


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_under_border_an_infinite_point_adds_to_the_pixel_that_it_would_read(mode, backend):
    input, grid = along_a_row([1, 2, 4, 8], [2, np.nan, np.inf, -np.inf])
    options = {"mode": mode, "padding_mode": "border", "coords": "pixel"}
    assert pyops.splat(input, grid, **options).flatten().tolist() == [8, 0, 1, 4]
    assert pyops.grid_sample(input, grid, **options).flatten()[2:].tolist() == [8, 1]


def test_it_is_the_adjoint_of_grid_sample(backend):
    for case in SMOOTH:
        forward, backward = case.calls()
        image, (values, grid) = backward.arrays["grad_output"], forward.arrays.values()
        options = {name: value for name, value in forward.options.items() if name != "size"}
        products = forward.run()["output"].astype(float) * image
        other_side = np.vdot(values.astype(float), pyops.grid_sample(image, grid, **options))
        allowed = 32 * np.finfo(np.float32).eps * np.linalg.norm(products)
        assert abs(products.sum() - other_side) <= allowed, case


IMAGE, GRID = np.zeros((2, 3, 4, 5), np.float32), np.zeros((2, 4, 5, 2), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"input": IMAGE[0]}, ValueError, "input must have shape"),
        ({"input": IMAGE.astype(np.uint8)}, TypeError, "input"),
        ({"input": IMAGE[:1]}, ValueError, "grid must have shape"),
        ({"grid": GRID[:, :3]}, ValueError, "grid must have shape"),
        ({"grid": GRID.astype(np.int32)}, TypeError, "grid"),
        ({"size": (4, 0)}, ValueError, "size must be at least 1"),
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": (2, 3, 4)}, ValueError, "size"),
        ({"input": IMAGE[:, :, :0], "grid": GRID[:, :0]}, ValueError, "size must be at least 1"),
        ({"mode": "lanczos"}, ValueError, "mode"),
    ],
)
def test_bad_arguments(changes, error, words):
    with refused(error, "splat", words):
        pyops.splat(**{"input": IMAGE, "grid": GRID, **changes})


@pytest.mark.parametrize("upstream", [IMAGE[0], IMAGE[:1], IMAGE[:, :2], IMAGE[:, :, :0]])
def test_a_bad_upstream_gradient(upstream):
    with refused(ValueError, "splat_backward", "grad_output"):
        pyops.splat_backward(upstream, IMAGE, GRID)


def test_the_example_puts_what_is_nearer_in_front():
    peer("matplotlib"), peer("skimage")
    interpolate = runpy.run_path(ROOT / "examples/interpolate_frame.py")["interpolate"]

    def view(time):
        """A bright bar moves by 16 pixels over a dark wall, which stands still."""
        return np.float32(np.abs(np.arange(40) - (30 - 16 * time)) < 3)[None, None]

    frames, disparity, bar = np.stack([view(0), view(1)]), 16 * view(0)[0], view(0.5) == 1
    even, softmax = (interpolate(frames, disparity, 0.5, sharpness) for sharpness in (0, 0.5))
    np.testing.assert_allclose(even[bar], 0.5, atol=1e-2)
    np.testing.assert_allclose(softmax[bar], 1, atol=1e-3)
    assert np.count_nonzero(softmax[~bar]) <= 1  # The bar's edge may touch one more pixel.
