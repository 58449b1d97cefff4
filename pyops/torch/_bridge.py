"""The native bridge, and passes run through it."""

import os
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn

import _pyops
import torch
from torch import Tensor

from pyops._arrays.torch import OutOfMemoryError
from pyops._arrays.view import DTYPES
from pyops._backends import BACKENDS, cpu_isa, default_device
from pyops._core.options import NativeOptions, checked, number
from pyops._core.record import Options, Pass
from pyops._library import EXCEPTIONS, BackendError, ffi, lib, text

bridge: Any = ffi.dlopen(os.path.join(os.path.dirname(_pyops.__spec__.origin), "libpyops_torch.so"))

DISPATCH_KEYS = ("CPU", "CUDA")
PRIVATE = torch.library.Library("_pyops", "DEF")
"""The operators through which Python and the bridge call each other."""


def untraced(kernel: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """Keep `torch.compile` from taking a kernel in Python for a function of the model's."""
    return torch._disable_dynamo(partial(kernel, *args))


def take_failure() -> tuple[int, str]:
    message = ffi.new("char **")
    return bridge.pyops_torch_take_failure(message), text(message[0])


def check(status: int) -> None:
    if status:
        raise BackendError(f"pyops.torch: {take_failure()[1]}")


check(bridge.pyops_torch_open(os.fsencode(torch._C.__file__)))


class _Recipe:
    """A pyops_torch_recipe, with the memory that it points to."""

    def __init__(
        self,
        step: Pass,
        values: tuple[Hashable, ...],
        needs: Collection[str],
        channels_last: bool,
        backend: str,
        device: int,
        isa: bytes,
    ) -> None:
        given = {p.name: value for p, value in zip(step.parameters, values, strict=True)}
        options = NativeOptions(
            {
                p.name: checked(step.title(given), p.name, p.converter(), given[p.name])
                for p in step.parameters
                if given[p.name] is not None
            }
        )
        forms = [
            bridge.PYOPS_TORCH_UNWANTED
            if name not in needs
            else bridge.PYOPS_TORCH_CHANNELS_LAST
            if channels_last and step.is_image(name)
            else bridge.PYOPS_TORCH_CONTIGUOUS
            for name in step.results
        ]
        fields = {
            "name": ffi.new("char[]", step.name.encode()),
            "options": options.array,
            "option_count": len(options.array),
            "forms": forms,
            "backend": BACKENDS.get(backend, lib.PYOPS_BACKEND_AUTO),
            "device": device,
            "cpu_isa": ffi.new("char[]", isa),
        }
        struct = ffi.new("pyops_torch_recipe *", fields)
        self.address, self._memory = int(ffi.cast("intptr_t", struct)), (struct, fields, options)


_recipe = lru_cache(maxsize=1024)(_Recipe)


class Kernel:
    """Runs a pass on real tensors. Nothing is recorded, and the options hold no symbols.

    It has a private operator, because the stable ABI cannot carry the `Scalar` of a public one, and
    because the choice of backend, the counts and pyops' exceptions live in Python.
    """

    def __init__(self, step: Pass) -> None:
        self._step = step
        arguments = "".join(f", Tensor? {name}" for name in step.arguments)
        results = ", ".join(["Tensor"] * len(step.results))
        PRIVATE.define(f"{step.name}(int recipe{arguments}) -> ({results})")
        PRIVATE.impl(step.name, torch.library.fallthrough_kernel, "Autograd")
        for key in DISPATCH_KEYS:
            check(bridge.pyops_torch_serve_pass(f"_pyops::{step.name}".encode(), key.encode()))
        self._operator = getattr(torch.ops._pyops, step.name).default._op
        self._names = [p.name for p in step.parameters]
        self._numbers = [p.name for p in step.parameters if p.kind == lib.PYOPS_KIND_NUMBER]

    def __call__(
        self,
        arguments: Sequence[Any],
        options: Options,
        needs: tuple[str, ...],
        channels_last: bool,
    ) -> tuple[Any, ...]:
        """Return a tensor for each needed result, and None for each other."""
        options = {**options, "deterministic": torch._C._get_deterministic_algorithms()}
        for name in self._numbers:
            if type(options[name]) is float:  # As keys, -0.0 would equal 0.0, and NaN nothing.
                options[name] = number(options[name])
        backend = options["backend"]
        device = default_device(backend).id if backend == "xpu" else 0
        values = tuple(map(options.get, self._names))
        recipe = _recipe(self._step, values, needs, channels_last, backend, device, cpu_isa())
        try:
            results = self._operator(recipe.address, *arguments)
        except RuntimeError:
            status, message = take_failure()
            title = self._step.title(options)
            _check_tensors(title, dict(zip(self._step.arguments, arguments, strict=True)))
            if not status:
                raise
        else:
            return results if type(results) is tuple else (results,)
        _refuse(status, message if message.startswith(title) else f"{title}: {message}")


def _refuse(status: int, message: str) -> NoReturn:
    """Raise the exception for a status. It carries the status, which tells it from a bug's."""
    error: Any = (OutOfMemoryError if status == lib.PYOPS_ERROR_MEMORY else EXCEPTIONS[status])(
        message
    )
    error.pyops_status = status
    try:
        raise error from None
    finally:
        del error  # Its traceback holds this frame, and the cycle would hold the caller's tensors.


def _check_tensors(title: str, tensors: dict[str, Tensor | None]) -> None:
    """Name the tensor that is at fault, where the dispatcher or the bridge cannot."""
    given = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    first, home = given[0][0], given[0][1].device
    for name, tensor in given:
        subject, dtype = f"{title}: {name}", str(tensor.dtype).removeprefix("torch.")
        if tensor.layout != torch.strided or tensor.is_nested:
            _refuse(lib.PYOPS_ERROR_TYPE, f"{subject} must be a dense tensor, got {tensor.layout}")
        if dtype not in DTYPES:
            _refuse(lib.PYOPS_ERROR_TYPE, f"{subject} has the unsupported dtype {dtype}")
        if tensor.device.type not in ("cpu", "cuda"):
            _refuse(lib.PYOPS_ERROR_VALUE, f"{subject} must be on cpu or cuda, got {tensor.device}")
        if tensor.device != home:
            _refuse(
                lib.PYOPS_ERROR_VALUE, f"{subject} is on {tensor.device}, but {first} is on {home}"
            )
