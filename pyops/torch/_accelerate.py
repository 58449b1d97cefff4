"""Run a block of a model on pyops, by a torch function mode that swaps calls for stand-ins.

A mode taxes every call, but nothing cheaper is bound to a block. Replacing attributes misses
built-in functions that were imported by name. A dispatch key stops higher-order operators such as
`torch.cond`, and is not part of the key of `torch.compile`'s cache.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial, update_wrapper, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C._functorch import CInterpreter, peek_interpreter_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

import pyops
from pyops._arrays.torch import PLAIN_TYPES
from pyops.torch import _served
from pyops.torch._eager import is_transformed
from pyops.torch._run import EMPTY, INVALID, NO_BACKEND, REASONS, Run, blocks

_Function = TypeVar("_Function", bound=Callable[..., Any])
_TRANSFORM = "transform"
_NUMPY_NAMES = frozenset({"a", "axis", "x", "x1", "x2"})  # which PyTorch takes for its own


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _serves_cuda() -> bool:
    """A backend that was asked for by name gets its call, and says so if it cannot run."""
    return _served.has_cuda() or pyops.get_backend() != "auto"


def _may_be_empty(tensor: Tensor) -> bool:
    """Compiled code cannot ask about a size that depends on data, as that of `x[mask]` does."""
    if not is_compiling():
        return tensor.numel() == 0
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return not guard_or_false(tensor.numel() != 0)


def _unfit(tensor: Tensor) -> str | None:
    if type(tensor) not in PLAIN_TYPES:
        return "tensor subclass"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "layout"
    if not (tensor.is_cpu or (tensor.is_cuda and _serves_cuda())):
        return NO_BACKEND
    if _may_be_empty(tensor):
        return EMPTY
    # A tangent cannot be seen while compiling.
    if forward_ad._current_level >= 0 and (
        is_compiling() or forward_ad.unpack_dual(tensor).tangent is not None
    ):
        return _TRANSFORM
    return None


def _accepts(stand_in: _served.StandIn, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(stand_in).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _attempt(
    stand_in: _served.StandIn, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor | str:
    """Return the result, or the reason why PyTorch must get the call."""
    if isinstance(peek_interpreter_stack(), CInterpreter) if is_compiling() else is_transformed():
        return _TRANSFORM
    if "out" in kwargs:
        return "out"
    for value in (*args, *kwargs.values()):
        reason = _unfit(value) if isinstance(value, Tensor) else None
        if reason is not None:
            return reason
    if is_compiling():
        return stand_in(*args, **kwargs) if _NUMPY_NAMES.isdisjoint(kwargs) else INVALID
    try:
        return stand_in(*args, **kwargs)
    except (ValueError, TypeError, IndexError, NotImplementedError) as error:
        # Only a kernel's refusal, or a call in another form, is a reason. A bug must be seen.
        if hasattr(error, "pyops_status"):
            return REASONS[error.pyops_status]
        if _accepts(stand_in, args, kwargs):
            raise
        return INVALID


class _Takeover(TorchFunctionMode):
    def __init__(self, run: Run | None) -> None:
        super().__init__()
        self.run = run

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Every PyTorch call of the block passes here, and nearly all end with this one test.
        if getattr(func, "__name__", None) not in _served.NAMES:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        found = _served.find(func, args, kwargs)
        if found is not None:
            name, stand_in = found
            result = _attempt(stand_in, args, kwargs)
            if not isinstance(result, str):
                return result
            if not is_compiling() and self.run:  # a count would be compiled in as a constant
                self.run._skip(name, result)
        return func(*args, **kwargs)


class _Block:
    def __enter__(self) -> Run:
        pyops.get_backend()  # a bad PYOPS_BACKEND is an error, not a reason to skip every call
        run = Run()
        self._mode = cast(AbstractContextManager[Any], _Takeover(run))
        self._mode.__enter__()
        blocks.open.append(run)
        return run

    def __exit__(self, *failure: Any) -> None:
        blocks.open.pop()
        self._mode.__exit__(*failure)

    def __call__(self, function: _Function) -> _Function:
        if inspect.isfunction(function):  # It may be about to become a method.

            @wraps(function)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return _accelerated(function, *args, **kwargs)

            return cast(_Function, wrapper)
        # Unlike a closure, this is copied and pickled with the layer that a method is bound to.
        return cast(
            _Function, update_wrapper(partial(_accelerated, function), function, updated=())
        )


def _accelerated(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Compiled code cannot make a Run, and nobody would read this one.
    with cast(AbstractContextManager[Any], _Takeover(None)) if is_compiling() else _Block():
        return function(*args, **kwargs)


def accelerate() -> _Block:
    """Run PyTorch's sampling operators on pyops, inside a `with` block on this thread.

    This takes over the same calls as `enable`, and `torch.compile` sees it. Their backward passes
    run on pyops too, also after the block. A call that pyops cannot serve goes to PyTorch. Every
    PyTorch call in the block takes a few microseconds longer.

    Returns
    -------
    context manager
        It gives a `Run`, and is a decorator too.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> model = torch.nn.Upsample(scale_factor=2, mode="bilinear")
    >>> with pyops.torch.accelerate() as run:
    ...     result = model(torch.ones(1, 3, 8, 8))
    >>> run
    Run(calls=Counter({'upsample_bilinear': 1}), skipped=Counter())
    """
    return _Block()
