"""A pass as a custom call of XLA's, which libpyops_jax serves."""

import ctypes
import os
import re
from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from pyops._backends import BACKENDS, choose, cpu_isa, default_device
from pyops._core.outline import Outline, outline, own_options
from pyops._core.record import Options, Pass
from pyops._library import ffi, lib, open_library

_TARGET = "pyops"
_bridge = open_library("libpyops_jax.so")
for _platform, _handler in ("cpu", _bridge.pyops_jax_on_host), ("CUDA", _bridge.pyops_jax_on_gpu):
    _address = ctypes.c_void_p(int(ffi.cast("uintptr_t", _handler)))
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_address), _platform)

_DETERMINISM = re.compile(
    r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=true|=1)?(\s|$)", re.IGNORECASE
)


class Place(NamedTuple):
    """Where and how a call runs. Its derivatives run in the same way."""

    backend: str
    device: int
    cpu_isa: str
    deterministic: bool

    @staticmethod
    def chosen(backend: str | None) -> "Place":
        name = choose("pyops.jax", backend)
        deterministic = bool(_DETERMINISM.search(os.environ.get("XLA_FLAGS", "")))
        return Place(name, default_device(name).id, os.fsdecode(cpu_isa()), deterministic)


class Call(NamedTuple):
    """Everything about a call but its arrays. It is the one parameter of the primitives."""

    step: Pass
    items: tuple[tuple[str, Hashable], ...]
    place: Place
    names: tuple[str, ...]
    """Of the operands."""
    needs: tuple[str, ...]
    """The results, in the pass's order."""

    @staticmethod
    def of(step: Pass, names: Collection[str], options: Options, needs: Collection[str]) -> "Call":
        place = options["place"]
        own = own_options(step, {**options, "deterministic": place.deterministic})
        wanted = tuple(name for name in step.results if name in needs)
        return Call(step, tuple(own.items()), place, tuple(names), wanted)

    @property
    def options(self) -> Options:
        return {**dict(self.items), "place": self.place}

    def __repr__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in self.items if value is not None]
        return f"{self.step.name}({', '.join([*self.names, *shown])}) -> {', '.join(self.needs)}"

    def results(self, arguments: dict[str, Any]) -> dict[str, Outline]:
        """Check the call for anything that has shapes and dtypes, and describe what it needs."""
        outlines = [(name, Outline(a.shape, a.dtype.name)) for name, a in arguments.items()]
        described = _described(self, tuple(outlines))
        return {name: described[name] for name in self.needs}


@lru_cache(maxsize=1024)
def _described(call: Call, arguments: tuple[tuple[str, Outline], ...]) -> dict[str, Outline]:
    return outline(call.step, dict(arguments), call.options)


def lower(context: Any, *operands: Any, call: Call) -> Sequence[Any]:
    step, place = call.step, call.place
    results = call.results(dict(zip(call.names, context.avals_in, strict=True))).values()
    custom_call = jax.ffi.ffi_lowering(_TARGET, result_types=[_type(*each) for each in results])
    written: Any = custom_call(
        context,
        *operands,
        name=step.name,
        options={name: _attribute(value) for name, value in call.items if value is not None},
        arguments=_bits(step.arguments, call.names),
        results=_bits(step.results, call.needs),
        backend=np.int32(BACKENDS.get(place.backend, lib.PYOPS_BACKEND_AUTO)),
        device=np.int32(place.device),
        cpu_isa=place.cpu_isa,
    )
    # Indices are written in 64 bits, which JAX has only if it was asked to.
    types = [_type(aval.shape, aval.dtype) for aval in context.avals_out]
    pairs = zip(written, types, strict=True)
    return [value if value.type == to else stablehlo.convert(to, value) for value, to in pairs]


def _type(shape: Sequence[int], dtype: Any) -> Any:
    return ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(np.dtype(dtype)))


def _bits(names: Sequence[str], present: Collection[str]) -> np.int32:
    return np.int32(sum(1 << index for index, name in enumerate(names) if name in present))


def _attribute(value: Any) -> Any:
    """Give a word as it is, and numbers in the 64 bits that a pyops_option has."""
    if isinstance(value, str):
        return value
    items = value if type(value) is tuple else (value,)
    if items and isinstance(items[0], float):
        return np.array(value, np.float64)[()]
    return np.array(value, np.uint64 if max(items, default=0) >= 2**63 else np.int64)[()]
