"""The table of cases, on every backend."""

import pytest

import pyops
from tests.ops.table import TABLE
from tests.support.backends import team_of
from tests.support.processes import run_python

ROWS = {f"{name}-{row}": cases for name, rows in TABLE.items() for row, cases in rows.items()}


@pytest.mark.parametrize("cases", ROWS.values(), ids=list(ROWS))
def test_table(cases, backend):
    assert cases
    for case in cases:
        case.check(backend)


@pytest.mark.backends("cpu", "xpu")
def test_the_cases_do_run_on_teams_of_different_sizes(backend):
    def threads(wanted):
        with team_of(wanted):
            return pyops.backend_info(backend.name).threads

    assert threads(1) == 1
    code = f"import pyops; print(pyops.backend_info({backend.name!r}).threads)"
    possible = int(run_python("-c", code, OMP_NUM_THREADS="7").stdout)
    assert threads(7) == possible
    if possible < 7:
        pytest.skip(f"the container's quota limits every team to {possible}")
