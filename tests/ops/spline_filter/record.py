"""What the shared tests know of spline_filter."""

from hypothesis import strategies as st

from tests.support.backends import peer
from tests.support.cases import PACKINGS
from tests.support.operators import Operator
from tests.support.strategies import batches, layouts, one_of, sizes

from . import reference
from .cases import ORDERS, PADDINGS, PLANE, ROWS, TYPES, VOLUME, mixed
from .cases import SplineFilter as Case

FILTERS = mixed(
    PLANE.vary(shape=(PLANE.shape, VOLUME.shape, (1, 2, 2, 1)), layout=PACKINGS * 2),
    dtype=("float32",),
)


@st.composite
def drawn_cases(draw):
    shape = (draw(batches), draw(st.integers(1, 9)), *draw(sizes(draw(one_of(2, 3)), 90)))
    axes = st.lists(st.integers(0, len(shape) - 1), unique=True, max_size=3).map(tuple)
    return Case(
        shape=shape,
        order=draw(one_of(*ORDERS)),
        padding_mode=draw(one_of(*PADDINGS)),
        align_corners=draw(st.booleans()),
        axes=draw(st.none() | axes),
        dtype=draw(one_of(*TYPES)),
        layout=draw(layouts),
    )


def torch_forward(case, tensors, options):
    """PyTorch has no prefilter, so it solves the spline's equations."""
    torch, values = peer("torch"), tensors["input"]
    for axis in range(2, values.ndim):
        n = values.shape[axis]
        rules = case.order, case.padding_mode, case.align_corners
        sampling = torch.tensor(reference.sampling_matrix(torch.arange(n).numpy(), n, *rules))
        rows = values.movedim(axis, 0)
        solved = torch.linalg.solve(sampling.to(values.dtype), rows.flatten(1))
        values = solved.reshape(rows.shape).movedim(0, axis)
    return values


RECORD = Operator(
    rows=ROWS,
    examples=[PLANE],
    strategy=drawn_cases(),
    smooth=FILTERS,
    linear=FILTERS,
    torch_has=lambda case: case.axes is None and 0 not in case.shape,
    torch_forward=torch_forward,
    slow_in_torch=("tiles",),
)
