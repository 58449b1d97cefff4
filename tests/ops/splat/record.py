"""What the shared tests know of splat."""

from hypothesis import strategies as st

from tests.ops.grid_sample import record as sampling
from tests.ops.splat.cases import COORDS, MODES, PADDINGS, PATTERNS, PLANE, ROWS, VOLUME, Splat
from tests.support.backends import peer
from tests.support.operators import Operator
from tests.support.strategies import batches, channels, floats, layouts, needs, one_of, ranks, sizes

SMOOTH = [
    case
    for base in (PLANE.but(shared="grid"), VOLUME.but(coords="displacement"))
    for case in base.vary(mode=MODES, padding_mode=PADDINGS)
]


@st.composite
def drawn_cases(draw):
    rank = draw(ranks)
    return Splat(
        batch=draw(batches),
        channels=draw(channels),
        size=draw(sizes(rank)),
        out=draw(sizes(rank, 20)),
        mode=draw(one_of(*MODES)),
        padding_mode=draw(one_of(*PADDINGS)),
        align_corners=draw(st.booleans()),
        coords=draw(one_of(*COORDS)),
        pattern=draw(one_of(*PATTERNS, "lattice")),
        hostile=draw(st.booleans()),
        shared=draw(one_of(None, "grid")),
        dtype=draw(floats),
        grid_dtype=draw(st.none() | floats),
        layout=draw(layouts),
        grid_layout=draw(layouts),
        needs=draw(needs("input", "grid")),
    )


def torch_has(case):
    """The gradients are second derivatives of PyTorch's grid_sample, which came with 2.14."""
    return sampling.torch_has(case) and peer("torch").__version__ >= (2, 14)


def torch_forward(case, tensors, options):
    torch, input = peer("torch"), tensors["input"]
    image = input.new_zeros(*input.shape[:2], *case.size).requires_grad_()
    samples = sampling.torch_forward(case, {**tensors, "input": image}, options)
    return torch.autograd.grad(samples, image, input, create_graph=True)[0]


RECORD = Operator(
    rows=ROWS,
    examples=[PLANE],
    strategy=drawn_cases(),
    smooth=SMOOTH,
    linear=SMOOTH,
    torch_has=torch_has,
    torch_forward=torch_forward,
)
