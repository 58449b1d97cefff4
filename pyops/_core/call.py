"""The adapter for plain arrays: from NumPy's, CuPy's or any others to a pass and back."""

import functools
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from numpy import ndarray

from pyops._arrays import LIBRARIES, adopt, dlpack, library_of
from pyops._arrays.recycling import make_room
from pyops._arrays.view import Array, RefusedError, View
from pyops._backends import HOST, Device, choose, cpu_isa, default_device
from pyops._core.plan import Plan
from pyops._core.record import Operator, Options, Pass
from pyops._library import ffi

Needs: TypeAlias = str | Collection[str] | None

NEW = object()
"""Stands for a result that is to be allocated. None stands for one that is not wanted."""

_NULL = ffi.NULL


def single(
    step: Pass, arrays: tuple[Array, ...], options: Options, out: Array, backend: str | None
) -> Array:
    """Run a pass that has one result."""
    return call(step, arrays, options, (NEW if out is None else out,), backend)[0]


def gradients(
    operator: Operator,
    arrays: tuple[Array, ...],
    options: Options,
    needs: Needs,
    out: Mapping[str, Array] | None,
    backend: str | None,
) -> list[Array]:
    """Run a backward pass that has a gradient for each argument after grad_output."""
    step = operator.backward
    outs = tuple([None if array is None else NEW for array in arrays[1:]])
    if needs is not None or out is not None:
        outs = _select(step.title(options), dict(zip(step.results, outs, strict=True)), needs, out)
    return call(step, arrays, options, outs, backend)


def _select(caller: str, outs: dict[str, Any], needs: Needs, out: Any) -> tuple[Any, ...]:
    """Strike the gradients that are not needed, and put in the caller's own arrays."""
    wanted: Any = outs if needs is None else (needs,) if isinstance(needs, str) else needs
    if not isinstance(wanted, Collection) or not all(
        isinstance(name, str) and name in outs for name in wanted
    ):
        valid = ", ".join(map(repr, outs))
        raise ValueError(f"{caller}: needs must name some of {valid}, got {needs!r}")
    for name in outs:
        if name not in wanted:
            outs[name] = None
    if out is not None and not isinstance(out, Mapping):
        raise TypeError(f"{caller}: out must map names to arrays, got {type(out).__name__}")
    for name, array in (out or {}).items():
        if name not in outs or (array is not None and outs[name] is None):
            valid = ", ".join(repr(name) for name in outs if outs[name] is not None)
            raise ValueError(f"{caller}: out has {name!r}, but the gradients are {valid}")
        if array is not None:
            outs[name] = array
    return tuple(outs.values())


@functools.lru_cache(maxsize=1024)
def _idle_plans(key: Hashable) -> list[Plan]:
    """A plan costs several small calls to build, and less than one to reshape.

    A call holds its own while it runs.
    """
    return []


@functools.lru_cache(maxsize=64)
def _short_way(lead: type) -> Callable[..., list[Array] | None] | None:
    """Find what runs calls natively whose first argument has this type, if anything does."""
    torch = sys.modules.get("torch")
    if not torch or lead not in (torch.Tensor, torch.nn.Parameter):
        return None
    try:
        from pyops._core.tensor_call import call_natively
    except ImportError:  # The plain functions need neither the bridge nor a recent PyTorch.
        return None
    return call_natively


