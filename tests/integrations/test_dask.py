"""pyops.dask.grid_sample equals the in-memory call, and reads only what it reaches."""

import importlib

import numpy as np
import pytest

import pyops
from tests.support.backends import peer

da = peer("dask.array")
grid_sample = importlib.import_module("pyops.dask").grid_sample

MODES = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection", "constant", "wrap")


def compute(array):
    return array.compute(scheduler="synchronous")


def assert_same(actual, expected, exactly=False):
    """The taps and weights are the same, but a kernel may sum them in another order."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if exactly or expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
    else:
        largest = np.nanmax(np.abs(expected), initial=0)
        np.testing.assert_allclose(actual, expected, 0, 4 * np.finfo(expected.dtype).eps * largest)


def check(image, grid, grid_chunks, *options, **keywords):
    lazy = grid_sample(
        da.from_array(image, 7), da.from_array(grid, grid_chunks), *options, **keywords
    )
    expected = pyops.grid_sample(image, grid, *options, **keywords)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    assert_same(compute(lazy), expected, exactly="nearest" in options)


def sweep(size, points, rng):
    """Pixel positions from far before the image to far after it, in steps that make ties."""
    axes = [np.linspace(-1.6 * n, 2.6 * n, count) for n, count in zip(size, points, strict=True)]
    grid = np.stack(np.meshgrid(*axes, indexing="ij")[::-1], axis=-1)[None]
    return np.where(rng.random(grid.shape) < 0.5, np.round(2 * grid) / 2, grid)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize(
    ("coords", "align_corners", "dtype"),
    [
        ("normalized", False, np.float32),
        ("normalized", True, np.float64),
        ("pixel", True, np.float32),
        ("displacement", False, np.float64),
    ],
)
def test_equals_the_in_memory_call(mode, padding_mode, coords, align_corners, dtype):
    rng = np.random.default_rng(0)
    image = rng.standard_normal((1, 2, 13, 18)).astype(dtype)
    grid = sweep((13, 18), (15, 24), rng)
    grid = (grid / [9, 6.5] - 1 if coords == "normalized" else grid).astype(dtype)
    keywords = {"coords": coords, "fill_value": 2.5 * (padding_mode == "constant")}
    check(image, grid, (1, 5, 4, 2), mode, padding_mode, align_corners, **keywords)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize("align_corners", [False, True])
def test_thin_volume_with_wild_coordinates(mode, padding_mode, align_corners):
    rng = np.random.default_rng(1)
    volume = rng.standard_normal((1, 1, 1, 2, 9), np.float32)
    grid = rng.uniform(-2, 2, (1, 3, 3, 4, 3)).astype(np.float32)
    grid[0, 0] = np.nan
    for axis in range(3):
        grid[0, 1, axis, :, axis] = [np.inf, -np.inf, np.nan, 1000.25]
    check(volume, grid, (1, 1, 2, 4, 1), mode, padding_mode, align_corners)


@pytest.mark.parametrize(("images", "grids"), [(9, 9), (1, 9), (9, 1), (0, 0)])
def test_batches_and_channels_are_chunked(images, grids):
    rng = np.random.default_rng(2)
    check(rng.random((images, 8, 5, 6)), rng.uniform(-1, 1, (grids, 3, 4, 2)), (4, 3, 2, 2))


@pytest.mark.parametrize(
    ("image_dtype", "grid_dtype", "mode"),
    [
        (np.uint8, np.float32, "bicubic"),
        (np.int64, np.float64, "nearest"),
        (np.float16, np.float16, "bilinear"),
        (np.float32, np.float64, "bilinear"),
        (np.float64, np.float32, "bilinear"),
    ],
)
def test_types(image_dtype, grid_dtype, mode):
    rng = np.random.default_rng(3)
    image = rng.uniform(0, 255, (1, 3, 20, 20)).astype(image_dtype)
    grid = (sweep((20, 20), (12, 12), rng) / 25 - 0.4).astype(grid_dtype)
    check(image, grid, 4, mode, "constant", fill_value=7)


class Watched:
    """An array that remembers which of its elements were read."""

    def __init__(self, array):
        self.array, self.read = array, np.zeros(array.shape, bool)
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def __getitem__(self, box):
        self.read[box] = True
        return self.array[box]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("padding_mode", "shift", "rows"),
    [
        ("zeros", 40.5, range(40, 51)),
        ("zeros", -4.5, range(6)),
        ("border", 500, [99]),
        ("reflection", -30.5, range(20, 31)),
        ("wrap", -4.5, [*range(6), *range(95, 100)]),
    ],
)
def test_a_chunk_reads_only_what_it_reaches(padding_mode, shift, rows, chunked):
    image = Watched(np.ones((1, 1, 100, 100), np.float32))
    source = da.from_array(image, (1, 1, 1, 11), name=False, meta=image.array) if chunked else image
    flow = da.zeros((1, 100, 100, 2), chunks=10) + np.array([0, shift])
    lazy = grid_sample(source, flow, padding_mode=padding_mode, coords="displacement")
    assert not image.read.any()
    compute(lazy.blocks[0, 0, 0, 0])
    expected = np.zeros((100, 100), bool)
    expected[list(rows), :11] = True
    np.testing.assert_array_equal(image.read[0, 0], expected)


def test_on_a_cluster(tmp_path):
    distributed, zarr = peer("distributed"), peer("zarr")
    rng = np.random.default_rng(4)
    volume = rng.standard_normal((1, 2, 12, 16, 20), np.float32)
    flow = rng.normal(0, 2, (1, 12, 16, 20, 3)).astype(np.float32)
    options = {"padding_mode": "wrap", "coords": "displacement"}
    expected = pyops.grid_sample(volume, flow, **options)
    zarr.array(volume, store=tmp_path / "volume.zarr", chunks=(1, 2, 8, 8, 8))
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(**settings, dashboard_address="127.0.0.1:0") as cluster,
        distributed.Client(cluster),
    ):
        stored = da.from_zarr(tmp_path / "volume.zarr")
        for source in (stored, (stored + 0).persist(), zarr.open(tmp_path / "volume.zarr")):
            lazy = grid_sample(source, da.from_array(flow, (1, 6, 16, 10, 3)), **options)
            assert_same(lazy.compute(), expected)


IMAGE, GRID = da.ones((2, 1, 4, 4)), da.zeros((2, 4, 4, 2))


@pytest.mark.parametrize(
    ("image", "grid", "options", "error", "message"),
    [
        (IMAGE[0], GRID, {}, ValueError, r"expected input \(N,C,H,W\).*got input \(1, 4, 4\)"),
        (IMAGE, GRID[..., :1], {}, ValueError, "expected input"),
        (IMAGE, da.zeros((3, 4, 4, 2)), {}, ValueError, "batches must be equal"),
        (IMAGE[:, :, :0], GRID, {}, ValueError, "empty spatial axis"),
        (IMAGE[da.ones(2, dtype=bool)], GRID, {}, ValueError, "compute_chunk_sizes"),
        (IMAGE, GRID, {"mode": "area"}, ValueError, "mode"),
        (IMAGE, GRID, {"backend": "tpu"}, ValueError, "tpu"),
        (IMAGE.astype(np.int64), GRID, {}, TypeError, "int64"),
    ],
)
def test_bad_input_is_refused_at_once(image, grid, options, error, message):
    with pytest.raises(error, match=message):
        grid_sample(image, grid, **options)
