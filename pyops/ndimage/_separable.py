"""Resampling whose axes are independent: zooms, shifts and diagonal matrices."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pyops._arrays.view import Array, Shape
from pyops._core.call import single
from pyops._ops.resize import ZOOM
from pyops.ndimage._arguments import EXTENSIONS, Spline
from pyops.ndimage._arrays import NATIVE, as_type, empty, in_c_order, precision, stored, write
from pyops.ndimage._prefilter import (
    MARGIN,
    as_scipy_reads,
    padded_coefficients,
    pads_unlike_kernels,
)

FARTHEST = 2.0**50
"""Past this, a position has too few digits left to tell the pixels apart."""

# A result that is converted is made in slabs of about this many elements, which bounds the memory.
_SLAB = 1 << 22
# Each slab filters some rows of its neighbours' too, so it has at least this many of its own.
_FEWEST_ROWS = 32


class Line(NamedTuple):
    """Where the outputs of an axis lie in the input."""

    lead: float = 0.0
    step: float = 1.0
    start: float = 0.0

    @property
    def is_exact(self) -> bool:
        """Whether the step is a power of two, so that its products are never rounded."""
        return abs(math.frexp(self.step)[0]) == 0.5

    def position(self, output: Any) -> Any:
        """The order of the operations is SciPy's, since a rounding can put it past an edge."""
        return (output + self.lead) * self.step + self.start


class _Piece(NamedTuple):
    """Outputs of one axis, which one call of the kernels makes."""

    begin: int
    end: int
    line: Line


def takes(spline: Spline, lines: Sequence[Line], shape: Shape, out_shape: Shape) -> bool:
    """No axis may run backwards, go round many times, or nearly tie in a mirrored stretch."""
    return all(
        line.step > 0
        and (m - 1) * line.step <= 2 * n + m
        and abs(line.position(0)) < FARTHEST
        and (line.is_exact or not _mirrors_ties(spline) or _stays_inside(line, n, m))
        for line, n, m in zip(lines, shape, out_shape, strict=True)
    )


def _mirrors_ties(spline: Spline) -> bool:
    return spline.order == 0 and spline.mode in ("mirror", "reflect", "grid-mirror")


def resample(input: Array, out: Array, spline: Spline, lines: Sequence[Line]) -> None:
    input = as_scipy_reads(input, out, spline, range(input.ndim))
    if pads_unlike_kernels(input, spline):
        input = padded_coefficients(input, spline, range(input.ndim), precision(input, out))
        spline = spline._replace(prefilter=False)
        lines = [line._replace(start=line.start + MARGIN) for line in lines]
    # An axis that stays as it is needs no work.
    moved = {
        axis: line
        for axis, (line, n, m) in enumerate(zip(lines, input.shape, out.shape, strict=True))
        if not (spline.interpolates and n == m and line.step == 1 and line.position(0) == 0)
    }
    fortran = input.flags.f_contiguous and not input.flags.c_contiguous
    if fortran and (out.size < input.size or out.flags.f_contiguous):
        # Transposing the result is less work than transposing the input, or none at all.
        moved = {input.ndim - 1 - axis: line for axis, line in moved.items()}
        turned, shape = in_c_order(input.T), out.shape[::-1]
        write(out.T, shape, out.dtype, lambda target: _resample(turned, target, spline, moved))
    else:
        _resample(in_c_order(input), out, spline, moved)


def _resample(input: Array, out: Array, spline: Spline, moved: dict[int, Line]) -> None:
    """Take three neighbouring axes at a time, with all the others as the batch and the channels."""
    first = min(moved, default=input.ndim - 1)
    if later := {axis: line for axis, line in moved.items() if axis >= first + 3}:
        dtype = precision(input, out)
        middle = empty(out, input.shape[: first + 3] + out.shape[first + 3 :], dtype)
        _resample(input, middle, spline, later)
        input = middle
    end = max(moved.keys() - later, default=first) + 1
    lines = [moved.get(axis, Line()) for axis in range(first, end)]
    source_shape, target_shape = (
        (math.prod(shape[:first]), *shape[first:end], math.prod(shape[end:]))
        for shape in (input.shape, out.shape)
    )
    source = input.reshape(source_shape)
    write(
        out, target_shape, out.dtype.newbyteorder("="), lambda t: _batch(source, t, spline, lines)
    )


