"""Large results bypass the CPU's caches. They equal the same call on one image at a time."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import pyops
from tests.support.accuracy import assert_same_bits
from tests.support.cases import PACKINGS
from tests.support.memory import Guarded, arrange

pytestmark = pytest.mark.backends("cpu")

# Above the size from which the CPU streams a result, while one image of the batch stays below it.
RESULT_BYTES = 9 << 20


def warp(rng, size):
    axes = np.meshgrid(*(np.linspace(-1.02, 1.02, n) for n in size), indexing="ij")
    return np.float32(np.stack(axes[::-1], axis=-1) + rng.normal(0, 0.01, (*size, 2)))


def by_name(result):
    return result._asdict() if isinstance(result, tuple) else {"output": result}


def assert_same_by_image(function, *arrays):
    """The whole goes into guarded buffers, which start wherever their end puts them."""
    images = [by_name(function(*(a[n : n + 1] for a in arrays))) for n in range(len(arrays[0]))]
    out = {name: Guarded.like(image, batch=len(images)) for name, image in images[0].items()}
    given = {name: guarded.array for name, guarded in out.items()}
    function(*arrays, out=given.get("output", given))
    for name, guarded in out.items():
        for n, image in enumerate(images):
            assert_same_bits(guarded.array[n : n + 1], image[name], f"{function}, {name} {n}")
        assert guarded.gaps_are_intact(), f"{function} wrote outside of {name}"


@pytest.mark.parametrize("layout", PACKINGS)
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
def test_images(dtype, shape, layout, backend):
    rng, size = np.random.default_rng(0), shape[1:]
    batch = RESULT_BYTES // (np.prod(shape) * np.dtype(dtype).itemsize)
    image = arrange(rng.standard_normal((batch, *shape), np.float32).astype(dtype), layout)
    grid = np.stack([warp(rng, size)] * batch)
    small, indices = pyops.max_pool2d(image, 2, return_indices=True)

    def pool_backward(grad, indices, **options):
        return pyops.max_pool2d_backward(grad, indices, (len(grad), *shape), 2, **options)

    assert_same_by_image(pyops.grid_sample, image, grid)
    assert_same_by_image(partial(pyops.grid_sample, mode="nearest"), image, grid)
    assert_same_by_image(pyops.grid_sample_backward, image, image, grid)
    assert_same_by_image(partial(pyops.upsample_bilinear, size=size), small)
    assert_same_by_image(
        partial(pyops.max_unpool2d, kernel_size=2, output_size=size), small, indices
    )
    assert_same_by_image(pool_backward, small, indices)


@pytest.mark.parametrize("channels", [1, 3])
def test_frames_of_bytes(channels, backend):
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (RESULT_BYTES // channels // 301**2, 301, 301, channels), "uint8")
    grid = np.broadcast_to(warp(rng, (301, 301)), (len(frames), 301, 301, 2))
    assert_same_by_image(pyops.grid_sample, np.moveaxis(frames, -1, 1), grid)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.complex64])
@pytest.mark.parametrize("inner", [1, 7, 1001])
def test_cross(dtype, inner, backend):
    rows = RESULT_BYTES // (8 * 3 * inner * np.dtype(dtype).itemsize)
    # Drawing takes far longer than the products, so the values repeat, with a prime period.
    values = np.random.default_rng(0).standard_normal(100_003).astype(dtype)
    arrays = np.resize(values, (3, 8, rows, 3, inner))
    assert_same_by_image(partial(pyops.cross, axis=2), *arrays[1:])
    assert_same_by_image(partial(pyops.cross_backward, axis=2), *arrays)
