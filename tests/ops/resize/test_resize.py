"""resize and its gradient."""

import itertools

import numpy as np
import pytest

import pyops
from tests.support.accuracy import NARROW_INTEGERS, assert_same_bits
from tests.support.cases import BOTH, PACKINGS, noise
from tests.support.checks import assert_values, refused
from tests.support.memory import arrange

from . import reference
from .cases import KERNELS, MODES, NEAREST

SPATIAL = ("W", "HW", "DHW")
LAYOUTS = [n + form.format(s) for s in SPATIAL for n in ("", "N") for form in ("{}", "C{}", "{}C")]
LENGTHS = {"N": 2, "C": 3, "D": 4, "H": 5, "W": 30}


def resize_row(row, *arguments, **options):
    return pyops.resize(np.float32(row), *arguments, layout="W", **options)


def batched(array, layout):
    """Return the view (N, C, ...)."""
    if "N" not in layout:
        array = array[None]
    if "C" not in layout:
        return array[:, None]
    return np.moveaxis(array, -1, 1) if layout.endswith("C") else array


class TestValues:
    def test_antialiasing_is_the_default(self, backend):
        stripes = [0, 0, 9] * 3
        assert_values(resize_row(stripes, 3), [2.25, 3, 3.375], atol=1e-6)
        assert_values(resize_row(stripes, 3, antialias=False), [0, 0, 0])

    def test_the_cubic_is_sharper_without_antialiasing(self, backend):
        spike = [0, 0, 0, 128, 0, 0, 0]
        assert_values(resize_row(spike, 14, mode="cubic")[3:7], [-3, -9, 29, 111])
        plain = resize_row(spike, 14, mode="cubic", antialias=False)
        assert_values(plain[3:7], [-4.5, -13.5, 33.5, 112.5])

    def test_the_nearest_modes(self, backend):
        assert_values(resize_row(range(9), 3, mode="nearest"), [0, 3, 6])
        assert_values(resize_row(range(9), 3, mode="nearest-exact"), [1, 4, 7])

    def test_areas_are_whole_pixels(self, backend):
        assert_values(resize_row([3, 6, 12, 24, 48], 2, mode="area"), [7, 28], atol=4e-6)

    def test_a_list_of_integers_holds_labels_only_for_the_nearest_modes(self):
        assert pyops.resize([0, 1], 4, layout="W").dtype == np.float64
        assert pyops.resize([0, 1], 4, mode="nearest", layout="W").dtype == np.int64

    @pytest.mark.parametrize("align_corners", BOTH)
    def test_upsampling_is_the_linear_mode_without_antialiasing(self, align_corners, backend):
        image = noise(np.random.default_rng(0), (2, 3, 9, 40), "float32")
        assert_same_bits(
            pyops.resize(image, (20, 13), align_corners=align_corners, antialias=False),
            pyops.upsample_bilinear(image, (20, 13), align_corners=align_corners),
        )

    @pytest.mark.parametrize("mode", NEAREST)
    def test_the_nearest_modes_keep_every_bit(self, mode, backend):
        bits = noise(np.random.default_rng(0), (1, 2, 5, 50), "uint32")
        bits[..., :3] = 0x80000000, 0x7F800001, 1  # -0, a signalling NaN and a subnormal
        result = pyops.resize(bits.view(np.float32), scale_factor=2, mode=mode)
        np.testing.assert_array_equal(result.view(np.uint32), bits.repeat(2, 2).repeat(2, 3))

    @pytest.mark.backends("cpu", "cuda")
    def test_nearest_indices_stay_exact_past_float32(self, backend):
        labels = np.arange(2**24 + 9, dtype=np.uint32).astype(np.uint8)
        result = pyops.resize(labels, scale_factor=0.5, mode="nearest-exact", layout="W")
        np.testing.assert_array_equal(result, labels[1::2])

    @pytest.mark.backends("cpu", "cuda")
    @pytest.mark.parametrize("dtype", NARROW_INTEGERS)
    def test_integers_saturate_and_constants_stay(self, dtype, backend):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        edge = np.repeat(np.array([low, high], dtype), 20)
        rise = pyops.resize(edge, 99, mode="cubic", layout="W").astype(int)
        assert (rise[0], rise[-1]) == (low, high) and (np.diff(rise) >= 0).all()
        for mode, size in itertools.product(MODES, [(1, 1), (7, 31), (130, 250)]):
            result = pyops.resize(
                np.full((90, 200), high - 1, dtype), size, None, mode, layout="HW"
            )
            assert (result == high - 1).all(), (mode, size)

    @pytest.mark.parametrize("mode", [*KERNELS, "area"])
    @pytest.mark.parametrize("shape", [(1, 100_000), (100_000, 2), (400, 300)])
    def test_long_sums_keep_five_digits(self, shape, mode, backend):
        constant = np.full(shape, 0.1, np.float32)
        assert_values(pyops.resize(constant, 1, mode=mode, layout="HW"), [0.1], atol=1e-6)
        grad = pyops.resize_backward(constant, (1, 1), mode=mode, layout="HW")
        assert_values(grad / constant.size, [0.1], atol=1e-6)

    @pytest.mark.parametrize("layout", PACKINGS)
    @pytest.mark.parametrize("mode", [*KERNELS, "area", "nearest"])
    def test_a_tap_of_weight_zero_adds_nothing(self, mode, layout, backend):
        """Odd whole factors put outputs on inputs, and inputs on the zeros of a widened kernel."""
        rng = np.random.default_rng(0)
        shapes = [(1, 3, 27, 90), (1, 20, 9, 27), (12, 1, 27, 6), (1, 2, 9, 9, 27)]
        for shape, scale, antialias in itertools.product(shapes, (3, 1 / 3), BOTH):
            options = {"mode": mode, "antialias": antialias}
            size = [round(n * scale) for n in shape[2:]]
            reads = [
                np.abs(reference.matrix(n, m, None, mode, False, antialias)) > 1e-9
                for n, m in zip(shape[2:], size, strict=True)
            ]
            passes = [
                (pyops.resize, shape, size, reads),
                (pyops.resize_backward, (*shape[:2], *size), shape, [r.T for r in reads]),
            ]
            for function, given, argument, matrices in passes:
                holes = np.zeros(given, bool)
                holes[tuple(rng.integers(0, n, 4) for n in given)] = True
                array = arrange(np.where(holes, np.float32(np.inf), np.float32(1)), layout)
                result = function(array, argument, **options)
                label = f"{function.__name__} {shape} {scale} {antialias}"
                reached = reference.along_each_axis(matrices, holes)
                np.testing.assert_array_equal(~np.isfinite(result), reached, label)


