"""The memory of large NumPy results is used again, but never while anything refers to it."""

import gc

import numpy as np
import pytest

import pyops
from pyops._arrays import recycling


@pytest.fixture(autouse=True)
def _no_spares():
    gc.collect()
    recycling.drop_spares()


def filled(value, rows=1024):
    image = np.full((1, 1, 1, 1), value, np.float32)
    return pyops.upsample_bilinear(image, size=(rows, 2048), backend="cpu")


def test_a_dead_result_makes_room_for_the_next():
    address = filled(1).ctypes.data
    assert len(recycling._spares) == 1
    result = filled(2)
    assert result.ctypes.data == address
    assert (result == 2).all()


@pytest.mark.parametrize("refer", [np.ravel, np.transpose, memoryview, np.from_dlpack])
def test_a_view_keeps_its_memory(refer):
    view = refer(filled(1)[0, 0, 5:])
    gc.collect()
    assert (filled(2) == 2).all()
    assert (np.asarray(view) == 1).all()


def test_spares_do_not_pile_up():
    for rows in range(1024, 4096, 256):
        size = filled(1, rows).nbytes
        assert [len(block) for block in recycling._spares] == [size]


def test_a_size_that_cannot_be_had_is_a_memory_error():
    with pytest.raises(MemoryError):
        recycling.lease(1 << 60)
