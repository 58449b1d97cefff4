"""Which calls of the kernels make a separable resampling. That follows from shapes and options.

Working it out takes longer than a GPU needs for a scan, so the latest schedules are kept.
"""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pyops._arrays.view import Shape
from pyops._core.record import Options
from pyops.ndimage._arguments import EXTENSIONS, Spline
from pyops.ndimage._arrays import NATIVE, precision

FARTHEST = 2.0**50
"""Past this, a position has too few digits left to tell the pixels apart."""

# A result that is converted is made in slabs of about this many elements, which bounds the memory.
_SLAB = 1 << 22
# Each slab filters some rows of its neighbours' too, so it has at least this many of its own.
_FEWEST_ROWS = 32
# Moves a tie to the lower pixel, and no other position to another one.
_TIE_BREAK = 2.0**-30

Box = tuple[slice, ...]


class Line(NamedTuple):
    """Where the outputs of an axis lie in the input."""

    lead: float = 0.0
    step: float = 1.0
    start: float = 0.0

    @property
    def is_exact(self) -> bool:
        """Whether the step is a power of two, so that its products are never rounded."""
        return abs(math.frexp(self.step)[0]) == 0.5

    @property
    def is_identity(self) -> bool:
        return self.step == 1 and self.lead + self.start == 0

    def position(self, output: Any) -> Any:
        """The order of the operations is SciPy's, since a rounding can put it past an edge."""
        return (output + self.lead) * self.step + self.start


class _Axis(NamedTuple):
    line: Line
    inputs: int
    outputs: int

    @property
    def stays_inside(self) -> bool:
        position = self.line.position
        return bool(position(0) >= 0 and position(self.outputs - 1) <= self.inputs - 1)


class _Piece(NamedTuple):
    """Outputs of one axis, which one call of the kernels makes."""

    begin: int
    end: int
    line: Line


class Schedule(NamedTuple):
    """The kernels see both arrays as (N, ..., C), with one to three spatial axes."""

    source_shape: Shape
    target_shape: Shape
    read: np.dtype[Any]
    written: np.dtype[Any]
    """The types in which the kernels get the input, and give the result."""
    calls: list[tuple[Box, Options]]
    """The part of the result that each call makes, from the input's images of the same numbers."""
    outside: list[Box]
    """The parts that then become `cval`."""


def is_separable(spline: Spline, lines: Sequence[Line], shape: Shape, out_shape: Shape) -> bool:
    """Tell whether `schedule` can serve these lines.

    It cannot if an axis runs backwards or goes round the input many times. Nor can it at order 0,
    if rounded positions reach a mirrored stretch, where some might pass for ties.
    """
    return all(
        line.step > 0
        and (m - 1) * line.step <= 2 * n + m
        and abs(line.position(0)) < FARTHEST
        and (line.is_exact or not _mirrors_ties(spline) or _Axis(line, n, m).stays_inside)
        for line, n, m in zip(lines, shape, out_shape, strict=True)
    )


def _mirrors_ties(spline: Spline) -> bool:
    return spline.order == 0 and spline.mode in ("mirror", "reflect", "grid-mirror")


