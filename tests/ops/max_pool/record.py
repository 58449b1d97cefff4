"""What the shared tests know of max_pool."""

from hypothesis import strategies as st

from tests.ops.max_pool.cases import DTYPES, PLANE, ROWS, VALUES, VOLUME, WINDOWS, MaxPool
from tests.support.backends import peer
from tests.support.operators import Operator
from tests.support.strategies import batches, channels, layouts, one_of, per_axis, ranks, sizes

POOLS = [base.but(**window) for base in (PLANE, VOLUME) for window in WINDOWS.values()]


@st.composite
def drawn_cases(draw):
    rank = draw(ranks)
    kernel, dilation = draw(per_axis(rank, 1, 4)), draw(per_axis(rank, 1, 2))
    axes = zip(draw(sizes(rank)), kernel, dilation, strict=True)
    return MaxPool(
        batch=draw(st.none() | batches),
        channels=draw(channels),
        size=tuple(n + (k - 1) * d for n, k, d in axes),
        kernel_size=kernel,
        stride=draw(st.none() | per_axis(rank, 1, 3)),
        padding=tuple(draw(st.integers(0, k // 2)) for k in kernel),
        dilation=dilation,
        ceil_mode=draw(st.booleans()),
        values=draw(one_of(*VALUES)),
        dtype=draw(one_of("float32", *DTYPES)),
        index_dtype=draw(one_of("int64", "int32")),
        layout=draw(layouts),
    )


def torch_has(case):
    return case.channels > 0


def torch_forward(case, tensors, options):
    functional = peer("torch").nn.functional
    return getattr(functional, f"max_pool{len(case.size)}d")(**tensors, **options)


RECORD = Operator(
    rows=ROWS,
    examples=[PLANE, VOLUME],
    strategy=drawn_cases(),
    smooth=POOLS,
    linear=POOLS,
    torch_has=torch_has,
    torch_forward=torch_forward,
)
