"""The frameworks and Dask are optional."""

import pytest

from tests.support.processes import run_python


def test_using_pyops_imports_none():
    script = (
        "import sys, pyops; pyops.cross([1, 0, 0], [0, 1, 0]);"
        "print({'torch', 'jax', 'paddle', 'dask'} & sys.modules.keys())"
    )
    assert run_python("-c", script).stdout == "set()\n"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("torch", "pip install torch"),
        ("jax", "pip install jax"),
        ("paddle", "pip install paddlepaddle"),
        ("dask", "dask[array]"),
    ],
)
def test_a_missing_one_says_what_to_install(name, advice):
    result = run_python("-c", f"import sys; sys.modules['{name}'] = None; import pyops.{name}")
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith(f"ModuleNotFoundError: pyops.{name} needs")
    assert advice in last_line
