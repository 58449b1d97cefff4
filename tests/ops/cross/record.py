"""What the shared tests know of cross."""

from hypothesis import strategies as st

from tests.ops.cross.cases import DTYPES, ROWS, Cross
from tests.support.backends import peer
from tests.support.operators import Operator
from tests.support.strategies import layouts, needs, one_of

CROSSES = [Cross((37, 3)), Cross((2, 3, 19), axis=1), Cross((4, 1, 3), (5, 3))]


@st.composite
def drawn_cases(draw):
    lengths = draw(st.lists(st.integers(1, 9), max_size=4))
    x, y = ([draw(one_of(n, n, 1)) for n in lengths] for _ in "xy")
    axis = draw(st.integers(0, len(lengths)))
    return Cross(
        shape=(*x[:axis], 3, *x[axis:]),
        y_shape=(*y[:axis], 3, *y[axis:]),
        axis=draw(one_of(axis, axis - len(lengths) - 1)),
        dtype=draw(one_of("float32", *DTYPES)),
        layout=draw(layouts),
        y_layout=draw(layouts),
        needs=draw(needs("x", "y")),
    )


def torch_has(case):
    same_rank = len(case.y_shape or case.shape) == len(case.shape)
    return same_rank and case.y_dtype is None and case.axis is not None


def torch_forward(case, tensors, options):
    return peer("torch").linalg.cross(tensors["x"], tensors["y"], dim=case.axis)


RECORD = Operator(
    rows=ROWS,
    examples=[Cross((2, 4, 5, 3))],
    strategy=drawn_cases(),
    smooth=CROSSES,
    linear=CROSSES,
    linear_in=("x", "y"),
    torch_has=torch_has,
    torch_forward=torch_forward,
)
