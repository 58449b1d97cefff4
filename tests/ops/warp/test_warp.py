"""warp's known values, the precision of its positions and sums, and its bad arguments."""

import numpy as np
import pytest

import pyops
from tests.ops.grid_sample.cases import MODES, PADDINGS
from tests.ops.warp import reference
from tests.ops.warp.cases import FRAME_POSITION_ERROR
from tests.support.checks import assert_values, refused

IMAGE = np.random.default_rng(0).standard_normal((2, 3, 6, 10), dtype=np.float32)
IDENTITY = np.eye(2, 3, dtype=np.float32)
with_frames = pytest.mark.backends("cpu", "cuda")


def f32(values):
    return np.array(values, np.float32)


class TestExactCopies:
    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("projective", [False, True])
    def test_shifts_flips_and_quarter_turns(self, backend, mode, projective):
        rng = np.random.default_rng(0)
        image = rng.standard_normal((1, 3, 21, 150), dtype=np.float32)
        image[0, :, 7, 9] = np.nan  # a hole does not grow
        frame = np.moveaxis(rng.integers(0, 256, (1, 21, 150, 3), np.uint8), -1, 1)
        for input in [image] if backend.name == "xpu" else [image, frame]:
            for matrix, expected in [
                (IDENTITY, input),
                ([[1, 0, 3], [0, 1, 2]], input[..., 2:, 3:]),
                ([[-1, 0, 149], [0, 1, 0]], input[..., ::-1]),
                ([[0, -1, 149], [1, 0, 0]], np.rot90(input, 1, (2, 3))),
            ]:
                matrix = 3 * f32([*matrix, [0, 0, 1]]) if projective else f32(matrix)
                result = pyops.warp(input, matrix, expected.shape[2:], mode)
                np.testing.assert_array_equal(result, expected)

    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("align_corners", [False, True])
    def test_in_normalized_coordinates(self, backend, mode, align_corners):
        image = np.random.default_rng(0).standard_normal((1, 1, 49, 107), dtype=np.float32)
        for matrix, expected in [
            (IDENTITY, image),
            ([[1, 0, 0], [0, -1, 0]], image[:, :, ::-1]),
            ([[0, -1, 0], [1, 0, 0]], np.rot90(image, 1, (2, 3))),
        ]:
            options = mode, "zeros", align_corners
            result = pyops.warp(
                image, f32(matrix), expected.shape[2:], *options, coords="normalized"
            )
            np.testing.assert_array_equal(result, expected)


@with_frames
def test_a_matrix_of_integers(backend):
    flipped = pyops.warp(IMAGE, np.array([[-1, 0, 9], [0, 1, 0]]))
    np.testing.assert_array_equal(flipped, IMAGE[..., ::-1])


def test_ties(backend):
    labels, matrix = np.arange(8)[None], f32([[1, 0, 0.5], [0, 1, 0]])
    options = {"mode": "nearest", "padding_mode": "border", "layout": "HW"}
    assert_values(pyops.warp(labels, matrix, **options), [1, 2, 3, 4, 5, 6, 7, 7])
    assert_values(pyops.warp(labels, matrix, ties="even", **options), [0, 2, 2, 4, 4, 6, 6, 7])


def test_each_channel_has_its_fill_to_the_last_bit(backend):
    fills = [2**64 - 1, 0, 2**53 + 1]
    labels = np.zeros((2, 2, 3), np.uint64)
    result = pyops.warp(labels, IDENTITY + 9, 1, "nearest", fill_value=fills, layout="HWC")
    assert result.ravel().tolist() == fills
    result = pyops.warp(
        labels, IDENTITY + 9, 1, "nearest", fill_value=np.array(fills[2]), layout="HWC"
    )
    assert result.ravel().tolist() == [fills[2]] * 3
    with refused(ValueError, "warp", "fill_value"):
        pyops.warp(labels, IDENTITY, None, "nearest", fill_value=["0"] * 3, layout="HWC")


@pytest.mark.parametrize("projective", [False, True])
def test_positions_keep_their_fractions_in_a_wide_image(backend, projective):
    """On stripes, a sample is its position's distance from an even pixel."""
    stripes = np.tile(np.arange(16384) % 2, (1, 3, 2, 1))
    matrix = f32([[0.987654, 0, 100.4321], [0, 0, 0.25], [1e-7, 0, 1]])[: 2 + projective]
    expected = reference.warp(stripes.astype(float), matrix, (1, 16384))
    assert_values(pyops.warp(f32(stripes), matrix, (1, 16384)), expected, atol=1e-6)
    if backend.name != "xpu":
        frame = np.moveaxis(np.moveaxis(255 * stripes, 1, -1).astype(np.uint8, order="C"), -1, 1)
        allowed = 0.5 + 255 * FRAME_POSITION_ERROR
        assert_values(pyops.warp(frame, matrix, (1, 16384)), 255 * expected, atol=allowed)


