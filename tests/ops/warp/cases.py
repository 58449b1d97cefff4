"""The cases of warp."""

import math
from dataclasses import dataclass

import numpy as np

from tests.ops.grid_sample.cases import (
    LABELS,
    MODES,
    PADDINGS,
    SPLINES,
    TIES,
    mode_options,
    spline_rows,
    terms_of,
)
from tests.support.accuracy import (
    FLOATS,
    HALVES,
    NARROW_INTEGERS,
    Expected,
    epsilon,
    relative_error,
)
from tests.support.calls import XPU, Call
from tests.support.cases import BOTH, PACKINGS, Case, cast, near, noise, rotate, subsets
from tests.support.memory import LAYOUTS
from tests.support.reference import is_integer

from . import reference

COORDS = ("pixel", "normalized")
PATTERNS = ("turned", "inside", "far", "zoomed", "collapsed")
HOSTILE = (np.nan, np.inf, -np.inf, 1e30, -1e30, 2.0**31, -(2.0**32))
# Past this many pixels, `reflection` and `wrap` may sample anywhere in the image.
EXACT_RANGE = 2**21
# A point this close to a jump of its value or its slope has two right ones.
MARGIN = 1e-4
# Of positions in 8-bit frames on the CPU. All others are as good as their fraction's type.
FRAME_POSITION_ERROR = 2e-4


def _normalized_matrix(rng, pattern, dims, projective):
    """Return a square matrix between images that run from -1 to 1."""
    scale = {"turned": 1.1, "inside": 0.3, "far": 12, "zoomed": 0.05, "collapsed": 0}[pattern]
    matrix = np.eye(dims + 1)
    matrix[:dims, :dims] = scale * np.linalg.qr(rng.standard_normal((dims, dims)))[0]
    matrix[:dims, dims] = rng.uniform(-0.2, 0.2, dims)
    if projective:
        matrix[dims] = *rng.uniform(-0.2, 0.2, dims), 1
        matrix *= rng.choice([-2, 0.5, 1])
    return matrix


def _to_normalized(size):
    centre, radius = reference.units(size, False, "normalized")
    radius = np.maximum(radius, 0.5)
    matrix = np.diag([*1 / radius, 1])
    matrix[:-1, -1] = -centre / radius
    return matrix


