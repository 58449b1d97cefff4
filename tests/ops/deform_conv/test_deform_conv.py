"""deform_conv2d, deform_conv3d and their gradients."""

import numpy as np
import pytest

import pyops
from tests.ops.deform_conv.cases import DEPTHWISE, PLANE, WIDE
from tests.support.accuracy import Expected, relative_error
from tests.support.checks import assert_values, refused

from . import reference

# `xpu` quantises the operands of its products, and `cuda` may split them.
ROUNDING = 1e-5


def ones(*shape):
    return np.ones(shape, np.float32)


def sample_square(y, x):
    """Return the value and the gradients at one position of a 2x2 image."""
    image = np.float32([[[[1, 2], [4, 8]]]])
    arguments = image, np.float32([y, x]).reshape(1, 2, 1, 1), ones(1, 1, 1, 1)
    value = pyops.deform_conv2d(*arguments, stride=2)
    return value, pyops.deform_conv2d_backward(ones(1, 1, 1, 1), *arguments, stride=2)


class TestValues:
    def test_taps_outside_read_zero(self, backend):
        assert_values(sample_square(-0.5, 0)[0], 0.5, atol=ROUNDING)
        assert_values(sample_square(-1, 0)[0], 0)

    def test_a_pixel_centre_has_the_slope_to_its_right(self, backend):
        assert_values(sample_square(-1, 0)[1].offset, [1, 0], atol=ROUNDING)
        assert_values(sample_square(0, 0)[1].offset, [3, 1], atol=ROUNDING)

    @pytest.mark.parametrize("far", [np.inf, -np.inf, 1e30, -3e38])
    def test_far_outside_is_zero(self, far, backend):
        for position in (far, 0.5), (0.5, far):
            value, grads = sample_square(*position)
            assert not any(a.any() for a in (value, grads.input, grads.offset, grads.weight))

    def test_nan_offset(self, backend):
        value, grads = sample_square(0.5, np.nan)
        assert np.isnan(value).all() and np.isnan(grads.offset).all()
        assert not grads.input.any()

    def test_weight_gradient_with_a_broadcast_upstream(self, backend):
        upstream = np.broadcast_to(np.float32(1), (1, 1, 10, 10))
        arguments = ones(1, 1, 10, 10), 0 * ones(1, 18, 10, 10), ones(1, 1, 3, 3)
        grads = pyops.deform_conv2d_backward(upstream, *arguments, padding=1)
        assert_values(grads.weight, [81, 90, 81, 90, 100, 90, 81, 90, 81], atol=ROUNDING)

    def test_a_column_kernel_keeps_the_size(self, backend):
        arguments = ones(1, 1, 6, 3), 0 * ones(1, 10, 6, 3), ones(1, 1, 5, 1)
        result = pyops.deform_conv2d(*arguments, padding=(2, 0))
        assert result.shape == (1, 1, 6, 3)
        assert_values(result, np.repeat([3, 4, 5, 5, 4, 3], 3), atol=ROUNDING)

    def test_no_mask_is_a_mask_of_ones(self, backend):
        forward = WIDE.but(mask=False).calls()[0]
        masked = forward.run(mask=ones(2, 9, 6, 7))["output"]
        Expected(forward.run()["output"], "float32", relative_error("float32")).check(masked)

    @pytest.mark.parametrize("bad", [np.nan, np.inf])
    def test_a_bad_pixel_reaches_just_the_results_that_touch_it(self, bad, backend):
        for case in PLANE, WIDE, DEPTHWISE, PLANE.but(groups=2, offset_groups=2):
            forward = case.but(size=(12, 13), offsets="lattice").calls()[0]
            if str(backend) in forward.unsupported:
                continue
            image = forward.arrays["input"].copy()
            image[0, 0, 0, 0] = image[1, -1, -1, -1] = image[0, -1, -2, 1] = bad
            expected = reference.deform_conv(**{**forward.arrays, "input": image}, padding=1)
            result = forward.run(input=image)["output"]
            np.testing.assert_array_equal(np.isfinite(result), np.isfinite(expected), str(case))


