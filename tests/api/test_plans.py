"""Plans are kept between calls: that must neither change an answer nor cost an allocation."""

import numpy as np
import pytest

import pyops
from tests.support.backends import peer
from tests.support.checks import refused

IMAGE = np.ones((1, 1, 2, 2))


@pytest.mark.parametrize(("good", "bad"), [(2, 2.0), ((2, 2), (2.0, 2)), (1, "1"), (2, None)])
def test_an_option_that_only_looks_like_a_planned_one_is_refused(good, bad):
    pyops.max_pool2d(IMAGE, good)
    with refused(ValueError, "max_pool2d", "kernel_size", "integer"):
        pyops.max_pool2d(IMAGE, bad)


def test_a_word_for_a_number_is_named_whole():
    with refused(ValueError, "deform_conv2d", "padding", "'same'"):
        pyops.deform_conv2d(IMAGE, np.zeros((1, 2, 2, 2)), IMAGE[..., :1, :1], padding="same")


@pytest.mark.backends("cuda")
def test_a_repeated_call_takes_its_workspace_in_one_block(backend):
    torch = peer("torch")
    x, y = torch.randn(40, 1, 3, device="cuda"), torch.randn(1, 50, 3, device="cuda")
    upstream = torch.randn(40, 50, 3, device="cuda")

    def allocations_and_gradients():
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        grads = pyops.cross_backward(upstream, x, y)
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before, grads

    (at_first, expected), (later, grads) = allocations_and_gradients(), allocations_and_gradients()
    assert at_first > later == len(grads) + 1
    assert all(map(torch.equal, grads, expected))
