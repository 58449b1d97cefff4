"""Plans are kept between calls: that must neither change an answer nor cost an allocation."""

import copy

import numpy as np
import pytest

import pyops
from pyops._core.call import _idle_plans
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


def test_a_range_serves_as_a_sequence():
    assert pyops.resize(IMAGE, range(3, 5)).shape == (1, 1, 3, 4)


def _calls_of_many_shapes(rng):
    for height, width, channels in rng.integers(1, 7, (30, 3)):
        image = rng.standard_normal((2, channels, height, width))
        image = (image, np.asfortranarray(image), image[..., ::-1])[rng.integers(3)]
        size = (int(width) + 1, int(height)) if rng.integers(4) else np.int64(channels)
        yield pyops.resize, (image, size), {}
        yield (
            pyops.upsample_bilinear,
            (image,),
            {"scale_factor": 1 + rng.random(rng.choice([2, None]))},
        )
        yield pyops.resize_backward, (image, (2, channels, width, height + 2)), {}
        yield pyops.max_pool2d, (image, (height, width)), {"return_indices": True}
        vectors = rng.standard_normal((*image.shape[: rng.integers(4)], 3))
        yield pyops.cross, (vectors, vectors[..., ::-1], -1), {"out": np.empty_like(vectors)}


def test_a_reshaped_plan_answers_as_a_new_one_does():
    calls = list(_calls_of_many_shapes(np.random.default_rng(0)))
    reshaped = [copy.deepcopy(function(*args, **kwargs)) for function, args, kwargs in calls]
    for (function, args, kwargs), result in zip(calls, reshaped, strict=True):
        _idle_plans.cache_clear()
        np.testing.assert_equal(result, function(*args, **kwargs))


def test_a_new_shape_or_scale_builds_no_plan():
    misses = set()
    for side in range(2, 6):
        pyops.resize(np.ones((1, 1, side, side)), (side + 1, 3))
        pyops.upsample_bilinear(IMAGE, scale_factor=side / 1.5)
        misses.add(_idle_plans.cache_info().misses)
    assert len(misses) == 1


def test_a_new_shape_is_checked_and_its_refusal_leaves_no_trace():
    grid = np.zeros((1, 2, 2, 2))
    expected = pyops.grid_sample(IMAGE, grid)
    for _ in range(2):
        with refused(ValueError, "grid_sample", "grid"):
            pyops.grid_sample(IMAGE, np.zeros((1, 2, 2, 3)))
    np.testing.assert_array_equal(pyops.grid_sample(IMAGE, grid), expected)


@pytest.mark.backends("cuda")
def test_a_repeated_call_takes_its_workspace_in_one_block(backend):
    torch = peer("torch")
    x, y = torch.randn(40, 1, 3, device="cuda"), torch.randn(1, 50, 3, device="cuda")
    upstream = torch.randn(40, 50, 3, device="cuda")
    pyops.cross_backward(upstream[:, :7], x, y[:, :7])  # What another shape took is forgotten.

    def allocations_and_gradients():
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        grads = pyops.cross_backward(upstream, x, y)
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before, grads

    (at_first, expected), (later, grads) = allocations_and_gradients(), allocations_and_gradients()
    assert at_first > later == len(grads) + 1
    assert all(map(torch.equal, grads, expected))
