"""Samples points from the windows of a source that they reach.

Positions are rounded step by step as in the kernels, then moved towards zero by whole pixels, which
is exact. So a window gives the same taps and weights as the whole input would.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import pyops
from pyops._core.options import number
from pyops.dask._sources import Array, Source

# Points that lie more thinly than this in their window are cut into groups with smaller ones.
_MOST_PIXELS_FOR_A_POINT = 4
_SHORTEST_CELL = 4  # the width of the widest kernel
# A point's taps all lie outside once it is this far from the outermost pixels.
_MARGIN = 2
# Makes a residual into a step that is well above rounding, and far below a pixel.
_MAGNIFICATION = 2.0**12
# Past these, pyops works out positions in float64, whatever the types of its arguments.
_LONGEST_FLOAT32_AXIS = 2**21
_LARGEST_FLOAT32_IMAGE = 2**31 - 1


def refuse_splines(caller: str, mode: str) -> None:
    if mode == "spline":
        raise NotImplementedError(
            f"{caller}: pyops.dask does not have mode='spline', whose prefilter reads across chunks"
        )


def own_fill(fill_value: Any) -> float | tuple[float, ...]:
    """Copy a valid fill, which later changes to the caller's array must not reach."""
    return tuple(map(number, fill_value)) if np.ndim(fill_value) else number(fill_value)


