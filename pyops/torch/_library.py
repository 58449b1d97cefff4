"""What the custom operators share.

Each operator's module has the same parts: a forward and a backward custom operator, each with a
fake kernel and a derivative, and the public functions, which settle autocast, layout and backend.
An operator's arguments fix its result's strides, so that the fake kernel knows them exactly.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from pyops._backends import choose

_INTEGERS = (int, torch.SymInt)
_REALS = (*_INTEGERS, float, torch.SymFloat)


class _Tallies(threading.local):
    """The call counters of the `accelerate` blocks that this thread is in."""

    def __init__(self) -> None:
        self.open: list[Counter[str]] = []


tallies = _Tallies()


def count(function: str) -> None:
    """Kernels do the counting, so that it goes on in compiled code."""
    for tally in tallies.open:
        tally[function] += 1


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def chosen_backend(backend: str | None = None) -> str:
    """Settle the backend at the forward call, so that backward can run on the same one."""
    return choose("pyops.torch", backend)


# ---- Arguments ----


def has_tangent(tensor: Tensor) -> bool:
    return (
        forward_ad._current_level >= 0
        and not is_compiling()
        and forward_ad.unpack_dual(tensor).tangent is not None
    )


def require_tensors(function: str, **tensors: object) -> None:
    """Refuse non-tensors, and dual tensors, whose tangent a custom operator would drop."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{function}: {name} must be a tensor, got {type(tensor).__name__}")
        if has_tangent(tensor):
            raise NotImplementedError(f"{function}: forward-mode derivatives are not supported")


def require_strings(function: str, **options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, str):
            raise TypeError(f"{function}: {name} must be a string, got {value!r}")


def _wraps_scalar(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray, np.generic)) and value.ndim == 0


def number(function: str, name: str, value: Any, real: bool = False) -> Any:
    """Return an integer, or a real number, of a type that an operator's schema accepts."""
    if type(value) is not int:
        value = value.item() if _wraps_scalar(value) else value
        if not isinstance(value, _REALS if real else _INTEGERS):
            kind = "a number" if real else "an integer"
            raise TypeError(f"{function}: expected {kind} for {name}, got {value!r}")
    if not is_compiling() and isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"{function}: {name} must fit in 64 bits, got {value}")
    return value


def per_axis(function: str, name: str, value: Any, dims: int, real: bool = False) -> list[Any]:
    """Return one number for each spatial axis."""
    if type(value) is not tuple and (not isinstance(value, Iterable) or _wraps_scalar(value)):
        return [number(function, name, value, real)] * dims
    values = [number(function, name, item, real) for item in value]
    if len(values) != dims:
        raise ValueError(f"{function}: {name} must have one value or {dims}, got {value}")
    return values


# ---- Autocast ----


def autocasts(tensor: Tensor, device_type: str) -> bool:
    return torch.is_autocast_enabled(device_type) and tensor.device.type == device_type


def widened(tensor: Tensor) -> Tensor:
    """Cast as autocast does for an operator that runs in float32."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def promoted(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Cast as autocast does for an operator that runs in its widest argument's type."""
    if torch.float32 in (first.dtype, second.dtype):
        return widened(first), widened(second)
    return first, second


# ---- Layout ----


def is_channels_last(tensor: Tensor) -> bool:
    """Tell whether PyTorch's operators would give this tensor a channels-last result."""
    strides = tensor.stride()
    if len(strides) not in (4, 5) or not 0 < strides[1] <= strides[-1]:
        return False
    shape, least = tensor.shape, strides[1]
    for axis in (1, *range(len(shape) - 1, 1, -1)):
        if strides[axis] < least:
            return False
        least = strides[axis] * shape[axis]
    # If the axes so far all have length 1, the strides fit both layouts.
    return bool(strides[0] >= least and least != strides[1])


def _memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def empty(like: Tensor, shape: Sequence[int], channels_last: bool = False) -> Tensor:
    """Return a fake kernel's result."""
    layout = _memory_format(len(shape), channels_last)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def laid_out(result: Tensor, channels_last: bool = False) -> Tensor:
    """Give a kernel's result the strides that `empty` gives, on axes of length 1 too."""
    if not channels_last and result.is_contiguous() and result.stride()[-1] == 1:
        return result
    layout = _memory_format(result.ndim, channels_last)
    result = result.contiguous(memory_format=layout)
    return result.resize_(result.shape, memory_format=layout) if 1 in result.shape else result


# ---- Gradients ----


def kernel_gradient(grad: Tensor | None, channels_last: bool = False) -> Any:
    return None if grad is None else laid_out(grad, channels_last)


def fake_gradient(
    grad_output: Tensor, argument: Tensor | None, needed: bool, channels_last: bool = False
) -> Tensor:
    if argument is None or not needed:
        return grad_output.new_empty(0)
    return empty(argument, argument.shape, channels_last)


def for_autograd(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """Return the needed gradients of the leading arguments, and None for all the others."""
    needs = ctx.needs_input_grad
    wanted = [grad if needs[index] else None for index, grad in enumerate(grads)]
    return (*wanted, *[None] * (len(needs) - len(grads)))
