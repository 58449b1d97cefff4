"""What the shared tests know of deform_attention."""

import numpy as np
from hypothesis import strategies as st

from tests.ops.deform_attention.cases import MODES, PATTERNS, PYRAMID, ROWS, Attention
from tests.support.backends import peer
from tests.support.cases import BOTH
from tests.support.operators import Operator
from tests.support.strategies import batches, channels, floats, layouts, needs, one_of, sizes

LAYERS = PYRAMID.vary(mode=MODES, softmax=BOTH, points=(3, (4, 1)))


@st.composite
def drawn_cases(draw):
    shapes = tuple(draw(st.lists(sizes(2, 12), min_size=1, max_size=4)))
    return Attention(
        batch=draw(batches),
        queries=draw(st.none() | st.integers(0, 40)),
        heads=draw(st.integers(1, 4)),
        channels=draw(channels | one_of(8, 16, 32, 64)),
        shapes=shapes,
        points=draw(st.integers(1, 5) | st.tuples(*[st.integers(0, 6)] * len(shapes))),
        mode=draw(one_of(*MODES)),
        softmax=draw(st.booleans()),
        pattern=draw(one_of(*PATTERNS)),
        hostile=draw(st.booleans()),
        dtype=draw(floats),
        locations_dtype=draw(st.none() | floats),
        weights_dtype=draw(st.none() | floats),
        layout=draw(layouts),
        needs=draw(needs("value", "locations", "weights")),
    )


def torch_has(case):
    counts = case.batch, case.queries, case.heads, case.channels, len(case.shapes)
    mixed = case.locations_dtype or case.weights_dtype
    return not (case.hostile or mixed or 0 in counts) and np.all(case.points)


def torch_forward(case, tensors, options):
    peer("torch")
    from tests.ops.deform_attention import loop

    return loop.deform_attention(**tensors, **options)


RECORD = Operator(
    rows=ROWS,
    examples=[PYRAMID],
    strategy=drawn_cases(),
    smooth=LAYERS,
    linear=[case for case in LAYERS if not case.softmax],
    linear_in=("value", "weights"),
    torch_has=torch_has,
    torch_forward=torch_forward,
    slow_in_torch=("encoders", "one-head"),
)
