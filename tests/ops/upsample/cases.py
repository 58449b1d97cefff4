"""The cases of upsample_bilinear and upsample_trilinear."""

import math
from dataclasses import dataclass

from tests.support.accuracy import FLOATS, Expected, relative_error
from tests.support.calls import XPU, Call
from tests.support.cases import BOTH, CHANNELS, PACKINGS, TAILS, Case, noise, rotate
from tests.support.memory import LAYOUTS

from . import reference


@dataclass(frozen=True)
class Upsample(Case):
    batch: int = 2
    channels: int = 3
    input_size: tuple = (5, 7)
    # With none of the three, the size is doubled.
    size: int | tuple | None = None
    scale_factor: float | tuple | None = None
    scales: tuple | None = None
    align_corners: bool = True
    dtype: str = "float32"
    layout: str = "contiguous"

    def build(self, rng):
        input = noise(rng, (self.batch, self.channels, *self.input_size), self.dtype)
        size = self.size
        if size is None and self.scale_factor is None and self.scales is None:
            size = tuple(2 * n for n in self.input_size)
        options = {
            "scale_factor": self.scale_factor,
            "scales": self.scales,
            "align_corners": self.align_corners,
        }
        value = reference.upsample(input, size, **options)
        upstream = noise(rng, value.shape, self.dtype)
        grad = reference.upsample_backward(upstream, input.shape, **options)

        sizes = zip(value.shape[2:], self.input_size, strict=True)
        crowd = math.prod(max(m / n, 1) for m, n in sizes)
        error = relative_error(self.dtype)
        grad_error = relative_error(self.dtype, terms=4 * crowd)
        name = "upsample_bilinear" if input.ndim == 4 else "upsample_trilinear"
        common = {
            "layouts": {"input": self.layout, "grad_output": self.layout},
            "unsupported": () if self.dtype == "float32" else XPU,
        }
        return [
            Call(
                name,
                {"input": input},
                {"size": size, **options},
                {"output": Expected(value, self.dtype, error)},
                **common,
            ),
            Call(
                f"{name}_backward",
                {"grad_output": upstream},
                {"input_shape": input.shape, **options},
                {"input": Expected(grad, self.dtype, grad_error, math.sqrt(crowd) / 2)},
                **common,
            ),
        ]


PLANE = Upsample()
VOLUME = Upsample(input_size=(3, 4, 5))
MAP = Upsample(channels=19, input_size=(33, 45))
MOSTLY_FLOAT32 = ("float32", "float32", *FLOATS)
FACTORS = (0.25, 0.5, 0.7, 1, 1.05, 1.5, 1.7, 2, 3, 4, 8)


def _mixed(cases, **choices):
    """Deal out the options that the row is not about."""
    return rotate(cases, align_corners=BOTH, dtype=MOSTLY_FLOAT32, **choices)


