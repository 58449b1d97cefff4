"""What the shared tests know of resize."""

from hypothesis import strategies as st

from tests.support.accuracy import NARROW_INTEGERS
from tests.support.backends import peer
from tests.support.cases import BOTH, PACKINGS, rotate
from tests.support.operators import Operator
from tests.support.strategies import batches, floats, layouts, one_of, sizes

from .cases import KERNELS, LABELS, MODES, NEAREST, PLANE, ROWS, SIGNAL, VOLUME
from .cases import Resize as Case

RESIZES = rotate(
    [
        case
        for base in (SIGNAL, PLANE, VOLUME)
        for case in base.vary(mode=(*MODES, "spline"), scale_factor=(0.3, 1.7))
    ],
    antialias=BOTH,
    align_corners=BOTH,
    layout=PACKINGS,
)


@st.composite
def drawn_cases(draw):
    rank, mode = draw(one_of(2, 1, 3)), draw(one_of(*MODES, "spline"))
    input_size = draw(sizes(rank, 90))
    factors = st.tuples(*(st.floats(1.01 / n, 4) | one_of(1, 2) for n in input_size))
    return Case(
        batch=draw(batches),
        channels=draw(st.integers(1, 20)),
        input_size=input_size,
        size=draw(sizes(rank, 90)),
        scale_factor=draw(st.none() | factors),
        mode=mode,
        align_corners=draw(st.booleans()),
        antialias=draw(st.booleans()),
        order=draw(st.integers(2, 5)),
        prefilter=draw(st.booleans()),
        dtype=draw(floats | one_of(*(LABELS if mode in NEAREST else NARROW_INTEGERS))),
        layout=draw(layouts),
    )


def _antialiases(case):
    return case.antialias and case.mode in KERNELS


def torch_has(case):
    """Leave out what PyTorch lacks, and where its own kernels disagree with each other."""
    rank, output = len(case.input_size), case.calls()[0].expected["output"].value
    if case.mode == "spline":
        return False
    if output.size == 0 or max(*case.input_size, *output.shape[2:]) > 2000:
        return False  # It rounds positions to float32 before it floors them.
    if case.scale_factor is not None and any(
        n == m for n, m in zip(case.input_size, output.shape[2:], strict=True)
    ):
        return False  # One pass copies such an axis, and the other resamples it.
    if case.mode in NEAREST:  # Only for small images do both passes find indices in float32.
        return rank == 2 and sum(output.shape[2:]) <= 128
    if case.mode == "lanczos" and not hasattr(peer("torch").ops.aten, "_upsample_lanczos2d_aa"):
        return False  # 2.11 lacks it.
    if _antialiases(case):  # Its result is wrong if it is one pixel wide.
        return rank == 2 and output.shape[-1] > 1
    return case.mode in ("bilinear", "area") or (case.mode == "bicubic" and rank == 2)


def torch_forward(case, tensors, options):
    linear = ("linear", "bilinear", "trilinear")[len(case.input_size) - 1]
    return peer("torch").nn.functional.interpolate(
        tensors["input"],
        options["size"],
        options["scale_factor"],
        linear if case.mode == "bilinear" else case.mode,
        options["align_corners"] or None,
        antialias=_antialiases(case),
    )


RECORD = Operator(
    rows=ROWS,
    examples=[PLANE],
    strategy=drawn_cases(),
    smooth=RESIZES,
    linear=RESIZES,
    torch_has=torch_has,
    torch_forward=torch_forward,
)