def is_float64(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" and dtype.itemsize == 8


def position_type(
    shape: Sequence[int], dtypes: Sequence[np.dtype[Any]], origins: Sequence[int]
) -> type[np.floating[Any]]:
    """Return the type of positions for an input, where points count from pixels of `origins`."""
    wide = (
        any(map(is_float64, dtypes))
        or max(*shape[2:], *origins) > _LONGEST_FLOAT32_AXIS
        or math.prod(shape[1:]) > _LARGEST_FLOAT32_IMAGE
    )
    return np.float64 if wide else np.float32


class Points(NamedTuple):
    """Pixel positions, (N, ..., d) with x first, which sampling overwrites. NaN marks none."""

    positions: Array
    residuals: Array | None = None
    """What the positions lost to rounding, if float64 results would show it."""

    @staticmethod
    def exactly(positions: Array, residuals: Array) -> "Points":
        """Slopes jump at whole pixels, so a point within a step of one starts from there."""
        whole = np.rint(positions)
        close = np.abs(positions - whole) < _MAGNIFICATION * np.abs(residuals)
        residuals[close] += (positions - whole)[close]
        return Points(np.where(close, whole, positions), residuals)

    def take(self, index: Any) -> "Points":
        return Points(*(part if part is None else part[index] for part in self))  # type: ignore[arg-type]

    def along(self, axis: int) -> Array:
        """Return the positions on a spatial axis, counted as a shape's are."""
        return self.positions[..., -1 - axis]


@dataclass(frozen=True)
class Sampler:
    mode: str
    padding_mode: str
    align_corners: bool
    fill_value: float | tuple[float, ...]
    """A number, or one for each of the input's channels."""
    ties: str
    backend: str
    real: type[np.floating[Any]]
    """The type of positions in the call on the whole input."""

    @property
    def repeats(self) -> bool:
        """Whether the padding is made of copies of the input."""
        return self.padding_mode in ("reflection", "wrap")

    @property
    def far(self) -> float:
        """Positions are clamped to this, past which their type has no fractions."""
        return 2.0**24 if self.real is np.float32 else 2.0**52

    @property
    def _cubic(self) -> bool:
        return self.mode in ("bicubic", "cubic")

    @property
    def _periodic(self) -> bool:
        """These paddings act on each tap's index, so the window is padded ahead of sampling."""
        return self.padding_mode == "wrap" or (self.padding_mode == "reflection" and self._cubic)

    def span(self, size: int) -> tuple[float, int]:
        """Return where the normalized coordinate -1 lies, and how far it is from there to 1."""
        return (0, size - 1) if self.align_corners else (-0.5, size)

    def sample(self, source: Source, batch: Array, channels: Array, points: Points) -> Array:
        """Return the values of some images and channels at the points."""
        sizes = source.shape[2:]
        for axis, size in enumerate(sizes):
            self._fold(points, axis, size)
        images = batch if source.shape[0] > 1 else np.zeros(1, int)
        reaches = [self._reach(points.along(axis), size) for axis, size in enumerate(sizes)]
        if None not in reaches and self._widest_axis(source, points, reaches) is None:
            return self._from_window(source, [images, channels], points, reaches)

        shape = points.positions.shape[1:-1]
        result = np.empty(
            (len(batch), len(channels), math.prod(shape)), source.dtype.newbyteorder("=")
        )
        for item in range(len(points.positions)):
            served = slice(item, item + 1) if len(points.positions) > 1 else slice(None)
            planes = [images[served] if len(images) > 1 else images, channels]
            flat = Points(*(p if p is None else p[item].reshape(-1, len(sizes)) for p in points))  # type: ignore[arg-type]
            for members, reaches in self._groups(source, flat):
                row = flat.take(members).take((None,) * len(sizes))
                values = self._from_window(source, planes, row, reaches)
                result[served, :, members] = values.reshape(*values.shape[:2], -1)
        return result.reshape(*result.shape[:2], *shape)

    # ---- Where points read ----

    def _fold(self, points: Points, axis: int, size: int) -> None:
        """Apply what the padding does to a position, as opposed to a tap."""
        positions = points.along(axis)
        if self.mode == "nearest" and self.ties == "up":
            positions[positions - np.rint(positions) == 0.5] += 0.5
            np.rint(positions, out=positions)
        if self.repeats:
            positions.clip(-self.far, self.far, out=positions)
        if self.padding_mode == "reflection":
            start, span = self.span(size)
            frequency = positions.dtype.type(1) / (2 * span) if span else 0
            for _ in range(2):  # the second fold removes what the first lost to rounding
                positions -= np.rint((positions - start) * frequency) * (2 * span)
            if not self._cubic:
                for mirror, beyond in (start, np.less), (start + span, np.greater):
                    mirrored = beyond(positions, mirror)
                    np.subtract(2 * mirror, positions, out=positions, where=mirrored)
                    if points.residuals is not None:
                        points.residuals[mirrored, -1 - axis] *= -1
        if self.mode == "nearest":  # Ties go to even pixels of the input, not of a window.
            np.rint(positions, out=positions)
        if self.padding_mode == "wrap" and np.nanmax(np.abs(positions), initial=0) > 2 * size:
            np.fmod(positions, size, out=positions)

    def _reads(self, positions: Array, size: int) -> Array:
        """Tell which positions on one axis may have a tap inside the input."""
        if self.padding_mode in ("zeros", "constant"):
            return (positions >= -_MARGIN) & (positions <= size - 1 + _MARGIN)
        return ~np.isnan(positions)

    def _reach(self, positions: Array, size: int) -> tuple[float, float] | None:
        """Return the least and the greatest position on one axis, if all of them read the input."""
        ends = np.array([positions.min(), positions.max()])
        if not self._reads(ends, size).all():
            return None
        low, high = ends if self._periodic else ends.clip(0, size - 1)
        return float(low), float(high)

    def _widest_axis(self, source: Source, points: Points, reaches: Sequence[Any]) -> int | None:
        """Return the axis along which to halve the points, if their window is too empty."""
        extents = np.array([high - low for low, high in reaches])
        count = math.prod(points.positions.shape[1:-1])
        if np.minimum(extents + 1, source.shape[2:]).prod() <= _MOST_PIXELS_FOR_A_POINT * count:
            return None
        cells = extents / np.maximum(source.cell, _SHORTEST_CELL)
        return int(cells.argmax()) if cells.max() > 1 else None

    def _groups(self, source: Source, points: Points) -> Iterator[tuple[Array, Any]]:
        """Cut a list of points into groups with compact windows. Yield indices and reaches."""
        sizes = list(enumerate(source.shape[2:]))
        reads = np.all([self._reads(points.along(axis), size) for axis, size in sizes], axis=0)
        if not reads.all():
            yield np.flatnonzero(~reads), None
        pending = [np.flatnonzero(reads)] if reads.any() else []
        while pending:
            members = pending.pop()
            group = Points(points.positions[None, members])
            reaches: list[Any] = [self._reach(group.along(axis), size) for axis, size in sizes]
            axis = self._widest_axis(source, group, reaches)
            if axis is None:
                yield members, reaches
            else:
                upper = group.along(axis)[0] > sum(reaches[axis]) / 2
                pending += members[upper], members[~upper]

    # ---- One window ----

    def _window(self, low: float, high: float, size: int) -> tuple[Array, int]:
        """Return the input's indices that make up the window, and the position of its first."""
        first = math.floor(low) - self._cubic
        last = math.floor(high) + self._cubic + (self.mode != "nearest")
        if not self._periodic:
            return np.arange(max(first, 0), min(last + 1, size)), max(first, 0)

        # The kernel wraps around the window, so pixels before the origin are found at its end.
        period = size if self.padding_mode == "wrap" else max(2 * self.span(size)[1], 1)
        origin = int(min(max(low, 0), high))
        length = min(last + 1 - first, period)
        pixels = (first + (np.arange(length) + origin - first) % length) % period
        mirrored = period - pixels - (not self.align_corners)
        return np.where(pixels < size, pixels, mirrored), origin

    def _from_window(
        self, source: Source, planes: list[Array], points: Points, reaches: Sequence[Any] | None
    ) -> Array:
        """Sample one window. Points without reaches read nothing, and any image serves for them."""
        positions, sizes = points.positions, source.shape[2:]
        steps = None if points.residuals is None else _MAGNIFICATION * points.residuals
        slack = 0 if steps is None else np.abs(steps).max()
        if reaches is None:
            window = np.zeros((*map(len, planes), *(1 for _ in sizes)), source.dtype)
            positions[~np.isnan(positions)] = -2 * _MARGIN
        else:
            indices = list(planes)
            for axis, size in enumerate(sizes):
                low, high = reaches[axis]
                pixels, origin = self._window(low - slack, high + slack, size)
                indices.append(pixels)
                points.along(axis)[...] -= origin
            window = source.read(indices)

        values = self._call(window, positions, planes[1])
        if slack:
            # Over so short a way, the values are linear in the positions.
            change = self._call(window, positions + steps, planes[1]) - values
            np.add(values, change / _MAGNIFICATION, out=values, where=np.isfinite(change))
        return values

    def _call(self, window: Array, positions: Array, channels: Array) -> Array:
        # Positions may be wider than the whole call's, to hold a displacement's fraction. Integers
        # round ties as that call does only in its type, and the emulated card has no other.
        if positions.dtype != self.real and (self.backend == "xpu" or window.dtype.kind in "iu"):
            narrow = positions.astype(self.real)
            if self.backend == "xpu" or np.array_equal(narrow, positions, equal_nan=True):
                positions = narrow
        padding_mode = "border" if self.padding_mode == "reflection" else self.padding_mode
        fill = self.fill_value
        values: Array = pyops.grid_sample(
            window,
            positions,
            self.mode,
            "wrap" if self._periodic else padding_mode,
            coords="pixel",
            fill_value=[fill[c] for c in channels] if isinstance(fill, tuple) else fill,
            backend=self.backend,
        )
        return values
