"""The table of cases, which runs on every backend and instruction set against the reference.

Each operator's module holds a dataclass that describes one case, and `ROWS`: lists of cases by
name. A row is one test. To add a case, put it in a row or start a new one.
"""

import pytest

from . import cross, deform_conv, grid_sample, max_pool, max_unpool, upsample

TABLE = {
    "cross": cross.ROWS,
    "deform_conv": deform_conv.ROWS,
    "grid_sample": grid_sample.ROWS,
    "max_pool": max_pool.ROWS,
    "max_unpool": max_unpool.ROWS,
    "upsample": upsample.ROWS,
}


def each_row(operator, containing=""):
    """Run a test once for each of the operator's rows, which it takes as `cases`."""
    rows = {name: cases for name, cases in TABLE[operator].items() if containing in name}
    return pytest.mark.parametrize("cases", rows.values(), ids=list(rows))
