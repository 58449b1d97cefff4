"""pyops.dask.warp equals the in-memory call, and reads only what it shows."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

import pyops
from tests.ops.grid_sample.cases import MODES, PADDINGS
from tests.support.backends import peer
from tests.support.checks import refused

da = peer("dask.array")
lazily = importlib.import_module("pyops.dask")

RNG = np.random.default_rng(0)
IMAGE = RNG.standard_normal((2, 3, 13, 18), dtype=np.float32)
HALVES = np.array([[1.5, -0.5, -4.5], [0.5, 2, -9]])
TILT = np.array([[1.3, -0.4, 0.1], [0.5, 1.2, -0.2], [0.2, -0.1, 1]])


def check(image, matrix, *options, given=None, chunks=8, **keywords):
    given = da.from_array(image, 7) if given is None else given
    lazy = lazily.warp(given, matrix, *options, chunks=chunks, **keywords)
    expected = pyops.warp(image, matrix, *options, **keywords)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    error = 0 if "nearest" in options or image.dtype.kind == "u" else 2e-6
    np.testing.assert_allclose(lazy.compute(scheduler="synchronous"), expected, 0, error)
    return lazy


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_mode", PADDINGS)
def test_equals_the_in_memory_call(mode, padding_mode):
    check(IMAGE, HALVES, (15, 16), mode, padding_mode, fill_value=(1, 2, 3))
    check(IMAGE[:1], np.stack([TILT, TILT.T]), 9, mode, padding_mode, True, coords="normalized")


@pytest.mark.parametrize("padding_mode", ["constant", "reflection"])
def test_ties(padding_mode):
    check(IMAGE, HALVES, None, "nearest", padding_mode, ties="even")
    grid = RNG.integers(-30, 60, (1, 6, 7, 2)) / 2
    options = {"mode": "nearest", "padding_mode": padding_mode, "coords": "pixel", "ties": "up"}
    options["fill_value"] = (4, 5, 6)
    lazy = lazily.grid_sample(da.from_array(IMAGE, (1, 2, 5, 5)), grid, **options)
    np.testing.assert_array_equal(lazy.compute(), pyops.grid_sample(IMAGE, grid, **options))


@pytest.mark.parametrize("padding_mode", ["constant", "border"])
@pytest.mark.parametrize("entry", [0.0, np.nan, np.inf])
def test_odd_matrices(entry, padding_mode):
    check(IMAGE, np.array([[1, 0, 2], [0, 1, 0], [1, entry, -3]]), 5, "bilinear", padding_mode)


def test_layouts_and_chunks(tmp_path):
    frame = RNG.integers(0, 256, (20, 30, 3), np.uint8)
    lazy = check(frame, HALVES, layout="HWC", fill_value=(7, 8, 9), chunks=(10, 16, 2))
    assert lazy.chunks == ((10, 10), (16, 14), (2, 1))
    volume = peer("zarr").open(tmp_path, mode="w", shape=(8, 9, 10), chunks=(4, 5, 5), dtype="f4")
    volume[...] = values = RNG.standard_normal(volume.shape, dtype=np.float32)
    lazy = check(values, np.eye(3, 4) + 0.1, given=volume, chunks=None, layout="DHW")
    assert lazy.chunksize == volume.chunks
    check(values, np.eye(4), (3, 4, 5), given=values, chunks=None, layout="DHW")


class Labelled:
    """Its slices are of its own kind, which has no `transpose`."""

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __getitem__(self, box):
        return Labelled(self.values[box])

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("kind", [np.matrix, Labelled])
def test_arrays_with_rules_of_their_own(kind):
    check(IMAGE[0, 0], HALVES, given=kind(IMAGE[0, 0]), layout="HW")


def test_the_plain_functions_see_the_mask_of_a_dask_array():
    masked = da.ma.masked_greater(da.from_array(IMAGE, 7), 1)
    with refused(TypeError, "warp", "input", "masked"):
        pyops.warp(masked, HALVES)


def test_options_are_read_when_the_graph_is_made():
    fill, grid = np.array([1.0, 2, 3]), np.full((1, 2, 2, 2), 9.0)
    warped = lazily.warp(IMAGE, np.eye(2, 3) + 99, fill_value=fill, chunks=np.array([7, 9]))
    sampled = lazily.grid_sample(IMAGE, grid, padding_mode="constant", fill_value=fill)
    fill[:] = 0
    assert warped.chunksize[2:] == (7, 9)
    for result in warped, sampled:
        assert result[0, :, 0, 0].compute().tolist() == [1, 2, 3]


def test_a_scan_that_is_stored_as_scaled_integers(tmp_path):
    nibabel = peer("nibabel")
    nibabel.Nifti1Image(IMAGE, np.eye(4), dtype=np.int16).to_filename(tmp_path / "scan.nii")
    stored = nibabel.load(tmp_path / "scan.nii").dataobj
    values = np.asarray(stored)
    assert (stored.dtype, values.dtype) == (np.int16, np.float64)

    check(values, HALVES, given=stored)
    check(values, np.eye(3, 4) + 0.1, given=stored, layout="DHWC")
    grid = RNG.uniform(-1, 1, (1, 4, 5, 2))
    sampled = lazily.grid_sample(stored, grid)
    assert sampled.dtype == np.float64
    np.testing.assert_allclose(sampled.compute(), pyops.grid_sample(values, grid), 0, 1e-12)
    flow = nibabel.Nifti1Image(grid, np.eye(4), dtype=np.int16)
    flow.to_filename(tmp_path / "flow.nii")
    flow = nibabel.load(tmp_path / "flow.nii").dataobj
    expected = pyops.grid_sample(values, np.asarray(flow))
    np.testing.assert_allclose(lazily.grid_sample(values, flow).compute(), expected, 0, 1e-12)
    with refused(TypeError, "warp", "int16", "float64"):
        lazily.warp(da.from_array(stored), HALVES).compute()


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_chunks_may_be_wider_than_their_array_if_it_holds_their_values(dtype):
    image = np.rint(np.abs(IMAGE)).astype(dtype)
    check(image, HALVES, given=da.from_array(image, 7).map_blocks(np.float64, dtype=dtype))


def test_a_chunk_reads_only_what_it_shows():
    read = []

    def block(block_id=None):
        read.append(block_id)
        return np.ones((10, 10))

    image = da.map_blocks(block, chunks=((10,) * 100,) * 2, meta=np.empty((0, 0)))
    turned = lazily.warp(image, [[0, 1, 502], [-1, 0, 708]], layout="HW", chunks=5)
    assert turned[:5, :5].compute(scheduler="synchronous").sum() == 25
    assert read == [(70, 50)]


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"matrix": np.eye(4)}, "matrix"),
        ({"size": (0, 3)}, "size"),
        ({"size": (1, 2, 3)}, "size"),
        ({"layout": "HWC"}, "layout"),
        ({"fill_value": (1, 2)}, "fill_value"),
        ({"chunks": (1, 2, 3)}, "chunks"),
        ({"chunks": 0}, "chunks"),
        ({"chunks": {2: 4}}, "chunks"),
    ],
)
def test_bad_arguments_are_refused_at_once(changes, word):
    with refused(ValueError, "warp", word):
        lazily.warp(**{"input": da.from_array(IMAGE), "matrix": TILT, **changes})


def test_what_only_holds_an_array_is_refused():
    scan = SimpleNamespace(shape=(1, 1, 4, 4))  # as NiBabel's images are
    for name, points in ("warp", np.eye(3)), ("grid_sample", np.zeros((1, 2, 2, 2))):
        with refused(TypeError, name, "input", "SimpleNamespace"):
            getattr(lazily, name)(scan, points)


def test_splines_are_refused_by_name():
    image = np.zeros((1, 1, 4, 4))
    for name, points in ("warp", np.eye(3)), ("grid_sample", np.zeros((1, 2, 2, 2))):
        with refused(NotImplementedError, name, "mode='spline'"):
            getattr(lazily, name)(image, points, mode="spline")
