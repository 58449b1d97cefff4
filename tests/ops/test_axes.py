"""Images whose spatial axes lie in another order in memory give the same results."""

import itertools

import numpy as np
import pytest

import pyops
from tests.support.memory import Guarded

ORDERS = list(itertools.permutations(range(3)))[1:]


def stored(volume, order):
    """Return the same volume, with its axes in that order in memory."""
    return Guarded.copy_of(volume.transpose(order)).array.transpose(np.argsort(order))


@pytest.fixture
def volume():
    return np.random.default_rng(0).standard_normal((7, 12, 19), np.float32)


@pytest.mark.parametrize("order", ORDERS)
def test_sampling(volume, order, backend):
    grid = np.random.default_rng(1).uniform(-1.1, 1.1, (1, 5, 6, 9, 3)).astype(np.float32)
    matrix = np.float32([[0.9, 0.2, 0, 1], [-0.2, 1, 0.1, 0], [0, 0.1, 1.1, -1]])
    for sample in (
        lambda v: pyops.grid_sample(v[None, None], grid),
        lambda v: pyops.grid_sample(v[None, None], grid[:, :1, :1]),
        lambda v: pyops.warp(v, matrix, layout="DHW"),
    ):
        np.testing.assert_allclose(sample(stored(volume, order)), sample(volume), atol=2e-6)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("size", [(3, 5, 11), (7, 20, 4), (9, 15, 30)])
def test_resizing(volume, order, size, backend):
    options = {"mode": "bicubic", "layout": "DHW"}
    expected = pyops.resize(volume, size, **options)
    result = pyops.resize(stored(volume, order), size, **options)
    assert result.flags.c_contiguous
    np.testing.assert_allclose(result, expected, atol=2e-6)

    out = stored(np.zeros(size, np.float32), order)
    pyops.resize(stored(volume, order), size, out=out, **options)
    np.testing.assert_allclose(out, expected, atol=2e-6)

    grad = pyops.resize_backward(stored(expected, order), volume.shape, **options)
    expected = pyops.resize_backward(expected, volume.shape, **options)
    np.testing.assert_allclose(grad, expected, atol=1e-5)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(33, 130, 47), (150, 29, 531), (131, 33, 511)])
def test_large_volumes_are_transposed_exactly(shape, dtype, backend):
    volume = np.random.default_rng(0).integers(0, 251, shape, np.uint8).astype(dtype)
    result = pyops.resize(stored(volume, (2, 1, 0)), shape, mode="nearest", layout="DHW")
    assert np.array_equal(result, volume)
