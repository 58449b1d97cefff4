"""Arguments as an operator's schema takes them. `torch.compile` traces all of this.

Only types are checked here, because a value may be symbolic. libpyops checks the rest.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from pyops._backends import choose
from pyops._core.options import public_name
from pyops._library import lib

INTEGERS = (int, torch.SymInt)
REALS = (*INTEGERS, float, torch.SymFloat)
_LIMIT = 2**63


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def chosen_backend(backend: str | None = None) -> str:
    """Settle the backend at the forward call, so that backward can run on the same one."""
    return choose("pyops.torch", backend)


def require_tensors(
    caller: str, tensors: Mapping[str, Any], optional: Collection[str] = ()
) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) and not (tensor is None and name in optional):
            raise TypeError(f"{caller}: {name} must be a tensor, got {type(tensor).__name__}")


# ---- Options ----


def wraps_scalar(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray, np.generic)) and value.ndim == 0


def number(caller: str, name: str, value: Any, real: bool = False, whole: Any = None) -> Any:
    """Return an integer, or a real number. `whole` is the list that it comes from, if any."""
    if type(value) is not int:
        if isinstance(value, Tensor) and not is_compiling() and torch._C._is_tracing():
            raise NotImplementedError(
                f"{caller}: torch.jit.trace would fix {name} at its traced value; use torch.export "
                "to keep it variable, or int() to fix it"
            )
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise TypeError(f"{caller}: {name} requires grad, but would get none; pass it detached")
        value = value.item() if wraps_scalar(value) else value
        if not isinstance(value, REALS if real else INTEGERS):
            kind, shown = "a number" if real else "an integer", value if whole is None else whole
            raise TypeError(f"{caller}: expected {kind} for {name}, got {shown!r}")
    if not is_compiling() and isinstance(value, int) and not -_LIMIT <= value < _LIMIT:
        raise ValueError(f"{caller}: {name} must fit in 64 bits, got {value}")
    return value


def _is_single(value: Any) -> bool:
    if type(value) in (int, tuple):
        return type(value) is int
    return isinstance(value, (str, bytes)) or not isinstance(value, Iterable) or wraps_scalar(value)


def _numbers(caller: str, name: str, value: Any, dims: int, real: bool = False) -> tuple[Any, ...]:
    """Return the numbers of a sequence, or a single one for each axis."""
    if type(value) in (tuple, torch.Size) and not is_compiling():
        for item in value:
            if type(item) is not int or not -_LIMIT <= item < _LIMIT:
                break
        else:
            return tuple(value)
    if _is_single(value):
        return (number(caller, name, value, real),) * dims
    return tuple([number(caller, name, item, real, value) for item in value])


def per_axis(caller: str, name: str, value: Any, dims: int, real: bool = False) -> tuple[Any, ...]:
    values = _numbers(caller, name, value, dims, real)
    if len(values) != dims:
        raise ValueError(
            f"{caller}: {name} must be one number or a sequence of {dims}, got {value}"
        )
    return values


def _word(caller: str, name: str, value: Any, dims: int) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{caller}: {name} must be a string, got {value!r}")
    return value


def flag(caller: str, name: str, value: Any, dims: int = 0) -> bool:
    """None counts as False, as in PyTorch. A word would always be true, and is likely misplaced."""
    if isinstance(value, str):
        raise TypeError(f"{caller}: {name} must be True or False, got {value!r}")
    return bool(value)


def _integer(caller: str, name: str, value: Any, dims: int) -> Any:
    return number(caller, name, value)


def _real(caller: str, name: str, value: Any, dims: int) -> Any:
    return number(caller, name, value, real=True)


def _reals(caller: str, name: str, value: Any, dims: int) -> tuple[Any, ...]:
    return per_axis(caller, name, value, dims, real=True)


def _listed_integers(caller: str, name: str, value: Any, dims: int) -> tuple[Any, ...]:
    if _is_single(value):
        raise TypeError(f"{caller}: {name} must be a sequence of integers, got {value!r}")
    return _numbers(caller, name, value, dims)


def _listed_reals(caller: str, name: str, value: Any, dims: int) -> tuple[Any, ...]:
    """An exported program cannot be saved with integers and floats in one list."""
    values = _numbers(caller, public_name(name), value, 1, real=True)
    whole = all(isinstance(item, INTEGERS) for item in values)
    return values if whole else tuple([torch.sym_float(item) for item in values])


KINDS: dict[int, tuple[str, Any]] = {
    lib.PYOPS_KIND_FLAG: ("bool", flag),
    lib.PYOPS_KIND_INTEGER: ("SymInt", _integer),
    lib.PYOPS_KIND_NUMBER: ("Scalar", _real),
    lib.PYOPS_KIND_CHOICE: ("str", _word),
    lib.PYOPS_KIND_INTEGERS: ("SymInt[]", _listed_integers),
    lib.PYOPS_KIND_NUMBERS: ("Scalar[]", _listed_reals),
    lib.PYOPS_KIND_AXIS_INTEGERS: ("SymInt[]", per_axis),
    lib.PYOPS_KIND_AXIS_REALS: ("float[]", _reals),
}
"""For each kind of option, its type in a schema and the function that brings a value to it."""


# ---- Autocast ----


def autocasts(tensor: Tensor, device_type: str) -> bool:
    return torch.is_autocast_enabled(device_type) and tensor.device.type == device_type


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def in_float32(tensors: Mapping[str, Any]) -> Mapping[str, Any]:
    """Cast as autocast does for an operator that runs in float32."""
    return {name: None if t is None else widened(t) for name, t in tensors.items()}


def in_widest(tensors: Mapping[str, Any]) -> Mapping[str, Any]:
    """Cast as autocast does for an operator that runs in its widest argument's type."""
    wide = any(t is not None and t.dtype == torch.float32 for t in tensors.values())
    return in_float32(tensors) if wide else tensors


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
