"""max_pool2d, max_pool3d and their gradients."""

import numpy as np
import pytest

import pyops
from tests.support.checks import assert_values, refused

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("window", "value", "index"),
    [
        ([1, 3, 3, 2], 3, 1),
        ([1, NAN, INF, 2], NAN, 1),
        ([NAN, 1, NAN, 2], NAN, 2),
        ([-INF, -INF, -INF, -INF], -INF, 0),
        ([-0.0, 0.0, -1, 0.0], 0, 0),
    ],
)
def test_which_element_wins(window, value, index, backend):
    image = np.float32(window).reshape(1, 1, 2, 2)
    result, indices = pyops.max_pool2d(image, 2, return_indices=True)
    assert_values(result, value)
    assert indices.item() == index


def test_padding_never_wins(backend):
    image = np.full((1, 2, 2), -INF, np.float32)
    result, indices = pyops.max_pool2d(image, 2, padding=1, return_indices=True)
    assert_values(result, [-INF] * 4)
    assert_values(indices, [0, 1, 2, 3])


@pytest.mark.parametrize("index", [-1, 16, 2**32 + 3, 5, 8])
def test_backward_with_an_index_outside_its_window(index, backend):
    arguments = np.float32([[[1, 2], [3, 4]]]), np.int64([[[0, index], [8, 10]]]), (1, 4, 4), 2
    with refused(IndexError, "max_pool2d_backward", str(index)):
        pyops.max_pool2d_backward(*arguments)
    grad = pyops.max_pool2d_backward(*arguments, check_indices=False)
    assert_values(grad, [1, 0, 0, 0, 0, 0, 0, 0, 3, 0, 4, 0, 0, 0, 0, 0])


def test_backward_with_an_index_between_dilated_taps(backend):
    with refused(IndexError, "max_pool2d_backward", "4"):
        pyops.max_pool2d_backward(np.float32([[[1]]]), [[[4]]], (1, 3, 3), 2, dilation=2)


@pytest.mark.backends("cpu", "cuda")
def test_backward_with_more_pixels_in_a_window_than_float32_counts(backend):
    width = 2**23 + 2
    options = {"input_shape": (1, 2, width), "kernel_size": (2, width - 1), "stride": 1}
    upstream = np.float16([[[2, 3]]])
    grad = pyops.max_pool2d_backward(upstream, [[[2 * width - 2, 2 * width - 1]]], **options)
    assert_values(grad[0, 1, -2:], [2, 3])
    assert np.count_nonzero(grad.view(np.uint16)) == 2
    with refused(IndexError, "max_pool2d_backward", str(2 * width - 1)):
        pyops.max_pool2d_backward(upstream, [[[2 * width - 1, 1]]], **options)


IMAGE = np.ones((2, 3, 4, 6), np.float32)
POOLED, INDICES = IMAGE[:, :, :2, :3], np.zeros((2, 3, 2, 3), np.int64)
BAD_WINDOWS = [
    (ValueError, {"kernel_size": 0}, ["kernel_size", "0"]),
    (ValueError, {"kernel_size": (2, 2, 2)}, ["kernel_size"]),
    (ValueError, {"kernel_size": 5}, ["kernel_size 5"]),
    (ValueError, {"stride": 0}, ["stride", "0"]),
    (ValueError, {"padding": -1}, ["padding", "-1"]),
    (ValueError, {"dilation": 0}, ["dilation", "0"]),
    (ValueError, {"padding": 2}, ["window"]),
    (ValueError, {"padding": 1, "dilation": (5, 1)}, ["window"]),
    (ValueError, {"kernel_size": 2.0}, ["kernel_size"]),
]


class TestBadInput:
    @pytest.mark.parametrize(("exception", "changes", "words"), BAD_WINDOWS)
    def test_window(self, exception, changes, words):
        options = {"kernel_size": 2, **changes}
        with refused(exception, "max_pool2d", *words):
            pyops.max_pool2d(IMAGE, **options)
        with refused(exception, "max_pool2d_backward", *words):
            pyops.max_pool2d_backward(POOLED, INDICES, IMAGE.shape, **options)

    @pytest.mark.parametrize(
        ("exception", "input"),
        [
            (ValueError, IMAGE[0, 0]),
            (ValueError, IMAGE[None]),
            (ValueError, IMAGE[:, :, :0]),
            (TypeError, IMAGE.astype(np.complex64)),
            (TypeError, IMAGE.astype(bool)),
        ],
    )
    def test_input(self, exception, input):
        with refused(exception, "max_pool2d", "input"):
            pyops.max_pool2d(input, 2)

    @pytest.mark.parametrize(
        ("exception", "upstream", "indices", "word"),
        [
            (ValueError, IMAGE, INDICES, "grad_output"),
            (ValueError, POOLED, INDICES[0], "indices"),
            (TypeError, POOLED, POOLED, "indices"),
        ],
    )
    def test_backward(self, exception, upstream, indices, word):
        with refused(exception, "max_pool2d_backward", word):
            pyops.max_pool2d_backward(upstream, indices, IMAGE.shape, 2)
