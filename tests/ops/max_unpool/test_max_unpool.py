"""max_unpool2d, max_unpool3d and their gradients."""

import numpy as np
import pytest

import pyops
from tests.ops.max_unpool.cases import MAP
from tests.support.cases import PACKINGS
from tests.support.checks import assert_values, refused
from tests.support.memory import arrange

VALUES = np.float32([[[[1, 2], [3, 4]]]])
UPSTREAM = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4) + 100


def test_pooling_undoes_unpooling(backend):
    image = np.random.default_rng(0).uniform(1, 2, (2, 3, 9, 11)).astype(np.float32)
    pooled, indices = pyops.max_pool2d(image, 3, 2, 1, return_indices=True)
    sparse = pyops.max_unpool2d(pooled, indices, 3, 2, 1)
    assert sparse.shape == image.shape
    np.testing.assert_array_equal(pyops.max_pool2d(sparse, 3, 2, 1), pooled)


@pytest.mark.parametrize("deterministic", [False, True])
def test_overlapping_windows_put_each_maximum_back(deterministic, backend):
    """Their duplicates are equal, and some lie in another thread's part of the output."""
    image = np.random.default_rng(0).standard_normal((1, 2, 130, 150), np.float32)
    values, indices = pyops.max_pool2d(image, 3, 2, 1, return_indices=True)
    chosen = np.zeros((1, 2, 130 * 150), bool)
    np.put_along_axis(chosen, indices.reshape(1, 2, -1), True, axis=2)
    result = pyops.max_unpool2d(values, indices, 3, 2, 1, image.shape, deterministic=deterministic)
    np.testing.assert_array_equal(result, np.where(chosen.reshape(image.shape), image, 0))


def test_non_finite_values_are_only_moved(backend):
    values, indices = np.float32([[[[np.nan, np.inf, -np.inf]]]]), np.int64([[[[0, 9, 4]]]])
    result = pyops.max_unpool2d(values, indices, 2)
    assert_values(result, [np.nan, 0, 0, 0, -np.inf, 0, 0, 0, 0, np.inf, 0, 0])
    upstream = np.where(result == 0, np.float32(np.nan), np.float32(7))
    assert_values(pyops.max_unpool2d_backward(upstream, indices), [7, 7, 7])


def test_the_last_duplicate_wins_and_each_gets_the_gradient(backend):
    indices = np.int64([[[[5, 5], [5, 15]]]])
    result = pyops.max_unpool2d(VALUES, indices, 2, deterministic=backend.name == "cuda")
    assert_values(result, [0] * 5 + [3] + [0] * 9 + [4])
    assert_values(pyops.max_unpool2d_backward(UPSTREAM, indices), [105, 105, 105, 115])


@pytest.mark.backends("cuda")
def test_some_duplicate_wins_without_determinism(backend):
    result = pyops.max_unpool2d(VALUES, np.int64([[[[5, 5], [5, 15]]]]), 2).ravel()
    assert result[5] in (1, 2, 3)
    assert_values(np.delete(result, 5), [0] * 14 + [4])


@pytest.mark.parametrize("index", [-1, 16, 2**32 + 3, -(2**63), 2**63 - 1])
def test_an_index_outside_the_plane(index, backend):
    indices = np.int64([[[[0, index], [8, 10]]]])
    with refused(IndexError, "max_unpool2d", str(index)):
        pyops.max_unpool2d(VALUES, indices, 2)
    with refused(IndexError, "max_unpool2d_backward", str(index)):
        pyops.max_unpool2d_backward(UPSTREAM, indices)
    result = pyops.max_unpool2d(VALUES, indices, 2, check_indices=False)
    assert_values(result, [1, 0, 0, 0, 0, 0, 0, 0, 3, 0, 4, 0, 0, 0, 0, 0])
    grad = pyops.max_unpool2d_backward(UPSTREAM, indices, check_indices=False)
    assert_values(grad, [100, 0, 108, 110])


@pytest.mark.parametrize("layout", PACKINGS)
@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_one_bad_index_among_many_is_found(index_dtype, layout, backend):
    for call in MAP.but(index_dtype=index_dtype).calls():
        arrays = {name: arrange(array, layout) for name, array in call.arrays.items()}
        for where in (0, 0, 0, 0), (1, 3, 17, 21), (-1, -1, -1, -1):
            arrays["indices"][...] = call.arrays["indices"]
            arrays["indices"][where] = 1234567
            with refused(IndexError, call.name, "1234567"):
                call.run(**arrays)


INDICES = np.int64([[[[0, 2], [8, 10]]]])
BAD_ARGUMENTS = [
    (ValueError, {"input": VALUES[0, 0], "indices": INDICES[0, 0]}, ["input", "(2, 2)"]),
    (ValueError, {"indices": INDICES[..., :1]}, ["indices", "(1, 1, 2, 1)"]),
    (ValueError, {"kernel_size": 0}, ["kernel_size", "0"]),
    (ValueError, {"stride": (1, 0)}, ["stride", "0"]),
    (ValueError, {"padding": -1}, ["padding", "-1"]),
    (ValueError, {"padding": 3}, ["padding"]),
    (ValueError, {"output_size": (4,)}, ["output_size"]),
    (ValueError, {"output_size": (4, -4)}, ["output_size", "-4"]),
    (ValueError, {"output_size": (2, 1, 4, 4)}, ["output_size"]),
    (ValueError, {"output_size": (1,) * 6}, ["output_size"]),
    (TypeError, {"indices": VALUES}, ["indices", "float32"]),
    (TypeError, {"indices": INDICES.astype(np.uint8)}, ["indices", "uint8"]),
    (TypeError, {"input": VALUES.astype(np.complex64)}, ["input", "complex64"]),
]


class TestBadInput:
    @pytest.mark.parametrize(("exception", "changes", "words"), BAD_ARGUMENTS)
    def test_forward(self, exception, changes, words):
        with refused(exception, "max_unpool2d", *words):
            pyops.max_unpool2d(**{"input": VALUES, "indices": INDICES, "kernel_size": 2, **changes})

    @pytest.mark.parametrize(
        ("exception", "indices"),
        [(ValueError, INDICES[0]), (ValueError, INDICES[[0, 0]]), (TypeError, VALUES)],
    )
    def test_backward(self, exception, indices):
        with refused(exception, "max_unpool2d_backward", "indices"):
            pyops.max_unpool2d_backward(UPSTREAM, indices)
