"""A grad_output that is wider than the input keeps its range on the way to each gradient."""

import numpy as np
import pytest

import pyops

pytestmark = pytest.mark.backends("cpu", "cuda")

# The narrow type, the wide one, and an upstream value that only the wide one can hold.
beyond_the_narrow_type = pytest.mark.parametrize(
    ("narrow", "wide", "value"),
    [
        (np.float16, np.float32, 1e-8),
        (np.float16, np.float32, 1e5),
        (np.float16, np.float64, 1e-60),
        (np.float32, np.float64, 1e-60),
        (np.float32, np.float64, 1e60),
    ],
)


def ramp(dims, dtype):
    """An image of two pixels along x, with a slope of 1."""
    return np.array([0, 1], dtype).reshape(*[1] * (dims + 1), 2)


def ones(dims, dtype):
    return np.ones((1,) * (dims + 2), dtype)


@beyond_the_narrow_type
@pytest.mark.parametrize("dims", [2, 3])
def test_the_grid_gradient(backend, narrow, wide, value, dims):
    grid = np.array([0.5, 0, 0][:dims], wide).reshape(*[1] * (dims + 1), dims)
    grads = pyops.grid_sample_backward(
        value * ones(dims, wide), ramp(dims, narrow), grid, coords="pixel"
    )
    assert (grads.input.dtype, grads.grid.dtype) == (narrow, wide)
    assert grads.grid.flat[0] == wide(value)


@beyond_the_narrow_type
@pytest.mark.parametrize("dims", [2, 3])
def test_the_deformable_gradients(backend, narrow, wide, value, dims):
    one = ones(dims, wide)
    offset = np.array([0, 0, 0.5][-dims:], wide).reshape(1, dims, *[1] * dims)
    backward = getattr(pyops, f"deform_conv{dims}d_backward")
    grads = backward(value * one, ramp(dims, narrow), offset, one, one.ravel(), 2, mask=one)
    found = [grads.offset.flat[-1], grads.weight.item(), grads.bias.item(), grads.mask.item()]
    np.testing.assert_allclose(found, np.multiply(value, [1, 0.5, 1, 0.5]), rtol=1e-6)


def test_a_half_gradient_in_range_survives_an_upstream_that_is_not(backend):
    upstream = np.float32(1e5) * ones(2, np.float32)
    point = np.float16([[[[0.5, 0]]]])
    grads = pyops.grid_sample_backward(upstream, ramp(2, np.float16), point, coords="pixel")
    assert grads.input.ravel().tolist() == [np.float16(5e4)] * 2

    x, y = np.float16([1, 0, 0]), np.float16([0, 0.25, 0])
    assert pyops.cross_backward(np.float32([0, 0, 1e5]), x, y).x[0] == np.float16(2.5e4)
