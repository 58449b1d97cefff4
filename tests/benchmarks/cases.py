"""A row of the results, with its arrays in place on the device, and the pyops call for it."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial

import ml_dtypes
import numpy as np

import pyops

from .workloads import Workload, draw_arrays, normal, result_shape

# Arrays with a channel axis, which follow the workload's layout.
_IMAGES = ("input", "indices", "x", "y", "grad_output")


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
    arrays = draw_arrays(workload)
    arrays["grad_output"] = normal(np.random.default_rng(1), result_shape(workload))
    if workload.channels_last:
        for name in arrays.keys() & _IMAGES:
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
    options = workload.options | extra
    if workload.operator == "max_unpool" and row.device == "cuda":
        options["check_indices"] = False  # PyTorch does not wait for the device either
    if row.direction == "forward":
        return partial(getattr(pyops, workload.function), **arrays, **options)
    if workload.operator == "upsample":
        arrays = {"input_shape": workload.shape}
        del options["size"]
    elif workload.operator == "max_unpool":
        del arrays["input"], options["kernel_size"]
    return partial(
        getattr(pyops, f"{workload.function}_backward"), grad_output, **arrays, **options
    )


def least_work(row):
    """Return the bytes that any implementation must move, and the flops of its matrix products."""
    workload, rank = row.workload, len(row.workload.shape) - 2
    arrays, grad_output = arrays_of(row)
    outputs, backward = math.prod(grad_output.shape), row.direction == "backward"
    read = {name: array.nbytes for name, array in arrays.items()}
    result = outputs * next(iter(arrays.values())).itemsize
    gradients = sum(size for name, size in read.items() if name != "indices") if backward else 0
    flops = 0
    if workload.operator == "grid_sample":  # a few points leave most of the image unread
        taps = {"nearest": 1, "bicubic": 4}.get(workload.options.get("mode"), 2) ** rank
        read["input"] = min(read["input"], taps * result)
    elif workload.operator == "deform_conv":
        flops = 2 * outputs * math.prod(arrays["weight"].shape[1:]) * (2 if backward else 1)
    elif workload.operator == "upsample" and backward:
        del read["input"]
    elif workload.operator == "max_unpool" and backward:  # one row of each window is read
        result = workload.options["kernel_size"] * read.pop("input")
    return sum(read.values()) + result + gradients, flops


def float32_footprint(row):
    """Return the bytes of the call's own arguments and results, were they float32."""
    call = pyops_call(row)
    arrays, grad_output = arrays_of(row)
    arguments = [a for a in (*call.args, *call.keywords.values()) if hasattr(a, "nbytes")]
    gradients = [array for name, array in arrays.items() if name != "indices"]
    results = [grad_output] if row.direction == "forward" else gradients
    return sum(math.prod(a.shape) * max(a.itemsize, 4) for a in arguments + results)
