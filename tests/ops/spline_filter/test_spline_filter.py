"""What is spline_filter's own: long signals, the reach of a NaN, and bad arguments."""

import numpy as np
import pytest

import pyops
from tests.ops.grid_sample.splines import basis
from tests.support.checks import refused

from .cases import ORDERS

REACHES = {"float32": (11, 15, 26, 28), "float64": (23, 31, 58, 58)}


def reach_of_nan(order, dtype):
    signal = np.ones((1, 1, 301), dtype)
    signal[..., 150] = np.nan
    coefficients = pyops.spline_filter(signal, order)[0, 0]
    spoiled = np.flatnonzero(coefficients != 1)
    assert np.isnan(coefficients[spoiled]).all() and spoiled[0] + spoiled[-1] == 300
    return spoiled[-1] - 150


def test_a_nan_reaches_a_bounded_distance(backend):
    for dtype in ["float32"] if backend.name == "xpu" else REACHES:
        assert tuple(reach_of_nan(order, dtype) for order in ORDERS) == REACHES[dtype]


@pytest.mark.parametrize("order", ORDERS)
def test_the_spline_of_a_long_signal_passes_through_it(order, backend):
    signal = np.random.default_rng(order).standard_normal(20_011, np.float32)
    coefficients = pyops.spline_filter(signal, order, align_corners=True, axes=[0])
    padded = np.pad(coefficients, 2, "reflect")
    values = np.convolve(padded, basis(order, np.arange(-2, 3)), "valid")
    assert np.abs(values - signal).max() < 4e-6


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"order": 1}, ["order", "2 to 5", "1"]),
        ({"order": 0}, ["order", "2 to 5", "0"]),
        ({"order": 2**32 + 3}, ["order", "2 to 5"]),
        ({"padding_mode": "zeros"}, ["padding_mode", "'wrap'", "'zeros'"]),
        ({"axes": [3]}, ["axes", "-3 to 2", "(3,)"]),
        ({"axes": [2, -1]}, ["axes", "twice"]),
    ],
)
def test_bad_options(options, words):
    with refused(ValueError, "spline_filter", *words):
        pyops.spline_filter(np.ones((1, 1, 4)), **options)


def test_bad_arrays():
    with refused(ValueError, "spline_filter", "axes", "(4, 5)"):
        pyops.spline_filter(np.ones((4, 5)))
    with refused(TypeError, "spline_filter", "input", "int32"):
        pyops.spline_filter(np.ones((1, 1, 4), np.int32))
    with refused(TypeError, "spline_filter_backward", "grad_output", "int16"):
        pyops.spline_filter_backward(np.ones((1, 1, 4), np.int16))
