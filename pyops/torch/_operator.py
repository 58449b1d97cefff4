"""A custom operator that ordinary eager calls go around.

The way through PyTorch's dispatcher to a kernel in Python takes several times as long as a small
call itself. Only what traces, transforms or watches operators has a use for it.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, get_args

import torch
from torch import Tensor
from torch.compiler import is_compiling

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Tell whether a tracer, `torch.func` or a dispatch mode expects to see each operator."""
    return (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def _is_watched() -> bool:
    return (
        is_compiling()
        or is_transformed()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
    )


def _for_dispatcher(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """An operator cannot return None, so a result that is not needed becomes an empty tensor."""

    @wraps(kernel)
    def wrapper(*args: Any) -> Any:
        with torch.no_grad():
            results = kernel(*args)
        if isinstance(results, Tensor):
            return results
        return tuple(args[0].new_empty(0) if result is None else result for result in results)

    return wrapper


class Operator:
    """Like `torch.library.custom_op`, for a kernel whose tensors are its leading arguments."""

    def __init__(self, name: str, kernel: Callable[..., Any]) -> None:
        self._name, self._kernel = name, kernel
        self._custom = torch.library.custom_op(
            f"pyops::{name}", _for_dispatcher(kernel), mutates_args=()
        )
        self._record: Callable[..., Any] = self._custom
        hints = [hint for key, hint in kernel.__annotations__.items() if key != "return"]
        self._tensor_count = sum(Tensor in (hint, *get_args(hint)) for hint in hints)

    def register_fake(self, fake: Callable[..., Any]) -> None:
        self._custom.register_fake(fake)

    def register_autograd(self, derivative: Callable[..., Any], save: Callable[..., None]) -> None:
        self._custom.register_autograd(derivative, setup_context=save)
        kernel = self._kernel

        def forward(ctx: Any, *args: Any) -> Any:
            output = kernel(*args)
            save(ctx, args, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(derivative)}
        function: Any = type(f"pyops_{self._name}", (torch.autograd.Function,), methods)
        self._record = function.apply

    def __call__(self, *args: Any) -> Any:
        if _is_watched():
            return self._custom(*args)
        differentiable = False
        for tensor in args[: self._tensor_count]:
            if tensor is None:
                continue
            # Batched and sparse tensors have no storage. Meta and all-zero ones have no address.
            if not (
                type(tensor) in PLAIN_TYPES and torch._C._has_storage(tensor) and tensor.data_ptr()
            ):
                return self._custom(*args)
            differentiable |= tensor.requires_grad
        if differentiable and torch.is_grad_enabled():
            return self._record(*args)
        return self._kernel(*args)


def operator(name: str) -> Callable[[Callable[..., Any]], Operator]:
    return partial(Operator, name)
