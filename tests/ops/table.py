"""The table of cases, which runs on every backend and instruction set against the reference.

Each operator's `cases` module holds a dataclass that describes one case, and `ROWS`: lists of
cases by name. A row is one test. To add a case, put it in a row or start a new one.
"""

import importlib

import pytest

from tests.ops import NAMES

OPERATORS = {name: importlib.import_module(f"tests.ops.{name}.record").RECORD for name in NAMES}
TABLE = {name: operator.rows for name, operator in OPERATORS.items()}


def one_call_of_each_function(**changes):
    """Return a small float32 call of every public operator, by its name."""
    cases = [case for operator in OPERATORS.values() for case in operator.examples]
    return {call.name: call for case in cases for call in case.but(**changes).calls()}


def each_function(having=""):
    """Run a test once for each public operator with some option, which it takes as `call`."""
    calls = one_call_of_each_function()
    calls = {name: call for name, call in calls.items() if not having or having in call.options}
    assert calls, f"no function has the option {having!r}"
    return pytest.mark.parametrize("call", calls.values(), ids=list(calls))
