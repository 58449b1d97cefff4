"""What the shared tests know of warp."""

from hypothesis import strategies as st

from tests.ops.grid_sample.cases import (
    LABELS,
    MODES,
    PADDINGS,
    SPLINES,
    TIES,
    UNFILTERED,
)
from tests.ops.warp.cases import COORDS, PATTERNS, PLANE, ROWS, VOLUME, Warp
from tests.support.accuracy import NARROW_INTEGERS
from tests.support.backends import peer
from tests.support.cases import rotate
from tests.support.operators import Operator
from tests.support.strategies import batches, channels, floats, layouts, needs, one_of, ranks, sizes

SMOOTH = [
    case
    for base in (
        PLANE.but(projective=True, fills=True),
        PLANE.but(coords="normalized", shared="matrix"),
        VOLUME.but(coords="normalized", projective=True, shared="input"),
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
    return Warp(
        batch=draw(batches),
        channels=draw(channels | one_of(3, 4)),
        size=draw(sizes(rank)),
        out=draw(sizes(rank, 20)),
        mode=mode,
        padding_mode=draw(one_of(*PADDINGS)),
        align_corners=draw(st.booleans()),
        coords=draw(one_of(*COORDS)),
        ties=draw(one_of(*TIES)),
        projective=draw(st.booleans()),
        pattern=draw(one_of(*PATTERNS)),
        shared=draw(one_of(None, None, "input", "matrix")),
        fills=draw(st.booleans()),
        dtype=draw(floats | one_of("float32", *integers)),
        matrix_dtype=draw(one_of(None, "float64")),
        layout=draw(layouts),
        matrix_layout=draw(layouts),
        needs=draw(needs("input", "matrix")),
    )


def torch_has(case):
    return (
        case.mode in MODES
        and case.coords == "normalized"
        and case.padding_mode in ("zeros", "border", "reflection")
        and not (case.hostile or case.shared or case.matrix_dtype)
        and (case.mode != "bicubic" or len(case.size) == 2)
        and 0 not in (case.batch, case.channels)
        and not (case.align_corners and 1 in case.out)  # affine_grid warns of this
    )


def torch_forward(case, tensors, options):
    """A projective matrix's divisor is the affine grid of its last row."""
    functional, dims = peer("torch").nn.functional, len(case.size)
    input, matrix = tensors["input"], tensors["matrix"]
    shape, aligned = (case.batch, case.channels, *case.out), case.align_corners
    grid = functional.affine_grid(matrix[:, :dims], shape, aligned)
    if case.projective:
        grid = grid / functional.affine_grid(matrix[:, dims:].expand(-1, dims, -1), shape, aligned)
    return functional.grid_sample(input, grid, case.mode, case.padding_mode, aligned)


RECORD = Operator(
    rows=ROWS,
    examples=[PLANE],
    strategy=drawn_cases(),
    smooth=SMOOTH,
    linear=[case for case in SMOOTH if case.padding_mode != "constant"],
    torch_has=torch_has,
    torch_forward=torch_forward,
)
