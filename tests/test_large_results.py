"""Large results bypass the CPU's caches. They equal the same call on one image at a time."""

import ml_dtypes
import numpy as np
import pytest

import pyops

# Above the size from which the CPU streams a result, while one image of the batch stays below it.
RESULT_BYTES = 9 << 20


def _grid(rng, size):
    axes = np.meshgrid(*(np.linspace(-1.02, 1.02, n) for n in size), indexing="ij")
    return np.stack(axes[::-1], axis=-1) + rng.normal(0, 0.01, (*size, 2))


def _calls(rng, image):
    """Return each call by name, as a function and its arrays."""
    batch, _, height, width = image.shape
    grid = np.stack([_grid(rng, (height, width))] * batch).astype(np.float32)
    small = image[:, :, : height // 2, : width // 2]
    _, indices = pyops.max_pool2d(image, 2, return_indices=True, backend="cpu")
    size = {"output_size": (height, width)}

    def pool_backward(grad, indices, backend):
        shape = (len(grad), *image.shape[1:])
        return pyops.max_pool2d_backward(grad, indices, shape, 2, backend=backend)

    return {
        "bilinear": (pyops.grid_sample, (image, grid), {}),
        "nearest": (pyops.grid_sample, (image, grid), {"mode": "nearest"}),
        "gradients": (pyops.grid_sample_backward, (image, image, grid), {}),
        "upsample": (pyops.upsample_bilinear, (small,), {"size": (height, width)}),
        "unpool": (pyops.max_unpool2d, (small, indices), {"kernel_size": 2, **size}),
        "pool_backward": (pool_backward, (small, indices), {}),
    }


def _assert_same_by_image(function, arrays, options, name):
    def results(*arguments):
        result = function(*arguments, **options, backend="cpu")
        return result if isinstance(result, tuple) else (result,)

    whole = results(*arrays)
    for n in range(len(arrays[0])):
        for got, wanted in zip(whole, results(*(a[n : n + 1] for a in arrays)), strict=True):
            assert np.array_equal(got[n : n + 1], wanted), f"{name}, image {n}"


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (np.float32, (1, 130, 267)),
        (np.float32, (3, 64, 512)),
        (np.float32, (19, 45, 37)),
        (np.float64, (3, 67, 131)),
        (np.float16, (3, 67, 523)),
        (ml_dtypes.bfloat16, (32, 32, 64)),
    ],
)
def test_images(dtype, shape, channels_last):
    rng = np.random.default_rng(0)
    batch = RESULT_BYTES // (np.prod(shape) * np.dtype(dtype).itemsize)
    image = rng.standard_normal((batch, *shape), np.float32).astype(dtype)
    if channels_last:
        image = np.moveaxis(np.moveaxis(image, 1, -1).copy(), -1, 1)
    for name, call in _calls(rng, image).items():
        _assert_same_by_image(*call, name)


@pytest.mark.parametrize("channels", [1, 3])
def test_frames_of_bytes(channels):
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (RESULT_BYTES // channels // 301**2, 301, 301, channels), "uint8")
    grid = _grid(rng, (301, 301)).astype(np.float32)[None]
    arrays = np.moveaxis(frames, -1, 1), np.broadcast_to(grid, (len(frames), 301, 301, 2))
    _assert_same_by_image(pyops.grid_sample, arrays, {}, "bilinear")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.complex64])
@pytest.mark.parametrize("inner", [1, 7, 1001])
def test_cross(dtype, inner):
    rows = RESULT_BYTES // (8 * 3 * inner * np.dtype(dtype).itemsize)
    arrays = np.random.default_rng(0).standard_normal((3, 8, rows, 3, inner), "f").astype(dtype)
    _assert_same_by_image(pyops.cross, arrays[1:], {"axis": 2}, "forward")
    _assert_same_by_image(pyops.cross_backward, arrays, {"axis": 2}, "backward")
