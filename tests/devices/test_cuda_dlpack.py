"""Arrays that pass between libraries on a GPU."""

import numpy as np
import pytest

import pyops
from tests.support.backends import peer
from tests.support.checks import refused

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.usefixtures("backend")]

BUSY_CYCLES = 100_000_000  # about 50 ms: far longer than a call takes to queue
X, Y, Z = np.eye(3, dtype=np.float32)


@pytest.fixture
def torch():
    return peer("torch")


def on_gpu(*arrays):
    return [pyops.to_device(array, "cuda") for array in arrays]


@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_to_device_honours_lazy_bits(torch, target):
    z = torch.tensor([1 + 2j, 3 + 4j], device="cuda")
    assert pyops.to_device(z.conj().imag, target).numpy().tolist() == [-2, -4]
    assert pyops.to_device(z.conj(), target).numpy().tolist() == [1 - 2j, 3 - 4j]


@pytest.mark.parametrize("library", ["pyops", "cupy"])
def test_a_second_library_keeps_its_lazy_bits(torch, library):
    (x,) = on_gpu(X) if library == "pyops" else [peer("cupy").asarray(X)]
    y, out = (torch.tensor(1j * row, device="cuda").conj().imag for row in (Y, 0 * Y))
    assert pyops.cross(x, y, out=out) is out
    assert out.tolist() == (-Z).tolist()


def test_autograd_notices_a_write_beside_a_device_array(torch):
    out = torch.zeros(3, device="cuda")
    version = out._version
    pyops.cross(*on_gpu(X, Y), out=out)
    assert out._version > version
    assert out.tolist() == Z.tolist()


def test_a_parameter_serves_without_grad_mode(torch):
    y = torch.nn.Parameter(torch.tensor(Y, device="cuda"))
    with torch.no_grad():
        assert pyops.cross(*on_gpu(X), y).numpy().tolist() == Z.tolist()


def test_out_of_a_second_library(torch):
    out = peer("cupy").zeros(3, np.float32)
    pyops.cross(*(torch.tensor(row, device="cuda") for row in (X, Y)), out=out)
    assert out.get().tolist() == Z.tolist()


def test_a_jax_array_is_not_written():
    out = peer("jax").numpy.zeros(3, np.float32)
    with refused(ValueError, "cross", "out", "writable"):
        pyops.cross(*on_gpu(X, Y), out=out)
    assert not out.any()


@pytest.mark.parametrize("imported_on_the_side", [True, False])
def test_an_export_outlasts_the_streams_that_read_it(torch, imported_on_the_side):
    side, ones = torch.cuda.Stream(), np.ones(1 << 16, np.float32)
    for _ in range(2):  # Loading a kernel may wait for the device.
        with torch.cuda.stream(side if imported_on_the_side else None):
            tensor = torch.from_dlpack(*on_gpu(ones))
        with torch.cuda.stream(side):
            torch.cuda._sleep(BUSY_CYCLES)
            read = tensor + 0
        del tensor
        successors = on_gpu(0 * ones, 0 * ones)
        torch.cuda.synchronize()
        assert read.eq(1).all()
        del successors


@pytest.mark.parametrize("copy", [False, True])
def test_an_export_is_ready_on_the_consumers_stream(torch, copy):
    x, y = on_gpu(X, Y)
    for _ in range(2):
        (out,) = on_gpu(0 * Z)
        torch.cuda._sleep(BUSY_CYCLES)
        pyops.cross(x, y, out=out)
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.from_dlpack(out, copy=copy)
            assert tensor.tolist() == Z.tolist()
            tensor.zero_()
        torch.cuda.synchronize()
        assert out.numpy().any() == copy


def test_a_device_array_is_ready_on_the_first_arguments_stream(torch):
    x, y, first = *on_gpu(X, Y), torch.tensor(Y, device="cuda")
    for _ in range(2):
        (z,) = on_gpu(0 * Z)
        torch.cuda._sleep(BUSY_CYCLES)
        pyops.cross(x, y, out=z)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert pyops.cross(first, z).tolist() == X.tolist()
