"""The memory of large NumPy results is used again, but never while anything refers to it."""

import gc

import numpy as np
import pytest

import pyops
from pyops._arrays import recycling


@pytest.fixture(autouse=True)
def _no_spares():
    gc.collect()
    recycling.release_spare_blocks()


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


def test_sizes_in_turn_each_keep_their_block():
    addresses = [filled(1, rows).ctypes.data for rows in (1024, 2048, 1024, 2048)]
    assert addresses[:2] == addresses[2:]
    assert len(recycling._spares) == 2


def test_spares_do_not_pile_up():
    for size in range(32 << 20, 256 << 20, 8 << 20):
        recycling.lease(size)
        assert recycling._spare_bytes() <= 256 << 20


def test_a_size_that_cannot_be_had_is_a_memory_error():
    with pytest.raises(MemoryError):
        recycling.lease(1 << 60)