class TestOddMatrices:
    ROW = f32([[1, 2, 4, 8]])

    def test_a_divisor_of_zero_is_far_outside(self, backend):
        matrix = f32([[0, 0, 1], [0, 0, 0], [1, 0, -1]])  # x becomes 1 / (x - 1)
        result = pyops.warp(self.ROW, matrix, (1, 3), fill_value=7, layout="HW")
        assert_values(result, [7, 7, 2])
        assert_values(
            pyops.warp(self.ROW, matrix, (1, 3), "nearest", "border", layout="HW"), [1, 8, 2]
        )

    @pytest.mark.parametrize("padding_mode", PADDINGS)
    @pytest.mark.parametrize("matrix", [np.zeros((3, 3)), np.zeros((2, 3)), np.full((2, 3), 3e37)])
    def test_singular_and_huge_ones_give_finite_values(self, backend, matrix, padding_mode):
        image, options = IMAGE[..., :4], {"padding_mode": padding_mode, "mode": "bicubic"}
        result = pyops.warp(image, f32(matrix), **options)
        grads = pyops.warp_backward(result, image, f32(matrix), **options)
        assert all(np.isfinite(array).all() for array in (result, *grads))

    @pytest.mark.parametrize("coords", ["pixel", "normalized"])
    @pytest.mark.parametrize("entry", range(9))
    def test_a_nan_spoils_its_own_image(self, backend, entry, coords):
        matrices = np.tile(np.eye(3, dtype=np.float32), (2, 1, 1))
        matrices[0].flat[entry] = np.nan
        result = pyops.warp(IMAGE, matrices, coords=coords)
        assert np.isnan(result[0]).all()
        np.testing.assert_array_equal(result[1], IMAGE[1])
        grads = pyops.warp_backward(IMAGE, IMAGE, matrices, coords=coords)
        assert np.isnan(grads.matrix[0]).all() and np.isfinite(grads.matrix[1]).all()
        assert not grads.input[0].any()


class TestLongSums:
    @pytest.mark.parametrize("deterministic", [False, True])
    def test_all_points_on_one_pixel(self, backend, deterministic):
        size = (64, 512) if backend.name == "xpu" else (1500, 1500)
        image, upstream = f32([[1, 2], [4, 8]]), np.full(size, 0.1, np.float32)
        matrix = f32([[0, 0, 0.25], [0, 0, 0.5]])
        grads = pyops.warp_backward(
            upstream, image, matrix, deterministic=deterministic, layout="HW"
        )
        total = upstream.sum(dtype=float)
        np.testing.assert_allclose(grads.input, total * np.outer([0.5, 0.5], [0.75, 0.25]), 1e-5)
        middle = [(size[1] - 1) / 2, (size[0] - 1) / 2, 1]
        np.testing.assert_allclose(grads.matrix, total * np.outer([2.5, 3.75], middle), 1e-5)

    @with_frames
    def test_a_wide_upstream_gradient_is_not_narrowed(self, backend):
        image, upstream = np.float16([[1, 2], [4, 8]]), np.full((1, 1), 1e6, np.float32)
        grads = pyops.warp_backward(upstream, image, IDENTITY + 0.5, needs="matrix", layout="HW")
        assert_values(grads.matrix[:, 2], [2.5e6, 4.5e6])


@with_frames
@pytest.mark.parametrize("size", [(200, 2101), (70, 81, 90)])
def test_large_outputs(backend, size):
    """A GPU thread takes several points, and the CPU goes by bands. The oracle is float64."""
    dims, rng = len(size), np.random.default_rng(1)
    image, upstream = rng.standard_normal((2, 2, 1, *size), dtype=np.float32)
    matrix = np.eye(dims + 1) + rng.uniform(-0.2, 0.2, (2, dims + 1, dims + 1))
    matrix[:, 1, 0] = 0.6
    transform = reference.Transform(matrix, size, size, False, "normalized")
    wide = image.astype(float), transform.positions
    upstream *= (np.abs(wide[1] - np.rint(wide[1])) > 1e-5).all(axis=-1)[:, None]
    exact = pyops.grid_sample_backward(upstream, *wide, coords="pixel", backend="cpu")
    grads = pyops.warp_backward(upstream, image, matrix, coords="normalized")
    result = pyops.warp(image, matrix, coords="normalized")
    assert_values(result, pyops.grid_sample(*wide, coords="pixel", backend="cpu"), atol=1e-5)
    assert_values(grads.input, exact.input, atol=1e-5 * np.abs(exact.input).max())
    by_matrix = transform.pull_back(exact.grid)
    assert_values(grads.matrix, by_matrix, atol=1e-5 * np.abs(by_matrix).max())