class TestLayout:
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_the_axes_are_as_named(self, layout, backend):
        image = noise(np.random.default_rng(0), [LENGTHS[axis] for axis in layout], "float32")
        size = [{"D": 7, "H": 3, "W": 11}[axis] for axis in layout.strip("NC")]
        result = pyops.resize(image, size, mode="cubic", layout=layout)
        assert result.ndim == image.ndim
        assert result.flags.c_contiguous
        assert_same_bits(
            batched(result, layout), pyops.resize(batched(image, layout), size, mode="cubic")
        )
        grad = pyops.resize_backward(result, image.shape, layout=layout)
        assert grad.shape == image.shape
        assert grad.flags.c_contiguous
        expected = pyops.resize_backward(batched(result, layout), batched(image, layout).shape)
        assert_same_bits(batched(grad, layout), expected)

    def test_a_frame_comes_out_contiguous_whatever_view_it_is(self, backend):
        frame = noise(np.random.default_rng(0), (9, 30, 4), "float32")
        for view in frame[..., ::-1], frame[..., :3], frame[::-1, ::2], frame[:1, :1]:
            result = pyops.resize(view, (4, 7), layout="HWC")
            assert result.flags.c_contiguous
            assert_values(result, pyops.resize(view.copy(), (4, 7), layout="HWC"), atol=1e-6)

    def test_out_has_the_same_axes(self, backend):
        frame, out = np.ones((9, 30, 3), np.float32), np.zeros((4, 7, 3), np.float32)
        assert pyops.resize(frame, (4, 7), layout="HWC", out=out) is out
        assert_values(out, np.ones(out.shape), atol=1e-6)
        with refused(ValueError, "resize", "out", "(4, 7, 3)"):
            pyops.resize(frame, (4, 7), layout="HWC", out=np.zeros((3, 4, 7), np.float32))


