"""A case of grid_sample, and what the cases of the other sampling operators share with it."""

import math
from dataclasses import dataclass

import numpy as np

from tests.ops.grid_sample.reference import OUT_OF_REACH, own_positions, pixel_positions
from tests.support.accuracy import (
    FLOATS,
    HALVES,
    NARROW_INTEGERS,
    Expected,
    relative_error,
    working_epsilon,
)
from tests.support.calls import XPU, Call
from tests.support.cases import (
    BOTH,
    HOSTILE,
    PACKINGS,
    Case,
    cast,
    near,
    noise,
    rotate,
    sprinkle,
    subsets,
)
from tests.support.memory import LAYOUTS
from tests.support.reference import is_integer

from . import reference, splines

MODES = ("bilinear", "nearest", "bicubic")
# With their order. The input of the second kind is the coefficients.
SPLINES = tuple(f"spline{order}" for order in range(2, 6))
UNFILTERED = tuple(f"{spline}-unfiltered" for spline in SPLINES)
PADDINGS = ("zeros", "border", "reflection", "constant", "wrap")
COORDS = ("normalized", "pixel", "displacement")
TIES = ("even", "up")
PATTERNS = ("scattered", "inside", "far", "smooth", "shifted", "rotated", "window", "collapsed")
LABELS = ("bool", *NARROW_INTEGERS, "int32", "uint32", "int64", "uint64")
# Past this many pixels, `reflection` and `wrap` may sample anywhere in the image.
EXACT_RANGE = 2**24


def mode_options(mode):
    if mode in MODES:
        return {"mode": mode}
    return {"mode": "spline", "order": int(mode[len("spline")]), "prefilter": mode in SPLINES}


def terms_of(mode, dims):
    """Return the terms of a sample, and as how many more the rounding of coefficients counts."""
    order = mode_options(mode).get("order", 3 if mode == "bicubic" else 1)
    coefficients = splines.noise_gain(order) ** (2 * dims) if mode in SPLINES else 0
    return (order + 1) ** dims + coefficients


def _positions(rng, pattern, batch, size, out):
    """Return x, y, z positions in pixels, as a grid of one of the kinds that kernels tell apart."""
    extent, shape = np.array(size[::-1]), (batch, *out, len(size))
    own = own_positions(out)
    per_image = rng.random((batch, *[1] * len(out), len(size)))
    stretched = (own + 0.5) / np.maximum(out[::-1], 1) * extent - 0.5
    match pattern:
        case "scattered":
            return rng.uniform(-0.1 * extent - 2, 1.1 * extent + 1, shape)
        case "inside":
            return rng.uniform(0, extent - 1, shape)
        case "far":
            return rng.uniform(-3 * extent - 3, 4 * extent + 3, shape)
        case "smooth":
            return stretched + 2.5 * np.sin(own.sum(-1, keepdims=True) / 11 + 6 * per_image)
        case "shifted":
            return own + 5 * per_image - 2.5
        case "rotated":
            centred = stretched - extent / 2
            turned = np.roll(centred, 1, axis=-1) * [-1, 1, 1][: len(size)]
            return 0.8 * centred + 0.6 * turned + extent / 2 + per_image
        case "window":
            return per_image * extent + own[..., ::-1] - np.array(out) // 2
        case "collapsed":
            return per_image * (extent - 1) + rng.uniform(0, 0.3, shape)
        case "lattice":
            return rng.integers(-4 * extent - 4, 6 * extent + 4, shape) / 2
    raise ValueError(pattern)


