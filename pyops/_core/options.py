"""Python values as the named options of a pass. Their ranges are checked by libpyops."""

import math
import numbers
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pyops._library import ffi, lib

Ints: TypeAlias = int | Sequence[int]
Floats: TypeAlias = float | Sequence[float]

Converter: TypeAlias = Callable[[Any], Hashable]
"""Gives a value in the one form that all its equals share, or raises an OptionError."""


_LISTS = tuple, list
_INTEGERS, _REALS = ffi.typeof("int64_t[]"), ffi.typeof("double[]")


class OptionError(Exception):
    """A value cannot be used. The caller, who knows its name, raises a ValueError in its place."""

    def about(self, caller: str, name: str) -> ValueError:
        return ValueError(f"{caller}: {public_name(name)} {self.args[0]}")


def choice(words: Collection[str], value: object) -> str:
    if isinstance(value, str) and value in words:
        return value
    raise OptionError(f"must be one of {', '.join(map(repr, words))}, got {value!r}")


def flag(value: Any) -> bool:
    if value is True or value is False:
        return value is True
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise OptionError(f"must be True or False, got {value!r}")


def integer(value: Any) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise OptionError(f"must be an integer, got {value!r}") from None
    if not -(2**63) <= whole < 2**63:
        raise OptionError(f"must fit in 64 bits, got {whole}")
    return whole


def real(value: Any) -> float:
    if not isinstance(value, (str, bytes, complex, np.complexfloating)):
        try:
            return float(value)
        except (TypeError, OverflowError):
            pass
    raise OptionError(f"must be a real number, got {value!r}")


class _Distinct(float):
    """Equals only itself, so that the plans for -0.0 and 0.0 stay apart."""

    __eq__, __hash__ = object.__eq__, object.__hash__


_NEGATIVE_ZERO = _Distinct(-0.0)


def number(value: Any) -> float:
    """Take a real number. An integer of up to 64 bits stays one, and keeps its digits."""
    value = value[()] if type(value) is np.ndarray else value
    if isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**64:
        return int(value)
    rounded = real(value)
    if math.isnan(rounded):  # Only the same NaN object finds its plan again.
        return math.nan
    return _NEGATIVE_ZERO if rounded == 0 and math.copysign(1, rounded) < 0 else rounded


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0


def _are_small_ints(values: Any) -> bool:
    """Tell, sooner than converting each would, that they need no converting."""
    if isinstance(values, _LISTS):
        for value in values:  # noqa: SIM110 - `all` takes twice as long.
            if type(value) is not int or not 0 <= value < 2**30:
                return False
        return True
    return False


def integers(values: Any) -> tuple[int, ...]:
    if _are_small_ints(values):
        return tuple(values)
    if not _is_sequence(values):
        raise OptionError(f"must be a sequence of integers, got {values!r}")
    return tuple(map(integer, values))


def _numbers(values: Any) -> tuple[float, ...]:
    """Take real numbers. They stay integers if one type of 64 bits holds them all."""
    if not _is_sequence(values):
        raise OptionError(f"must be a sequence of numbers, got {values!r}")
    each = tuple(map(number, values))
    if all(type(n) is int for n in each) and (min(each, default=0) >= 0 or max(each) < 2**63):
        return each
    return tuple(n if isinstance(n, float) else float(n) for n in each)


def fill_options(fill_value: Any) -> dict[str, Any]:
    """A pass takes a fill for each channel as an option of its own."""
    listed = not isinstance(fill_value, (int, float)) and _is_sequence(fill_value)
    return {
        "fill_value": 0 if listed else fill_value,
        "fill_values": fill_value if listed else None,
    }


def public_name(option: str) -> str:
    """Return the argument by which users give an option."""
    return "fill_value" if option == "fill_values" else option


def _per_axis(convert: Converter, value: Any) -> Hashable:
    return tuple(map(convert, value)) if _is_sequence(value) else convert(value)


def _integer_per_axis(value: Any) -> Hashable:
    return tuple(value) if _are_small_ints(value) else _per_axis(integer, value)


_CONVERTERS: dict[int, Converter] = {
    lib.PYOPS_KIND_FLAG: flag,
    lib.PYOPS_KIND_INTEGER: integer,
    lib.PYOPS_KIND_NUMBER: number,
    lib.PYOPS_KIND_INTEGERS: integers,
    lib.PYOPS_KIND_NUMBERS: _numbers,
    lib.PYOPS_KIND_AXIS_INTEGERS: _integer_per_axis,
    lib.PYOPS_KIND_AXIS_REALS: partial(_per_axis, real),
}


class Parameter(NamedTuple):
    """An option, as its pass describes it."""

    name: str
    kind: int
    """A PYOPS_KIND_* value."""
    nullable: bool
    words: tuple[str, ...]
    """The values of a choice."""

    def converter(self) -> Converter:
        return partial(choice, self.words) if self.words else _CONVERTERS[self.kind]


def checked(caller: str, name: str, convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert an argument that is no option of a pass."""
    try:
        return convert(value)
    except OptionError as error:
        raise error.about(caller, name) from None


class NativeOptions:
    """An array of pyops_option for converted values, with the memory that it points to."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._fields: dict[str, tuple[Any, ...]] = {
            name: (_string(name), *_native(value)) for name, value in values.items()
        }
        self.array = ffi.new("pyops_option[]", [*self._fields.values()])
        self._structs = dict(zip(values, self.array, strict=True))

    def replace(self, name: str, value: Hashable) -> None:
        struct = self._structs[name]
        struct.type, struct.count, struct.data = self._fields[name] = _native(value)


@cache  # There are only the names of options and the words of choices.
def _string(text: str) -> Any:
    return ffi.new("char[]", text.encode())


def _native(value: Any) -> tuple[int, int, Any]:
    """Return the type, the count and the data of a pyops_option."""
    if isinstance(value, str):
        return lib.PYOPS_WORD, lib.PYOPS_SCALAR, _string(value)
    count, items = (len(value), value) if type(value) is tuple else (lib.PYOPS_SCALAR, (value,))
    if items and isinstance(items[0], float):
        return lib.PYOPS_FLOAT, count, ffi.new(_REALS, items)
    if items and max(items) >= 2**63:
        return lib.PYOPS_UINT, count, ffi.new("uint64_t[]", items)
    return lib.PYOPS_INT, count, ffi.new(_INTEGERS, items)