GOOD = {
    "input": ones(2, 4, 5, 6),
    "offset": ones(2, 18, 3, 4),
    "weight": ones(6, 4, 3, 3),
    "bias": ones(6),
    "mask": ones(2, 9, 3, 4),
}
BAD_ARGUMENTS = [
    (ValueError, {"input": ones(4, 5, 6)}, ["input", "(4, 5, 6)"]),
    (ValueError, {"input": ones(2, 4, 1, 5, 6)}, ["input"]),
    (ValueError, {"input": ones(2, 0, 5, 6), "weight": ones(6, 0, 3, 3)}, ["input"]),
    (ValueError, {"input": ones(2, 4, 0, 6), "padding": (2, 0)}, ["input"]),
    (ValueError, {"input": ones(2, 4, 2, 6)}, ["kernel"]),
    (ValueError, {"weight": ones(6, 3, 3, 3)}, ["weight"]),
    (ValueError, {"weight": ones(6, 1, 3, 3)}, ["weight"]),
    (ValueError, {"weight": ones(6, 0, 3, 3)}, ["weight"]),
    (ValueError, {"weight": ones(6, 4, 0, 3)}, ["weight"]),
    (ValueError, {"weight": ones(6, 4, 3)}, ["weight", "(6, 4, 3)"]),
    (ValueError, {"offset": ones(2, 17, 3, 4)}, ["offset", "17"]),
    (ValueError, {"offset": ones(2, 0, 3, 4), "mask": None}, ["offset"]),
    (ValueError, {"offset": ones(2, 54, 3, 4), "mask": None}, ["offset"]),
    (ValueError, {"offset": ones(1, 18, 3, 4)}, ["offset", "(1, 18, 3, 4)"]),
    (ValueError, {"offset": ones(2, 18, 5, 6)}, ["offset", "(2, 18, 5, 6)"]),
    (ValueError, {"mask": ones(2, 18, 3, 4)}, ["mask", "(2, 9, 3, 4)"]),
    (ValueError, {"bias": ones(5)}, ["bias", "(5,)"]),
    (ValueError, {"stride": 0}, ["stride", "0"]),
    (ValueError, {"stride": (1, 1, 1)}, ["stride"]),
    (ValueError, {"padding": -1}, ["padding", "-1"]),
    (ValueError, {"dilation": (1, 0)}, ["dilation", "0"]),
    (ValueError, {"im2col_step": 0}, ["im2col_step", "0"]),
    (ValueError, {"im2col_step": -2}, ["im2col_step", "-2"]),
    (ValueError, {"stride": 1.5}, ["stride"]),
    (TypeError, {"input": ones(2, 4, 5, 6).astype(np.int32)}, ["input", "int32"]),
    (TypeError, {"offset": ones(2, 18, 3, 4).astype(np.int64)}, ["offset", "int64"]),
    (TypeError, {"weight": ones(6, 4, 3, 3).astype(np.complex64)}, ["weight", "complex64"]),
    (TypeError, {"mask": ones(2, 9, 3, 4).astype(bool)}, ["mask", "bool"]),
]


class TestBadInput:
    @pytest.mark.parametrize(("exception", "changes", "words"), BAD_ARGUMENTS)
    def test_both_directions(self, exception, changes, words):
        with refused(exception, "deform_conv2d", *words):
            pyops.deform_conv2d(**GOOD | changes)
        with refused(exception, "deform_conv2d_backward", *words):
            pyops.deform_conv2d_backward(ones(2, 6, 3, 4), **GOOD | changes)

    def test_upstream_of_another_shape(self):
        with refused(ValueError, "deform_conv2d_backward", "grad_output", "(2, 6, 3, 4)"):
            pyops.deform_conv2d_backward(ones(2, 6, 5, 6), **GOOD)

    def test_a_plane_is_no_volume(self):
        with refused(ValueError, "deform_conv3d", "input"):
            pyops.deform_conv3d(**GOOD)