@dataclass(frozen=True)
class Warp(Case):
    batch: int = 2
    channels: int = 3
    size: tuple = (9, 13)
    out: tuple = (7, 11)
    mode: str = "bilinear"
    padding_mode: str = "zeros"
    align_corners: bool = False
    coords: str = "pixel"
    ties: str = "up"
    projective: bool = False
    pattern: str = "turned"  # or, in pixels, "lattice": whole and half positions
    hostile: bool = False  # in pixels, an entry of each matrix is NaN, infinite or huge
    shared: str | None = None  # the operand that serves the whole batch
    fills: bool = False  # one for each channel
    dtype: str = "float32"
    matrix_dtype: str | None = None
    layout: str = "contiguous"  # of the image and the upstream gradient
    matrix_layout: str = "contiguous"
    needs: tuple | None = None

    def build(self, rng):
        integer, exact = is_integer(self.dtype), self.mode == "nearest"
        images = 1 if self.shared == "input" else self.batch
        input = noise(rng, (images, self.channels, *self.size), self.dtype)
        matrix = self._matrix(rng)
        names = "padding_mode", "align_corners", "coords", "ties"
        options = {**mode_options(self.mode), **{name: getattr(self, name) for name in names}}
        options["fill_value"] = self._fill(rng)

        transform = reference.Transform(
            matrix, self.size, self.out, self.align_corners, self.coords
        )
        open_value, open_slope = self._open_points(transform.positions)
        value = reference.warp(input, matrix, self.out, **options)
        taps = terms_of(self.mode, len(self.size))
        frames = self.dtype == "uint8" and self.channels in (3, 4) and len(self.size) == 2
        position_error = FRAME_POSITION_ERROR if frames else epsilon("float32")
        error = relative_error(self.dtype, terms=taps, position_error=position_error)
        typical = np.iinfo(self.dtype).max / 3 if integer and not exact else 1
        output = Expected(value, self.dtype, 0 if exact else error, typical, open_value[:, None])

        arrays = {"input": input, "matrix": matrix}
        layouts = {"input": self.layout, "grad_output": self.layout, "matrix": self.matrix_layout}
        on_xpu = matrix.dtype == "float32" and (self.dtype == "float32" or (integer and exact))
        common = {"layouts": layouts, "unsupported": () if on_xpu else XPU}
        forward = Call("warp", arrays, {**options, "size": self.out}, {"output": output}, **common)
        if integer:
            return [forward]

        # An open point gets no upstream gradient, so that it adds nothing wherever it lands.
        closed = ~(open_value | open_slope)[:, None]
        arrays = {
            "grad_output": cast(rng.standard_normal(value.shape) * closed, self.dtype),
            **arrays,
        }
        grads = reference.warp_backward(**arrays, **options)
        points = self.batch * math.prod(self.out)
        crowd = points if self.pattern in ("zoomed", "collapsed") else 1 + points / min(self.size)
        crowd += taps if self.mode in SPLINES else 0
        sums = "float64" if self.dtype == matrix.dtype == "float64" else "float32"
        lever = np.abs(transform.own).max(initial=1) * transform.radius.max()
        expected = {
            "input": Expected(
                grads["input"],
                self.dtype,
                relative_error(self.dtype, terms=crowd, position_error=position_error),
            ),
            "matrix": Expected(
                grads["matrix"],
                matrix.dtype,
                0 if exact else relative_error(sums, terms=taps, position_error=position_error),
                lever * math.sqrt(points * self.channels),
            ),
        }
        expected = {name: e for name, e in expected.items() if name in (self.needs or expected)}
        options = {**options, "needs": self.needs}
        return [forward, Call("warp_backward", arrays, options, expected, **common)]

    def _fill(self, rng):
        shape = (self.channels,) if self.fills else ()
        fill = noise(rng, shape, self.dtype if is_integer(self.dtype) else "float16")
        if self.fills and self.channels > 3:
            fill[1] = fill[2]
        return fill.astype(int).tolist() if self.dtype == "bool" else fill.tolist()

    def _matrix(self, rng):
        dims = len(self.size)
        matrices = np.empty((1 if self.shared == "matrix" else self.batch, dims + 1, dims + 1))
        for matrix in matrices:
            if self.pattern == "lattice":
                matrix[...] = np.eye(dims + 1)
                matrix[:dims] = rng.integers(-3, 4, (dims, dims + 1)) / 2
                matrix *= 1 + self.projective
            else:
                matrix[...] = _normalized_matrix(rng, self.pattern, dims, self.projective)
                if self.coords == "pixel":
                    to_input = np.linalg.inv(_to_normalized(self.size))
                    matrix[...] = to_input @ matrix @ _to_normalized(self.out)
            if self.hostile:
                matrix[rng.integers(dims), rng.integers(dims + 1)] = rng.choice(HOSTILE)
        matrices = matrices[:, : dims + self.projective]
        dtype = self.matrix_dtype or ("float64" if self.dtype == "float64" else "float32")
        return cast(matrices[0] if self.shared == "matrix" else matrices, dtype)

    def _open_points(self, position):
        """Return the points with more than one right value, and those with more than one slope."""
        step = 0.5 if self.mode == "nearest" else 0.0
        on_edge = near(position, step, MARGIN) & (np.abs(position) < EXACT_RANGE)
        on_edge = on_edge.any(axis=-1) & (self.pattern != "lattice")
        defined, lost = ~np.isnan(position).any(axis=-1), False
        if self.padding_mode in ("reflection", "wrap"):
            defined = np.isfinite(position).all(axis=-1)
            lost = (np.abs(position) >= EXACT_RANGE).any(axis=-1)
        open_value = lost | (on_edge & (self.mode == "nearest"))
        return defined & open_value, defined & on_edge & (self.mode == "bilinear")


PLANE = Warp()
VOLUME = Warp(size=(5, 6, 9), out=(3, 4, 7))
FRAME = Warp(size=(37, 45), out=(35, 52), dtype="uint8", layout="channels_last", fills=True)


def _mixed(cases, **choices):
    """Deal out the options that the row is not about."""
    usual = {"padding_mode": PADDINGS, "align_corners": BOTH, "coords": COORDS, "projective": BOTH}
    return rotate(cases, **{**usual, **choices})


