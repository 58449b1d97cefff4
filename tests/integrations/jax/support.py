"""Importing this skips a test module if JAX is missing."""

import importlib
import re

import numpy as np

from tests.integrations.cases import DrawArrays
from tests.support.backends import peer

jax = peer("jax")
jnp = jax.numpy
ops = importlib.import_module("pyops.jax")


def bind(case, **draw_options):
    """Return a case's function as one of the arrays alone, and the arrays."""
    return case.on(ops, case.draw(DrawArrays(**draw_options)))


def floating(arrays):
    return tuple(index for index, array in enumerate(arrays) if array.dtype.kind == "f")


def of_floats(call, arrays):
    """Close over the indices, which come last."""
    count = len(floating(arrays))
    return lambda *floats: call(*floats, *arrays[count:]), arrays[:count]


def loss_of(call):
    return lambda *arrays: jnp.sin(call(*arrays)).sum()


def assert_close(actual, expected, tolerance=1e-10):
    def compare(a, e):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance)

    jax.tree.map(compare, actual, expected)


def passes_of(function, *arrays):
    """Name the passes in the compiled program."""
    return re.findall(r'\bname = "(\w+)"', jax.jit(function).lower(*arrays).compile().as_text())
