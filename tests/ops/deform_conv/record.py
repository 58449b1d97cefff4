"""What the shared tests know of deform_conv."""

from hypothesis import strategies as st

from tests.ops.deform_conv.cases import DEPTHWISE, PLANE, ROWS, VOLUME, WIDE, DeformConv
from tests.ops.deform_conv.reference import output_size
from tests.support import reference
from tests.support.backends import peer
from tests.support.operators import Operator
from tests.support.strategies import (
    batches,
    channels,
    floats,
    layouts,
    needs,
    one_of,
    per_axis,
    ranks,
    sizes,
)

LAYERS = [
    PLANE,
    PLANE.but(groups=2, offset_groups=4, stride=(2, 1), dilation=(1, 2)),
    DEPTHWISE.but(mask=False),
    VOLUME.but(batch=1),
]
LINEAR_LAYERS = [
    case.but(bias=False, offsets="lattice")
    for case in (
        PLANE,
        WIDE,
        PLANE.but(kernel=(5, 1), stride=2),
    )
]


@st.composite
def drawn_cases(draw):
    rank, groups, offset_groups = draw(ranks), draw(one_of(1, 1, 2, 3)), draw(one_of(1, 1, 2, 4))
    case = DeformConv(
        batch=draw(batches),
        channels=groups * offset_groups * draw(st.integers(1, 17)),
        filters=groups * draw(channels),
        size=draw(sizes(rank, 12)),
        kernel=draw(per_axis(rank, 1, 6 - rank)),
        stride=draw(per_axis(rank, 1, 3)),
        padding=draw(per_axis(rank, 0, 2)),
        dilation=draw(per_axis(rank, 1, 2)),
        groups=groups,
        offset_groups=offset_groups,
        bias=draw(st.booleans()),
        mask=draw(st.booleans()),
        offsets=draw(one_of("random", "lattice", "infinite", "hostile")),
        im2col_step=draw(st.none() | st.integers(1, 4)),
        dtype=draw(floats),
        offset_dtype=draw(st.none() | floats),
        layout=draw(layouts),
        other_layout=draw(layouts),
        needs=draw(needs("input", "offset", "weight")),
    )
    room = output_size(case.size, case.kernel, case.stride, case.padding, case.dilation)
    return case.but(
        size=tuple(
            n + s * max(1 - r, 0) for n, s, r in zip(case.size, case.stride, room, strict=True)
        )
    )


def torch_has(case):
    plain = case.offsets == "random" and not (case.offset_dtype or case.weight_dtype)
    return plain and len(case.size) == 2 and case.batch > 0 and not case.allow_tf32


def torch_forward(case, tensors, options):
    options = {n: reference.per_axis(options[n], 2) for n in ("stride", "padding", "dilation")}
    return peer("torchvision").ops.deform_conv2d(**tensors, **options)


RECORD = Operator(
    rows=ROWS,
    examples=[PLANE, VOLUME],
    strategy=drawn_cases(),
    smooth=LAYERS,
    linear=LINEAR_LAYERS,
    linear_in=("input", "weight", "mask"),
    torch_has=torch_has,
    torch_forward=torch_forward,
    slow_in_torch=("medium", "long-batch", "many-channels"),
)