def call(
    step: Pass,
    arrays: tuple[Array, ...],
    options: Options,
    outs: tuple[Any, ...],
    backend: str | None,
) -> list[Array]:
    """Run a pass, and return its results in the library of its first argument.

    `outs` has NEW, None or an array for each result.
    """
    caller = step.title(options)
    backend = choose(caller, backend)
    target = None if backend == "auto" else default_device(backend)
    lead: Any = type(arrays[0])
    short = lead is not ndarray and not target and _short_way(lead)
    if short and (results := short(step, arrays, options, outs)):
        return results

    given: Sequence[Any] = arrays + outs
    known, borrowing = lead in LIBRARIES, False
    for array in given:
        cls = type(array)
        if not (known and (cls is lead or cls is ndarray or array is None or array is NEW)):
            given, borrowing = _adopt(step, options, given)
            break

    key, sizes = step.key(options)
    key += step, target, cpu_isa()
    pointers = []
    inspected: list[Any] = []
    for array in given:
        if array is None or array is NEW:
            key.append(array)
            pointers.append(_NULL)
        else:
            library = LIBRARIES[type(array)]
            try:
                kind, geometry, pointer, array = library.inspect(array)
            except RefusedError as error:
                raise error.about(caller, _name(step, len(inspected))) from None
            key += library, kind
            sizes.append(geometry)
            pointers.append(pointer)
        inspected.append(array)

    idle = _idle_plans(tuple(key))
    try:
        plan = idle.pop()
    except IndexError:
        plan = None
    plan = plan or _make_plan(step, options, inspected, target)
    if sizes != plan.sizes:
        plan.reshape(sizes)
    for index in plan.outs:
        if not LIBRARIES[type(given[index])].is_writable(given[index]):
            raise ValueError(
                f"{caller}: out must be writable; an array that comes by DLPack must say so by "
                "version 1 of it, and must not be exported as a copy"
            )

    try:  # As `with_room` does, whose own call would slow a small one.
        results = plan.run(pointers, outs)
    except MemoryError as error:
        if not make_room(error):
            raise
        results = plan.run(pointers, outs)
    if borrowing:  # Their owners know nothing of this stream, and may reuse them at once.
        plan.wait(caller)
    idle.append(plan)
    for index in plan.outs:
        LIBRARIES[type(given[index])].written(given[index], inspected[index])
    return results


def _name(step: Pass, index: int) -> str:
    return step.arguments[index] if index < len(step.arguments) else "out"


def _adopt(step: Pass, options: Options, given: Sequence[Any]) -> tuple[list[Any], bool]:
    """Give every array a library, and say whether any was borrowed from another one on a GPU."""
    adopted: list[Any] = []
    lead, stream, borrowing = library_of(given[0]), 0, False
    for index, array in enumerate(given):
        name = _name(step, index)
        try:
            if array is NEW or array is None:
                adopted.append(array)
                continue
            library, shares = library_of(array), hasattr(array, "__dlpack__")
            if name == "out" and not shares:
                raise RefusedError(TypeError, f"must be an array, got {type(array).__name__}")
            if library is None:
                on_gpu = shares and dlpack.device_of(array).backend == "cuda"
            else:
                device = library.view(library.inspect(array)[-1]).device
                on_gpu = device.backend == "cuda"
                if index == 0 and on_gpu:
                    stream = library.stream(device)
            if library is None or (on_gpu and library is not lead):
                array = adopt(array, stream, step.floating(name, options))
                borrowing |= on_gpu
        except RefusedError as error:
            raise error.about(step.title(options), name) from None
        adopted.append(array)
    return adopted, borrowing


def _make_plan(step: Pass, options: Options, arrays: Sequence[Any], target: Device | None) -> Plan:
    views: list[Any] = []
    for index, array in enumerate(arrays):
        name = _name(step, index)
        try:
            if array is None and name != "out" and name not in step.optional:
                raise RefusedError(TypeError, "must be an array, got NoneType")
            absent = array is None or array is NEW
            view = None if absent else LIBRARIES[type(array)].view(array)
            if view and views and view.device != views[0].device:
                first = f"{step.arguments[0]} is on {views[0].device}"
                raise RefusedError(ValueError, f"is on {view.device}, but {first}")
        except RefusedError as error:
            raise error.about(step.title(options), name) from None
        views.append(view)

    home, count = views[0].device, len(step.arguments)
    if target is None or (home != HOST and target.backend == home.backend):
        target = home
    outs: list[View | bool] = [views[i] or arrays[i] is NEW for i in range(count, len(arrays))]
    return Plan(step, options, views[:count], outs, LIBRARIES[type(arrays[0])], home, target)
