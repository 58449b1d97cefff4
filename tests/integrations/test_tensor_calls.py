"""Plain calls on PyTorch's tensors, which go through the bridge where they can."""

import atexit
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import pyops
from tests.ops.table import each_function
from tests.support.backends import peer
from tests.support.checks import refused
from tests.support.memory import arrange
from tests.support.processes import run_silently

pytestmark = pytest.mark.backends("cpu", "cuda")


def to_tensor(array, backend):
    host = peer("torch").from_numpy(array)
    return host.new_empty_strided(host.shape, host.stride(), device=backend.name).copy_(host)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "strided"])
@each_function()
def test_the_bridge_gives_what_a_plan_does(call, layout, backend):
    tensors = {name: to_tensor(arrange(a, layout), backend) for name, a in call.arrays.items()}
    expected = call.run(**tensors, **call.deterministic, backend=backend.name)
    with mock.patch("pyops._core.call._idle_plans", side_effect=AssertionError("took a plan")):
        results = call.run(**tensors, **call.deterministic, backend="auto")
    assert list(results) == list(expected)
    peer("torch").testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)


def test_threads_that_ask_for_other_sizes_get_their_own(backend):
    image = np.arange(12.0).reshape(1, 1, 3, 4)
    tensor, sizes = to_tensor(image, backend), [(1 + n % 5, 1 + n % 7) for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda size: pyops.resize(tensor, size, backend="auto"), sizes)
    for size, result in zip(sizes, results, strict=True):
        np.testing.assert_allclose(result.cpu(), pyops.resize(image, size), rtol=1e-12)


def test_refusals_are_worded_as_for_any_array(backend):
    x = to_tensor(np.ones((1, 1, 2, 2)), backend)
    assert pyops.upsample_bilinear(x, (2, 1), backend="auto").shape == (1, 1, 2, 1)
    for size in (2.0, 1), (2, 0):
        with refused(ValueError, "upsample_bilinear", "size"):
            pyops.upsample_bilinear(x, size, backend="auto")
    with refused(TypeError, "cross", "y must be an array"):
        pyops.cross(x, None, backend="auto")
    with refused(IndexError, "max_unpool2d", "16"):
        pyops.max_unpool2d(x, x.long() * 16, 2, backend="auto")


def test_a_view_of_freed_storage_is_refused_by_pyops_torch_too(backend):
    x = to_tensor(np.ones((2, 3)), backend)[1]
    x.untyped_storage().resize_(0)
    with refused(ValueError, "cross", "null data"):
        peer("pyops.torch").cross(x, x)


def cross_tensors():
    import torch

    x, y, z = torch.eye(3)
    assert pyops.cross(x, y).equal(z)


def call_while_the_process_exits():
    atexit.register(cross_tensors)  # It runs after the handlers of PyTorch's own import.
    cross_tensors()
    assert "pyops.torch" not in sys.modules


def call_with_an_old_pytorch():
    import torch

    torch.__version__ = "2.9.1"
    cross_tensors()
    assert "pyops._core.torch_bridge" not in sys.modules


@pytest.mark.parametrize("scene", [call_while_the_process_exits, call_with_an_old_pytorch])
def test_in_a_process_of_its_own(scene):
    peer("torch")
    run_silently(scene)