@lru_cache(maxsize=64)
def schedule(
    spline: Spline,
    lines: tuple[Line | None, ...],
    shapes: tuple[Shape, Shape],
    source: np.dtype[Any],
    target: np.dtype[Any],
) -> Schedule:
    """Schedule up to three neighbouring axes. The others have no line, and stay as they are.

    The shapes and types are those of the input and of the result.
    """
    moved = [axis for axis, line in enumerate(lines) if line] or [len(lines) - 1]
    first, end = moved[0], moved[-1] + 1
    axes = [_Axis(lines[a] or Line(), shapes[0][a], shapes[1][a]) for a in range(first, end)]
    source_shape, target_shape = (
        (math.prod(shape[:first]), *shape[first:end], math.prod(shape[end:])) for shape in shapes
    )

    extension, working = EXTENSIONS[spline.mode], precision(source, target)
    if spline.order < 2 and (spline.mode == "constant" or all(a.stays_inside for a in axes)):
        extension = "edge"
    copies = spline.order == 0 and extension == "edge" and source == target
    read, written = (dtype if copies or dtype in NATIVE else working for dtype in (source, target))
    options = {
        "order": spline.order,
        "prefilter": spline.prefilter,
        "extension": extension,
        "dtype": None if copies else NATIVE[written],
        "layout": "N" + "DHW"[-len(axes) :] + "C",
    }

    pieces = [list(_pieces(spline, axis)) for axis in axes]
    images = batch = source_shape[0]
    if not copies and target != working:
        size = max(math.prod(source_shape[1:]), math.prod(target_shape[1:]))
        images, rows = max(_SLAB // size, 1), _slab_rows(axes[0], size)
        pieces[0] = [slab for piece in pieces[0] for slab in _slabs(piece, rows)]
    calls = [
        _call(slice(image, image + images), box, options)
        for image in range(0, batch, images)
        for box in itertools.product(*pieces)
    ]
    outside = list(_outside(axes)) if spline.mode == "constant" else []
    return Schedule(source_shape, target_shape, read, written, calls, outside)


def _call(images: slice, pieces: Sequence[_Piece], options: Options) -> tuple[Box, Options]:
    lead, step, start = zip(*[piece.line for piece in pieces], strict=True)
    own = {
        "size": tuple([piece.end - piece.begin for piece in pieces]),
        "lead": lead if any(lead) else None,
        "step": step,
        "start": start if any(start) else None,
    }
    return (images, *[slice(piece.begin, piece.end) for piece in pieces]), {**options, **own}


def _outside(axes: Sequence[_Axis]) -> Iterator[Box]:
    for number, (line, n, m) in enumerate(axes, 1):
        before = (slice(None),) * number
        if line.position(0) < 0:
            yield (*before, slice(bisect_left(range(m), 0.0, key=line.position)))
        if line.position(m - 1) > n - 1:
            yield (*before, slice(bisect_right(range(m), n - 1.0, key=line.position), m))


def _slab_rows(axis: _Axis, size: int) -> int:
    """Return how many outputs of the first axis make a slab, for images of `size` elements."""
    line, _, m = axis
    fewest = math.ceil(_FEWEST_ROWS / max(line.step, 1 / m))
    return max(_SLAB * m // size, min(fewest, m))


def _slabs(piece: _Piece, rows: int) -> Iterator[_Piece]:
    for begin in range(piece.begin, piece.end, rows):
        line = piece.line._replace(lead=piece.line.lead + (begin - piece.begin))
        yield _Piece(begin, min(begin + rows, piece.end), line)


def _pieces(spline: Spline, axis: _Axis) -> Iterator[_Piece]:
    """Cut an axis where SciPy's positions part from those on the endlessly extended image.

    Plain wrap moves a position by periods of n - 1. And order 0 rounds a position after it has been
    mirrored, so in a mirrored stretch its ties go down.
    """
    (line, n, m), mirrors = axis, _mirrors_ties(spline)
    if n == 1 or not (mirrors or spline.mode == "wrap") or axis.stays_inside:
        yield _Piece(0, m, line)
        return

    def stretch(output: int) -> int:
        position = line.position(output)
        if spline.mode == "wrap" and position < 0:
            return -int(-position / (n - 1)) - 1
        if spline.mode == "wrap":
            return int(position / (n - 1)) if position > n - 1 else 0
        if spline.mode != "mirror":
            return int(position // n)
        if position < 0:
            return int(position // (n - 1))
        return 2 * int(position // (2 * n - 2)) + int(position % (2 * n - 2) >= n)

    begin = 0
    while begin < m:
        number = stretch(begin)
        end = bisect_right(range(m), number, begin, key=stretch)
        offset = -(number % 2) * _TIE_BREAK if mirrors else -number * (n - 1)
        yield _Piece(begin, end, Line(line.lead + begin, line.step, line.start + offset))
        begin = end
