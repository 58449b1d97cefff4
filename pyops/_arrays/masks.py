"""Masked arrays. NumPy drops a mask on conversion, and the values under it would pass for data."""

import sys
from collections.abc import Sequence
from itertools import chain

import numpy as np

from pyops._arrays.view import Array, RefusedError


def refuse_masked(array: Array) -> None:
    """Refuse an array with masked elements, or nested sequences that hold one."""
    if "numpy.ma" not in sys.modules:
        return
    # A level of nesting at a time, which keeps the loop over the numbers out of Python.
    level, seen = [array], set[int]()
    while level:
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ndarray) for kind in kinds) and any(map(_has_holes, level)):
            raise RefusedError(
                TypeError,
                "has masked elements, and pyops has no masks: pass .filled(np.nan), "
                "after .astype(float) for integers",
            )
        nested = {kind for kind in kinds if _is_nested(kind)}
        rows = {id(row): row for row in level if type(row) in nested} if nested else {}
        level = list(chain.from_iterable(row for key, row in rows.items() if key not in seen))
        seen.update(rows)  # A list may hold itself.


def _has_holes(item: object) -> bool:
    return isinstance(item, np.ndarray) and not item.dtype.names and bool(np.ma.is_masked(item))


def _is_nested(kind: type) -> bool:
    return issubclass(kind, Sequence) and not issubclass(kind, str | bytes | memoryview | range)
