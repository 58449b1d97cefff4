"""How far a result may lie from the float64 reference."""

import functools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.support.reference import is_integer, widen

FLOATS = ("float32", "float64", "float16", "bfloat16")
HALVES = ("float16", "bfloat16")
NARROW_INTEGERS = ("uint8", "int8", "uint16", "int16")
FLOAT64_ERROR = 1e-10


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def working_epsilon(*dtypes):
    """Return the epsilon of arithmetic on these types: the widest, and at least float32."""
    return min(epsilon(dtype) for dtype in ("float32", *dtypes) if not is_integer(dtype))


def relative_error(dtype, *, terms=1, position_error=0.0):
    """Return the error allowed before a result is rounded, as a share of the largest result.

    The rounding errors of a sum of `terms` random numbers add like a random walk. A position that
    is off by `position_error` pixels moves a sample of white noise by a few times as much.
    """
    if working_epsilon(dtype) < epsilon("float32"):
        return FLOAT64_ERROR
    return epsilon("float32") * (8 + math.sqrt(terms)) + 4 * position_error


@dataclass(frozen=True)
class Expected:
    """A reference result, and what a correct result of `dtype` may differ by."""

    value: np.ndarray
    dtype: str
    #: Share of the largest result, on top of one rounding to `dtype`. 0 asks for equality.
    error: float = 0.0
    #: Size of a typical result, for arrays so short that all their values may be small by chance.
    typical: float = 1.0
    #: Elements with more than one right value. They need only be finite.
    unspecified: np.ndarray | bool = False

    def check(self, actual, label="result", *, extra_error=0.0):
        assert actual.shape == self.value.shape, f"{label} has shape {actual.shape}"
        assert actual.dtype == self.dtype, f"{label} has dtype {actual.dtype}"
        actual, value = widen(actual), widen(self.value)
        with np.errstate(invalid="ignore"):
            right = actual == value
            if self.error:
                allowed = self._allowed(extra_error) if extra_error else self._usually_allowed
                right |= np.abs(actual - value) <= allowed
        if not right.all():
            right |= np.isnan(actual) & np.isnan(value)
            right |= self.unspecified & np.isfinite(actual)
        if not right.all():
            wrong = [tuple(at) for at in np.argwhere(~right).tolist()]
            shown = [f"  {at}: {actual[at]}, not {value[at]}" for at in wrong[:6]]
            summary = f"{label}: {len(wrong)} of {right.size} are wrong, up to {wrong[-1]}"
            raise AssertionError("\n".join([summary, *shown]))

    @functools.cached_property
    def _usually_allowed(self):
        return self._allowed(0.0)

    def _allowed(self, extra_error):
        value = widen(self.value)
        magnitude = np.abs(np.where(np.isfinite(value), value, 0))
        error = (self.error + extra_error) * magnitude.max(initial=3 * self.typical)
        if is_integer(self.dtype):
            return error + 0.5
        subnormal = float(ml_dtypes.finfo(self.dtype).smallest_subnormal)
        return error + (magnitude + error) * epsilon(self.dtype) / 2 + subnormal


def assert_same_bits(actual, expected, label="result"):
    """Compare two arrays bit for bit, but for the sign and payload of NaN."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    if actual.tobytes() != expected.tobytes():
        actual, expected = widen(actual), widen(expected)
        actual, expected = (np.where(np.isnan(a), np.nan, a) for a in (actual, expected))
        differ = np.count_nonzero(actual != expected)
        assert actual.tobytes() == expected.tobytes(), f"{label}: {differ} values differ"
