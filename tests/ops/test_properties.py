"""Hypothesis draws cases of every shape, layout, dtype and option, with non-finite values too."""

import os

import pytest
from hypothesis import HealthCheck, given, settings

from tests.ops.table import OPERATORS

seeded = settings(
    max_examples=int(os.environ.get("PYOPS_TEST_EXAMPLES", 40)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)


@pytest.mark.parametrize("operator", OPERATORS)
def test_drawn_cases(operator, backend):
    @seeded
    @given(case=OPERATORS[operator].strategy)
    def check(case):
        case.check(backend)

    check()
