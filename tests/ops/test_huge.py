"""Planes and tensors of more than 2^31 elements. They need about 18 GB, and ``--huge``.

The data is zero but for a patch at the far end, where an offset that wrapped would not arrive.
"""

import numpy as np
import pytest

import pyops
from tests.support.checks import assert_values

pytestmark = [pytest.mark.huge, pytest.mark.backends("cpu", "cuda")]

SIDE = 46400
PLANE = (1, 1, SIDE, SIDE)
PATCH = [[1, 2], [4, 8]]
LAST = SIDE * SIDE - 1
ONE = np.ones((1, 1, 1, 1), np.float32)


def huge_plane(dtype=np.float32):
    plane = np.zeros(PLANE, dtype)
    plane[0, 0, -2:, -2:] = PATCH
    return plane


def assert_only_patch(plane, patch):
    assert_values(plane[0, 0, -2:, -2:], patch, atol=1e-6)
    plane[0, 0, -2:, -2:] = 0
    assert not plane.view(f"u{plane.itemsize}").any()


def test_grid_sample_from_a_huge_plane(backend):
    grid = np.full((1, 1, 1, 2), SIDE - 1.5, np.float32)
    assert_values(pyops.grid_sample(huge_plane(np.uint8), grid, coords="pixel"), 4)
    image = huge_plane()
    assert_values(pyops.grid_sample(image, grid, coords="pixel"), 3.75)
    assert_values(pyops.grid_sample(image, grid + 0.25, "nearest", coords="pixel"), 8)
    grads = pyops.grid_sample_backward(ONE, image, grid, coords="pixel")
    assert_values(grads.grid, [2.5, 4.5])
    assert_only_patch(grads.input, [0.25] * 4)


def test_grid_sample_into_a_huge_plane(backend):
    grid = np.zeros((1, SIDE, SIDE, 2), np.float16)
    grid[0, -2:, -2:, 0] = [[1, 2], [3, 4]]
    result = pyops.grid_sample(np.float16([[[[0, 1, 2, 4, 8]]]]), grid, coords="pixel")
    assert_only_patch(result, PATCH)


def test_deform_conv(backend):
    arguments = huge_plane(), np.full((1, 2, 1, 1), SIDE - 1.5, np.float32), ONE
    assert_values(pyops.deform_conv2d(*arguments, stride=SIDE), 3.75, atol=1e-6)
    grads = pyops.deform_conv2d_backward(ONE, *arguments, stride=SIDE)
    assert_values(grads.offset, [4.5, 2.5], atol=1e-6)
    assert_values(grads.weight, 3.75, atol=1e-6)
    assert_only_patch(grads.input, [0.25] * 4)


def test_upsample_into_a_huge_plane(backend):
    result = pyops.upsample_bilinear(np.float16([[PATCH]]), SIDE)
    assert_values(result[0, 0, :: SIDE - 1, :: SIDE - 1], PATCH)
    assert_values(result[0, 0, -1], np.linspace(4, 8, SIDE), atol=2**-8)
    del result
    grad = pyops.upsample_bilinear_backward(huge_plane(np.float16), (1, 1, 2, 2))
    assert_values(grad, [0, 0, 0, 15], atol=2**-7)


def test_upsample_from_a_huge_plane(backend):
    result = pyops.upsample_bilinear(huge_plane(np.float16), 2)
    assert_values(result, [0, 0, 0, 8])
    grad = pyops.upsample_bilinear_backward(np.float16([[[[0, 0], [0, 3]]]]), PLANE)
    assert_only_patch(grad, [0, 0, 0, 3])


def test_max_pool(backend):
    window = {"kernel_size": 2, "stride": SIDE - 2}
    result, indices = pyops.max_pool2d(huge_plane(np.float16), **window, return_indices=True)
    assert_values(result, [0, 0, 0, 8])
    assert indices[0, 0, 1, 1] == LAST
    assert_only_patch(pyops.max_pool2d_backward(result, indices, PLANE, **window), [0, 0, 0, 8])


def test_max_unpool(backend):
    indices = np.int64([[[[LAST - SIDE - 1, LAST - SIDE], [LAST - 1, LAST]]]])
    result = pyops.max_unpool2d(np.float16([[PATCH]]), indices, 2, output_size=PLANE)
    assert_values(pyops.max_unpool2d_backward(result, indices), PATCH)
    assert_only_patch(result, PATCH)


def test_cross(backend):
    x = np.zeros((2**31 // 3 + 99, 3), np.float16)
    x[-1] = 1, 2, 3
    y = np.zeros_like(x)
    y[-1] = 4, 5, 6
    result = pyops.cross(x, y)
    assert_values(result[-1], [-3, 6, -3])
    assert not result[:-1].view(np.uint16).any()
    del result
    assert_values(pyops.cross_backward(x, x, y, needs="x").x[-1], [3, -6, 3])
