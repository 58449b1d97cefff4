"""pyops.dask.grid_sample equals the in-memory call, and reads only what it reaches."""

import collections
import importlib
import os
import pickle
import sys
from unittest import mock

import numpy as np
import pytest

import pyops
from tests.ops.grid_sample.cases import MODES, PADDINGS
from tests.support.backends import peer
from tests.support.checks import refused

da = peer("dask.array")
grid_sample = importlib.import_module("pyops.dask").grid_sample


def compute(array):
    return array.compute(scheduler="synchronous")


def assert_same(actual, expected, exactly=False):
    """The taps and weights are the same, but a kernel may sum them in another order."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if exactly or expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
    else:
        largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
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
        ("displacement", True, np.float32),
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


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize(("images", "grids"), [(2, 2), (1, 2), (2, 1)])
def test_scattered_points(mode, padding_mode, images, grids):
    rng = np.random.default_rng(5)
    image = rng.standard_normal((images, 2, 30, 41), np.float32)
    grid = rng.normal(0, [[[1.5]], [[40]]], (grids, 2, 9, 2)).astype(np.float32)
    grid[0, 0, :3, 0] = np.nan, np.inf, -np.inf
    check(image, grid, -1, mode, padding_mode, fill_value=2.5 * (padding_mode == "constant"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shift", [2e-4, -2e-4])
def test_a_displacement_keeps_its_fraction(dtype, shift):
    row = (np.arange(7680) % 2).astype(dtype).reshape(1, 1, 1, -1)
    flow = np.broadcast_to(dtype([shift, 0]), (1, 1, 7680, 2))
    result = compute(grid_sample(row, flow, padding_mode="wrap", coords="displacement"))
    np.testing.assert_allclose(result[..., ::2], 2e-4, rtol=0, atol=np.finfo(dtype).eps)


def test_a_long_displacement_grid_on_a_small_input():
    image, length = np.float32([[[[0, 1, 2, 3, 4]]]]), 2**25 + 4
    flow = da.zeros((1, 1, length, 2), dtype="f4", chunks=(1, 1, (length - 4, 4), 2))
    lazy = grid_sample(
        image, flow + np.float32([0.25, 0]), "bilinear", "wrap", coords="displacement"
    )
    assert compute(lazy.blocks[0, 0, 0, 1]).ravel().tolist() == [2.25, 3.25, 3, 0.25]


@pytest.mark.parametrize("coords", ["pixel", "displacement"])
def test_on_every_backend(coords, backend):
    rng = np.random.default_rng(6)
    image, grid = rng.random((1, 2, 9, 9), np.float32), rng.random((1, 6, 6, 2), np.float32)
    lazy = grid_sample(da.from_array(image, 4), da.from_array(3 * grid, 3), coords=coords)
    np.testing.assert_allclose(
        compute(lazy), pyops.grid_sample(image, 3 * grid, coords=coords), 0, 1e-6
    )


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


def counted(array, counts):
    """Return the same array, lazily, and count how often each chunk is computed."""

    def count(chunk, block_id=None):
        counts[block_id] += 1
        return chunk + 0

    return array.map_blocks(count, meta=array._meta)


def turned(side, rows):
    """The pixel coordinates of a quarter turn, in strips."""
    y, x = np.indices((side, side), np.float32)
    return da.from_array(np.stack([y, x], axis=-1)[None], (1, rows, side, 2))


@pytest.mark.parametrize("scheduler", ["synchronous", "threads"])
@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_a_turn_computes_each_strip_a_few_times(scheduler, fits_in_memory, monkeypatch):
    if not fits_in_memory:
        monkeypatch.setattr("pyops.dask._graph._MEMORY_BYTES", 0)
    image, counts = np.random.default_rng(7).random((1, 1, 32, 32)), collections.Counter()
    strips = counted(da.from_array(image, (1, 1, 2, 32)), counts)
    result = grid_sample(strips, turned(32, 2), coords="pixel")
    np.testing.assert_array_equal(result.compute(scheduler=scheduler), image.swapaxes(2, 3))
    assert set(counts.values()) == {1 if fits_in_memory else 3}


def test_what_all_chunks_share_is_not_computed_for_each(monkeypatch):
    monkeypatch.setattr("pyops.dask._graph._MEMORY_BYTES", 0)
    image, counts = np.arange(256.0).reshape(1, 1, 16, 16), collections.Counter()
    strips = da.from_array(image, (1, 1, 2, 16))
    result = grid_sample(strips - counted(strips, counts).max(), turned(16, 2), coords="pixel")
    np.testing.assert_array_equal(compute(result), image.swapaxes(2, 3) - 255)
    assert set(counts.values()) == {3}


@pytest.mark.parametrize(
    "derive",
    [
        lambda x: x.rechunk((1, 1, 8, 3))[..., ::-1],
        lambda x: x.map_overlap(lambda chunk: 2 * chunk, {2: 1}, "reflect"),
        lambda x: da.concatenate([x[:, :, :3], x[:, :, :0], -x[:, :, 3:]], axis=2),
        lambda x: x @ x.swapaxes(2, 3),
        lambda x: da.from_delayed(peer("dask").delayed(np.negative)(x), x.shape, x.dtype),
        lambda x: x + da.ones(sys.getrecursionlimit(), chunks=1).cumsum(0)[-1],
        lambda x: x.persist(scheduler="synchronous"),
    ],
    ids=["rechunk", "overlap", "concatenate", "product", "delayed", "chain", "persist"],
)
def test_any_graph(derive):
    image = derive(da.arange(64.0, chunks=16).reshape(1, 1, 8, 8))
    result = grid_sample(image, turned(8, 4), coords="pixel")
    np.testing.assert_array_equal(compute(result), compute(image).swapaxes(2, 3))


def test_a_failure_in_the_input_reaches_the_caller():
    image = da.ones((1, 1, 8, 8), chunks=4).map_blocks(lambda _: 1 / 0, meta=np.empty((0,) * 4))
    with pytest.raises(ZeroDivisionError):
        grid_sample(image + 1, turned(8, 1), coords="pixel").compute(scheduler="threads")


def test_an_earlier_computation_leaves_no_stale_chunks():
    store = Watched(np.zeros((1, 1, 4, 4)))
    store.chunks = (1, 1, 2, 2)
    lazy = grid_sample(store, turned(4, 4), coords="pixel")
    assert not compute(lazy).any()
    store.array += 1
    assert compute(lazy).all()


def test_the_work_does_not_grow_with_untouched_chunks():
    def function_calls(side):
        calls = collections.Counter()
        image = da.ones((1, 1, side, side), chunks=8) + 1
        sys.setprofile(lambda frame, event, argument: calls.update([event]))
        try:
            assert (compute(grid_sample(image, turned(16, 4), coords="pixel")) == 2).all()
        finally:
            sys.setprofile(None)
        return calls["call"]

    function_calls(16)  # imports
    assert function_calls(1280) < 1.5 * function_calls(128)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize("dims", [2, 3])
def test_points_in_opposite_corners_read_two_chunks(mode, padding_mode, dims):
    counts = collections.Counter()
    image = counted(da.ones((1, 1, *[60] * dims), chunks=10), counts)
    grid = np.repeat([[2.5], [56.5]], dims, axis=1).reshape(*[1] * dims, 2, dims)
    result = grid_sample(image, grid, mode, padding_mode, coords="pixel")
    np.testing.assert_allclose(compute(result), 1, rtol=1e-15)
    assert counts == {(0, 0, *[0] * dims): 1, (0, 0, *[5] * dims): 1}


def test_a_diagonal_reads_the_chunks_along_it():
    counts = collections.Counter()
    image = counted(da.ones((1, 1, 200, 200), chunks=10), counts)
    line = np.repeat(np.arange(-50.0, 250), 2).reshape(1, 1, -1, 2)
    assert compute(grid_sample(image, line, coords="pixel")).sum() == 200
    assert max(abs(row - column) for _, _, row, column in counts) == 1


class TestMemoryMaps:
    VALUES = np.random.default_rng(8).uniform(-1, 1, (2, 2, 128, 128))
    GRID = VALUES[:1, 0, :4, :8].reshape(1, 4, 4, 2)

    def mapped(self, path, mode="r"):
        np.save(path, self.VALUES)
        return np.load(path, mmap_mode=mode)

    def size_in_transit(self, image, grid):
        """Check the values of a graph that has been sent to another process. Return its size."""
        sent = peer("cloudpickle").dumps(grid_sample(image, grid))
        assert_same(compute(pickle.loads(sent)), pyops.grid_sample(image, grid))
        return len(sent)

    @pytest.mark.parametrize(
        "view",
        [
            lambda x: x,
            lambda x: x[1:, :, 40:, ::-2],
            lambda x: x.transpose(1, 0, 3, 2),
            lambda x: np.asarray(x)[1:],
            lambda x: np.memmap(x.filename, x.dtype, "r", x.offset + 8200, (1, 1, 128, 128)),
        ],
        ids=["whole", "sliced", "transposed", "plain", "offset"],
    )
    def test_the_graph_holds_the_path(self, view, tmp_path):
        assert self.size_in_transit(view(self.mapped(tmp_path / "x.npy")), self.GRID) < 20_000

    def test_a_mapped_grid(self, tmp_path):
        grid = self.mapped(tmp_path / "x.npy").transpose(0, 2, 3, 1)
        assert self.size_in_transit(self.VALUES[:, :, :4, :4].copy(), grid) < 20_000

    def test_a_renamed_file(self, tmp_path):
        image = self.mapped(tmp_path / "x.npy")
        (tmp_path / "x.npy").rename(tmp_path / "new name.npy")
        assert self.size_in_transit(image, self.GRID) < 20_000

    @pytest.mark.parametrize("change", ["copy-on-write", "deleted", "replaced"])
    def test_data_that_no_file_holds_travel_themselves(self, change, tmp_path):
        image = self.mapped(tmp_path / "x.npy", "c" if change == "copy-on-write" else "r")
        if change == "copy-on-write":
            image += 1
        else:
            (tmp_path / "x.npy").unlink()
        if change == "replaced":
            np.save(tmp_path / "x.npy", -self.VALUES)
        assert self.size_in_transit(image, self.GRID) > image.nbytes


@pytest.mark.parametrize("library", ["zarr", "h5py"])
@pytest.mark.parametrize("chunks", [(1, 1, 4, 16), None])
def test_stored_arrays(library, chunks, tmp_path):
    image = np.random.default_rng(9).random((1, 2, 16, 16)).astype(">f4")
    if library == "zarr":
        stored = peer("zarr").array(image, store=tmp_path / "x", chunks=chunks or image.shape)
    else:
        file = pytest.importorskip("h5py").File(tmp_path / "x", "w")
        stored = file.create_dataset("x", data=image, chunks=chunks)
    result = grid_sample(stored, turned(16, 4), coords="pixel")
    np.testing.assert_array_equal(compute(result), image.swapaxes(2, 3))


@pytest.mark.parametrize("name", ["input", "grid"])
@pytest.mark.parametrize("wrap", [lambda x: x, list, Watched, lambda x: da.from_array(x, 1)])
def test_masked_elements_are_refused(name, wrap):
    arrays = {"input": np.ones((1, 1, 2, 2)), "grid": np.zeros((1, 1, 1, 2))}
    whole = np.ma.array(arrays[name], mask=False)
    assert compute(grid_sample(**arrays | {name: wrap(whole)})) == 1
    whole[0, 0, 0, 1] = np.ma.masked
    with refused(TypeError, "grid_sample", name, ".filled(np.nan)"):
        compute(grid_sample(**arrays | {name: wrap(whole)}))


def test_tensors_serve_as_arrays():
    torch = peer("torch")
    image, grid = torch.arange(12.0).reshape(1, 1, 3, 4), torch.full((1, 2, 2, 2), 0.25)
    assert_same(grid_sample(image, grid).compute(), pyops.grid_sample(image.numpy(), grid.numpy()))


def test_on_a_cluster(tmp_path):
    distributed, zarr = peer("distributed"), peer("zarr")
    rng = np.random.default_rng(4)
    volume = rng.standard_normal((1, 2, 12, 16, 20), np.float32)
    flow = rng.normal(0, 2, (1, 12, 16, 20, 3)).astype(np.float32)
    options = {"padding_mode": "wrap", "coords": "displacement"}
    expected = pyops.grid_sample(volume, flow, **options)
    zarr.array(volume, store=tmp_path / "volume.zarr", chunks=(1, 2, 8, 8, 8))
    np.save(tmp_path / "volume.npy", volume)
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with (
        mock.patch.dict(os.environ),  # A cluster sets OMP_NUM_THREADS for every later process.
        distributed.LocalCluster(**settings, dashboard_address="127.0.0.1:0") as cluster,
        distributed.Client(cluster),
    ):
        stored = da.from_zarr(tmp_path / "volume.zarr")
        persisted, opened = (stored + 0).persist(), zarr.open(tmp_path / "volume.zarr")
        mapped = np.load(tmp_path / "volume.npy", mmap_mode="r")
        for source in (stored, persisted, 1 * persisted, opened, mapped):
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
