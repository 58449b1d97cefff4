"""PyTorch and torchvision as oracles of every operator."""

import functools

import numpy as np
import pytest

from tests.ops.table import OPERATORS
from tests.support.accuracy import FLOAT64_ERROR, Expected
from tests.support.backends import peer

CASES_PER_OPERATOR = 120


def is_expressible(record, case):
    plain = case.dtype in ("float32", "float64") and not getattr(case, "needs", None)
    return plain and record.torch_has(case)


def torch_results(record, case):
    """Return PyTorch's output and gradients, by the names that the case's calls give them."""
    torch = peer("torch")
    forward, *_, backward = case.calls()
    tensors = {name: torch.tensor(array) for name, array in forward.arrays.items()}
    leaves = {name: t.requires_grad_() for name, t in tensors.items() if t.is_floating_point()}
    output = record.torch_forward(case, tensors, forward.options)
    output.backward(torch.tensor(backward.arrays["grad_output"]))
    results = {"output": output.detach(), **{name: leaf.grad for name, leaf in leaves.items()}}
    return {name: np.asarray(tensor) for name, tensor in results.items()}


@functools.lru_cache(maxsize=1)
def torch_answers(operator, dtype):
    """Return PyTorch's results for an even sample of the cases that it can express."""
    record = OPERATORS[operator]
    cases = {
        case.but(dtype=dtype): None
        for row, cases in record.rows.items()
        for case in cases
        if is_expressible(record, case) and not row.startswith(record.slow_in_torch)
    }
    sample = list(cases)[:: -(-len(cases) // CASES_PER_OPERATOR)]
    return [(case, torch_results(record, case)) for case in sample]


def compared_results(operator, dtype, backend):
    """Yield a label, pyops' result, PyTorch's and the reference's."""
    for case, theirs in torch_answers(operator, dtype):
        forward, *_, backward = case.calls()
        if str(backend) not in forward.unsupported:
            for call in forward, backward:
                for name, ours in call.run().items():
                    yield f"{case}: {name}", ours, theirs[name], call.expected[name]


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("operator", OPERATORS)
def test_float64_equals_pytorch(operator, backend):
    for label, ours, theirs, exact in compared_results(operator, "float64", backend):
        oracle = Expected(theirs, "float64", FLOAT64_ERROR, unspecified=exact.unspecified)
        oracle.check(ours, label)
        oracle.check(exact.value, f"the reference for {label}")


@pytest.mark.parametrize("operator", OPERATORS)
def test_float32_error_is_at_most_four_times_that_of_pytorch(operator, backend):
    for label, ours, theirs, exact in compared_results(operator, "float32", backend):
        counted = np.isfinite(exact.value) & ~np.asarray(exact.unspecified)
        our_error, their_error = (
            np.abs(result[counted] - exact.value[counted]).max(initial=0)
            for result in (ours, theirs)
        )
        largest = np.abs(exact.value[counted]).max(initial=0)
        assert our_error <= 4 * their_error + 1e-6 * largest, label
