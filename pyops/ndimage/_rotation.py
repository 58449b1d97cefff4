"""The plane and the angle of a rotation."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

# The polynomials of Cephes' sindg and cosdg, as in SciPy. Their last bits decide ties and edges.
_SINE = (
    1.58962301572218447952e-10,
    -2.50507477628503540135e-8,
    2.75573136213856773549e-6,
    -1.98412698295895384658e-4,
    8.33333333332211858862e-3,
    -1.66666666666666307295e-1,
)
_COSINE = (
    1.13678171382044553091e-11,
    -2.08758833757683644217e-9,
    2.75573155429816611547e-7,
    -2.48015872936186303776e-5,
    1.38888888888806666760e-3,
    -4.16666666666666348141e-2,
    0.5,
)


def check_plane(caller: str, axes: list[Any], rank: int) -> list[int]:
    if rank < 2:
        raise ValueError(f"{caller}: input array should be at least 2D")
    if len(axes) != 2:
        raise ValueError(f"{caller}: axes should contain exactly two values, got {axes}")
    if not all(float(axis).is_integer() for axis in axes):
        raise ValueError(f"{caller}: axes should contain only integer values, got {axes}")
    axes = list(map(int, axes))
    if not all(-rank <= axis < rank for axis in axes) or (axes[0] - axes[1]) % rank == 0:
        raise ValueError(f"{caller}: invalid rotation plane specified: {axes} for {rank} axes")
    return sorted(axis % rank for axis in axes)


@lru_cache(maxsize=64)
def placement(
    degrees: float, in_float32: bool, size: tuple[int, int], reshape: bool
) -> tuple[Sequence[int], Sequence[Sequence[float]]]:
    """Return the result's size in the plane, and the matrix from its positions to the input's."""
    cos, sin = _cos_sin(degrees)
    if in_float32:  # SciPy's sine has the type of the angle.
        cos, sin = float(np.float32(cos)), float(np.float32(sin))
    turn = np.array([[cos, sin], [-sin, cos]])
    old = new = np.array(size)
    if reshape:
        corners = turn @ [[0, 0, size[0], size[0]], [0, size[1], 0, size[1]]]
        new = np.array([int(max(row) - min(row) + 0.5) for row in corners.tolist()])
    y, x = ((old - 1) / 2 - turn @ ((new - 1) / 2)).tolist()
    return new.tolist(), [[cos, sin, y], [-sin, cos, x]]


def _polynomial(coefficients: Sequence[float], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


def _cos_sin(degrees: float) -> tuple[float, float]:
    """Take out whole quarter turns first, which makes those exact."""
    if not math.isfinite(degrees):
        raise ValueError(f"rotate: angle must be finite, got {degrees}")
    quarters = int((abs(degrees) // 45 + 1) // 2)
    rest = math.radians(abs(degrees) - 90 * quarters)
    square = rest * rest
    cos = 1 - square * _polynomial(_COSINE, square)
    sin = rest + rest * (square * _polynomial(_SINE, square))
    for _ in range(quarters % 4):
        cos, sin = -sin, cos
    return cos, sin if degrees >= 0 else -sin
