"""Python values as the fields of C option structs. Their ranges are checked by libpyops."""

import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

Ints: TypeAlias = int | Sequence[int]
Floats: TypeAlias = float | Sequence[float]

_T = TypeVar("_T")


def choice(caller: str, name: str, value: object, valid: Mapping[str, int]) -> int:
    if isinstance(value, str) and value in valid:
        return valid[value]
    raise ValueError(
        f"{caller}: {name} must be one of {', '.join(map(repr, valid))}, got {value!r}"
    )


def flag(caller: str, name: str, value: Any) -> bool:
    if value is True or value is False:
        return value is True
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise ValueError(f"{caller}: {name} must be True or False, got {value!r}")


def integer(caller: str, name: str, value: Any) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise ValueError(f"{caller}: {name} must be an integer, got {value!r}") from None
    if not -(2**63) <= whole < 2**63:
        raise ValueError(f"{caller}: {name} must fit in 64 bits, got {whole}")
    return whole


def real(caller: str, name: str, value: Any) -> float:
    if not isinstance(value, (str, bytes, complex, np.complexfloating)):
        try:
            return float(value)
        except (TypeError, OverflowError):
            pass
    raise ValueError(f"{caller}: {name} must be a real number, got {value!r}")


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list)) or getattr(value, "ndim", 0) > 0


def integers(caller: str, name: str, values: Any) -> tuple[int, ...]:
    if not _is_sequence(values):
        raise ValueError(f"{caller}: {name} must be a sequence of integers, got {values!r}")
    return tuple([integer(caller, name, value) for value in values])


def per_axis(
    caller: str, name: str, value: Any, dims: int, convert: Callable[[str, str, Any], _T]
) -> tuple[_T, ...]:
    """Take one value for all spatial axes, or one for each."""
    if not _is_sequence(value):
        return (convert(caller, name, value),) * dims
    if len(value) != dims:
        raise ValueError(f"{caller}: {name} must be one number or {dims} of them, got {value!r}")
    return tuple([convert(caller, name, item) for item in value])


def window(
    caller: str, dims: int, kernel_size: Ints, stride: Ints | None, padding: Ints
) -> tuple[tuple[int, ...], ...]:
    """Take the windows of pooling, which by default lie side by side."""
    kernel = per_axis(caller, "kernel_size", kernel_size, dims, integer)
    steps = kernel if stride is None else per_axis(caller, "stride", stride, dims, integer)
    return kernel, steps, per_axis(caller, "padding", padding, dims, integer)


class _Distinct(float):
    """Equals only itself, so that the plans for -0.0 and 0.0 stay apart."""

    __eq__, __hash__ = object.__eq__, object.__hash__


_NEGATIVE_ZERO = _Distinct(-0.0)


def fill(caller: str, value: Any) -> tuple[float, int]:
    """Split a fill value into a double and what a 64-bit label has beyond it."""
    if type(value) is int and value == 0:
        return 0.0, 0
    rounded = real(caller, "fill_value", value)
    if math.isnan(rounded):  # Only the same NaN object finds its plan again.
        return math.nan, 0
    if rounded == 0 and math.copysign(1, rounded) < 0:
        return _NEGATIVE_ZERO, 0
    if 2**53 <= abs(rounded) <= 2**64 and isinstance(value, numbers.Integral):
        return rounded, int(value) - int(rounded)
    return rounded, 0
