"""A call without its data: libpyops checks it, and tells the shapes and types of its results."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from pyops._arrays.view import DTYPE_NAMES, RefusedError, Shape, Tensor, View, known_dtype
from pyops._backends import HOST
from pyops._core.options import NativeOptions
from pyops._core.record import Options, Pass
from pyops._library import check, ffi, lib


class Outline(NamedTuple):
    shape: Shape
    dtype: str


def own_options(step: Pass, options: Options) -> dict[str, Hashable]:
    """Check the options of a pass, and give None for those that may be unset, as rules expect."""
    return {p.name: None for p in step.parameters if p.nullable} | step.convert(options)


def outline(step: Pass, arguments: Mapping[str, Outline], options: Options) -> dict[str, Outline]:
    """Raise what the call would, or else describe the results that it can give."""
    tensors = {}
    for name, (shape, dtype) in arguments.items():
        try:
            tensors[name] = Tensor(View.dense(shape, known_dtype(dtype), HOST))
        except RefusedError as error:
            raise error.about(step.title(options), name) from None
    pointers = [tensors[name].struct if name in tensors else ffi.NULL for name in step.arguments]
    named = NativeOptions(step.convert(options))
    layouts, plan = ffi.new("pyops_layout[]", len(step.results)), ffi.new("pyops_plan **")
    array = named.array
    check(lib.pyops_plan_create(step.name.encode(), array, len(array), pointers, layouts, plan))
    lib.pyops_plan_destroy(plan[0])
    results = zip(step.results, layouts, strict=True)
    return {name: _outline_of(layout) for name, layout in results if layout.ndim >= 0}


def _outline_of(layout: Any) -> Outline:
    shape = tuple(ffi.unpack(layout.shape, layout.ndim))
    return Outline(shape, DTYPE_NAMES[layout.dtype.code, layout.dtype.bits])
