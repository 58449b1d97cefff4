"""`pyops.ndimage` beside SciPy on the CPU and CuPy on the GPU, at order 3 in float32."""

import importlib
from functools import cache

import numpy as np
import pytest

from .timing import stopwatch

PEER_OF = {"cpu": "scipy", "cuda": "cupy"}
MODULES = {"pyops": "pyops.ndimage", "scipy": "scipy.ndimage", "cupy": "cupyx.scipy.ndimage"}


def _noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def ct_zoom():
    return "zoom", [_noise(100, 192, 192)], {"zoom": (2, 4 / 3, 4 / 3)}


def scan_elastic():
    """A smooth deformation of up to 6 voxels."""
    base = np.indices((128, 128, 128), np.float32)
    coordinates = base + 6 * np.sin(np.roll(base, 1, 0) / 17 + base / 41)
    return "map_coordinates", [_noise(128, 128, 128), coordinates], {}


def slide_rotate():
    cos, sin = 1.03 * np.cos(0.25), 1.03 * np.sin(0.25)
    turn = np.array([[cos, sin], [-sin, cos]])
    matrix = np.column_stack([turn, 1024 - turn @ [1024, 1024]])
    return "affine_transform", [_noise(2048, 2048), matrix], {}


def ct_prefilter():
    return "spline_filter", [_noise(100, 192, 192)], {"output": np.float32}


WORKLOADS = {make.__name__: make for make in (ct_zoom, scan_elastic, slide_rotate, ct_prefilter)}


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    rows = [
        (device, workload, contender)
        for device in option.devices * ("jobs" in option.suites)
        for workload in WORKLOADS
        for contender in ("pyops", PEER_OF[device])
    ]
    metafunc.parametrize(("device", "workload", "contender"), rows)


@cache
def _call(device, workload, contender):
    name, arrays, options = WORKLOADS[workload]()
    if device == "cuda":
        # CuPy needs the matrix on the device. pyops would wait to read it back.
        count = 1 if (name, contender) == ("affine_transform", "pyops") else len(arrays)
        arrays[:count] = map(pytest.importorskip("cupy").asarray, arrays[:count])
    function = getattr(importlib.import_module(MODULES[contender]), name)
    return lambda: function(*arrays, **options)


def test_ndimage(device, workload, contender, record, pytestconfig):
    pytest.importorskip(PEER_OF[device])
    call, watch = _call(device, workload, contender), stopwatch(device)
    first = watch.first_call(call)
    if contender != "pyops":
        # CuPy works out positions in float32, which moves its samples of noise, and its edges.
        close = abs(first.result - _call(device, workload, "pyops")()) < 1e-2
        assert close.mean() > 0.99
    once = contender == "scipy"  # It takes seconds, and has nothing to warm up.
    record(
        [first.seconds] if once else watch.samples(call, pytestconfig.option.budget),
        row=f"{workload}-forward-{device}",
        device=device,
        contender=contender,
        suite="jobs",
        operator="spline_filter" if workload == "ct_prefilter" else "ndimage",
        workload=workload,
        direction="forward",
    )
