"""What the shared tests know of max_unpool."""

from hypothesis import assume
from hypothesis import strategies as st

from tests.ops.max_pool.cases import DTYPES
from tests.ops.max_unpool.cases import KINDS, PLANE, ROWS, VOLUME, MaxUnpool
from tests.support.backends import peer
from tests.support.operators import Operator
from tests.support.strategies import (
    batches,
    channels,
    layouts,
    one_of,
    per_axis,
    ranks,
    sizes,
)

UNPOOLS = [PLANE, VOLUME.but(indices="distinct")]


@st.composite
def drawn_cases(draw):
    rank = draw(ranks)
    kernel, indices = draw(per_axis(rank, 1, 3)), draw(one_of(*KINDS))
    case = MaxUnpool(
        batch=draw(st.none() | batches),
        channels=draw(channels),
        size=draw(sizes(rank)),
        kernel_size=kernel,
        stride=draw(st.none() | per_axis(rank, 1, 3)),
        padding=tuple(draw(st.integers(0, (k - 1) // 2)) for k in kernel),
        output_size=None if indices == "distinct" else draw(st.none() | sizes(rank, 90)),
        indices=indices,
        dtype=draw(one_of("float32", *DTYPES)),
        index_dtype=draw(one_of("int64", "int32")),
        layout=draw(layouts),
        index_layout=draw(st.none() | layouts),
    )
    assume(case.batch != 0 or indices != "stray")
    return case


def torch_has(case):
    return case.indices in ("window", "distinct") and (
        case.stride is case.output_size is None and case.padding == 0 and case.channels > 0
    )


def torch_forward(case, tensors, options):
    functional = peer("torch").nn.functional
    unpool = getattr(functional, f"max_unpool{len(case.size)}d")
    return unpool(tensors["input"], tensors["indices"].long(), case.kernel_size)


RECORD = Operator(
    rows=ROWS,
    examples=[PLANE, VOLUME],
    strategy=drawn_cases(),
    smooth=UNPOOLS,
    linear=UNPOOLS,
    torch_has=torch_has,
    torch_forward=torch_forward,
)
