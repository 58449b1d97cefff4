"""The interpolation functions of `scipy.ndimage`, with the same arguments and the same values.

They take NumPy and CuPy arrays. Only a NaN behaves differently: it spoils the results near it,
where SciPy's prefilter spreads it over the whole image.
"""

from typing import NoReturn

from pyops.ndimage._functions import (
    affine_transform,
    map_coordinates,
    rotate,
    shift,
    spline_filter,
    spline_filter1d,
    zoom,
)

__all__ = [
    "affine_transform",
    "map_coordinates",
    "rotate",
    "shift",
    "spline_filter",
    "spline_filter1d",
    "zoom",
]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"pyops.ndimage has no {name!r}, only {', '.join(__all__)}; take others from scipy.ndimage"
    )
