"""Each backward pass against its own forward pass, with no reference."""

import numpy as np
import pytest

from tests.ops.cross.cases import Cross
from tests.ops.table import deform_conv, grid_sample, max_pool, max_unpool, upsample
from tests.support.cases import BOTH, PACKINGS

# So short that no point of the cases crosses a pixel centre, where the slope jumps.
STEP = 1e-7

CROSSES = [Cross((37, 3)), Cross((2, 3, 19), axis=1), Cross((4, 1, 3), (5, 3))]
LAYERS = [
    deform_conv.PLANE,
    deform_conv.PLANE.but(groups=2, offset_groups=4, stride=(2, 1), dilation=(1, 2)),
    deform_conv.DEPTHWISE.but(mask=False),
    deform_conv.VOLUME.but(batch=1),
]
LINEAR_LAYERS = [
    case.but(bias=False, offsets="lattice")
    for case in (
        deform_conv.PLANE,
        deform_conv.WIDE,
        deform_conv.PLANE.but(kernel=(5, 1), stride=2),
    )
]
WARPS = [
    case
    for base in (
        grid_sample.PLANE,
        grid_sample.VOLUME.but(coords="displacement"),
        grid_sample.PLANE.but(shared="grid", channels=16),
        grid_sample.PLANE.but(shared="input", channels=16),
    )
    for case in base.vary(mode=grid_sample.MODES, padding_mode=grid_sample.PADDINGS)
]
POOLS = [
    base.but(**window)
    for base in (max_pool.PLANE, max_pool.VOLUME)
    for window in max_pool.WINDOWS.values()
]
UNPOOLS = [max_unpool.PLANE, max_unpool.VOLUME.but(indices="distinct")]
RESIZES = [
    case
    for base in (upsample.PLANE, upsample.VOLUME)
    for case in base.vary(scale_factor=(0.6, 1.7, 2, 3.3), align_corners=BOTH, layout=PACKINGS)
]

SMOOTH = {
    "cross": CROSSES,
    "deform_conv": LAYERS,
    "grid_sample": WARPS,
    "max_pool": POOLS,
    "max_unpool": UNPOOLS,
    "upsample": RESIZES,
}
# The cases, and the operands in which they are linear.
LINEAR = {
    "cross": (CROSSES, ["x", "y"]),
    "deform_conv": (LINEAR_LAYERS, ["input", "weight", "mask"]),
    "grid_sample": ([case for case in WARPS if case.padding_mode != "constant"], ["input"]),
    "max_pool": (POOLS, ["input"]),
    "max_unpool": (UNPOOLS, ["input"]),
    "upsample": (RESIZES, ["input"]),
}


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("operator", SMOOTH)
def test_finite_differences(operator, backend):
    """Compare each gradient with a central difference along a few random directions."""
    rng = np.random.default_rng(0)
    for case in SMOOTH[operator]:
        forward, *_, backward = case.but(dtype="float64").calls()
        grads = backward.run()
        assert list(grads) == list(backward.expected)
        for name, grad in grads.items():
            for direction in rng.standard_normal((2, *grad.shape)):
                ahead, behind = (
                    forward.run(**{name: forward.arrays[name] + step * direction})["output"]
                    for step in (STEP, -STEP)
                )
                slope = np.vdot(ahead - behind, backward.arrays["grad_output"]) / (2 * STEP)
                allowed = 1e-7 * (1 + np.linalg.norm(grad))
                assert abs(slope - np.vdot(grad, direction)) <= allowed, f"{case}: {name}"


@pytest.mark.parametrize("operator", LINEAR)
def test_adjoint(operator, backend):
    """Check <f(x), g> = <x, backward(g)>."""
    cases, names = LINEAR[operator]
    for case in cases:
        forward, *_, backward = case.calls()
        products = forward.run()["output"].astype(float) * backward.arrays["grad_output"]
        grads = backward.run()
        allowed = 32 * np.finfo(case.dtype).eps * np.linalg.norm(products)
        for name in names:
            other_side = np.vdot(forward.arrays[name].astype(float), grads[name])
            assert abs(products.sum() - other_side) <= allowed, f"{case}: {name}"