@dataclass(frozen=True)
class GridSample(Case):
    batch: int = 2
    channels: int = 3
    size: tuple = (9, 13)
    out: tuple = (7, 11)
    mode: str = "bilinear"
    padding_mode: str = "zeros"
    align_corners: bool = False
    coords: str = "normalized"
    ties: str = "even"
    fills: bool = False  # one for each channel
    pattern: str = "scattered"
    hostile: bool = False  # mix NaN, infinite and huge coordinates in
    shared: str | None = None  # the operand with a batch of 1
    dtype: str = "float32"
    grid_dtype: str | None = None
    layout: str = "contiguous"  # of the image and the upstream gradient
    grid_layout: str = "contiguous"
    needs: tuple | None = None

    def build(self, rng):
        integer = is_integer(self.dtype)
        images = 1 if self.shared == "input" else self.batch
        input = noise(rng, (images, self.channels, *self.size), self.dtype)
        grid = self._grid(rng)
        options = {
            **mode_options(self.mode),
            "padding_mode": self.padding_mode,
            "align_corners": self.align_corners,
            "coords": self.coords,
            "ties": self.ties,
        }
        if self.padding_mode == "constant":
            options["fill_value"] = noise(rng, (), self.dtype).item() if integer else -1.75
        if self.fills:
            options["fill_value"] = (np.arange(self.channels) * 2 // 3).tolist()

        position, unit = pixel_positions(grid, self.size, self.align_corners, self.coords)
        position_error = working_epsilon(self.dtype, grid.dtype) * self._reach(position)
        open_value, open_slope = self._open_points(position, 8 * position_error)
        exact = self.mode == "nearest"
        value = reference.grid_sample(input, grid, **options)
        taps = terms_of(self.mode, len(self.size))
        error = relative_error(self.dtype, terms=taps, position_error=position_error)
        typical = np.iinfo(self.dtype).max / 3 if integer and not exact else 1
        output = Expected(value, self.dtype, 0 if exact else error, typical, open_value[:, None])

        arrays = {"input": input, "grid": grid}
        layouts = {"input": self.layout, "grad_output": self.layout, "grid": self.grid_layout}
        on_xpu = grid.dtype == "float32" and (self.dtype == "float32" or (integer and exact))
        common = {"layouts": layouts, "unsupported": () if on_xpu else XPU}
        forward = Call("grid_sample", arrays, options, {"output": output}, **common)
        if integer:
            return [forward]

        # An open point gets no upstream gradient, so that it adds nothing wherever it lands.
        upstream = cast(rng.standard_normal(value.shape) * ~open_value[:, None], self.dtype)
        arrays = {"grad_output": upstream, **arrays}
        grads = reference.grid_sample_backward(**arrays, **options)
        points = self.batch * math.prod(self.out)
        crowd = points if self.pattern == "collapsed" else 1 + points / min(self.size)
        crowd += taps if self.mode in SPLINES else 0
        grid_terms = self.channels * self.batch / len(grid) if len(grid) else 0
        grid_error = relative_error(
            self.dtype, terms=taps * max(grid_terms, 1), position_error=position_error
        )
        expected = {
            "input": Expected(
                grads["input"],
                self.dtype,
                relative_error(self.dtype, terms=crowd, position_error=position_error),
            ),
            "grid": Expected(
                grads["grid"],
                grid.dtype,
                0 if exact else grid_error,
                np.max(unit) * math.sqrt(grid_terms) * len(self.size),
                open_slope[..., None],
            ),
        }
        expected = {name: e for name, e in expected.items() if name in (self.needs or expected)}
        options = {**options, "needs": self.needs}
        return [forward, Call("grid_sample_backward", arrays, options, expected, **common)]

    def _grid(self, rng):
        batch = 1 if self.shared == "grid" else self.batch
        grid = _positions(rng, self.pattern, batch, self.size, self.out)
        extent = np.array(self.size[::-1])
        if self.coords == "displacement":
            grid = grid - own_positions(self.out)
        elif self.coords == "normalized":
            grid = (2 * grid - (extent - 1)) / np.maximum(extent - self.align_corners, 1)
        if self.hostile:
            grid = sprinkle(rng, grid, HOSTILE, 0.1)
        return cast(grid, self.grid_dtype or ("float32" if is_integer(self.dtype) else self.dtype))

    def _reach(self, position):
        """Return the largest number that is rounded on the way from the grid to a position."""
        if self.padding_mode in ("reflection", "wrap"):
            return np.abs(position[np.abs(position) < EXACT_RANGE]).max(initial=2 * max(self.size))
        return 0 if self.coords == "pixel" else max(self.size) + OUT_OF_REACH

    def _open_points(self, position, margin):
        """Return the points with more than one right value, and those with more than one slope."""
        step = 0.5 if self.mode == "nearest" else 0.0
        on_edge = near(position, step, margin) & (np.abs(position) < EXACT_RANGE)
        if self.coords != "normalized":
            on_edge &= ~near(position, step, 0)
        elif self.align_corners:
            on_edge &= np.array(self.size[::-1]) > 1
        on_edge = on_edge.any(axis=-1)
        defined = ~np.isnan(position).any(axis=-1)
        lost = np.zeros_like(on_edge)
        if self.padding_mode in ("reflection", "wrap"):
            defined = np.isfinite(position).all(axis=-1)
            lost = (np.abs(position) >= EXACT_RANGE).any(axis=-1)
        open_value = lost | (on_edge & (self.mode == "nearest"))
        return defined & open_value, defined & on_edge & (self.mode == "bilinear")


PLANE = GridSample()
VOLUME = GridSample(size=(5, 6, 9), out=(3, 4, 7))
# Large enough for several threads, blocks and tiles.
FRAME = GridSample(batch=1, size=(97, 161), out=(97, 161))
FEATURES = GridSample(channels=40, size=(33, 47), out=(35, 45))
SCAN = GridSample(batch=1, channels=1, size=(21, 26, 37), out=(21, 26, 37))


def spline_rows(name, base, mixed, operand):
    """Yield the rows of splines, for warp too. `operand` gives the positions."""
    dims = len(base.size)
    for mode, unfiltered in zip(SPLINES, UNFILTERED, strict=True):
        case = base.but(mode=mode, channels=2)
        yield (
            f"{name}-{mode}",
            [
                *rotate(
                    case.vary(padding_mode=PADDINGS, align_corners=BOTH),
                    coords=COORDS if operand == "grid" else COORDS[:2],
                    pattern=(base.pattern, base.pattern, "far"),
                    dtype=("float32", "float32", "float64"),
                    layout=PACKINGS,
                ),
                *mixed(case.but(mode=unfiltered).vary(dtype=(*FLOATS, "int16"))),
                *mixed(
                    case.vary(size=((1,) * dims, (2,) * dims, (4, 3, 5)[:dims]), pattern=["far"])
                ),
                *rotate(
                    case.but(coords="pixel").vary(padding_mode=("constant", "border", "wrap")),
                    pattern=("lattice", base.pattern),
                    hostile=BOTH,
                    needs=(None,) if operand == "grid" else (("input",),),
                ),
            ],
        )
    any_order = {"mode": ("spline3", *SPLINES), "layout": PACKINGS}
    large = base.but(size=(14, 18, 40)[-dims:], out=(5, 17, 37)[-dims:], batch=1, pattern="inside")
    yield (
        f"{name}-spline-forms",
        [
            *mixed(base.vary(dtype=(*HALVES, *NARROW_INTEGERS), channels=(1, 3)), **any_order),
            *mixed(base.vary(layout=LAYOUTS), mode=SPLINES, channels=(1, 3, 16)),
            *mixed(
                base.vary(shared=("input", operand), needs=subsets("input", operand)), **any_order
            ),
            *rotate(
                base.but(fills=True, padding_mode="constant", channels=5).vary(
                    dtype=("float32", "float16", "uint8")
                ),
                **any_order,
            ),
            *mixed(large.vary(mode=("spline3", "spline4"), channels=(1, 9)[: 4 - dims])),
            base.but(mode="spline3", batch=0),
            base.but(mode="spline5", channels=0),
        ],
    )