IMAGE = np.ones((2, 3, 4, 5), np.float32)
BAD_ARGUMENTS = [
    (ValueError, {"size": None}, ["size", "scale_factor"]),
    (ValueError, {"scale_factor": 2}, ["size", "scale_factor"]),
    (ValueError, {"size": (0, 8)}, ["size", "at least 1", "(0, 8)"]),
    (ValueError, {"size": -1}, ["size", "-1"]),
    (ValueError, {"size": 8.5}, ["size"]),
    (ValueError, {"size": ()}, ["size", "1 to 3"]),
    (ValueError, {"size": (2, 3, 8, 8)}, ["size", "1 to 3"]),
    (ValueError, {"size": (8, 8, 8)}, ["size", "3", "(2, 3, 4, 5)"]),
    (ValueError, {"size": 2**30}, ["too large"]),
    *[
        (ValueError, {"size": None, "scale_factor": scale}, ["scale_factor"])
        for scale in (0, -2, np.nan, np.inf, 0.1, 1e300, "2")
    ],
    (ValueError, {"mode": "quintic"}, ["mode", "'lanczos'", "'quintic'"]),
    *[
        (ValueError, {"mode": mode, "align_corners": True}, ["align_corners", "linear", "cubic"])
        for mode in ("lanczos", "area", *NEAREST)
    ],
    (ValueError, {"antialias": "yes"}, ["antialias"]),
    (ValueError, {"input": IMAGE[0], "size": (8, 8)}, ["layout", "'HWC'", "(3, 4, 5)"]),
    (ValueError, {"input": IMAGE[0, 0]}, ["input", "(4, 5)", "layout", "'HW'"]),
    (ValueError, {"input": IMAGE[None, None]}, ["input", "(N, C, D, H, W)"]),
    (ValueError, {"input": IMAGE[..., :0]}, ["input", "empty", "(2, 3, 4, 0)"]),
    (ValueError, {"input": IMAGE[:, :0], "layout": "NHWC"}, ["input", "empty"]),
    (ValueError, {"layout": "HWC"}, ["layout", "'HWC'", "(2, 3, 4, 5)", "'NHWC'"]),
    (ValueError, {"layout": "HWCN"}, ["layout", "'HWCN'", "'NHWC'"]),
    (ValueError, {"layout": 3}, ["layout"]),
    *[
        (TypeError, {"input": IMAGE.astype(dtype)}, ["input", dtype, "'nearest'"])
        for dtype in ("int32", "bool", "complex64")
    ],
]


class TestBadInput:
    @pytest.mark.parametrize(("exception", "arguments", "words"), BAD_ARGUMENTS)
    def test_forward(self, exception, arguments, words):
        with refused(exception, "resize", *words):
            pyops.resize(**{"input": IMAGE, "size": 8, **arguments})

    @pytest.mark.parametrize(
        ("input_shape", "options", "word"),
        [
            ((2, 3, 2), {}, "input_shape"),
            ((2, 3, -2, 2), {}, "input_shape"),
            ((2, 3, 0, 2), {}, "input_shape"),
            ((2, 4, 2, 2), {}, "(2, 4, 4, 5)"),
            ((2, 9, 9, 3), {"layout": "NHWC"}, "(2, 3, 4, 3)"),
            ((2, 3, 2, 2), {"scale_factor": 2}, "(2, 3, 4, 4)"),
        ],
    )
    def test_backward(self, input_shape, options, word):
        with refused(ValueError, "resize_backward", word):
            pyops.resize_backward(IMAGE, input_shape, **options)

    def test_integers_have_no_gradient(self):
        with refused(TypeError, "resize_backward", "grad_output", "uint8"):
            pyops.resize_backward(IMAGE.astype(np.uint8), IMAGE.shape, mode="nearest")
