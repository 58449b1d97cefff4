"""libpyops_torch, which runs a pass on PyTorch's tensors without Python.

`pyops.torch` and the plain functions share it. Importing it raises ImportError where it cannot run.
"""

import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from pyops._core.options import NativeOptions
from pyops._core.record import Pass
from pyops._library import BackendError, ffi, lib, open_library, text

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):
    raise ImportError(
        f"pyops.torch needs PyTorch 2.10 or later, but this is {torch.__version__}: "
        "upgrade it with `pip install --upgrade torch`"
    )

bridge = open_library("libpyops_torch.so")

DISPATCH_KEYS = ("CPU", "CUDA")
PRIVATE = torch.library.Library("_pyops", "DEF")
"""The operators through which Python and the bridge call each other."""

_operators: dict[str, Callable[..., Any]] = {}
_defining = threading.Lock()


def take_failure() -> tuple[int, str]:
    message = ffi.new("char **")
    return bridge.pyops_torch_take_failure(message), text(message[0])


def check(status: int) -> None:
    if status:
        raise BackendError(f"pyops.torch: {take_failure()[1]}")


def private_operator(step: Pass) -> Callable[..., Any]:
    """Return the operator that takes a recipe's address and the arguments of a pass.

    It gives the one result, or a tuple of them, and raises RuntimeError for any failure.
    """
    with _defining:
        if step.name not in _operators:
            arguments = "".join(f", Tensor? {name}" for name in step.arguments)
            results = ", ".join(["Tensor"] * len(step.results))
            PRIVATE.define(f"{step.name}(int recipe{arguments}) -> ({results})")
            PRIVATE.impl(step.name, torch.library.fallthrough_kernel, "Autograd")
            for key in DISPATCH_KEYS:
                check(bridge.pyops_torch_serve_pass(f"_pyops::{step.name}".encode(), key.encode()))
            _operators[step.name] = getattr(torch.ops._pyops, step.name).default._op
        return _operators[step.name]


class Recipe:
    """A pyops_torch_recipe, with the memory that it points to."""

    def __init__(
        self,
        step: Pass,
        values: Mapping[str, Hashable],
        forms: Sequence[int],
        isa: bytes,
        backend: int = lib.PYOPS_BACKEND_AUTO,
        card: int = 0,
    ) -> None:
        self.values, self.options = values, NativeOptions(values)
        fields = {
            "name": ffi.new("char[]", step.name.encode()),
            "options": self.options.array,
            "option_count": len(self.options.array),
            "forms": forms,
            "backend": backend,
            "device": card,
            "cpu_isa": ffi.new("char[]", isa),
        }
        struct = ffi.new("pyops_torch_recipe *", fields)
        self.address, self._memory = int(ffi.cast("intptr_t", struct)), (struct, fields)


check(bridge.pyops_torch_open(os.fsencode(torch._C.__file__)))