def _turn(degrees, scale, size, divisor=None):
    """Return a matrix that turns an image of `size` about its middle."""
    dims, angle = len(size), np.radians(degrees)
    matrix, middle = np.eye(dims + 1), np.array(size[::-1]) / 2
    for axis in range(dims - 1):
        plane = np.eye(dims + 1)
        plane[axis : axis + 2, axis : axis + 2] = [
            [np.cos(angle), -np.sin(angle)],
            [np.sin(angle), np.cos(angle)],
        ]
        matrix = plane @ matrix
    matrix[:dims, :dims] *= scale
    matrix[:dims, dims] = middle - matrix[:dims, :dims] @ middle
    matrix[dims, :dims] = divisor or 0
    return matrix[: dims + (divisor is not None)]


@pytest.mark.backends("cuda")
class TestFullGpu:
    """With enough points, a thread takes several. The oracle is float64, on the CPU."""

    @staticmethod
    def check(image, matrices, size, atol, **options):
        exact = pyops.warp(image.astype(float), matrices, size, backend="cpu", **options)
        exact = exact.clip(0, 255) if image.dtype == np.uint8 else exact
        np.testing.assert_allclose(pyops.warp(image, matrices, size, **options), exact, 0, atol)

    @pytest.mark.parametrize("padding_mode", PADDINGS)
    @pytest.mark.parametrize(("mode", "channels"), [("bilinear", 3), ("bicubic", 4)])
    def test_frames(self, backend, mode, channels, padding_mode):
        """A tile's box has every shape, up to and past what shared memory holds."""
        rng, shape = np.random.default_rng(0), (131, 157)
        frame = np.moveaxis(rng.integers(0, 256, (1, *shape, channels), np.uint8), -1, 1)
        poses = [(d, s) for d in range(0, 360, 33) for s in np.linspace(0.8, 2, 8)]
        # Under the last divisor, the horizon crosses the output.
        for divisor, size in (None, (125, 132)), (2e-3, (131, 127)), (-1 / 200.5, (97, 172)):
            matrices = np.stack([_turn(*pose, shape, divisor) for pose in poses])
            options = {"mode": mode, "padding_mode": padding_mode, "fill_value": 77}
            self.check(frame, matrices, size, 0.501, **options)

    @pytest.mark.parametrize("padding_mode", PADDINGS)
    @pytest.mark.parametrize("shape", [(131, 45), (37, 13, 17)])
    def test_planes_with_holes(self, backend, shape, padding_mode):
        rng = np.random.default_rng(0)
        image = rng.standard_normal((1, 4 if len(shape) == 2 else 1, *shape), dtype=np.float32)
        image.flat[rng.integers(0, image.size, 30)] = [np.nan, np.inf, -np.inf] * 10
        poses = [(d, s) for d in range(0, 360, 7) for s in np.linspace(0.7, 1.3, 8)]
        for divisor in None, 3e-3:
            matrices = np.stack([_turn(*pose, shape, divisor) for pose in poses])
            matrices[:, : len(shape), -1] += np.e / 10  # off the whole pixels, where holes begin
            matrices[0] = np.eye(*matrices.shape[1:])
            self.check(image, matrices, shape, 2e-6, padding_mode=padding_mode, fill_value=0.3)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@with_frames
def test_a_very_long_row(backend, dtype):
    """On stripes, a sample is its position's distance from an even pixel."""
    width = 2**19 + 100
    stripes = np.tile(np.arange(width)[:, None] % 2 * 200, (3, 1, 3)).astype(dtype)
    result = pyops.warp(stripes, f32([[4097, 0, 0.25], [0, 0, 1]]), (1, 128), layout="HWC")
    assert_values(result[0, :, 1], [50, 150] * 64)


@pytest.mark.parametrize("shift", [-1, 4, 1e6, -1e30])
def test_a_point_outside_gets_exactly_the_fill(backend, shift):
    matrix = f32([[0, 0, shift], [0.0137, 0, 0.3]])
    result = pyops.warp(IMAGE[0, 0, :, :4], matrix, (1, 200), fill_value=0.1, layout="HW")
    np.testing.assert_array_equal(result, np.full((1, 200), 0.1, np.float32))


