"""upsample_bilinear, upsample_trilinear and their gradients."""

import numpy as np
import pytest

import pyops
from tests.support.accuracy import HALVES, assert_same_bits
from tests.support.cases import BOTH, PACKINGS
from tests.support.checks import assert_values, refused
from tests.support.memory import arrange


def resize_row(row, **options):
    return pyops.upsample_bilinear(np.float32([[[row]]]), **options).ravel()


def row_gradient(length, new_length, **options):
    upstream = np.ones((1, 1, 1, new_length), np.float32)
    return pyops.upsample_bilinear_backward(upstream, (1, 1, 1, length), **options)


class TestValues:
    def test_the_two_kinds_of_scale_round_differently(self, backend):
        assert len(resize_row(range(25), scale_factor=(1, 1.16))) == 28
        assert len(resize_row(range(25), scales=(1, 1.16))) == 29

    def test_aligned_corners_are_the_default(self, backend):
        assert_values(resize_row([0, 3], size=(1, 4)), [0, 1, 2, 3], atol=1e-6)

    def test_half_pixel_centres(self, backend):
        assert_values(resize_row([0, 3], size=(1, 4), align_corners=False), [0, 0.75, 2.25, 3])

    def test_a_scale_sets_the_step(self, backend):
        for options, second in [
            ({"scale_factor": (1, 1.7)}, 1.1470588),
            ({"scales": (1, 1.7)}, 1.1470588),
            ({"size": (1, 5)}, 1.2),
        ]:
            result = resize_row([0, 3, 6], align_corners=False, **options)
            assert_values(result[1], second, atol=1e-6)

    def test_gradients(self, backend):
        for align_corners in BOTH:
            assert_values(row_gradient(2, 10, align_corners=align_corners), [5, 5], atol=2e-6)
        assert_values(row_gradient(4, 1), [1, 0, 0, 0])

    @pytest.mark.parametrize("layout", PACKINGS)
    def test_an_axis_that_keeps_its_size_is_copied(self, layout, backend):
        image = np.random.default_rng(0).standard_normal((1, 5, 4, 7), np.float32)
        image[0, 0, 1, 2], image[0, 1, 2, 3] = np.inf, np.nan
        image, options = arrange(image, layout), {"scale_factor": 1.1, "align_corners": False}
        assert_same_bits(pyops.upsample_bilinear(image, **options), image)
        assert_same_bits(pyops.upsample_bilinear_backward(image, image.shape, **options), image)
        taller = pyops.upsample_bilinear(image, (9, 7))
        np.testing.assert_array_equal(np.isfinite(taller).all(2), np.isfinite(image).all(2))
        wider = pyops.upsample_bilinear(image, (4, 20))
        np.testing.assert_array_equal(np.isfinite(wider).all(3), np.isfinite(image).all(3))

    @pytest.mark.backends("cpu", "cuda")
    @pytest.mark.parametrize("dtype", HALVES)
    def test_half_types_sum_in_float32(self, dtype, backend):
        grad = pyops.upsample_bilinear_backward(np.ones((1, 1, 128, 128), dtype), (1, 1, 1, 1))
        assert grad.dtype == dtype
        assert float(grad.item()) == 16384

    @pytest.mark.backends("cpu")
    @pytest.mark.parametrize("dtype", HALVES)
    def test_half_types_round_to_even_between_all_neighbours(self, dtype, backend):
        values = np.arange(2**16, dtype=np.uint16).view(dtype)
        pairs = np.stack([values[:-1], values[1:]])
        result = pyops.upsample_bilinear(pairs[None, None], (5, pairs.shape[1]))[0, 0, 1:4]
        with np.errstate(invalid="ignore"):
            low, high = pairs.astype(np.float64)
            wanted = np.stack([(1 - t) * low + t * high for t in (0.25, 0.5, 0.75)]).astype(dtype)
        np.testing.assert_array_equal(result.astype(np.float32), wanted.astype(np.float32))


IMAGE = np.ones((2, 3, 4, 5), np.float32)
BAD_SCALES = (0, -2, np.nan, np.inf, 0.1)
BAD_ARGUMENTS = [
    (ValueError, {}, ["size", "scale_factor", "scales"]),
    (ValueError, {"size": 8, "scale_factor": 2}, ["size", "scale_factor"]),
    (ValueError, {"scale_factor": 2, "scales": (2, 2)}, ["scale_factor", "scales"]),
    (ValueError, {"size": (0, 8)}, ["size", "0"]),
    (ValueError, {"size": -1}, ["size", "-1"]),
    (ValueError, {"size": (8, 8, 8)}, ["size"]),
    (ValueError, {"scales": (1, 1, 2, 2)}, ["scales"]),
    *[(ValueError, {"scale_factor": scale}, ["scale_factor"]) for scale in BAD_SCALES],
    *[(ValueError, {"scales": (2, scale)}, ["scales"]) for scale in BAD_SCALES],
    (ValueError, {"size": 8, "input": IMAGE[0]}, ["input", "(3, 4, 5)"]),
    (ValueError, {"size": 8, "input": IMAGE[None]}, ["input"]),
    (ValueError, {"size": 8, "input": IMAGE[..., :0]}, ["input", "(2, 3, 4, 0)"]),
    (ValueError, {"size": 8.5}, ["size"]),
    (ValueError, {"scale_factor": "2"}, ["scale_factor"]),
    (TypeError, {"size": 8, "input": IMAGE.astype(np.int32)}, ["input", "int32"]),
]


class TestBadInput:
    @pytest.mark.parametrize(("exception", "arguments", "words"), BAD_ARGUMENTS)
    def test_forward(self, exception, arguments, words):
        with refused(exception, "upsample_bilinear", *words):
            pyops.upsample_bilinear(**{"input": IMAGE, **arguments})

    @pytest.mark.parametrize(
        ("input_shape", "options", "word"),
        [
            ((2, 3, 2), {}, "input_shape"),
            ((2, 3, -2, 2), {}, "input_shape"),
            ((2, 3, 0, 2), {}, "input_shape"),
            ((2, 4, 2, 2), {}, "grad_output"),
            ((2, 3, 2, 2), {"scale_factor": 2}, "grad_output"),
            ((2, 3, 2, 2), {"scale_factor": (2, 2.5), "scales": (2, 2.5)}, "scales"),
        ],
    )
    def test_backward(self, input_shape, options, word):
        with refused(ValueError, "upsample_bilinear_backward", word):
            pyops.upsample_bilinear_backward(IMAGE, input_shape, **options)

    def test_a_plane_is_no_volume(self):
        with refused(ValueError, "upsample_trilinear", "input"):
            pyops.upsample_trilinear(IMAGE, 8)


@pytest.mark.parametrize("length", [3, 50, 400])
def test_shrinking_a_column_of_a_wider_image(length, backend):
    """With aligned corners, a ramp stays a ramp with the same ends."""
    image = np.full((2, 3, 1000, 3), np.nan, np.float32)
    starts = np.arange(6).reshape(2, 3, 1)
    image[..., 1] = starts + np.arange(1000)
    result = pyops.upsample_bilinear(image[..., 1:2], size=(length, 1))
    np.testing.assert_allclose(result[..., 0], starts + np.linspace(0, 999, length), rtol=1e-6)
