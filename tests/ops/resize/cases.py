"""The cases of resize."""

import math
from dataclasses import dataclass

from tests.support.accuracy import FLOATS, NARROW_INTEGERS, Expected, relative_error
from tests.support.calls import XPU, Call
from tests.support.cases import BOTH, CHANNELS, PACKINGS, TAILS, Case, noise, rotate
from tests.support.memory import LAYOUTS
from tests.support.reference import is_integer

from . import reference
from .reference import NEAREST

LABELS = ("bool", "uint8", "int16", "int32", "int64", "float16", "complex64", "complex128")
KERNELS = ("bilinear", "bicubic", "lanczos")
MODES = (*KERNELS, "area", *NEAREST)


@dataclass(frozen=True)
class Resize(Case):
    batch: int = 2
    channels: int = 3
    input_size: tuple = (11, 29)
    # Ignored if there is a scale.
    size: int | tuple = (7, 37)
    scale_factor: float | tuple | None = None
    mode: str = "bicubic"
    align_corners: bool = False
    antialias: bool = True
    # For splines.
    order: int = 3
    prefilter: bool = True
    dtype: str = "float32"
    layout: str = "contiguous"

    def build(self, rng):
        input = noise(rng, (self.batch, self.channels, *self.input_size), self.dtype)
        size = self.size if self.scale_factor is None else None
        options = {
            "scale_factor": self.scale_factor,
            "mode": self.mode,
            "align_corners": self.align_corners and self.mode in (*KERNELS[:2], "spline"),
            "antialias": self.antialias,
        }
        if self.mode == "spline":
            options |= {"order": self.order, "prefilter": self.prefilter}
        value = reference.resize(input, size, **options)
        copies = self.mode in NEAREST
        on_xpu = self.dtype == "float32" or (copies and is_integer(self.dtype))
        common = {
            "layouts": {"input": self.layout, "grad_output": self.layout},
            "unsupported": () if on_xpu else XPU,
        }
        growth = [m / n for m, n in zip(value.shape[2:], self.input_size, strict=True)]
        # The coefficients of noise are larger than the noise, and their rounding errors with them.
        gain = 4 if self.mode == "spline" and self.prefilter else 1
        expected = Expected(value, self.dtype, 0 if copies else gain * relative_error(self.dtype))
        forward = Call(
            "resize", {"input": input}, {"size": size, **options}, {"output": expected}, **common
        )
        if self.dtype not in FLOATS:
            return [forward]

        upstream = noise(rng, value.shape, self.dtype)
        grad = reference.resize_backward(upstream, input.shape, **options)
        crowd = math.prod(max(ratio, 1) for ratio in growth)
        error = gain * relative_error(self.dtype, terms=4 * crowd)
        backward = Call(
            "resize_backward",
            {"grad_output": upstream},
            {"input_shape": input.shape, **options},
            {"input": Expected(grad, self.dtype, error, min(math.prod(growth), crowd**0.5) / 2)},
            **common,
        )
        return [forward, backward]


SIGNAL = Resize(input_size=(29,), size=(12,))
PLANE = Resize()
VOLUME = Resize(input_size=(7, 5, 13), size=(3, 8, 30))
PHOTO = Resize(batch=1, input_size=(120, 700), layout="channels_last", dtype="uint8")
TYPES = ("float32", "float32", "float32", *FLOATS[1:], *NARROW_INTEGERS)

TWO_TAPS = Resize(mode="bilinear", antialias=False)


def _mixed(cases, **choices):
    """Deal out the options that the row is not about."""
    options = {"mode": (*KERNELS, *MODES), "dtype": TYPES, "antialias": (True, *BOTH)}
    return rotate(cases, align_corners=(False, *BOTH), **{**options, **choices})


def _two_taps(cases, **choices):
    return rotate(cases, align_corners=BOTH, dtype=("float32", *FLOATS), **choices)


def _splines(cases, **choices):
    options = {"order": (2, 3, 4, 5), "prefilter": (True, *BOTH), "dtype": TYPES}
    return rotate(cases, mode=("spline",), align_corners=BOTH, **{**options, **choices})


