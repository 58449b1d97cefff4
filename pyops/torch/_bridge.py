"""The native bridge: libpyops_torch."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._compile import _disable_dynamo

from pyops._library import BackendError, ffi, open_library, text

bridge = open_library("libpyops_torch.so")

DISPATCH_KEYS = ("CPU", "CUDA")
PRIVATE = torch.library.Library("_pyops", "DEF")
"""The operators through which Python and the bridge call each other."""


def untraced(kernel: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """Keep `torch.compile` from taking a kernel in Python for a function of the model's."""
    return _disable_dynamo(partial(kernel, *args))


def take_failure() -> tuple[int, str]:
    message = ffi.new("char **")
    return bridge.pyops_torch_take_failure(message), text(message[0])


def check(status: int) -> None:
    if status:
        raise BackendError(f"pyops.torch: {take_failure()[1]}")


check(bridge.pyops_torch_open(os.fsencode(torch._C.__file__)))
