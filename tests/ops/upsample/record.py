"""What the shared tests know of upsample."""

from hypothesis import strategies as st

from tests.ops.upsample.cases import PLANE, ROWS, VOLUME, Upsample
from tests.support.backends import peer
from tests.support.cases import BOTH, PACKINGS
from tests.support.operators import Operator
from tests.support.strategies import batches, floats, layouts, one_of, ranks, sizes

RESIZES = [
    case
    for base in (PLANE, VOLUME)
    for case in base.vary(scale_factor=(0.6, 1.7, 2, 3.3), align_corners=BOTH, layout=PACKINGS)
]


@st.composite
def drawn_cases(draw):
    rank = draw(ranks)
    input_size = draw(sizes(rank))
    factors = st.tuples(*(st.floats(1.01 / n, 4) | one_of(1, 2) for n in input_size))
    how = draw(one_of("size", "scale_factor", "scales"))
    return Upsample(
        batch=draw(batches),
        channels=draw(st.integers(1, 20)),
        input_size=input_size,
        align_corners=draw(st.booleans()),
        dtype=draw(floats),
        layout=draw(layouts),
        **{how: draw(sizes(rank, 90) if how == "size" else factors)},
    )


def torch_has(case):
    return case.scales is None and case.batch * case.channels > 0


def torch_forward(case, tensors, options):
    functional = peer("torch").nn.functional
    mode = "bilinear" if len(case.input_size) == 2 else "trilinear"
    options = {name: options[name] for name in ("size", "scale_factor", "align_corners")}
    return functional.interpolate(**tensors, mode=mode, **options)


RECORD = Operator(
    rows=ROWS,
    examples=[PLANE, VOLUME],
    strategy=drawn_cases(),
    smooth=RESIZES,
    linear=RESIZES,
    torch_has=torch_has,
    torch_forward=torch_forward,
)
