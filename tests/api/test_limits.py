"""Requests past the limits on rank and size, and past the memory at hand."""

import resource
from pathlib import Path

import numpy as np
import pytest

import pyops
from tests.ops.grid_sample import cases as grid_sample
from tests.ops.table import one_call_of_each_function
from tests.support.backends import Target
from tests.support.checks import refused
from tests.support.processes import run_silently

CALLS = one_call_of_each_function()


def virtual(*shape, dtype=np.float32):
    """Return an array of any size that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


TOO_LARGE = [
    ("upsample_bilinear", {"size": (2**40, 2**40)}),
    ("upsample_bilinear", {"size": (2**32, 2**32)}),
    ("upsample_bilinear", {"size": (1, 2**64 + 4)}),
    ("upsample_bilinear", {"size": None, "scale_factor": 1e300}),
    ("upsample_bilinear", {"size": None, "scales": (1e30, 1e30)}),
    ("upsample_bilinear", {"input": virtual(0, 1, 2, 2), "size": (2**40, 2**40)}),
    ("upsample_trilinear", {"size": 2**22}),
    ("warp", {"size": (2**40, 2**40)}),
    ("resize", {"size": (2**40, 2**40)}),
    ("resize", {"size": None, "scale_factor": 1e300}),
    ("resize_backward", {"input_shape": (2, 3, 2**40, 2**40)}),
    ("upsample_bilinear_backward", {"input_shape": (2, 3, 2**40, 2**40)}),
    ("upsample_bilinear_backward", {"input_shape": (2, 3, 1, 2**70)}),
    *[
        (name, {option: value})
        for name in ("deform_conv2d", "deform_conv3d_backward", "max_pool2d", "max_pool3d_backward")
        for option in ("stride", "padding", "dilation")
        for value in (2**31, 2**62, 2**64 + 1)
    ],
    ("deform_conv2d", {"padding": 2**31 - 1}),
    ("max_pool2d", {"kernel_size": 2**31 - 1, "stride": 1, "padding": 2**31 - 2}),
    ("max_pool2d_backward", {"input_shape": (2, 3, 2**40, 2**40)}),
    ("max_unpool2d", {"output_size": (2**40, 2**40)}),
    ("max_unpool2d", {"kernel_size": 2**62}),
    ("max_unpool3d", {"stride": 2**31 - 1}),
    ("grid_sample", {"input": virtual(2, 3, 2**25, 2**25)}),
    ("grid_sample", {"input": virtual(1, 2**30, 1, 1), "grid": virtual(2**30, 1, 1, 2)}),
    ("cross", {"x": virtual(2**30, 1, 3), "y": virtual(2**30, 3)}),
    ("cross", {"x": virtual(*[1] * 16, 3), "y": virtual(3)}),
    ("cross", {"axis": 2**64 - 1}),
]

# Within the limits, and terabytes in size.
NO_ROOM = [
    ("warp", {"size": (2**22, 2**22)}),
    ("resize", {"size": (2**22, 2**22)}),
    ("resize_backward", {"input_shape": (2, 3, 2**22, 2**22)}),
    ("upsample_bilinear", {"size": (2**22, 2**22)}),
    ("upsample_bilinear_backward", {"input_shape": (2, 3, 2**22, 2**22)}),
    ("max_unpool2d", {"output_size": (2**22, 2**22)}),
    ("grid_sample", {"grid": virtual(2, 2**22, 2**22, 2)}),
    ("grid_sample_backward", {"input": virtual(2, 3, 2**22, 2**22)}),
    ("cross", {"x": virtual(2**22, 1, 3), "y": virtual(2**22, 3)}),
]


@pytest.mark.parametrize(("name", "changes"), TOO_LARGE)
def test_past_the_limits(name, changes):
    with refused(ValueError, name) as caught:
        CALLS[name].run(**changes)
    caught.match(r"2\^48|below 2\^31|64 bits|at most 16 axes")


def test_the_largest_options_work(backend):
    largest, pixel = 2**31 - 1, np.float32([[[[5]]]])
    result = pyops.max_pool2d(pixel, largest, padding=largest // 2)
    assert result.tolist() == [[[[5]]]]
    assert pyops.max_unpool2d(pixel, [[[[0]]]], 1, largest).tolist() == [[[[5]]]]
    offset = np.zeros((1, 2, 3, 3), np.float32)
    if backend.name == "xpu":
        largest = 2**21 - 1
        with refused(NotImplementedError, "deform_conv2d", "2^21", "padding"):
            pyops.deform_conv2d(pixel, offset, pixel, None, largest + 1, largest + 1)
    result = pyops.deform_conv2d(pixel, offset, pixel, None, largest, largest, largest)
    np.testing.assert_allclose(result.ravel(), [0, 0, 0, 0, 25, 0, 0, 0, 0], rtol=1e-6)


def under_a_memory_cap():
    frame = grid_sample.FRAME.calls()[0]
    frame.run()  # starts the threads, whose stacks count too
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    cap = pages * resource.getpagesize() + 2**27
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

    for name, changes in TOO_LARGE:
        test_past_the_limits(name, changes)
    for name, changes in NO_ROOM:
        with pytest.raises(MemoryError):
            CALLS[name].run(**changes)
    # The result is one number, so it is the library's own workspace that does not fit.
    channels = 2**40
    with refused(MemoryError, "deform_conv2d", "bytes"):
        image = virtual(1, channels, 1, 1)
        pyops.deform_conv2d(image, virtual(1, 2, 1, 1), image)
    frame.check_results(frame.run(), Target("cpu"))


@pytest.mark.plain_malloc
def test_under_a_memory_cap():
    run_silently(under_a_memory_cap, PYOPS_BACKEND="cpu")
