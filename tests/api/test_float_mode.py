"""Results do not depend on the caller's floating-point mode, and a call leaves it as it was."""

import contextlib
import ctypes
import ctypes.util
import platform

import numpy as np
import pytest

import pyops
from tests.support.accuracy import assert_same_bits
from tests.support.backends import team_of
from tests.support.processes import run_silently

# Where glibc's femode_t has them: FTZ and DAZ in MXCSR, or FZ in FPCR.
FLUSH_BITS = {"x86_64": 0x8040 << 32, "aarch64": 1 << 24}
TINY = np.float32(1e-38)


@contextlib.contextmanager
def flushing_to_zero():
    """Set this thread's mode as ``torch.set_flush_denormal(True)`` does."""
    libm, usual = ctypes.CDLL(ctypes.util.find_library("m")), ctypes.c_uint64()
    libm.fegetmode(ctypes.byref(usual))
    libm.fesetmode(ctypes.byref(ctypes.c_uint64(usual.value | FLUSH_BITS[platform.machine()])))
    try:
        assert flushes()
        yield
        assert flushes(), "the caller's mode was not restored"
    finally:
        libm.fesetmode(ctypes.byref(usual))


def flushes():
    return (TINY * np.float32(0.5)).tobytes() == bytes(4)


def calls_on_subnormal_numbers():
    rng = np.random.default_rng(0)
    image = TINY * rng.standard_normal((2, 4, 64, 64), np.float32)
    grid = rng.uniform(-1.1, 1.1, (2, 64, 64, 2)).astype(np.float32)
    layer = [rng.standard_normal(s, np.float32) for s in ((2, 2, 64, 64), (4, 4, 1, 1))]
    vectors = rng.standard_normal((2, 3, 64, 64), np.float32)
    return [
        lambda: pyops.grid_sample(image, grid),
        lambda: pyops.grid_sample(image, grid, "nearest", "constant", fill_value=1e-40),
        lambda: pyops.grid_sample_backward(image, image, grid, deterministic=True).input,
        lambda: pyops.deform_conv2d_backward(image, image, *layer, layer[1][0, :, 0, 0]).bias,
        lambda: pyops.upsample_bilinear(image, (100, 150)),
        lambda: pyops.max_pool2d(image, 2),
        lambda: pyops.cross(image[:, :3], vectors, axis=1),
    ]


def test_float32_keeps_its_bits(backend):
    for call in calls_on_subnormal_numbers():
        expected = call()
        assert expected.any()
        for threads in 1, 3:
            with team_of(threads), flushing_to_zero():
                result = call()
            assert_same_bits(result, expected)


@pytest.mark.backends("cpu", "cuda")
def test_a_subnormal_float16_survives(backend):
    image = np.full((1, 1, 2, 2), 3e-5, np.float16)
    with flushing_to_zero():
        result = pyops.upsample_bilinear(image, 3)
    assert_same_bits(result, np.full((1, 1, 3, 3), 3e-5, np.float16))


def call_on_workers_that_flush():
    """OpenMP's workers inherit the mode of the thread that starts them, here for another user."""
    calls, openmp = calls_on_subnormal_numbers(), ctypes.CDLL("libgomp.so.1")
    with team_of(1):
        expected = [call() for call in calls]
    with flushing_to_zero():
        openmp.GOMP_parallel(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None), None, 2, 0)
    with team_of(2):
        for call, value in list(zip(calls, expected, strict=True)) * 5:
            assert_same_bits(call(), value)


def test_workers_that_flush():
    run_silently(call_on_workers_that_flush, PYOPS_BACKEND="cpu")


def test_a_refused_call_restores_the_mode():
    with flushing_to_zero(), pytest.raises(IndexError):
        pyops.max_unpool2d(np.ones((1, 1, 1, 1)), np.full((1, 1, 1, 1), 9), 2)