ROWS = {
    "options": rotate(
        PLANE.vary(
            mode=KERNELS, antialias=BOTH, align_corners=BOTH, size=((4, 9), (25, 61), (1, 29))
        ),
        dtype=FLOATS[:2],
        layout=PACKINGS,
    ),
    "types": rotate(
        PLANE.vary(dtype=(*FLOATS, *NARROW_INTEGERS), mode=(*KERNELS, "area")),
        layout=PACKINGS,
        size=((4, 9), (25, 61), (30, 10), (5, 40)),
    ),
    "splines": _splines(
        [
            *PLANE.vary(size=((4, 9), (25, 61), (1, 29), (11, 29)), layout=PACKINGS * 2),
            *PLANE.vary(scale_factor=(0.25, 0.7, 1.02, (1, 2.3)), layout=PACKINGS),
            *SIGNAL.vary(size=(1, 5, 100), layout=PACKINGS),
            *VOLUME.vary(layout=LAYOUTS),
            *PLANE.vary(input_size=((1, 1), (1, 2), (2, 3)), size=((1, 1), (5, 6))),
            *PHOTO.vary(size=((17, 90), (130, 1500)), layout=PACKINGS),
            PLANE.but(batch=0),
        ]
    ),
    "labels": rotate(
        PLANE.vary(dtype=LABELS, layout=PACKINGS, size=((25, 64), (4, 9), (11, 3))),
        mode=NEAREST,
        channels=(1, 2, 3, 4, 16, 35),
        input_size=((11, 29), (5, 40)),
    ),
    "scale-factors": rotate(
        PLANE.vary(scale_factor=(0.25, 1 / 3, 0.7, 1.02, 2, 2.02, 3, (1, 2.3)), mode=MODES),
        antialias=BOTH,
        layout=PACKINGS,
    ),
    "1d": _mixed(
        SIGNAL.vary(size=(1, 5, 28, 100), channels=(1, 5), batch=(1, 9), layout=PACKINGS),
    ),
    "3d": _mixed(
        VOLUME.vary(
            size=((3, 8, 30), (15, 2, 6), (7, 5, 40), (20, 5, 13), (1, 1, 1), 9),
            channels=(1, 3, 17),
            layout=PACKINGS,
        )
    ),
    "axes-of-one": _mixed(
        [
            *VOLUME.but(input_size=(9, 1, 1)).vary(size=((4, 1, 1), (20, 1, 3)), layout=PACKINGS),
            *VOLUME.but(input_size=(9, 1, 6)).vary(size=((4, 1, 9), (9, 1, 1)), layout=PACKINGS),
            *PLANE.but(input_size=(40, 1), size=(13, 1)).vary(channels=(1, 4), layout=LAYOUTS[:7]),
            *PLANE.but(input_size=(1, 1)).vary(size=((1, 1), (1, 5), (6, 30)), layout=PACKINGS),
        ]
    ),
    "tails": _mixed(
        [
            *PLANE.vary(size=[(5, n) for n in TAILS]),
            *PLANE.vary(input_size=[(3, n) for n in TAILS]),
        ]
    ),
    "channels": _mixed(
        PLANE.but(layout="channels_last").vary(channels=CHANNELS, size=((4, 6), (13, 40)))
    ),
    "layouts": _mixed(
        [
            *PLANE.vary(layout=LAYOUTS, channels=(3, 16)),
            *VOLUME.vary(layout=LAYOUTS),
            *SIGNAL.vary(layout=LAYOUTS),
        ]
    ),
    "empty": [PLANE.but(batch=0), SIGNAL.but(channels=0), VOLUME.but(batch=0, mode="nearest")],
    "tiny-planes": _mixed(
        Resize(batch=3, channels=45).vary(
            input_size=((1, 2), (3, 3), (7, 8), (20, 12)), size=((1, 1), (2, 5), (14, 14), (40, 3))
        )
    ),
    "thin-images": _mixed(
        Resize(batch=9).vary(
            input_size=((700, 2), (301, 4)), size=((90, 2), (1500, 4), (301, 7)), layout=PACKINGS
        ),
        channels=(1, 2, 3),
    ),
    # The CPU takes these outputs one by one, from a list of their taps.
    "two-taps-shrunk-far": _two_taps(
        [
            *(TWO_TAPS.but(batch=1, channels=1, input_size=(9, 4 * n), size=(1, n)) for n in TAILS),
            *TWO_TAPS.but(input_size=(70, 90), size=(9, 20)).vary(layout=LAYOUTS, channels=(3, 9)),
            *TWO_TAPS.but(input_size=(20, 17, 30)).vary(
                size=((1, 1, 1), (5, 4, 9), (20, 2, 7), (3, 17, 5), (2, 3, 31)), layout=PACKINGS
            ),
        ]
    ),
    "two-taps-tiny-planes": _two_taps(
        TWO_TAPS.but(batch=67, channels=5).vary(
            input_size=((1, 2), (3, 3), (7, 8)), size=((1, 1), (2, 1), (2, 3)), layout=LAYOUTS[:4]
        )
    ),
    "two-taps-long-axes": _two_taps(
        [
            *TWO_TAPS.but(batch=1, input_size=(1, 1401)).vary(size=((1, 1270), (1, 2900))),
            *TWO_TAPS.but(batch=1, input_size=(1103, 4)).vary(
                size=((990, 4), (1210, 3), (150, 1)), channels=(1, 2)
            ),
            TWO_TAPS.but(channels=9, input_size=(1001, 1), size=(120, 1), layout="channels_last"),
        ],
        layout=("channels_last", *PACKINGS),
    ),
    "nearest-long-axes": rotate(
        [
            *TWO_TAPS.but(batch=1, input_size=(1, 1401)).vary(size=((1, 1120), (1, 2900))),
            *TWO_TAPS.but(batch=1, input_size=(1103, 4)).vary(size=((990, 4), (1210, 3), (150, 1))),
            *TWO_TAPS.but(channels=9, input_size=(601, 1), size=(700, 1)).vary(layout=PACKINGS),
        ]
        * 2,
        mode=NEAREST,
        dtype=FLOATS,
        layout=PACKINGS,
    ),
    "two-taps-wide-pixels": _two_taps(
        TWO_TAPS.but(layout="channels_last").vary(
            channels=CHANNELS[5:], size=((2, 5), (6, 15), (17, 31))
        )
        + TWO_TAPS.but(input_size=(6, 7, 9), layout="channels_last", channels=21).vary(
            size=((1, 1, 1), (3, 4, 5), (6, 2, 9))
        )
    ),
    # Large enough for several threads, blocks and tiles.
    "photos": rotate(
        PHOTO.vary(size=((17, 90), (40, 233), (130, 1500)), mode=KERNELS), channels=(1, 3, 3, 4)
    ),
    "wide-rows": _mixed(
        Resize(batch=1, channels=2).vary(
            input_size=((9, 1500), (21, 4500)), scale_factor=(0.12, 0.3, 0.6), layout=PACKINGS
        )
    ),
    "wide-rows-enlarged": _mixed(
        Resize(batch=1, input_size=(9, 600), scale_factor=(2.1, 7.3)).vary(layout=PACKINGS * 2)
    ),
    "shrunk-far": _mixed(
        Resize(batch=1, input_size=(300, 1100)).vary(
            size=((1, 1), (2, 9), (14, 50), (1, 1100), (310, 2)), layout=PACKINGS * 2
        ),
        channels=(1, 3, 5),
    ),
    "blown-up-far": _mixed(
        Resize(batch=1, input_size=(3, 5)).vary(
            size=((1300, 9), (5, 2900), (400, 330)), layout=PACKINGS * 2
        ),
        dtype=FLOATS[:2],
    ),
    "3d-shrunk-far": _mixed(
        Resize(batch=1, channels=2, input_size=(90, 70, 30)).vary(
            size=((2, 3, 4), (1, 70, 30), (9, 8, 40)), layout=PACKINGS
        ),
        mode=(*KERNELS, "area"),
        antialias=(True,),
    ),
    "long-axes": rotate(
        [
            Resize(batch=1, channels=1, input_size=(100_000,), size=(1,)),
            Resize(batch=1, channels=2, input_size=(40_000, 2), size=(3, 2)),
            Resize(batch=1, channels=1, input_size=(2, 20), size=(3, 70_001)),
            Resize(batch=1, channels=1, input_size=(20, 2), size=(40_001, 3)),
        ],
        mode=(*KERNELS, "area"),
    ),
    "many-channels": _mixed(
        Resize(batch=1, input_size=(5, 30), size=(2, 4)).vary(
            channels=(1100, 2501), layout=PACKINGS
        )
    ),
}
