"""The table of cases, which runs on every backend and instruction set against the reference.

Each operator's `cases` module holds a dataclass that describes one case, and `ROWS`: lists of
cases by name. A row is one test. To add a case, put it in a row or start a new one.
"""

import pytest

from .cross import cases as cross
from .deform_conv import cases as deform_conv
from .grid_sample import cases as grid_sample
from .max_pool import cases as max_pool
from .max_unpool import cases as max_unpool
from .upsample import cases as upsample

TABLE = {
    "cross": cross.ROWS,
    "deform_conv": deform_conv.ROWS,
    "grid_sample": grid_sample.ROWS,
    "max_pool": max_pool.ROWS,
    "max_unpool": max_unpool.ROWS,
    "upsample": upsample.ROWS,
}


def one_call_of_each_function(**changes):
    """Return a small float32 call of every public operator, by its name."""
    cases = [
        cross.Cross((2, 4, 5, 3)),
        deform_conv.PLANE,
        deform_conv.VOLUME,
        grid_sample.PLANE,
        *(case for op in (max_pool, max_unpool, upsample) for case in (op.PLANE, op.VOLUME)),
    ]
    return {call.name: call for case in cases for call in case.but(**changes).calls()}


def each_function(having=""):
    """Run a test once for each public operator with some option, which it takes as `call`."""
    calls = one_call_of_each_function()
    calls = {name: call for name, call in calls.items() if not having or having in call.options}
    return pytest.mark.parametrize("call", calls.values(), ids=list(calls))