@pytest.mark.parametrize("layout", ["HW", "HWC", "CHW", "NHW", "NHWC", "DHW", "DHWC", "NDHWC"])
def test_layouts(backend, layout):
    names = "NCDHW" if "D" in layout else "NCHW"
    lengths = {"N": 2, "C": 3, "D": 4, "H": 5, "W": 6}

    def batched(array):
        missing = [name for name in names if name not in layout]
        view = array.reshape((1,) * len(missing) + array.shape)
        return view.transpose([[*missing, *layout].index(name) for name in names])

    image = np.random.default_rng(0).standard_normal([lengths[name] for name in layout], np.float32)
    dims = len(names) - 2
    matrix = f32(np.eye(dims, dims + 1) + 0.17)
    result = pyops.warp(image, matrix, (3, 4, 7)[-dims:], layout=layout)
    assert result.flags.c_contiguous
    assert_values(
        batched(result), reference.warp(batched(image), matrix, (3, 4, 7)[-dims:]), atol=1e-5
    )
    grads = pyops.warp_backward(result, image, matrix, layout=layout)
    expected = reference.warp_backward(batched(result), batched(image), matrix)
    assert grads.input.shape == image.shape and grads.input.flags.c_contiguous
    assert_values(batched(grads.input), expected["input"], atol=1e-5)
    assert_values(grads.matrix, expected["matrix"], atol=1e-5 * np.abs(expected["matrix"]).max())


@with_frames
def test_a_cropped_frame_gives_what_its_copy_does(backend):
    crop = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)[3:-5, 7:-2]
    options = {"matrix": IDENTITY + 0.13, "fill_value": (1, 2, 3), "layout": "HWC"}
    np.testing.assert_array_equal(pyops.warp(crop, **options), pyops.warp(crop.copy(), **options))


@pytest.mark.parametrize(
    ("changes", "exception", "words"),
    [
        ({"matrix": np.eye(4)}, ValueError, ["matrix", "(2, 3)", "(3, 3)", "(4, 4)"]),
        ({"matrix": np.eye(2)}, ValueError, ["matrix", "(2, 3)"]),
        ({"matrix": np.ones(6)}, ValueError, ["matrix", "(2, 3)"]),
        ({"matrix": np.ones((3, 2, 3))}, ValueError, ["matrix", "batch", "2"]),
        ({"matrix": np.eye(3, dtype=complex)}, TypeError, ["matrix", "complex128"]),
        ({"input": IMAGE[0]}, ValueError, ["input", "layout", "'HWC'"]),
        ({"layout": "HWC"}, ValueError, ["layout", "'NHWC'"]),
        ({"layout": "WH"}, ValueError, ["layout", "'HW'"]),
        ({"input": IMAGE[0, 0], "layout": "CW"}, ValueError, ["layout", "'HW'"]),
        ({"input": IMAGE[0], "layout": "CHW", "matrix": np.ones((2, 2, 3))}, ValueError, ["'N'"]),
        ({"fill_value": [1, 2]}, ValueError, ["fill_value", "3", "2"]),
        ({"fill_value": []}, ValueError, ["fill_value", "3", "0"]),
        ({"input": IMAGE.astype(np.uint8), "fill_value": [0, 256, 0]}, ValueError, ["256"]),
        ({"input": IMAGE.astype(np.int32)}, TypeError, ["input", "'nearest'"]),
        ({"size": (0, 0)}, ValueError, ["size", "at least 1"]),
        ({"size": (4, -1)}, ValueError, ["size", "at least 1"]),
        ({"size": (4,)}, ValueError, ["size", "(height, width)"]),
        ({"size": (4, 4, 4)}, ValueError, ["size", "3", "2", "layout"]),
        ({"coords": "displacement"}, ValueError, ["coords", "'pixel'"]),
        ({"ties": "down"}, ValueError, ["ties", "'up'", "'even'"]),
    ],
)
def test_bad_arguments(changes, exception, words):
    with refused(exception, "warp", *words):
        pyops.warp(**{"input": IMAGE, "matrix": IDENTITY, **changes})


@pytest.mark.parametrize("upstream", [IMAGE[0], IMAGE[:1], IMAGE[:, :2], IMAGE[:, :, :0]])
def test_a_bad_upstream_gradient(upstream):
    with refused(ValueError, "warp_backward", "grad_output"):
        pyops.warp_backward(upstream, IMAGE, IDENTITY)
