"""PyTorch, torchvision and torch.compile as contenders. PyTorch also checks everyone's results."""

from functools import lru_cache, partial

import ml_dtypes
import numpy as np
import torch

from .cases import arrays_of, named_results
from .timing import stopwatch

# The largest error allowed, as a share of the largest result. In float32 it covers the rounding of
# positions in a large image; in the half types, that of the result and of matrix operands.
TOLERANCE = {"float32": 1e-3, "float16": 4e-3, "bfloat16": 3e-2}

# The first gradient imports for seconds, which would be taken for a slow call and timed only once.
_leaf = torch.ones(1, requires_grad=True)
torch.autograd.grad(2 * _leaf, _leaf, torch.ones(1))


def as_tensor(array):
    if isinstance(array, torch.Tensor):
        return array
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def prepare(row, compiled=False, widen=False, library="torch_forward"):
    """Return PyTorch's call for a row. Backward is one call that returns every gradient."""

    def operand(array):
        tensor = as_tensor(array).detach()
        return tensor.float() if widen and tensor.is_floating_point() else tensor

    arrays, grad_output = arrays_of(row)
    tensors = {name: operand(array) for name, array in arrays.items()}
    forward = getattr(row.workload, library)()
    if compiled:
        torch.compiler.reset()
        torch._functorch.config.donated_buffer = False  # the graph is run backward many times
        forward = torch.compile(forward, dynamic=False)
    if row.direction == "forward":
        return partial(forward, **tensors)

    leaves = {name: t.requires_grad_() for name, t in tensors.items() if t.is_floating_point()}
    output, upstream = forward(**tensors), operand(grad_output)

    def backward():
        grads = torch.autograd.grad(output, list(leaves.values()), upstream, retain_graph=True)
        return dict(zip(leaves, grads, strict=True))

    return backward


@lru_cache(maxsize=1)
def oracle(row):
    """Return PyTorch's float32 call on the row's (rounded) inputs, and its first run."""
    call = prepare(row, widen=True)
    return call, stopwatch(row.device).first_call(call)


def error(row, result):
    """Return the largest error of a result, in units of the tolerance."""
    expected, actual = named_results(oracle(row)[1].result), named_results(result)
    if "result" in actual and "input" in expected:  # the only gradient comes without a name
        actual = {"input": actual["result"]}
    tensors = {name: as_tensor(array) for name, array in arrays_of(row)[0].items()}
    errors = []
    for name, wanted in expected.items():
        got = as_tensor(actual[name])
        assert got.shape == wanted.shape, name
        difference = (got.float() - wanted.float()).abs_()
        if (kinks := row.workload.kinks(tensors, name)) is not None:
            difference.masked_fill_(kinks, 0)
        allowed = 1  # an integer result may round the other way
        if wanted.is_floating_point():
            allowed = TOLERANCE[row.dtype] * wanted.abs().max().clamp_min(1e-30)
        errors.append(float((difference.max() / allowed).nan_to_num(nan=1e30)))
    return max(errors)
