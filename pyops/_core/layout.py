"""The option `layout`, for shape rules. native/ops/named_axes.hpp checks it, and applies it."""

from collections.abc import Sequence
from typing import Any

from pyops._arrays.view import Shape


def spatial_axes(rank: int, layout: str | None) -> slice:
    """Return where the spatial axes lie in a shape."""
    if layout is None:
        return slice(2, rank)
    return slice(len(layout) - len(layout.lstrip("NC")), len(layout.rstrip("C")))


def spatial_size(shape: Shape, layout: str | None) -> Shape:
    return tuple(shape[spatial_axes(len(shape), layout)])


def with_size(shape: Shape, layout: str | None, size: Sequence[Any]) -> Shape:
    """Return `shape` with another spatial size."""
    axes = spatial_axes(len(shape), layout)
    return (*shape[: axes.start], *size, *shape[axes.stop :])
