"""Importing this skips a test module if Paddle is missing."""

import importlib

from tests.integrations.cases import upstream_like
from tests.support.backends import peer

paddle = peer("paddle")
ops = importlib.import_module("pyops.paddle")


def as_tensors(arrays):
    return {
        name: paddle.to_tensor(array, stop_gradient=array.dtype.kind not in "fc")
        for name, array in arrays.items()
    }


def differentiate(function, arrays):
    """Return the value, and the gradients for `upstream_like` by name, as NumPy's arrays."""
    tensors = as_tensors(arrays)
    result = function(*tensors.values())
    result.backward(paddle.to_tensor(upstream_like(result.numpy())))
    return result.numpy(), {n: t.grad.numpy() for n, t in tensors.items() if not t.stop_gradient}