ROWS = {
    "sizes": rotate(
        PLANE.vary(
            size=[(h, w) for h in (1, 2, 5, 9, 23) for w in (1, 3, 7, 14, 40)], align_corners=BOTH
        ),
        layout=PACKINGS,
    ),
    "one-size-for-all-axes": [PLANE.but(size=9), VOLUME.but(size=6)],
    "scale-factors": PLANE.but(input_size=(9, 18)).vary(
        scale_factor=(*FACTORS, (2, 1), (1, 2), (0.5, 3.3)), align_corners=BOTH, layout=PACKINGS
    ),
    "scale-factors-other-types": PLANE.but(input_size=(6, 16)).vary(
        scale_factor=(0.5, 1.7, 2, 4), align_corners=BOTH, dtype=FLOATS[1:]
    ),
    "scales": PLANE.but(input_size=(5, 25)).vary(
        scales=((2, 2), (1, 1.16), (1.7, 0.6), (1.1, 3.5)), align_corners=BOTH, dtype=FLOATS[:2]
    ),
    "narrow-images": _mixed(
        PLANE.vary(
            input_size=((1, 1), (1, 4), (4, 1), (2, 2), (3, 2)), size=((1, 1), (3, 5), (17, 36))
        ),
        channels=(1, 16),
        layout=PACKINGS,
    ),
    "tails-of-the-output": _mixed(PLANE.vary(size=[(3, n) for n in TAILS])),
    "tails-of-the-input": _mixed(PLANE.but(size=(4, 37)).vary(input_size=[(3, n) for n in TAILS])),
    "tails-doubled": PLANE.vary(input_size=[(3, n) for n in TAILS], align_corners=BOTH),
    "tails-of-whole-factors": _mixed(
        PLANE.vary(input_size=[(4, n) for n in TAILS[1:]]), scale_factor=(0.5, 2, 3, 4, 8)
    ),
    "channels": _mixed(PLANE.vary(channels=CHANNELS, layout=PACKINGS), size=(None, (8, 5))),
    "channels-last-types": rotate(
        PLANE.but(layout="channels_last").vary(channels=CHANNELS[::2], dtype=FLOATS),
        align_corners=BOTH,
    ),
    "layouts": rotate(PLANE.vary(layout=LAYOUTS, channels=(3, 16)), align_corners=BOTH),
    "empty": [PLANE.but(batch=0), PLANE.but(channels=0), VOLUME.but(batch=0)],
    "3d": _mixed(
        [
            *VOLUME.vary(size=(None, (1, 1, 1), (3, 9, 5), (7, 4, 5), (2, 3, 33)), layout=PACKINGS),
            *VOLUME.vary(scale_factor=(0.5, 1.7, 2, (1, 2, 2), (2.5, 1, 0.5)), layout=PACKINGS),
            VOLUME.but(scales=(1.5, 2, 1.2)),
            VOLUME.but(input_size=(1, 1, 1), size=(3, 4, 5)),
        ],
        channels=(1, 3, 17),
    ),
    "3d-tails": _mixed(VOLUME.vary(size=[(4, 3, n) for n in TAILS])),
    "3d-tails-of-the-input": _mixed(
        VOLUME.vary(input_size=[(3, 5, n) for n in TAILS]),
        scale_factor=(2, (1, 3, 1.5), (0.4, 0.5, 1)),
    ),
    "3d-layouts": VOLUME.vary(layout=LAYOUTS),
    # Large enough for several threads, blocks and tiles.
    "medium": rotate(MAP.vary(scale_factor=(0.4, 1.3, 2), layout=PACKINGS), align_corners=BOTH),
    "medium-other-types": rotate(
        MAP.but(batch=1, channels=32).vary(dtype=FLOATS[1:], layout=PACKINGS), align_corners=BOTH
    ),
    "medium-one-plane": Upsample(batch=1, channels=1, input_size=(150, 260)).vary(
        scale_factor=(0.3, 2, 2.3), align_corners=BOTH
    ),
    "medium-3d": rotate(
        Upsample(batch=1, input_size=(11, 14, 19)).vary(channels=(1, 8), layout=PACKINGS),
        align_corners=BOTH,
    ),
    "tiny-maps-blown-up": _mixed(
        Upsample(batch=1, channels=5, size=(97, 130)).vary(
            input_size=((1, 1), (2, 3), (6, 6)), layout=PACKINGS
        )
    ),
    "tiny-maps-blown-up-far": _mixed(
        Upsample(batch=1).vary(
            input_size=((1, 2), (3, 5)), size=((1300, 9), (5, 2900), (600, 130)), layout=PACKINGS
        )
    ),
    "wide-rows": _mixed(
        Upsample(batch=1, channels=2).vary(
            input_size=((19, 700), (11, 2301)), scale_factor=(0.6, 2, 3.1), layout=PACKINGS
        )
    ),
    # So many slices that a GPU block keeps a long band of rows.
    "long-bands": rotate(
        Upsample(batch=1, channels=1, input_size=(270, 23, 4)).vary(
            size=((270, 46, 8), (270, 47, 7), (270, 75, 4), (270, 9, 12), (540, 46, 8)),
            dtype=("float32", "float16", "bfloat16"),
        ),
        align_corners=BOTH,
    ),
    "wide-channels-last": _mixed(
        Upsample(batch=1, input_size=(5, 70), layout="channels_last").vary(
            channels=(21, 100, 131), scale_factor=(2, (1, 5), (1.5, 9))
        )
    ),
    "large-maps-shrunk": _mixed(
        Upsample(batch=1, input_size=(130, 517)).vary(size=((1, 1), (5, 19)), layout=PACKINGS)
    ),
    "outputs-far-apart": _mixed(
        [
            *MAP.vary(size=((2, 5), (33, 1), (16, 22)), layout=PACKINGS),
            *VOLUME.but(input_size=(9, 14, 21)).vary(size=((2, 3, 4), (9, 1, 2)), layout=PACKINGS),
        ]
    ),
    "thin-images": _mixed(
        Upsample(batch=1, input_size=(2100, 4)).vary(
            size=((1050, 2), (2100, 1), (3000, 7)), layout=PACKINGS
        )
    ),
    "long-axes": [
        Upsample(batch=1, channels=1, input_size=(2, 40), size=(3, 70001)),
        Upsample(batch=1, channels=1, input_size=(40, 2), size=(70001, 3)),
        Upsample(batch=1, channels=1, input_size=(2, 20011), size=(3, 50), dtype="float64"),
        Upsample(batch=1, channels=1, input_size=(2, 5003), size=(3, 300), align_corners=False),
    ],
    "long-batch": [Upsample(batch=66000, channels=1, input_size=(1, 2), size=(2, 3))],
    "many-channels": Upsample(batch=1, input_size=(2, 3)).vary(
        channels=(1100, 5000), layout=PACKINGS
    ),
}
