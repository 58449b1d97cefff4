"""The one way from Python arrays to a C function and back."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from pyops._arrays import LIBRARIES, adopt, dlpack, library_of
from pyops._arrays.view import Array, RefusedError, Shape, View
from pyops._backends import HOST, Device, choose, cpu_isa, default_device
from pyops._plan import Operator, Plan

Needs: TypeAlias = str | Collection[str] | None

NEW = object()
"""Stands for a result that is to be allocated. None stands for one that is not wanted."""


@functools.lru_cache(maxsize=1024)
def _idle_plans(key: Hashable) -> list[Plan]:
    """A plan costs several small calls to build. A call holds its own while it runs."""
    return []


def call(
    operator: Operator,
    arrays: tuple[Array, ...],
    options: tuple[Any, ...],
    outs: tuple[Any, ...],
    backend: str | None,
    shape: Shape | None = None,
) -> list[Array]:
    """Run an operator, and return its results in the library of its first argument.

    `options` are the fields of its C struct. `outs` has NEW, None or an array for each result.
    `shape` is that of the result, for the backward passes that are told it.
    """
    backend = choose(operator.name, backend)
    target = None if backend == "auto" else default_device(backend)
    given: Sequence[Any] = arrays + outs
    lead, borrowing = type(arrays[0]), False
    for array in given:
        if lead not in LIBRARIES or not (type(array) is lead or array is None or array is NEW):
            given, borrowing = _adopt(operator, given)
            break

    key: list[Any] = [operator, options, shape, target, cpu_isa()]
    pointers = []
    inspected: list[Any] = []
    for array in given:
        if array is None or array is NEW:
            key.append(array)
        else:
            library = LIBRARIES[type(array)]
            try:
                layout, pointer, array = library.inspect(array)
            except RefusedError as error:
                raise error.about(operator.name, _name(operator, len(inspected))) from None
            key += library, layout
            pointers.append(pointer)
        inspected.append(array)

    idle = _idle_plans(tuple(key))
    try:
        plan = idle.pop()
    except IndexError:
        plan = None
    plan = plan or _make_plan(operator, options, inspected, shape, target)
    for index in plan.outs:
        if not LIBRARIES[type(given[index])].is_writable(given[index]):
            raise ValueError(f"{operator.name}: out must be writable")

    results = plan.run(pointers, outs)
    if borrowing:  # Their owners know nothing of this stream, and may reuse them at once.
        plan.wait()
    idle.append(plan)
    for index in plan.outs:
        LIBRARIES[type(given[index])].written(given[index], inspected[index])
    return results


def _name(operator: Operator, index: int) -> str:
    return operator.arguments[index] if index < len(operator.arguments) else "out"


def _adopt(operator: Operator, given: Sequence[Any]) -> tuple[list[Any], bool]:
    """Give every array a library, and say whether any was borrowed from another one on a GPU."""
    adopted: list[Any] = []
    lead, stream, borrowing = library_of(given[0]), 0, False
    for index, array in enumerate(given):
        name = _name(operator, index)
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
                device = library.view(library.inspect(array)[2]).device
                on_gpu = device.backend == "cuda"
                if index == 0 and on_gpu:
                    stream = library.stream(device)
            if library is None or (on_gpu and library is not lead):
                array = adopt(array, stream, name in operator.floating)
                borrowing |= on_gpu
        except RefusedError as error:
            raise error.about(operator.name, name) from None
        adopted.append(array)
    return adopted, borrowing


def _make_plan(
    operator: Operator,
    options: tuple[Any, ...],
    arrays: Sequence[Any],
    shape: Shape | None,
    target: Device | None,
) -> Plan:
    views: list[Any] = []
    for index, array in enumerate(arrays):
        name = _name(operator, index)
        try:
            if array is None and name not in ("out", *operator.optional):
                raise RefusedError(TypeError, "must be an array, got NoneType")
            absent = array is None or array is NEW
            view = None if absent else LIBRARIES[type(array)].view(array)
            if view and views and view.device != views[0].device:
                first = f"{operator.arguments[0]} is on {views[0].device}"
                raise RefusedError(ValueError, f"is on {view.device}, but {first}")
        except RefusedError as error:
            raise error.about(operator.name, name) from None
        views.append(view)

    home, count = views[0].device, len(operator.arguments)
    if shape is not None and views[count] and views[count].shape != shape:
        expected = f"out must have input_shape {shape}"
        raise ValueError(f"{operator.name}: {expected}, got shape {views[count].shape}")
    if target is None or (home != HOST and target.backend == home.backend):
        target = home
    plan = Plan(operator, options, views[:count], LIBRARIES[type(arrays[0])], home, target)
    outs: list[View | bool] = [views[i] or arrays[i] is NEW for i in range(count, len(arrays))]
    plan.add_results(outs, shape or ())
    return plan


def single(out: Array | None) -> tuple[Any]:
    """The `outs` of an operator with one result."""
    return (NEW if out is None else out,)


def gradients(
    caller: str,
    arguments: Mapping[str, Array | None],
    needs: Needs,
    out: Mapping[str, Array] | None,
) -> tuple[Any, ...]:
    """The `outs` of a backward pass, with a gradient for each of `arguments`."""
    wanted: Any = arguments if needs is None else (needs,) if isinstance(needs, str) else needs
    if needs is not None and (
        not isinstance(wanted, Collection)
        or not all(isinstance(name, str) and name in arguments for name in wanted)
    ):
        valid = ", ".join(map(repr, arguments))
        raise ValueError(f"{caller}: needs must name some of {valid}, got {needs!r}")
    outs = {
        name: NEW if array is not None and name in wanted else None
        for name, array in arguments.items()
    }
    if out is not None:
        if not isinstance(out, Mapping):
            raise TypeError(f"{caller}: out must map names to arrays, got {type(out).__name__}")
        for name, array in out.items():
            if name not in outs or (array is not None and outs[name] is None):
                valid = ", ".join(repr(name) for name in outs if outs[name] is not None)
                raise ValueError(f"{caller}: out has {name!r}, but the gradients are {valid}")
            if array is not None:
                outs[name] = array
    return tuple(outs.values())
