"""What the shared tests know of grid_sample."""

from hypothesis import strategies as st

from tests.ops.grid_sample.cases import (
    COORDS,
    LABELS,
    MODES,
    PADDINGS,
    PATTERNS,
    PLANE,
    SPLINES,
    UNFILTERED,
    VOLUME,
    GridSample,
)
from tests.ops.grid_sample.rows import ROWS
from tests.support.accuracy import NARROW_INTEGERS
from tests.support.backends import peer
from tests.support.cases import rotate
from tests.support.operators import Operator
from tests.support.strategies import batches, channels, floats, layouts, needs, one_of, ranks, sizes

WARPS = [
    case
    for base in (
        PLANE,
        VOLUME.but(coords="displacement"),
        PLANE.but(shared="grid", channels=16),
        PLANE.but(shared="input", channels=16),
    )
    for case in base.vary(mode=MODES, padding_mode=PADDINGS)
] + [
    case
    for base in (PLANE, VOLUME.but(channels=1))
    for case in rotate(base.vary(padding_mode=PADDINGS), mode=(*SPLINES, UNFILTERED[0]))
]


@st.composite
def drawn_cases(draw):
    rank, mode = draw(ranks), draw(one_of(*MODES) | one_of(*MODES, *SPLINES, UNFILTERED[1]))
    integers = LABELS if mode == "nearest" else NARROW_INTEGERS
    return GridSample(
        batch=draw(batches),
        channels=draw(channels),
        size=draw(sizes(rank)),
        out=draw(sizes(rank, 20)),
        mode=mode,
        padding_mode=draw(one_of(*PADDINGS)),
        align_corners=draw(st.booleans()),
        coords=draw(one_of(*COORDS)),
        pattern=draw(one_of(*PATTERNS, "lattice")),
        hostile=draw(st.booleans()),
        shared=draw(one_of(None, None, "input", "grid")),
        dtype=draw(floats | one_of("float32", *integers)),
        grid_dtype=draw(st.none() | floats),
        layout=draw(layouts),
        grid_layout=draw(layouts),
        needs=draw(needs("input", "grid")),
    )


def torch_has(case):
    return (
        case.mode in MODES
        and case.coords == "normalized"
        and case.padding_mode in ("zeros", "border", "reflection")
        and not (case.hostile or case.shared or case.grid_dtype or case.ties == "up")
        and (case.mode != "bicubic" or len(case.size) == 2)
        and 0 not in (case.batch, case.channels, *case.out)
    )


def torch_forward(case, tensors, options):
    functional = peer("torch").nn.functional
    options = {name: options[name] for name in ("mode", "padding_mode", "align_corners")}
    return functional.grid_sample(**tensors, **options)


RECORD = Operator(
    rows=ROWS,
    examples=[PLANE],
    strategy=drawn_cases(),
    smooth=WARPS,
    linear=[case for case in WARPS if case.padding_mode != "constant"],
    torch_has=torch_has,
    torch_forward=torch_forward,
)
