"""A row of the results, with its arrays in place on the device, and the pyops call for it."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial

import ml_dtypes
import numpy as np

import pyops

from .records import Workload, normal


@dataclass(frozen=True)
class Row:
    """What the contenders are compared on."""

    workload: Workload
    direction: str  # forward or backward
    device: str  # cpu or cuda
    dtype: str

    def __str__(self):
        return f"{self.workload.name}-{self.direction}-{self.device}-{self.dtype}"


@lru_cache(maxsize=1)
def _host_arrays(workload):
    arrays = workload.draw(np.random.default_rng(0))
    arrays["grad_output"] = normal(np.random.default_rng(1), workload.result_shape)
    if workload.channels_last:
        for name in (*workload.images, "grad_output"):
            packed = np.ascontiguousarray(np.moveaxis(arrays[name], 1, -1))
            arrays[name] = np.moveaxis(packed, -1, 1)
    return arrays


def _place(array, device, dtype):
    floating = array.dtype == np.float32
    if device == "cuda":
        import torch

        tensor = torch.from_numpy(array).cuda()
        return tensor.to(getattr(torch, dtype)) if floating else tensor
    dtype = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    return array.astype(dtype, copy=False) if floating else array


@lru_cache(maxsize=1)
def _placed_arrays(workload, device, dtype):
    return {name: _place(a, device, dtype) for name, a in _host_arrays(workload).items()}


def arrays_of(row):
    """Return the forward call's arrays by name, and the upstream gradient.

    They are NumPy arrays on the CPU and PyTorch tensors on the GPU. Every contender gets the same.
    """
    arrays = dict(_placed_arrays(row.workload, row.device, row.dtype))
    return arrays, arrays.pop("grad_output")


def named_results(result):
    """Return the arrays that a call returned, by the name of the argument for gradients."""
    if isinstance(result, tuple):
        result = result._asdict()
    if isinstance(result, dict):
        return {name: array for name, array in result.items() if array is not None}
    return {"result": result}


def pyops_call(row, **extra):
    """Return the public pyops call of a row, ready to be timed."""
    workload = row.workload
    arrays, grad_output = arrays_of(row)
    arguments = workload.arguments(arrays, row.direction, row.device) | extra
    if row.direction == "forward":
        return partial(getattr(pyops, workload.function), **arguments)
    return partial(getattr(pyops, f"{workload.function}_backward"), grad_output, **arguments)


def least_work(row):
    """Return the bytes that any implementation must move, and the flops of its matrix products."""
    call = arrays_of(row)[0], row.direction
    return row.workload.least_bytes(*call), row.workload.flops(*call)


def float32_footprint(row):
    """Return the bytes of the call's own arguments and results, were they float32."""
    call = pyops_call(row)
    arrays, grad_output = arrays_of(row)
    arguments = [a for a in (*call.args, *call.keywords.values()) if hasattr(a, "nbytes")]
    gradients = [array for name, array in arrays.items() if name not in row.workload.fixed]
    results = [grad_output] if row.direction == "forward" else gradients
    return sum(math.prod(a.shape) * max(a.itemsize, 4) for a in arguments + results)