def _rows(name, base):
    """Yield the rows that 2-D and 3-D share."""
    yield from spline_rows(name, base, _mixed, "matrix")
    lead = (1,) * (len(base.size) - 2)
    for mode in MODES:
        options = base.but(mode=mode).vary(padding_mode=PADDINGS, coords=COORDS, projective=BOTH)
        yield (
            f"{name}-{mode}-options",
            rotate(
                options,
                align_corners=BOTH,
                pattern=("turned", "turned", "far"),
                dtype=("float32", "float32", "float64"),
                channels=(1, 3, 16),
            ),
        )
    lattice = base.but(pattern="lattice", mode="nearest").vary(padding_mode=PADDINGS, ties=TIES)
    yield f"{name}-ties", rotate(lattice, align_corners=BOTH, dtype=("float32", "float64"))
    lattice = base.but(pattern="lattice").vary(mode=("bilinear", "bicubic"), padding_mode=PADDINGS)
    yield f"{name}-lattice", rotate(lattice, align_corners=BOTH, projective=BOTH)
    yield (
        f"{name}-dtypes",
        _mixed(
            base.vary(mode=MODES, dtype=(*HALVES, *NARROW_INTEGERS))
            + base.but(mode="nearest").vary(dtype=LABELS),
            layout=PACKINGS,
            fills=BOTH,
        ),
    )
    yield (
        f"{name}-matrix-dtypes",
        _mixed(base.vary(dtype=FLOATS[:3], matrix_dtype=FLOATS), coords=("normalized",)),
    )
    yield (
        f"{name}-layouts",
        _mixed(base.vary(layout=LAYOUTS), mode=MODES, matrix_layout=LAYOUTS, channels=(3, 8)),
    )
    fills = base.but(fills=True, padding_mode="constant")
    yield (
        f"{name}-fills",
        rotate(
            fills.vary(mode=MODES, layout=PACKINGS, channels=(2, 5)),
            shared=(None, "input", "matrix"),
            dtype=("float32", "float32", "float16", "float64"),
            needs=(None, None, ("matrix",)),
        ),
    )
    sharing = base.but(batch=3).vary(shared=("input", "matrix"), needs=subsets("input", "matrix"))
    yield f"{name}-shared", _mixed(sharing, mode=MODES, layout=PACKINGS)
    hostile = base.but(hostile=True, batch=8, needs=("input",))
    yield (
        f"{name}-hostile",
        rotate(hostile.vary(mode=MODES, padding_mode=PADDINGS), projective=BOTH),
    )
    sizes = [(*lead, 1, 1), (*lead, 1, 37), (*lead, 35, 1), (2,) * len(base.size), (*lead, 2, 600)]
    yield f"{name}-sizes", _mixed(base.vary(size=sizes[:4], out=sizes), mode=MODES, batch=(1, 2, 5))
    yield f"{name}-empty", [base.but(batch=0), base.but(channels=0, fills=True)]
    large = (
        base.but(size=(14, 18, 30), out=(13, 19, 34))
        if lead
        else base.but(size=(70, 90), out=(67, 101))
    )
    yield (
        f"{name}-tiles",
        _mixed(
            large.vary(pattern=PATTERNS), mode=("bilinear", "bilinear", "bicubic"), channels=(1, 4)
        ),
    )


ROWS = {
    **dict(_rows("2d", PLANE)),
    **dict(_rows("3d", VOLUME)),
    "2d-channels": _mixed(
        PLANE.vary(channels=(2, 4, 7, 33, 130), layout=PACKINGS), mode=MODES, batch=(1, 2)
    ),
    # On a GPU, a block of the matrix's gradient has just the warps that an output needs.
    "small-outputs": _mixed(
        PLANE.vary(out=[(1, 2), (4, 4), (1, 17), (31, 1), (4, 8), (3, 11), (5, 13), (15, 15)])
        + PLANE.vary(out=[(3, 85), (16, 16), (1, 257)])
        + VOLUME.vary(out=[(2, 2, 2), (5, 1, 7), (7, 3, 3), (9, 5, 5)]),
        mode=("bilinear", "bicubic"),
        dtype=("float32", "float32", "float64"),
        channels=(1, 3, 20),
    ),
    # Its parts are added by teams of lanes, and past 256 of them by a block.
    "many-images": _mixed(
        PLANE.but(size=(4, 5), out=(3, 2), channels=1).vary(
            batch=(3, 31, 33, 256, 257), shared=(None, "matrix")
        )
    ),
    **{
        f"frames-{mode}": [
            *rotate(
                frame.vary(padding_mode=PADDINGS, projective=BOTH),
                channels=(3, 4),
                coords=COORDS,
                align_corners=BOTH,
            ),
            *_mixed(frame.vary(pattern=PATTERNS), channels=(3, 4), out=((33, 131), (70, 16))),
            *_mixed(
                frame.vary(size=((1, 2), (2, 1), (2, 2), (4, 5)), channels=(3, 4)),
                out=((5, 7), (1, 1)),
            ),
            *_mixed(
                frame.vary(out=[(n, 31 + n) for n in range(1, 10)]),
                size=[(37, 44 + n) for n in range(4)],
                channels=(3, 3, 4),
            ),
            *rotate(frame.but(pattern="lattice").vary(padding_mode=PADDINGS), channels=(3, 4)),
            *frame.but(hostile=True, batch=8, out=(3, 20)).vary(padding_mode=PADDINGS),
            *frame.but(padding_mode="constant").vary(layout=("some_channels", "attention")),
            frame.but(shared="input"),
            frame.but(shared="matrix", matrix_dtype="float64"),
        ]
        for mode in ("bilinear", "bicubic")
        for frame in [FRAME.but(mode=mode)]
    },
}
