"""pyops.torch in more than one process."""

import atexit
import contextlib
import ctypes
import os
import subprocess
import sys
import warnings

import pytest

from tests.api.test_process import live_memory
from tests.support.backends import peer
from tests.support.processes import run_python, run_silently

from .support import HAS_CUDA, Draw, ops, torch


def test_distributed_training_reaches_the_same_weights(tmp_path):
    from . import training

    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [*torchrun, "--nproc-per-node=2", training.__file__, "5", tmp_path]
    subprocess.run(command, check=True, timeout=600, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    expected, untrained = training.train(5), training.train(0)
    assert not any(torch.allclose(expected[name], untrained[name]) for name in expected)
    for rank in range(2):
        torch.testing.assert_close(
            torch.load(tmp_path / f"{rank}.pt"), expected, atol=1e-12, rtol=0
        )


class Augmented(torch.utils.data.Dataset):
    """Images large enough that the operators start threads."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        torch.set_num_threads(2)  # a worker starts with one
        image = Draw("cpu", torch.float32).image(1, 3, 256, 256).detach()
        flow = torch.full((1, 512, 512, 2), index + 0.5)
        return ops.grid_sample(ops.upsample_bilinear(image, 512), flow, coords="displacement")[0]


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    dataset = Augmented()
    expected = [dataset[0], dataset[1]]  # so the parent's threads exist before the fork
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=1, multiprocessing_context=start, timeout=600
    )
    torch.testing.assert_close(list(loader), expected, atol=0, rtol=0)


def test_pytorchs_own_samples_agree_with_the_stock_kernels():
    peer("expecttest")
    devices = ["cpu", "cuda"] if HAS_CUDA else ["cpu"]
    process = run_python("-m", f"{__package__}.opinfo", *devices)
    assert process.returncode == 0, process.stderr
    print(process.stdout)


def test_an_old_pytorch_is_refused():
    script = (
        "import sys, types; sys.modules['torch'] = types.SimpleNamespace(__version__='2.9.1+cpu')\n"
        "import pyops.torch"
    )
    last_line = run_python("-c", script).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: pyops.torch needs PyTorch 2.10 or later")
    assert "2.9.1" in last_line


def live_through_a_process():
    """Import torchvision late, fork, and exit with pyops on."""
    F, image = torch.nn.functional, torch.rand(1, 3, 256, 256)

    def resize(image=image):
        return F.interpolate(image, 512, mode="bilinear")

    atexit.register(resize, image.byte())
    run = ops.enable()
    expected = resize()
    resize(image.byte())
    with contextlib.suppress(IndexError):
        torch.linalg.cross(image, image, dim=9)

    assert "torchvision" not in sys.modules
    import torchvision

    torchvision.ops.deform_conv2d(image, image[:, :2], torch.ones(1, 3, 1, 1))
    assert run.calls == {"upsample_bilinear": 1, "deform_conv2d": 1}
    assert type(torchvision.__loader__).__module__ != "pyops.torch._imports"

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
        child = os.fork()
    if child == 0:
        same = (resize().numpy() == expected.numpy()).all()
        os._exit(0 if same and run.calls["upsample_bilinear"] == 2 else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(resize(), expected)


def test_late_import_fork_and_exit_print_nothing():
    peer("torchvision")
    run_silently(live_through_a_process)


def many_calls():
    F, (x, grid) = torch.nn.functional, torch.rand(2, 1, 2, 2, 2, requires_grad=True)

    def make_calls(rounds):
        for _ in range(rounds):
            y = x
            for _ in range(5):
                y = F.interpolate(
                    F.grid_sample(y, grid, align_corners=False), None, 1.5, "bilinear"
                )
            torch.autograd.grad(ops.grid_sample(y, grid).sum(), x)
        for _ in range(rounds // 10):
            F.interpolate(x, None, 1.1, "bilinear")
            with contextlib.suppress(IndexError):
                torch.linalg.cross(x, x, dim=9)
            with contextlib.suppress(ValueError):
                ops.grid_sample(x, grid[0])

    run = ops.enable()
    make_calls(200)
    before = live_memory()
    make_calls(5_000)  # of 10 calls, each with its backward
    assert (live_memory() - before < [50_000, 1_000]).all()
    assert run.calls.total() == 52_000


@pytest.mark.plain_malloc
@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_the_process_does_not_grow():
    run_silently(many_calls)
