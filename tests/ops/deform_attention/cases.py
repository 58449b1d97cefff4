"""The cases of deform_attention."""

import math
from dataclasses import dataclass

import numpy as np

from tests.support.accuracy import FLOATS, HALVES, Expected, relative_error, working_epsilon
from tests.support.calls import XPU, Call
from tests.support.cases import (
    BOTH,
    CHANNELS,
    HOSTILE,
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

from . import reference

MODES = ("bilinear", "discrete")
PATTERNS = ("scattered", "local", "collapsed")


@dataclass(frozen=True)
class Attention(Case):
    batch: int = 2
    queries: int | None = 7  # None is one for each pixel
    heads: int = 3
    channels: int = 8
    shapes: tuple = ((6, 9), (3, 5))
    points: int | tuple = 3  # of every level, or of each
    mode: str = "bilinear"
    softmax: bool = False
    pattern: str = "scattered"
    hostile: bool = False  # mix NaN, infinite and huge locations in
    dtype: str = "float32"
    locations_dtype: str | None = None
    weights_dtype: str | None = None
    layout: str = "contiguous"
    needs: tuple | None = None

    def build(self, rng):
        pixels = sum(map(math.prod, self.shapes))
        rows = (self.batch, pixels if self.queries is None else self.queries, self.heads)
        counts = self.points if isinstance(self.points, tuple) else None
        shape = (*rows, len(self.shapes), self.points) if counts is None else (*rows, sum(counts))
        arrays = {
            "value": noise(rng, (self.batch, pixels, self.heads, self.channels), self.dtype),
            "locations": self._locations(rng, shape),
            "weights": noise(rng, shape, self.weights_dtype or self.dtype),
        }
        options = {
            "shapes": self.shapes,
            "points": counts,
            "mode": self.mode,
            "softmax": self.softmax,
        }
        dtypes = {name: str(array.dtype) for name, array in arrays.items()}

        # At a whole position the slope jumps, and so does a discrete sample.
        longest = max(map(max, self.shapes), default=1)
        position_error = working_epsilon(*dtypes.values()) * longest
        position = reference.pixel_positions(self.shapes, arrays["locations"], counts, self.mode)
        on_jump = near(position, 0, 8 * position_error) & (np.abs(position) < longest + 1)
        on_jump = on_jump.any(-1) & (self.pattern != "lattice")
        open_row = np.repeat(on_jump.any(-1), self.channels, -1) & (self.mode == "discrete")

        def expect(name, value, terms, typical=1.0, unspecified=False):
            narrowest = min(self.dtype, dtypes[name], key=lambda dtype: -working_epsilon(dtype))
            error = relative_error(narrowest, terms=terms, position_error=position_error)
            return Expected(value, dtypes[name], error, typical, unspecified)

        taps = 4 * math.prod(shape[3:])
        value = reference.deform_attention(**arrays, **options)
        output = {"output": expect("value", value, taps, unspecified=open_row)}
        upstream = {"grad_output": cast(rng.standard_normal(value.shape) * ~open_row, self.dtype)}
        grads = reference.deform_attention_backward(**upstream, **arrays, **options)
        terms, product = 4 * self.channels, math.sqrt(self.channels)
        open_slope = on_jump.reshape(*shape, 1) & (self.mode != "discrete")
        expected = {
            "value": expect("value", grads["value"], rows[1] * taps / 4),
            "locations": expect(
                "locations", grads["locations"], terms, longest * product, open_slope
            ),
            "weights": expect("weights", grads["weights"], terms, product),
        }
        expected = {name: e for name, e in expected.items() if name in (self.needs or expected)}
        common = {
            "layouts": dict.fromkeys([*arrays, *upstream], self.layout),
            "unsupported": () if set(dtypes.values()) == {"float32"} else XPU,
        }
        backward = {**upstream, **arrays}, {**options, "needs": self.needs}, expected
        return [
            Call("deform_attention", arrays, options, output, **common),
            Call("deform_attention_backward", *backward, **common),
        ]

    def _locations(self, rng, shape):
        pairs = (*shape, 2)
        match self.pattern:
            case "scattered":
                locations = rng.uniform(-0.3, 1.3, pairs)
            case "local":  # Neighbouring queries look at neighbouring places.
                along = np.linspace(0, 1, shape[1]).reshape(-1, *[1] * (len(shape) - 1))
                locations = (along * [3, 1]) % 1 + rng.normal(0, 0.03, pairs)
            case "collapsed":
                locations = rng.uniform(0.4, 0.41, pairs)
            case "lattice":  # Exact, if the levels' sizes are powers of two.
                locations = rng.integers(-8, 25, pairs) / 16
        if self.hostile:
            locations = sprinkle(rng, locations, HOSTILE, 0.05)
        return cast(locations, self.locations_dtype or self.dtype)


PYRAMID = Attention()
ENCODER = Attention(1, None, 2, 32, ((19, 27), (10, 14), (5, 7), (3, 4)), 4, pattern="local")
MOSTLY_FLOAT32 = ("float32", "float32", *FLOATS)


def _mixed(cases, **choices):
    """Deal out the options that the row is not about."""
    modes = ("bilinear", *MODES)
    return rotate(cases, **{"mode": modes, "softmax": BOTH, "dtype": MOSTLY_FLOAT32, **choices})


def _levels(count):
    return tuple((1 + level % 3, 1 + level % 5) for level in range(count))


ROWS = {
    "options": PYRAMID.vary(mode=MODES, softmax=BOTH, points=(3, (4, 1)), dtype=FLOATS),
    "tails-of-the-channels": PYRAMID.but(batch=1).vary(channels=TAILS),
    "channels": _mixed(PYRAMID.but(batch=1).vary(channels=(*CHANNELS, 132, 256, 264, 520))),
    "channels-other-types": PYRAMID.but(batch=1).vary(channels=CHANNELS[::2], dtype=FLOATS[1:]),
    "rows": _mixed(PYRAMID.vary(batch=(1, 3), queries=(1, 15, 17, 33, 130), heads=(1, 2, 5))),
    "points": _mixed(
        PYRAMID.but(queries=3).vary(
            points=(1, 2, 4, 5, 9, 32, 33, (0, 3), (2, 0), (64, 1), (7, 150))
        ),
        channels=(3, 32, 160),
    ),
    "few-points-of-wide-heads": _mixed(
        PYRAMID.but(shapes=((5, 7),)).vary(points=(1, 4, 7, 16), channels=(32, 40, 64, 200))
    ),
    "levels": _mixed(
        [
            *PYRAMID.vary(shapes=[_levels(count) for count in (1, 3, 8, 9, 17, 70)], points=(1, 2)),
            *PYRAMID.vary(shapes=[((1, 1),), ((1, 40), (40, 1)), ((70, 67),)]),
            PYRAMID.but(shapes=_levels(20), points=tuple(level % 3 for level in range(20))),
            PYRAMID.but(shapes=_levels(20), queries=None),
        ]
    ),
    "mixed-types": rotate(
        [
            *PYRAMID.vary(dtype=HALVES, locations_dtype=FLOATS, weights_dtype=(None, "float32")),
            *PYRAMID.vary(locations_dtype=(None, "float64"), weights_dtype=FLOATS[1:]),
            PYRAMID.but(dtype="float64", locations_dtype="float32", weights_dtype="float16"),
        ],
        softmax=BOTH,
    ),
    "layouts": PYRAMID.vary(layout=LAYOUTS, channels=(1, 7, 16)),
    "needs": PYRAMID.vary(needs=subsets("value", "locations", "weights"), mode=MODES, softmax=BOTH),
    "whole-positions": PYRAMID.but(shapes=((4, 8), (2, 2)), pattern="lattice").vary(
        mode=MODES, dtype=FLOATS
    ),
    "hostile": PYRAMID.but(hostile=True).vary(mode=MODES, softmax=BOTH, dtype=FLOATS),
    "empty": rotate(
        [
            *(
                PYRAMID.but(**{name: 0})
                for name in ("batch", "queries", "heads", "channels", "points")
            ),
            PYRAMID.but(points=(0, 0)),
            *PYRAMID.but(shapes=()).vary(points=(2, ())),
        ],
        softmax=BOTH,
    ),
    # Large enough for several threads, bands and blocks.
    "encoders": _mixed(ENCODER.vary(pattern=PATTERNS, heads=(1, 2))),
    "encoders-other-types": ENCODER.vary(dtype=FLOATS[1:]),
    "one-head-of-one-level": ENCODER.but(heads=1, shapes=((45, 70),), queries=700).vary(
        pattern=PATTERNS
    ),
}
