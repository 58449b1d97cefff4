"""Whether a call may go around the `pyops::` operators.

The way through PyTorch's dispatcher to a kernel in Python takes several times as long as a small
call itself. Only what traces, transforms or watches operators has a use for it.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch._C import (
    _are_functorch_transforms_active,
    _has_storage,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from pyops._arrays.torch import PLAIN_TYPES


def untraced(kernel: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """Keep `torch.compile` from taking a kernel in Python for a function of the model's."""
    return _disable_dynamo(partial(kernel, *args))


def is_transformed() -> bool:
    """Tell whether a tracer, `torch.func` or a dispatch mode expects to see each operator."""
    return _is_tracing() or _are_functorch_transforms_active() or _len_torch_dispatch_stack() > 0


def is_eager(tensors: Iterable[Any]) -> bool:
    """Tell whether nothing watches, and each of `tensors` is an ordinary one or None."""
    if (
        is_compiling()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
        or _is_torch_function_mode_enabled()
        or _profiler_enabled()
    ):
        return False
    for t in tensors:  # Batched and sparse tensors have no storage.
        if t is not None and (type(t) not in PLAIN_TYPES or t.is_meta or not _has_storage(t)):
            return False
    return True
