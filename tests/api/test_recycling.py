"""The memory of large results is used again, but never while anything refers to it."""

import gc
import importlib.util
import os
import resource
import threading
from pathlib import Path

import numpy as np
import pytest

import pyops
from tests.support.backends import peer
from tests.support.processes import run_silently

MB = 1 << 20


def filled(value, megabytes=8.0):
    image = np.full((1, 1, 1, 1), value, np.float32)
    return pyops.upsample_bilinear(image, size=(round(256 * megabytes), 1024), backend="cpu")


def megabytes_held():
    """Return the size of the process's address space, and of what is resident."""
    pages = Path("/proc/self/statm").read_text().split()[:2]
    return np.array(pages, int) * resource.getpagesize() / MB


def leave_room(megabytes):
    cap = int((megabytes_held()[0] + megabytes) * MB)
    resource.setrlimit(resource.RLIMIT_AS, (cap, resource.RLIM_INFINITY))


@pytest.fixture
def _no_spares():
    filled(0)  # starts the threads
    gc.collect()
    pyops.release_memory()


@pytest.mark.usefixtures("_no_spares")
def test_sizes_in_turn_each_keep_their_block():
    addresses = [filled(1, megabytes).ctypes.data for megabytes in (8, 16, 8, 16)]
    assert addresses[:2] == addresses[2:]
    assert addresses[0] != addresses[1]


@pytest.mark.parametrize("refer", [np.ravel, np.transpose, memoryview, np.from_dlpack])
def test_a_view_keeps_its_memory(refer):
    view = refer(filled(1)[0, 0, 5:])
    gc.collect()
    assert (filled(2) == 2).all()
    assert (np.asarray(view) == 1).all()


@pytest.mark.plain_malloc
@pytest.mark.usefixtures("_no_spares")
@pytest.mark.parametrize("spare", [0, 4.4, 6])
def test_a_result_wastes_little(spare):
    before = megabytes_held()
    [filled(1, spare) for _ in range(16 if spare else 0)]
    results = [filled(1, 4.1) for _ in range(16)]
    pyops.release_memory()
    assert (megabytes_held() - before < 1.1 * 4.1 * len(results)).all()


@pytest.mark.plain_malloc
@pytest.mark.usefixtures("_no_spares")
def test_results_and_workspace_share_one_budget_until_it_is_released():
    def with_workspace():
        """An `out` with awkward strides is computed in a dense copy."""
        out = np.empty((1, 1, 24 * 256, 2048), np.float32)[..., ::2]
        pyops.upsample_bilinear(np.ones((1, 1, 1, 1), "f4"), out.shape[2:], out=out, backend="cpu")

    before = megabytes_held()[0]
    [filled(1, 62) for _ in range(5)]
    with_workspace()
    assert 128 < megabytes_held()[0] - before < 257
    pyops.release_memory()
    assert megabytes_held()[0] - before < 8


def dead_results_leave_room():
    filled(0)
    leave_room(1000)
    [filled(1, 100) for _ in range(8)]
    np.empty(400 * MB, np.uint8)


@pytest.mark.plain_malloc
def test_dead_results_leave_room_for_other_libraries():
    run_silently(dead_results_leave_room)


def spares_give_way():
    pixel, wide = np.ones((1, 1, 1, 1), np.float32), np.zeros((1, 1, 1, 12 * MB), np.float32)
    swapped, gaps = wide.astype(">f4"), np.zeros((1, 1, 1, 24 * MB), np.float32)[..., ::2]
    allocations = [
        lambda: filled(1, 48),
        lambda: pyops.upsample_bilinear(pixel, (1, 12 * MB), out=gaps),
        lambda: pyops.upsample_bilinear(swapped, 1),
        lambda: pyops.to_device(wide, "cpu"),
        lambda: pyops.to_device(wide, "xpu"),
    ]
    if importlib.util.find_spec("torch"):
        tensor = peer("torch").tensor(pixel)
        allocations.append(lambda: pyops.upsample_bilinear(tensor, (12 * 256, 4096)))
    for allocate in allocations:
        allocate()
        pyops.release_memory()
        [filled(1, 16) for _ in range(12)]
        leave_room(24)
        allocate()
        leave_room(2**20)


@pytest.mark.plain_malloc
def test_spares_give_way():
    run_silently(spares_give_way, PYOPS_BACKEND="cpu")


def forks_beside_threads():
    def churn(value):
        while not done.is_set():
            assert (pyops.to_device(np.full(2**15, value), "cpu").numpy() == value).all()
            pyops.release_memory()

    done = threading.Event()
    threads = [threading.Thread(target=churn, args=(value,)) for value in range(3)]
    for thread in threads:
        thread.start()
    statuses = [
        os.waitpid(os.fork() or os._exit(filled(0, 1).any().item()), 0)[1] for _ in range(20)
    ]
    done.set()
    assert not any(statuses)


@pytest.mark.plain_malloc
def test_forks_beside_threads():
    run_silently(forks_beside_threads, PYTHONWARNINGS="ignore")
