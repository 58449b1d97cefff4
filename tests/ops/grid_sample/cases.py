"""The cases of grid_sample."""

import math
from dataclasses import dataclass

import numpy as np

from tests.ops.grid_sample.reference import OUT_OF_REACH, own_positions, pixel_positions
from tests.support.accuracy import FLOATS, HALVES, Expected, relative_error, working_epsilon
from tests.support.calls import XPU, Call
from tests.support.cases import (
    BOTH,
    CHANNELS,
    HOSTILE,
    PACKINGS,
    TAILS,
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
NARROW_INTEGERS = ("uint8", "int8", "uint16", "int16")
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
        value = reference.grid_sample(input if exact else input.astype(float), grid, **options)
        if integer and not exact:
            limits = np.iinfo(self.dtype)
            fills = np.reshape(options.get("fill_value", 0), (-1, *[1] * len(self.size)))
            value = np.where(np.isnan(value), fills, value)
            value = np.clip(value, limits.min, limits.max)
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
RANKS = {"2d": PLANE, "3d": VOLUME}


def _mixed(cases, **choices):
    """Deal out the options that the row is not about."""
    options = {"padding_mode": PADDINGS, "align_corners": BOTH, "coords": COORDS}
    return rotate(cases, **options, **choices)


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


def _rows(name, base):
    """Yield the rows that 2-D and 3-D share."""
    yield from spline_rows(name, base, _mixed, "grid")
    lead = (1,) * (len(base.size) - 2)
    small = base.but(out=(*lead, 3, 7))
    ties = base.but(mode="nearest", ties="up", pattern="lattice")
    yield (
        f"{name}-ties",
        rotate(
            ties.vary(padding_mode=PADDINGS, coords=COORDS[1:]),
            align_corners=BOTH,
            dtype=("float32", "float32", "float64"),
        ),
    )
    fills = base.but(fills=True, padding_mode="constant", channels=5)
    yield (
        f"{name}-fills",
        [
            *rotate(
                fills.vary(mode=MODES, layout=PACKINGS, shared=(None, "input", "grid")),
                dtype=("float32", "float32", "float16", "float64"),
            ),
            *fills.but(dtype="uint8", hostile=True).vary(mode=MODES, layout=PACKINGS),
        ],
    )
    for mode in MODES:
        case = base.but(mode=mode)
        yield (
            f"{name}-{mode}-options",
            rotate(
                case.vary(padding_mode=PADDINGS, align_corners=BOTH, coords=COORDS),
                pattern=("scattered", "far"),
                dtype=("float32", "float32", "float64"),
                channels=(1, 3, 16),
            ),
        )
        yield (
            f"{name}-{mode}-centres-and-ties",
            rotate(
                case.but(pattern="lattice").vary(padding_mode=PADDINGS, align_corners=BOTH),
                coords=("pixel", "displacement"),
                channels=(2, 16),
            ),
        )
        yield (
            f"{name}-{mode}-non-finite",
            rotate(
                case.but(hostile=True).vary(padding_mode=PADDINGS, channels=(1, 3, 32)),
                align_corners=BOTH,
                coords=COORDS,
                dtype=("float32", "float32", *FLOATS),
                layout=PACKINGS,
                pattern=("scattered", "smooth"),
            ),
        )
        yield (
            f"{name}-{mode}-types",
            _mixed(
                small.but(mode=mode).vary(dtype=FLOATS, grid_dtype=FLOATS),
                channels=(1, 3, 8, 33),
                layout=PACKINGS,
            ),
        )
    modes = ("bilinear", "bilinear", "bilinear", "nearest", "bicubic")
    for layout in PACKINGS:
        case = small.but(layout=layout)
        yield f"{name}-channels-{layout}", _mixed(case.vary(channels=CHANNELS))
        yield (
            f"{name}-channels-{layout}-other-types",
            _mixed(case.vary(channels=CHANNELS, dtype=FLOATS[1:]), mode=modes, pattern=PATTERNS),
        )
        yield (
            f"{name}-channels-{layout}-other-modes",
            _mixed(case.vary(channels=CHANNELS[::2], mode=MODES[1:])),
        )
    yield (
        f"{name}-tails",
        _mixed(
            base.vary(out=[(*lead, 2, n) for n in TAILS], pattern=("scattered", "smooth")),
            mode=modes,
            channels=(1, 2, 3, 4, 16),
            dtype=("float32", "float32", *FLOATS),
            layout=("contiguous", *PACKINGS),
        ),
    )
    yield (
        f"{name}-narrow-images",
        _mixed(
            small.vary(
                size=[(*lead, h, w) for h in (1, 2, 5) for w in (1, 2, 3, 4, 16, 33)], mode=MODES
            ),
            channels=(1, 3, 16),
            layout=PACKINGS,
            hostile=(False, False, True),
        ),
    )
    yield (
        f"{name}-layouts",
        _mixed(small.vary(layout=LAYOUTS, channels=(3, 32)), grid_layout=LAYOUTS, mode=modes),
    )
    yield (
        f"{name}-shared-batch",
        _mixed(
            small.but(batch=3).vary(shared=("input", "grid"), mode=MODES, channels=(2, 32)),
            dtype=("float32", *FLOATS),
            layout=PACKINGS,
        ),
    )
    yield (
        f"{name}-needs",
        _mixed(
            small.vary(needs=subsets("input", "grid"), channels=(1, 3, 32), layout=PACKINGS),
            mode=modes,
            shared=(None, None, "input", "grid"),
        ),
    )
    yield (
        f"{name}-labels",
        _mixed(
            base.but(mode="nearest").vary(dtype=LABELS, channels=(1, 3, 17)),
            layout=PACKINGS,
            hostile=BOTH,
            grid_dtype=("float32", "float32", "float64"),
        ),
    )
    yield (
        f"{name}-integer-images",
        _mixed(
            base.vary(dtype=NARROW_INTEGERS, channels=(1, 2, 3, 4, 17), layout=PACKINGS),
            mode=("bilinear", "bilinear", "bicubic"),
            hostile=BOTH,
            pattern=("scattered", "smooth", "inside"),
        ),
    )
    yield (
        f"{name}-empty",
        [
            *base.vary(batch=[0], shared=(None, "input", "grid")),
            base.but(channels=0),
            *base.vary(out=[(*lead, 0, 4), (*lead, 4, 0)], mode=MODES),
        ],
    )


# Large enough for several threads, blocks and tiles.
FRAME = GridSample(batch=1, size=(97, 161), out=(97, 161))
FEATURES = GridSample(channels=40, size=(33, 47), out=(35, 45))
SCAN = GridSample(batch=1, channels=1, size=(21, 26, 37), out=(21, 26, 37))

ROWS = {
    **{row: cases for name, base in RANKS.items() for row, cases in _rows(name, base)},
    "medium-frame": _mixed(FRAME.vary(pattern=PATTERNS), channels=(1, 2, 3, 4)),
    "medium-frame-plain": FRAME.vary(pattern=("smooth", "scattered"), layout=PACKINGS),
    "medium-frame-other-modes": _mixed(FRAME.vary(mode=MODES[1:], pattern=("smooth", "far"))),
    "medium-frame-halves": _mixed(
        FRAME.but(pattern="smooth").vary(dtype=HALVES, grid_dtype=(None, "float32"))
    ),
    "medium-frame-integers": _mixed(
        FRAME.but(pattern="smooth", layout="channels_last").vary(
            dtype=("uint8", "uint16"), channels=(1, 3, 4)
        )
    ),
    "medium-features": _mixed(
        FEATURES.vary(pattern=("smooth", "scattered", "collapsed"), layout=PACKINGS)
    ),
    "medium-wrap-seams": [
        FRAME.but(size=(65, 130), channels=channels, mode="bicubic", padding_mode="wrap")
        for channels in (1, 3, 9)
    ],
    "medium-features-types": _mixed(
        FEATURES.but(channels=64, batch=1).vary(dtype=FLOATS[1:], layout=PACKINGS),
        pattern=("smooth", "scattered"),
    ),
    "medium-features-cubic": _mixed(
        FEATURES.but(batch=1, channels=17, mode="bicubic").vary(layout=PACKINGS)
    ),
    "medium-shared-batch": _mixed(
        FEATURES.but(batch=5, pattern="smooth").vary(shared=("input", "grid"), channels=(2, 16))
    ),
    "medium-scan": _mixed(SCAN.vary(pattern=("smooth", "scattered", "rotated"), channels=(1, 3))),
    "medium-scan-other": [
        SCAN.but(pattern="smooth", mode="nearest", dtype="int64", coords="displacement"),
        SCAN.but(pattern="smooth", mode="bicubic", out=(9, 20, 37)),
        SCAN.but(pattern="smooth", dtype="float16", grid_dtype="float32"),
        *SCAN.but(channels=16, size=(12, 14, 17), out=(9, 18, 25)).vary(layout=PACKINGS),
    ],
    "attention": GridSample(batch=8, channels=32, size=(15, 20), out=(75, 4)).vary(
        layout=("contiguous", "attention"), dtype=("float32", "bfloat16")
    ),
    "correlation-windows": GridSample(
        batch=300, channels=1, out=(9, 9), pattern="window", align_corners=True
    ).vary(size=((23, 31), (5, 7)), dtype=("float32", "float16")),
    "many-odd-windows": _mixed(
        GridSample(batch=1201, channels=2, size=(13, 17), out=(3, 4), pattern="window").vary(
            dtype=("float32", "float16"), layout=PACKINGS
        )
    ),
    # On the CPU, images with few points share their tiles.
    "tiny-images": _mixed(
        GridSample(batch=131).vary(
            size=((1, 1), (1, 3), (4, 1), (5, 6)),
            out=((1, 1), (3, 5)),
            channels=(1, 3, 21),
            layout=PACKINGS,
        ),
        mode=MODES,
        dtype=("float32", "float32", *FLOATS),
        hostile=(False, False, True),
    ),
    "tiny-images-tails": _mixed(
        GridSample(channels=2, size=(3, 4), out=(1, 1)).vary(batch=TAILS[7:]),
        mode=MODES,
        layout=PACKINGS,
    ),
    "tiny-images-layouts": _mixed(
        GridSample(batch=70, size=(4, 5), out=(2, 4)).vary(
            layout=LAYOUTS, shared=(None, "input", "grid")
        ),
        grid_layout=LAYOUTS,
        mode=MODES,
        channels=(1, 4, 9),
        fills=(False, False, True),
        needs=(None, *subsets("input", "grid")),
    ),
    "tiny-images-splines": _mixed(
        GridSample(batch=19, size=(4, 5), out=(2, 3)).vary(
            grid_layout=("contiguous", "planar"), mode=SPLINES[1:3], dtype=("float32", "float16")
        ),
        layout=PACKINGS,
        channels=(1, 3),
    ),
    "tiny-images-integers": _mixed(
        GridSample(batch=70, size=(4, 5)).vary(
            dtype=NARROW_INTEGERS, out=((1, 1), (2, 3)), layout=PACKINGS
        ),
        mode=MODES,
    ),
    "few-points-of-a-large-image": _mixed(
        [
            *GridSample(batch=1, size=(301, 403), out=(1, 19)).vary(mode=MODES),
            *GridSample(channels=33, size=(61, 83), out=(5, 1)).vary(layout=PACKINGS),
            GridSample(batch=1, channels=4, size=(40, 41, 42), out=(1, 1, 50)),
        ]
    ),
    "many-points-of-a-small-image": _mixed(
        [
            *GridSample(batch=1, size=(3, 4), out=(120, 131)).vary(
                pattern=("smooth", "scattered"), dtype=("float32", "float16")
            ),
            *GridSample(batch=1, channels=16, size=(8, 8), out=(1, 9001)).vary(layout=PACKINGS),
            GridSample(batch=1, channels=2, size=(4, 4, 4), out=(1, 10007, 1)),
        ]
    ),
    # A GPU's reproducible sums deal the points of each tile among several blocks.
    "magnified": _mixed(
        GridSample(size=(20, 37), out=(90, 128), pattern="smooth").vary(
            mode=MODES, shared=(None, "input")
        ),
        channels=(3, 1, 2, 8),
        dtype=("float32", "float32", *FLOATS),
        layout=PACKINGS,
    ),
    "nearest-bands": _mixed(
        FRAME.but(size=(230, 170), mode="nearest").vary(
            pattern=("smooth", "scattered"), channels=(1, 2, 4), layout=PACKINGS
        ),
        dtype=("float32", *FLOATS),
    ),
    "nearest-tails": _mixed(
        GridSample(size=(6, 7), mode="nearest").vary(out=[(1, 256 + n) for n in TAILS[:17]]),
        layout=LAYOUTS,
        shared=(None, "input"),
        hostile=BOTH,
    ),
    "crowded-nearest": GridSample(size=(3, 4), out=(120, 131), mode="nearest").vary(dtype=FLOATS),
    # Scattered points copy a large image channels-last first, as quads or as whole vectors.
    "scattered-points-of-a-large-image": _mixed(
        [
            *GridSample(batch=1, size=(300, 301), out=(1, 40001)).vary(
                channels=(3, 4), layout=("contiguous", "cropped")
            ),
            GridSample(batch=1, channels=12, size=(29, 30, 31), out=(1, 1, 9001)),
        ],
        pattern=("inside",),
    ),
    # The CPU scatters in bands, whose tiles it may have to find for itself.
    "bands": _mixed(
        FRAME.but(size=(330, 130), out=(310, 120), pattern="smooth").vary(
            needs=(None, ("input",)), layout=("channels_last", "reversed")
        )
    ),
    # Each half of a vector of float64 coordinates has its own pieces.
    "seams-everywhere": [
        base.but(padding_mode="wrap", grid_dtype="float64", mode="bicubic", size=size, out=out)
        for base, size, out in ((PLANE, (5, 6), (23, 29)), (VOLUME, (5, 4, 6), (3, 13, 17)))
    ],
    "long-axes": [
        GridSample(batch=1, size=(2, 70001), out=(1, 3000), coords="pixel"),
        GridSample(batch=1, size=(70001, 2), out=(3000, 1), coords="pixel"),
        GridSample(batch=1, size=(2, 70001), out=(1, 300), grid_dtype="float64"),
        GridSample(batch=1, channels=1, out=(70001, 1)),
    ],
    "long-batch": [GridSample(batch=66000, channels=1, size=(2, 2), out=(1, 2))],
    "many-channels": GridSample(batch=1, channels=1100, size=(4, 5), out=(3, 6)).vary(
        layout=PACKINGS, dtype=("float32", "float16")
    ),
}
