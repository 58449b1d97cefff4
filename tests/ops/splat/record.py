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


def torch_forward(case, tensors, options):
    """Both passes come from grid_sample's first derivatives, which every PyTorch has."""
    torch = peer("torch")

    def sample(image, grid):
        return sampling.torch_forward(case, {"input": image, "grid": grid}, options)

    class Adjoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, grid):
            ctx.save_for_backward(input, grid)
            image = input.new_zeros(*input.shape[:2], *case.size)
            return torch.autograd.functional.vjp(lambda x: sample(x, grid), image, input)[1]

        @staticmethod
        def backward(ctx, image):
            input, grid = ctx.saved_tensors
            return torch.autograd.functional.vjp(lambda g: sample(image, g), grid, input)

    return Adjoint.apply(tensors["input"], tensors["grid"])


RECORD = Operator(
    rows=ROWS,
    examples=[PLANE],
    strategy=drawn_cases(),
    smooth=SMOOTH,
    linear=SMOOTH,
    torch_has=sampling.torch_has,
    torch_forward=torch_forward,
)