def _batch(input: Array, out: Array, spline: Spline, lines: Sequence[Line]) -> None:
    """The arrays are (N, ..., C)."""
    axes = list(zip(lines, input.shape[1:-1], out.shape[1:-1], strict=True))
    extension, dtype = EXTENSIONS[spline.mode], precision(input, out)
    if spline.order < 2 and (spline.mode == "constant" or all(_stays_inside(*a) for a in axes)):
        extension = "edge"
    moves = spline.order == 0 and extension == "edge" and input.dtype == out.dtype
    if not moves and input.dtype not in NATIVE:
        input = as_type(input, dtype)
    made = out.dtype if moves or out.dtype in NATIVE else dtype
    options = {
        "order": spline.order,
        "prefilter": spline.prefilter,
        "extension": extension,
        "fill_value": spline.cval,
        "dtype": None if moves else NATIVE[made],
        "layout": "N" + "DHW"[-len(axes) :] + "C",
    }

    def run(source: Array, target: Array, pieces: Sequence[_Piece]) -> None:
        lead, step, start = zip(*(piece.line for piece in pieces), strict=True)
        given = {**options, "size": target.shape[1:-1], "lead": lead, "step": step, "start": start}
        write(target, target.shape, made, lambda t: single(ZOOM.forward, (source,), given, t, None))

    pieces = [list(_pieces(spline, *axis)) for axis in axes]
    images = len(input)
    if not moves and out.dtype != dtype:
        size = max(input.size, out.size) // len(input)
        images, (line, _, m) = max(_SLAB // size, 1), axes[0]
        rows = max(_SLAB * m // size, min(math.ceil(_FEWEST_ROWS / max(line.step, 1 / m)), m))
        pieces[0] = [slab for piece in pieces[0] for slab in _slabs(piece, rows)]
    for first in range(0, len(input), images):
        some = slice(first, first + images)
        for box in itertools.product(*pieces):
            run(input[some], out[(some, *(slice(p.begin, p.end) for p in box))], box)
    if spline.mode == "constant":
        _fill_outside(out, spline.cval, axes)


def _stays_inside(line: Line, n: int, m: int) -> bool:
    return bool(line.position(0) >= 0 and line.position(m - 1) <= n - 1)


def _fill_outside(out: Array, cval: float, axes: Sequence[tuple[Line, int, int]]) -> None:
    for axis, (line, n, m) in enumerate(axes, 1):
        if not _stays_inside(line, n, m):
            before, value = (slice(None),) * axis, stored(cval, out.dtype)
            out[(*before, slice(bisect_left(range(m), 0.0, key=line.position)))] = value
            out[(*before, slice(bisect_right(range(m), n - 1.0, key=line.position), m))] = value


def _slabs(piece: _Piece, rows: int) -> Iterator[_Piece]:
    for begin in range(piece.begin, piece.end, rows):
        line = piece.line._replace(lead=piece.line.lead + (begin - piece.begin))
        yield _Piece(begin, min(begin + rows, piece.end), line)


def _pieces(spline: Spline, line: Line, n: int, m: int) -> Iterator[_Piece]:
    """Cut an axis where SciPy's positions part from those on the endlessly extended image.

    Plain wrap moves a position by periods of n - 1. And order 0 rounds a position after it has been
    mirrored, so in a mirrored stretch its ties go down.
    """
    mirrors = _mirrors_ties(spline)
    if n == 1 or not (mirrors or spline.mode == "wrap") or _stays_inside(line, n, m):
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
        offset = -(number % 2) * 2.0**-30 if mirrors else -number * (n - 1)
        yield _Piece(begin, end, Line(line.lead + begin, line.step, line.start + offset))
        begin = end
