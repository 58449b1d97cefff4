"""Properties that every operator has, and that need no reference."""

import contextlib

import numpy as np
import pytest
import threadpoolctl

from tests.accuracy import assert_same_bits


def assert_values(actual, expected, *, atol=0.0):
    """Compare with a short list of values, whatever the shape."""
    np.testing.assert_allclose(np.ravel(actual), np.ravel(expected), rtol=0, atol=atol)


@contextlib.contextmanager
def refused(exception, operator, *words):
    """Expect exactly `exception`, with a message that names the operator and holds the words."""
    with pytest.raises(exception) as caught:
        yield
    message = str(caught.value)
    assert caught.type is exception
    assert message.startswith(operator), message
    assert [word for word in words if word not in message] == [], message


def check_finite_differences(case, step=1e-6):
    """Compare each gradient with a central difference along a few random directions."""
    forward, *_, backward = case.but(dtype="float64").calls()
    upstream = backward.arrays["grad_output"]
    rng = np.random.default_rng(0)
    for name, grad in backward.run().items():
        for direction in rng.standard_normal((2, *grad.shape)):
            ahead, behind = (
                forward.run(**{name: forward.arrays[name] + sign * step * direction})["output"]
                for sign in (1, -1)
            )
            slope = np.vdot(ahead - behind, upstream) / (2 * step)
            allowed = 1e-7 * (1 + np.linalg.norm(grad))
            assert abs(slope - np.vdot(grad, direction)) <= allowed, f"{case}: {name}"


def check_adjoint(case, *names):
    """Check <f(x), g> = <x, backward(g)> for operands x in which f is linear."""
    forward, *_, backward = case.calls()
    products = forward.run()["output"].astype(float) * backward.arrays["grad_output"]
    grads = backward.run()
    allowed = 32 * np.finfo(case.dtype).eps * np.linalg.norm(products)
    for name in names:
        other_side = np.vdot(forward.arrays[name].astype(float), grads[name])
        assert abs(products.sum() - other_side) <= allowed, f"{case}: {name}"


def check_reproducible(cases, backend):
    """Check for the same bits on every run, and with any number of threads."""
    controller = threadpoolctl.ThreadpoolController().select(user_api="openmp")
    assert backend.name == "cuda" or len(controller) > 0
    for case in cases:
        for call in case.calls():
            if str(backend) in call.unsupported:
                continue
            options = call.deterministic if backend.name == "cuda" else {}
            with controller.limit(limits=1):
                expected = call.run_guarded(**options)
            for threads in (2, 7):
                with controller.limit(limits=threads):
                    results = call.run_guarded(**options)
                for name, result in results.items():
                    assert_same_bits(result, expected[name], f"{case}, {threads} threads: {name}")
