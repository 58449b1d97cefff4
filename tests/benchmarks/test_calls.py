"""What pyops costs when there is next to nothing to compute."""

import subprocess
import sys
import timeit
from itertools import cycle

import numpy as np
import pytest

import pyops

CALLS, ROUNDS = 200, 400  # few enough calls that the GPU's launch queue never fills
IMPORT = "import numpy, time; t = time.perf_counter(); import pyops; print(time.perf_counter() - t)"


@pytest.fixture(autouse=True)
def _only_when_chosen(pytestconfig):
    if "calls" not in pytestconfig.option.suites:
        pytest.skip("not among --suites")


def _per_call(call, between_rounds=lambda: None):
    return [
        total / CALLS for total in timeit.repeat(call, between_rounds, number=CALLS, repeat=ROUNDS)
    ]


def _record(record, times, what, device="cpu"):
    record(times, row=what, device=device, contender="pyops", suite="calls")


def test_cross_of_two_vectors(record):
    x, y, z = np.eye(3, dtype=np.float32)
    np.testing.assert_array_equal(pyops.cross(x, y), z)
    _record(record, _per_call(lambda: pyops.cross(x, y)), "`cross` of two 3-vectors")


def test_grid_sample_of_8x8(record):
    image, grid = np.ones((1, 1, 8, 8), np.float32), np.zeros((1, 8, 8, 2), np.float32)
    np.testing.assert_array_equal(pyops.grid_sample(image, grid), image)
    _record(record, _per_call(lambda: pyops.grid_sample(image, grid)), "`grid_sample` of 8x8")


def test_grid_sample_of_a_new_shape(record):
    """The sides are 8 on average, and no shape comes twice in a row."""
    grid, sides = np.zeros((1, 8, 8, 2), np.float32), range(1, 16)
    images = cycle([np.ones((1, 1, h, w), np.float32) for h in sides for w in sides])
    times = _per_call(lambda: pyops.grid_sample(next(images), grid))
    _record(record, times, "The same, with a new shape on each call")


def test_import(record):
    times = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    _record(record, times, "`import pyops`, after NumPy")


def test_host_time_of_cuda_cross(record, pytestconfig):
    if "cuda" not in pytestconfig.option.devices:
        pytest.skip("cuda is not among --backends")
    import torch

    x, y, z = torch.eye(3, device="cuda")
    assert torch.equal(pyops.cross(x, y), z)
    times = _per_call(lambda: pyops.cross(x, y), torch.cuda.synchronize)
    _record(record, times, "`cross` of two CUDA tensors, host time", "cuda")
