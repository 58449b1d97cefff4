"""`pyops.ndimage` against SciPy, on NumPy arrays and on CuPy's."""

import inspect
import itertools
import re
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest

import pyops
from pyops import ndimage
from pyops.ndimage import _prefilter, _schedule, _separable
from tests.support.backends import peer
from tests.support.checks import refused
from tests.support.processes import run_silently

MODES = (
    *("constant", "nearest", "mirror", "reflect", "wrap"),
    *("grid-constant", "grid-mirror", "grid-wrap"),
)
TYPES = ("f8", "f8", "f4", ">f4", "i2", ">i2", "u1", "i1", "u2", "i4", "i8", "c8", "c16")
LENGTHS = (1, 2, 3, 5, 8, 13, 30)
DRAWS = 6  # for each function, order and mode


@pytest.fixture(scope="module")
def scipy():
    return peer("scipy.ndimage")


@pytest.fixture(params=["numpy", "cupy"], ids=["numpy", "cupy-cuda"])
def xp(request):
    if request.param == "cupy" and "cuda" not in pyops.available_backends():
        pytest.skip("needs a GPU")
    return pytest.importorskip(request.param)


def on_host(array):
    return array.get() if hasattr(array, "get") else array


def draw_input(rng, shape):
    dtype = np.dtype(rng.choice(TYPES))
    values = rng.uniform(0 if dtype.kind == "u" else -120, 120, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.uniform(-120, 120, shape)
    array = values.astype(dtype)
    return rng.choice([np.asarray, np.asfortranarray, np.flip])(array)


def draw_shape(rng, lowest, highest):
    rank = rng.integers(lowest, highest + 1)
    rank -= rank == 4 and rng.random() < 0.5  # SciPy is slow there.
    return tuple(rng.choice(LENGTHS[: 7 if rank < 4 else 4], rank).tolist())


def draw_positions(rng, reach, shape):
    """Half of the draws lie on quarters, where there are ties, and edges to be hit exactly."""
    positions = rng.uniform(-reach, 2 * reach, shape)
    return np.round(4 * positions) / 4 if rng.random() < 0.5 else positions


def draw_map_coordinates(rng):
    shape = draw_shape(rng, 1, 3)
    points = draw_positions(rng, max(shape), (len(shape), *draw_shape(rng, 1, 4)))
    return shape, {"coordinates": points.astype(rng.choice(["f8", "f8", "f4", "i4"]))}


def draw_affine_transform(rng):
    shape = draw_shape(rng, 1, 3)
    rank, form = len(shape), rng.choice(["square", "diagonal", "whole", "oblong", "planar"])
    size = draw_shape(rng, *((1, 3) if form == "oblong" else (rank, rank)))
    matrix, offset = draw_positions(rng, 1, (rank, len(size))), draw_positions(rng, 4, rank)
    if form == "oblong" and len(size) == rank + 1:  # Its last column would pass for the offset.
        size, matrix = size[1:], matrix[:, 1:]
    if form == "diagonal":
        matrix = np.where(np.diag(matrix) == 0, 1, np.diag(matrix))
    if form == "planar":
        axis, size = rng.integers(rank), shape
        matrix[axis], matrix[:, axis], matrix[axis, axis], offset[axis] = 0, 0, 1, 0
    if form == "whole":
        return shape, {"matrix": np.column_stack([matrix, offset])}
    return shape, {"matrix": matrix, "offset": offset, "output_shape": size}


def draw_shift(rng):
    shape = draw_shape(rng, 1, 4)
    distances = draw_positions(rng, rng.choice([1, 20]), len(shape))
    return shape, {"shift": distances * (rng.random(len(shape)) < 0.8)}


def draw_zoom(rng):
    shape = draw_shape(rng, 1, 4)
    factors = rng.choice([1, 1, 0.6, 2 / 3, 1.5, 2, 2.3], len(shape))
    factors[0] += (factors == 1).all()  # That would be a cast, whose overflow is undefined.
    return shape, {"zoom": factors, "grid_mode": rng.random() < 0.5}


def draw_rotate(rng):
    shape = draw_shape(rng, 2, 4)
    angle = rng.choice([0, 90, -180, 270, *rng.uniform(-400, 400, 4)])
    axes = rng.permutation(len(shape))[:2] - len(shape) * rng.integers(2)
    return shape, {"angle": angle, "axes": axes.tolist(), "reshape": rng.random() < 0.5}


def draw_spline_filter(rng):
    return draw_shape(rng, 0, 4), {}


def draw_spline_filter1d(rng):
    shape = draw_shape(rng, 1, 4)
    return shape, {"axis": int(rng.integers(-len(shape), len(shape)))}


def assert_agrees(ours, theirs, exact, label=""):
    """`exact` is SciPy's result before it is rounded. Near a tie, an integer may go either way."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), label
    largest = max(np.abs(exact).max(initial=0), 120)
    if theirs.dtype.kind in "fc":
        allowed = (1e-5 if theirs.dtype.char in "fF" else 1e-11) * largest
    else:
        allowed = np.abs(np.abs(exact) % 1 - 0.5) < 1e-9
    assert (np.abs(ours.astype(complex) - theirs) <= allowed).all(), label


@pytest.mark.filterwarnings("ignore:It is recommended")
@pytest.mark.parametrize("name", ndimage.__all__)
def test_every_order_and_mode(name, xp, scipy):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    filters = name.startswith("spline_filter")
    orders = range(2 if name == "spline_filter" else 0, 6)
    for order, mode, _ in itertools.product(orders, MODES, range(DRAWS)):
        shape, options = globals()[f"draw_{name}"](rng)
        input = draw_input(rng, shape)
        is_complex = input.dtype.kind == "c"
        options |= {"order": order, "mode": mode}
        if not filters:
            cval = rng.choice([0, -2.5, 127]) + (3j if is_complex else 0)
            options |= {"cval": cval, "prefilter": rng.random() < 0.8}
        types = ["c8", "c16"] if is_complex else ["f4", "f8"] + ["i2", "u1", "i8"] * (not filters)
        output = rng.choice([np.dtype(rng.choice(types)), *[None] * (not filters)])
        theirs = getattr(scipy, name)(input, output=output, **options)
        exact = getattr(scipy, name)(input, output=complex if is_complex else float, **options)

        label = f"{name}({input.dtype} {shape}, output={output}, {options})"
        if xp is not np:
            input = xp.asarray(input.astype(input.dtype.newbyteorder("=")))
        if rng.random() < 0.3:
            output = xp.ones((*theirs.shape, 2), theirs.dtype)[..., 0]
        ours = getattr(ndimage, name)(input, output=output, **options)
        assert isinstance(ours, xp.ndarray), label
        assert ours is output if isinstance(output, xp.ndarray) else ours.flags.c_contiguous, label
        assert_agrees(on_host(ours), theirs, exact, label)


@pytest.mark.parametrize("name", ndimage.__all__)
def test_the_signatures_are_scipys(name, scipy):
    def bare(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert bare(getattr(ndimage, name)) == bare(getattr(scipy, name))


@pytest.mark.parametrize("dtype", ["i1", "i2", "u2", "i4", "u4", "i8", ">i2"])
def test_halves_round_away_from_zero_and_integers_saturate(dtype, scipy):
    values = np.array([-1e12, -3, -2, -1, 0, 1, 2, 3, 1e12])
    ours = ndimage.shift(values, 0.5, dtype, order=1)
    np.testing.assert_array_equal(ours, scipy.shift(values, 0.5, dtype, order=1), strict=True)


def test_masks_and_truncated_coefficients(scipy):
    rng = np.random.default_rng(0)
    mask, image = rng.random((9, 11)) < 0.5, rng.uniform(-99, 99, (30, 40))
    for module_call in (
        lambda module: module.zoom(mask, 1.7, order=0),
        lambda module: module.rotate(mask, 20, order=0, cval=1),
        lambda module: module.spline_filter(image, output=np.int16),
    ):
        np.testing.assert_array_equal(module_call(ndimage), module_call(scipy), strict=True)


def test_the_last_row_of_a_zoom_falls_outside_where_it_does_in_scipy(scipy):
    results = [(ndimage.zoom(np.ones(n), 0.9), scipy.zoom(np.ones(n), 0.9)) for n in range(9, 70)]
    assert any(theirs[-1] == 0 for _, theirs in results)
    for ours, theirs in results:
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)


@pytest.mark.parametrize("factors", [(1.5, 0.8, 1), (0.4, 1, 2), (1, 2, 2)])
@pytest.mark.parametrize("order", [0, 1, 3])
def test_slabs_join_without_a_seam(factors, order, scipy, monkeypatch):
    monkeypatch.setattr(_schedule, "_SLAB", 100)
    monkeypatch.setattr(_separable, "schedule", _schedule.schedule.__wrapped__)  # with no cache
    scan = np.random.default_rng(0).integers(-999, 999, (131, 9, 7), np.int16)
    options = {"order": order, "mode": "grid-wrap", "grid_mode": True}
    theirs, exact = (scipy.zoom(scan, factors, t, **options) for t in (np.int32, float))
    assert_agrees(ndimage.zoom(scan, factors, np.int32, **options), theirs, exact)


def test_a_float32_angle_turns_as_in_scipy(scipy):
    image, angle = np.random.default_rng(0).random((30, 40)), np.float32(30.1)
    np.testing.assert_allclose(
        ndimage.rotate(image, angle), scipy.rotate(image, angle), rtol=0, atol=1e-12
    )


def test_an_unsigned_shift_moves_forwards():
    assert ndimage.shift([1, 2, 3], np.uint8([1])).tolist() == [0, 1, 2]


def test_a_diagonal_matrix_may_reach_far_past_the_edge(scipy):
    image = np.random.default_rng(0).random((3, 3, 5))
    arguments = image, [1, 0.6, 1], [0, 1.25, 0], (3, 30, 5), None, 1, "nearest"
    ours = ndimage.affine_transform(*arguments)
    np.testing.assert_allclose(ours, scipy.affine_transform(*arguments), rtol=0, atol=1e-12)


def test_without_an_old_scipy_short_reflected_axes_are_exact(monkeypatch):
    monkeypatch.setattr(_prefilter, "_scipy_is_inexact", lambda: False)
    image = np.random.default_rng(0).random((2, 3))
    turned = ndimage.rotate(image, 180, order=5, mode="reflect")
    np.testing.assert_allclose(turned, image[::-1, ::-1], rtol=0, atol=1e-13)


def test_the_input_may_be_the_output(scipy):
    image = np.random.default_rng(0).random((9, 11))
    for name, argument in ("shift", 1.5), ("spline_filter", 3):
        ours = image.copy()
        assert getattr(ndimage, name)(ours, argument, ours) is ours
        np.testing.assert_allclose(ours, getattr(scipy, name)(image, argument), rtol=0, atol=1e-12)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", [0, 1, 3])
def test_a_nan_coordinate_gives_what_the_manual_says(order, mode):
    ours = ndimage.map_coordinates([1.0, 2, 4], [[np.nan, 1]], order=order, mode=mode, cval=-1)
    spoils = order > 0 and mode in ("nearest", "grid-constant")
    np.testing.assert_allclose(ours, [np.nan if spoils else -1, 2])


def test_a_nan_spoils_only_its_neighbourhood(scipy):
    image = np.random.default_rng(0).random((150, 150))
    whole = scipy.shift(image, 0.3, order=5)
    image[10, 10] = np.nan
    ours = ndimage.shift(image, 0.3, order=5)
    assert np.isnan(ours[10, 10])
    np.testing.assert_allclose(ours[74:], whole[74:], rtol=0, atol=1e-12)
    np.testing.assert_allclose(ours[:, 74:], whole[:, 74:], rtol=0, atol=1e-12)


IMAGE = np.ones((3, 4))
BAD_CALLS = [
    ("zoom", (IMAGE, 2), {"order": 6}),
    ("zoom", (IMAGE, 2), {"order": 2.5}),
    ("zoom", (IMAGE, 2), {"mode": "edge"}),
    ("zoom", (IMAGE, (2, 2, 2)), {}),
    ("zoom", (1.0, 2), {}),
    ("zoom", (IMAGE, 2), {"output": IMAGE}),
    ("zoom", (IMAGE, 2), {"output": "U3"}),
    ("zoom", (IMAGE + 1j, 2), {"output": "f8"}),
    ("zoom", (IMAGE, 2), {"output": complex}),
    ("zoom", (IMAGE.astype(np.float16), 2), {}),
    ("zoom", (IMAGE, -1), {}),
    ("shift", (IMAGE, 1), {"output": np.broadcast_to(0.0, IMAGE.shape)}),
    ("shift", (IMAGE, 1), {"cval": "1"}),
    ("shift", (IMAGE, 1), {"cval": 1j}),
    ("map_coordinates", (IMAGE, [[1j], [0]]), {}),
    ("map_coordinates", (IMAGE, [1, 1]), {}),
    ("map_coordinates", (IMAGE, [[1]]), {}),
    ("affine_transform", (IMAGE, 1), {}),
    ("affine_transform", (IMAGE, np.ones((3, 3))), {}),
    ("affine_transform", (IMAGE, np.ones((1, 2))), {}),
    ("affine_transform", (IMAGE, np.ones((2, 1))), {}),
    ("affine_transform", (IMAGE, np.eye(2), np.eye(2)), {}),
    ("rotate", ([1, 2], 10), {}),
    ("rotate", (IMAGE, 10), {"axes": (0,)}),
    ("rotate", (IMAGE, 10), {"axes": (0, 0.5)}),
    ("rotate", (IMAGE, 10), {"axes": (0, 2)}),
    ("spline_filter", (IMAGE, 1), {}),
    ("spline_filter1d", (IMAGE,), {"axis": 2}),
]


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        *((name, *call, f"^{name}: ") for name, *call in BAD_CALLS),
        ("shift", (IMAGE.astype(np.int8), 1), {"cval": 300, "mode": "grid-constant"}, "300"),
    ],
)
def test_errors_have_scipys_types(name, arguments, options, message, scipy):
    with pytest.raises((OverflowError, RuntimeError, TypeError, ValueError)) as theirs:
        getattr(scipy, name)(*arguments, **options)
    with pytest.raises(theirs.type, match=message):
        getattr(ndimage, name)(*arguments, **options)


@pytest.mark.parametrize(
    ("error", "name", "options", "word"),
    [
        (TypeError, "zoom", {"zoom": 2, "order": None}, "order"),
        (TypeError, "zoom", {"zoom": 2, "cval": None}, "cval"),
        (TypeError, "zoom", {"zoom": "2"}, "zoom"),
        (ValueError, "zoom", {"zoom": np.nan}, "finite"),
        (TypeError, "shift", {"shift": None}, "shift"),
        (TypeError, "rotate", {"angle": "10"}, "angle"),
    ],
)
def test_an_error_names_the_argument(error, name, options, word):
    with refused(error, name, word):
        getattr(ndimage, name)(IMAGE, **options)


def test_unsigned_axes_name_a_plane():
    frame = np.random.default_rng(0).random((4, 5, 3))
    turned = ndimage.rotate(frame, 30, np.uint8([0, 1]))
    np.testing.assert_array_equal(turned, ndimage.rotate(frame, 30))


def test_the_warnings_are_scipys(scipy):
    def caught(module):
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            module.zoom(IMAGE + 1j, 2, np.float32, mode="nearest")
            module.zoom(IMAGE, 2, mode="wrap", grid_mode=True)
        return [(str(w.message), w.category, w.filename) for w in found]

    assert len(caught(ndimage)) == 2 and caught(ndimage) == caught(scipy)


def test_what_is_missing_is_named():
    with pytest.raises(AttributeError, match=r"no 'gaussian_filter'.*from scipy\.ndimage"):
        ndimage.gaussian_filter(IMAGE, 1)
    with refused(NotImplementedError, "map_coordinates", "3 axes", "4"):
        ndimage.map_coordinates(np.ones((2, 2, 2, 2)), np.zeros((4, 1)))
    with refused(NotImplementedError, "affine_transform", "3 axes", "4"):
        ndimage.affine_transform(np.ones((2, 2, 2, 2)), np.ones((4, 4)))
    with refused(NotImplementedError, "shift", "finite"):
        ndimage.shift(IMAGE, np.nan)
    with refused(NotImplementedError, "rotate", "input", "float16"):
        ndimage.rotate(IMAGE.astype(np.float16), 10)


def test_scipy_is_never_imported():
    run_silently(
        "import sys; from pyops import ndimage; ndimage.rotate([[1.0, 2]], 10, mode='reflect');"
        "assert 'scipy' not in sys.modules"
    )


def zoom_a_scan():
    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    scan = np.ones((256, 192, 192), np.int16)
    before = resident("VmRSS")
    result = ndimage.zoom(scan, 1.5)
    assert resident("VmHWM") - before < 3 * 4 * result.size


@pytest.mark.plain_malloc
def test_a_zoom_takes_under_three_float32_copies_of_its_result():
    run_silently(zoom_a_scan)
