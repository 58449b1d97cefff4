"""pyops inside a larger program: threads, fork, containers, other libraries, and exit."""

import ctypes
import gc
import itertools
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyops
from tests.ops.cross import cases as cross
from tests.ops.deform_conv import cases as deform_conv
from tests.ops.grid_sample import cases as grid_sample
from tests.ops.max_pool import cases as max_pool
from tests.ops.max_unpool import cases as max_unpool
from tests.ops.table import one_call_of_each_function
from tests.ops.upsample import cases as upsample
from tests.support.accuracy import assert_same_bits
from tests.support.backends import Target, peer
from tests.support.checks import refused
from tests.support.processes import PATIENCE, run_silently

CPU = Target("cpu")
# Large enough to start threads.
WARP = """
import numpy as np
import pyops
def warp():
    image, flow = np.ones((1, 3, 300, 300), "f4"), np.zeros((1, 300, 300, 2), "f4")
    assert pyops.grid_sample(image, flow, coords="displacement").all()
"""


def test_eight_threads_at_once(backend, capfd):
    calls = [*one_call_of_each_function().values(), *grid_sample.FRAME.calls()]
    calls = [call for call in calls if str(backend) not in call.unsupported]
    expected = [call.run(**call.deterministic) for call in calls]
    start = threading.Barrier(8)

    def work(thread):
        start.wait()
        for i in np.random.default_rng(thread).permutation(2 * len(calls)) // 2:
            for name, result in calls[i].run(**calls[i].deterministic).items():
                assert_same_bits(result, expected[i][name], calls[i].name)
            with refused(ValueError, "cross", f"({thread + 4},)"):
                pyops.cross(np.ones(thread + 4, np.float32), np.ones(3, np.float32))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert capfd.readouterr() == ("", "")


def warp_a_frame():
    for call in grid_sample.FRAME.calls():
        call.check_results(call.run(), CPU)


def fork_after_use():
    for _ in range(2):
        warp_a_frame()
        child = multiprocessing.get_context("fork").Process(target=warp_a_frame, daemon=True)
        child.start()
        child.join(PATIENCE / 5)
        assert child.exitcode == 0


@pytest.mark.backends("cpu", "xpu")
def test_fork_after_use(backend):
    run_silently(fork_after_use, OMP_NUM_THREADS="2")


def test_the_variable_of_openmp_limits_the_team():
    run_silently("import pyops; assert pyops.backend_info('cpu').threads == 1", OMP_NUM_THREADS="1")


@pytest.mark.parametrize(("quota", "threads"), [(50000, 1), (250000, 3), (-1, 5)])
def test_the_cpu_quota_of_a_container_limits_the_team(quota, threads):
    # The child gets mounts of its own, where a made-up tree hides the real control groups.
    private_mounts = ["unshare", "--map-root-user", "--mount", "--propagation", "private"]
    if subprocess.run(["env", *private_mounts, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    script = f"""
        set -e; mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/cpu
        echo {quota if quota > 0 else "max"} 100000 > /sys/fs/cgroup/cpu.max
        echo {quota} > /sys/fs/cgroup/cpu/cpu.cfs_quota_us
        echo 100000 > /sys/fs/cgroup/cpu/cpu.cfs_period_us
        exec "$@"
    """
    run_silently(
        f"{WARP}warp(); assert pyops.backend_info('cpu').threads == {threads}",
        prefix=[*private_mounts, "sh", "-c", script, "sh"],
        OMP_NUM_THREADS="5",
    )


USE_TORCH = """
import torch
def exp():
    assert torch.ones(400, 400).exp().gt(2).all()
"""
# A second runtime would have a team of its own, which competes for the cores and has its own limit.
ONE_OPENMP = """
import multiprocessing, threadpoolctl
assert len(threadpoolctl.ThreadpoolController().select(user_api="openmp")) == 1
most = pyops.backend_info("cpu").threads
with threadpoolctl.threadpool_limits(1):
    assert pyops.backend_info("cpu").threads == 1
torch.set_num_threads(1)
assert pyops.backend_info("cpu").threads == 1
torch.set_num_threads(2)
assert pyops.backend_info("cpu").threads == most
warp(), exp()
child = multiprocessing.get_context("fork").Process(target=lambda: (warp(), exp()), daemon=True)
child.start()
child.join(60)
assert child.exitcode == 0
"""


@pytest.mark.parametrize("first", ["torch", "pyops"])
def test_beside_pytorch(first):
    peer("torch")
    steps = [f"{USE_TORCH}exp()\n", f"{WARP}warp()\n"]
    steps = steps if first == "torch" else steps[::-1]
    run_silently("".join([*steps, *steps, ONE_OPENMP]), OMP_NUM_THREADS="2")


@pytest.mark.backends("cuda", "xpu")
def test_exit_with_live_device_arrays(backend):
    run_silently(f"""{WARP}
x = pyops.to_device(np.ones((1000, 3), "f4"), "{backend.name}")
cycle = [x, pyops.cross(x, x)]
cycle.append(cycle)
np.kept_until_numpy_goes = pyops.cross(x, x)
""")


def test_exit_while_a_daemon_thread_computes():
    run_silently(f"""{WARP}
import threading
running = threading.Event()
def forever():
    while True:
        warp()
        running.set()
threading.Thread(target=forever, daemon=True).start()
running.wait()
""")


class MallocInfo(ctypes.Structure):
    """glibc's ``struct mallinfo2``."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def live_memory():
    """Return the bytes that malloc has handed out, and the number of Python's own blocks."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    gc.collect()
    info = mallinfo()
    return np.array([info.mapped + info.in_use, sys.getallocatedblocks()])


def many_calls():
    tiny = {"batch": 1, "channels": 1, "size": (2, 2)}
    cases = [
        cross.Cross(),
        deform_conv.DeformConv(**tiny, filters=1),
        grid_sample.GridSample(**tiny, out=(2, 2)),
        max_pool.MaxPool(**tiny),
        max_unpool.MaxUnpool(**tiny),
        upsample.Upsample(1, 1, (2, 2)),
    ]
    calls = [call for case in cases for call in case.calls()]
    lengths = itertools.count(4)

    def make_calls(count):
        for call in itertools.islice(itertools.cycle(calls), count // 2):
            call.run()
            # A shape that was never seen before, so that a cache without a bound shows too.
            misfit = np.broadcast_to(np.float32(0), next(lengths))
            try:
                call.run(**{next(iter(call.arrays)): misfit})
            except ValueError:
                continue
            raise AssertionError(call.name)

    make_calls(5_000)
    before = live_memory()
    make_calls(100_000)
    # Were one function to leak the smallest block, this would be some 4,000 blocks of 32 bytes.
    assert (live_memory() - before < [50_000, 1_000]).all()


@pytest.mark.plain_malloc
@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_the_process_does_not_grow():
    run_silently(many_calls, PYOPS_BACKEND="cpu")
