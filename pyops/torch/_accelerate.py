"""Run an unmodified model on pyops, by a torch function mode that swaps calls for stand-ins.

A mode taxes every call, but nothing cheaper does its job. Replacing attributes misses built-in
functions that were imported by name. A dispatch key stops higher-order operators such as
`torch.cond`, and is not part of the key of `torch.compile`'s cache.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

import pyops
from pyops.torch import _library as lib
from pyops.torch import _stand_ins
from pyops.torch._operator import PLAIN_TYPES, is_transformed

# How pyops, a stand-in or an operator's schema turns a call down. A device fault is not among them.
_REFUSALS = (ValueError, TypeError, IndexError, AttributeError, RuntimeError)
_FAULTS = (pyops.BackendError, torch.OutOfMemoryError)


@dataclass
class Run:
    """What happened inside an `accelerate` block.

    Attributes
    ----------
    calls : collections.Counter
        The forward calls that pyops ran, by the name of its function.
    skipped : collections.Counter
        The calls that it left to PyTorch, by the same names.
    """

    calls: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)


@cache
def _has_cuda() -> bool:
    return "cuda" in pyops.available_backends()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _serves_cuda() -> bool:
    """A backend that was asked for by name gets its call, and says so if it cannot run."""
    return _has_cuda() or pyops.get_backend() != "auto"


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and (tensor.is_cpu or (tensor.is_cuda and _serves_cuda()))
        and tensor.numel() > 0
        and not lib.has_tangent(tensor)
    )


def _attempt(
    stand_in: Callable[..., Tensor | None], args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor | None:
    if not is_compiling() and is_transformed():
        return None
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and not _is_ordinary(value):
            return None
    try:
        return stand_in(*args, **kwargs)
    except _FAULTS:
        raise
    except _REFUSALS:
        return None


class _Takeover(TorchFunctionMode):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Every PyTorch call of the block passes here, and nearly all end with this one test.
        if getattr(func, "__name__", None) not in _stand_ins.NAMES:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        found = _stand_ins.find(func, kwargs)
        if found is not None:
            name, stand_in = found
            result = _attempt(stand_in, args, kwargs)
            if result is not None:
                return result
            if not is_compiling():  # a count would be compiled in as a constant
                self.run.skipped[name] += 1
        return func(*args, **kwargs)


@contextmanager
def accelerate() -> Iterator[Run]:
    """Run PyTorch's sampling operators on pyops, inside a `with` block on this thread.

    This takes over `grid_sample`, bilinear and trilinear `interpolate`, `max_unpool`, `cross` and
    torchvision's `deform_conv2d`, however the model imported them. Their backward passes run on
    pyops too, also after the block. A call that pyops cannot serve goes to PyTorch.

    Yields
    ------
    Run
        The counts of calls taken over and of calls left to PyTorch.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> model = torch.nn.Upsample(scale_factor=2, mode="bilinear")
    >>> with pyops.torch.accelerate() as run:
    ...     result = model(torch.ones(1, 3, 8, 8))
    >>> run
    Run(calls=Counter({'upsample_bilinear': 1}), skipped=Counter())
    """
    pyops.get_backend()  # a bad PYOPS_BACKEND is an error, not a reason to skip every call
    run = Run()
    lib.tallies.open.append(run.calls)
    try:
        with _Takeover(run):
            yield run
    finally:
        lib.tallies.open.pop()
