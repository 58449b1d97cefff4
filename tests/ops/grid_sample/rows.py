"""The rows of grid_sample in the table of cases."""

from tests.support.accuracy import FLOATS, HALVES, NARROW_INTEGERS
from tests.support.cases import BOTH, CHANNELS, PACKINGS, TAILS, rotate, subsets
from tests.support.memory import LAYOUTS

from .cases import (
    COORDS,
    FEATURES,
    FRAME,
    LABELS,
    MODES,
    PADDINGS,
    PATTERNS,
    PLANE,
    SCAN,
    SPLINES,
    VOLUME,
    GridSample,
    spline_rows,
)


def _mixed(cases, **choices):
    """Deal out the options that the row is not about."""
    options = {"padding_mode": PADDINGS, "align_corners": BOTH, "coords": COORDS}
    return rotate(cases, **options, **choices)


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


RANKS = {"2d": PLANE, "3d": VOLUME}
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
