"""SciPy's rules for arguments, with its types of error and its words for them."""

import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pyops._arrays.view import Array, Shape
from pyops._core.arguments import numpy_argument
from pyops.ndimage._arrays import empty, namespace

# For each mode, how the coefficients go on past an edge.
EXTENSIONS = {
    "constant": "mirror",
    "mirror": "mirror",
    "wrap": "mirror",
    "reflect": "reflect",
    "grid-mirror": "reflect",
    "grid-wrap": "wrap",
    "nearest": "edge",
    "grid-constant": "fill",
}

_TYPES = type, np.dtype, str  # the ways to give `output` as a type


class Spline(NamedTuple):
    """How a real image is read between its pixels and past its edges."""

    order: int
    mode: str
    cval: float
    prefilter: bool

    @property
    def filters(self) -> bool:
        return self.prefilter and self.order > 1

    @property
    def interpolates(self) -> bool:
        """Whether it passes through the pixels."""
        return self.prefilter or self.order < 2


def as_array(caller: str, name: str, values: Any, xp: Any = None) -> Array:
    """Convert to the library `xp`, or else leave CuPy's arrays as they are."""
    if namespace(values) is not np:
        return values.get() if xp is np else values
    array = values if type(values) is np.ndarray else numpy_argument(caller, name, values)
    return array if xp is None else xp.asarray(array)


def check_order(caller: str, order: Any, lowest: int = 0) -> int:
    try:
        if lowest <= order <= 5:
            return operator.index(order)
    except TypeError:
        raise TypeError(f"{caller}: order must be an integer, got {order!r}") from None
    raise RuntimeError(f"{caller}: spline order not supported: {order} is not {lowest} to 5")


def real(caller: str, name: str, value: Any) -> float:
    try:
        if not isinstance(value, (str, bytes)):
            return float(value)
    except TypeError:
        pass
    raise TypeError(f"{caller}: {name} must be a real number, got {value!r}")


def check_mode(caller: str, mode: Any) -> str:
    if not isinstance(mode, str) or mode not in EXTENSIONS:
        known = ", ".join(map(repr, EXTENSIONS))
        raise RuntimeError(f"{caller}: boundary mode not supported: {mode!r} is none of {known}")
    return mode


def check_type(caller: str, name: str, array: Array) -> None:
    if array.dtype.kind not in "biu" and array.dtype.char not in "fd":
        raise NotImplementedError(f"{caller}: data type not supported: {name} is {array.dtype}")


def check_ranks(caller: str, *shapes: Shape) -> None:
    if not all(map(len, shapes)):
        raise RuntimeError(f"{caller}: input and output rank must be > 0")


def per_axis(caller: str, name: str, value: Any, rank: int) -> list[Any]:
    if namespace(value) is not np:
        value = value.get()
    is_scalar = isinstance(value, (float, int, str)) or not np.iterable(value)
    values = [value] * rank if is_scalar else list(value)
    if len(values) != rank:
        raise RuntimeError(
            f"{caller}: sequence argument must have length equal to input rank, "
            f"but {name} has {len(values)} for {rank} axes"
        )
    return values


def make_output(caller: str, output: Any, input: Array, shape: Shape) -> Array:
    """Return the array that receives the result."""
    shape, is_complex = tuple(map(operator.index, shape)), input.dtype.kind == "c"
    if min(shape, default=0) < 0:
        raise ValueError(f"{caller}: the output's shape must not be negative, got {shape}")
    if output is None:
        return empty(input, shape, input.dtype.newbyteorder("="))
    if isinstance(output, (type, np.dtype)):
        dtype = np.dtype(output)
        if is_complex and dtype.kind != "c":
            warnings.warn("promoting specified output dtype to complex", stacklevel=3)
            dtype = np.promote_types(dtype, np.complex64)
        return empty(input, shape, dtype)
    if isinstance(output, str):
        if not np.issubdtype(np.dtype(output), np.number):
            raise RuntimeError(f"{caller}: output must have numeric dtype, got {output!r}")
        output = empty(input, shape, np.dtype(output))
    if namespace(output) is not namespace(input):
        raise TypeError(f"{caller}: output must be a CuPy array if input is one, and only then")
    output = namespace(input).asarray(output)
    if output.shape != shape:
        raise RuntimeError(f"{caller}: output shape not correct: {output.shape} is not {shape}")
    if isinstance(output, np.ndarray) and not output.flags.writeable:
        raise ValueError(f"{caller}: output array is read-only")
    if is_complex and output.dtype.kind != "c":
        raise RuntimeError(f"{caller}: output must have complex dtype, got {output.dtype}")
    return output


def apart_from(output: Any, array: Array) -> Array:
    """Return a copy of `array` if it may overlap the caller's `output`, and otherwise itself."""
    if output is None or isinstance(output, _TYPES):
        return array
    xp = namespace(array)
    return array.copy() if xp.may_share_memory(xp.asarray(output), array) else array


def resample(
    caller: str,
    input: Array,
    out: Array,
    options: tuple[int, Any, Any, Any],
    run: Callable[[Array, Array, Spline], None],
) -> Array:
    """Call `run` with the real input and its output, or with each part of a complex one.

    `options` are the fields of a `Spline`, as the user gave them.
    """
    order, mode, cval, prefilter = options
    mode = check_mode(caller, mode)
    parts = [(input, out, cval)]
    if input.dtype.kind == "c":
        parts = [(input.real, out.real, np.real(cval)), (input.imag, out.imag, np.imag(cval))]
    for source, target, fill in parts:
        check_type(caller, "input", source)
        check_type(caller, "output", target)
        spline = Spline(order, mode, real(caller, "cval", fill), bool(prefilter))
        if out.size > 0 and input.size == 0:
            raise NotImplementedError(f"{caller}: input is empty, but the output is not")
        if out.size > 0:
            run(source, target, spline)
    return out
