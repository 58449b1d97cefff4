"""Resampling whose axes are independent: zooms, shifts and diagonal matrices."""

from collections.abc import Sequence
from functools import partial

from pyops._arrays.view import Array
from pyops._core.call import single
from pyops._ops.resize import ZOOM
from pyops.ndimage._arguments import Spline
from pyops.ndimage._arrays import as_type, empty, in_c_order, precision, stored, write
from pyops.ndimage._prefilter import (
    MARGIN,
    as_scipy_reads,
    padded_coefficients,
    pads_unlike_kernels,
)
from pyops.ndimage._schedule import Line, Schedule, schedule


def resample(input: Array, out: Array, spline: Spline, lines: Sequence[Line]) -> None:
    axes = range(input.ndim)
    input = as_scipy_reads(input, out, spline, axes)
    if pads_unlike_kernels(input, spline):
        input = padded_coefficients(input, spline, axes, precision(input.dtype, out.dtype))
        spline = spline._replace(prefilter=False)
        lines = [line._replace(start=line.start + MARGIN) for line in lines]
    moved = tuple(
        [
            None if n == m and line.is_identity and spline.interpolates else line
            for line, n, m in zip(lines, input.shape, out.shape, strict=True)
        ]
    )
    flags = input.flags
    fortran = flags.f_contiguous and not flags.c_contiguous
    if fortran and (out.size < input.size or out.flags.f_contiguous):
        # Transposing the result is less work than transposing the input, or none at all.
        input, out, moved = input.T, out.T, moved[::-1]
    _resample(in_c_order(input), out, spline, moved)


def _resample(input: Array, out: Array, spline: Spline, lines: tuple[Line | None, ...]) -> None:
    """The kernels take three neighbouring axes, so any later ones that move are done first."""
    if len(lines) > 3:
        cut = 3 + next((axis for axis, line in enumerate(lines) if line), 0)
        if any(lines[cut:]):
            dtype = precision(input.dtype, out.dtype)
            middle = empty(out, input.shape[:cut] + out.shape[cut:], dtype)
            _resample(input, middle, spline, (None,) * cut + lines[cut:])
            input, lines = middle, lines[:cut] + (None,) * len(lines[cut:])
    dtype = out.dtype.newbyteorder("=")
    steps = schedule(spline, lines, (input.shape, out.shape), input.dtype, dtype)
    source = as_type(input, steps.read).reshape(steps.source_shape)
    write(out, steps.target_shape, dtype, partial(_follow, steps, source, spline.cval))


def _follow(steps: Schedule, input: Array, cval: float, out: Array) -> None:
    for box, options in steps.calls:
        source, target = (input, out) if len(steps.calls) == 1 else (input[box[0]], out[box])
        run = partial(single, ZOOM.forward, (source,), {**options, "fill_value": cval})
        write(target, target.shape, steps.written, partial(run, backend=None))
    if steps.outside:
        value = stored(cval, out.dtype)
        for box in steps.outside:
            out[box] = value
