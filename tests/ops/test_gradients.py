"""Each backward pass against its own forward pass, with no reference."""

import numpy as np
import pytest

from tests.ops.table import OPERATORS

# So short that no point of the cases crosses a pixel centre, where the slope jumps.
STEP = 1e-7


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("operator", OPERATORS)
def test_finite_differences(operator, backend):
    """Compare each gradient with a central difference along a few random directions."""
    rng = np.random.default_rng(0)
    for case in OPERATORS[operator].smooth:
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


@pytest.mark.parametrize("operator", OPERATORS)
def test_adjoint(operator, backend):
    """Check <f(x), g> = <x, backward(g)>."""
    record = OPERATORS[operator]
    for case in record.linear:
        forward, *_, backward = case.calls()
        products = forward.run()["output"].astype(float) * backward.arrays["grad_output"]
        grads = backward.run()
        allowed = 32 * np.finfo(case.dtype).eps * np.linalg.norm(products)
        for name in record.linear_in:
            other_side = np.vdot(forward.arrays[name].astype(float), grads[name])
            assert abs(products.sum() - other_side) <= allowed, f"{case}: {name}"
