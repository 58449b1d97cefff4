"""The examples in the docstrings and in the manual print what they claim."""

import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import pyops
from tests.support.backends import peer

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run(source, names, where):
    """Run the examples in `source`, and return how many there were."""
    test = doctest.DocTestParser().get_doctest(source, names, where, where, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, clear_globs=False)
    assert result.failed == 0
    names.update(test.globs)
    return result.attempted


@pytest.mark.parametrize("name", ["pyops", "pyops.xpu", "pyops.torch", "pyops.dask"])
def test_docstrings(name):
    names = {"np": np, "pyops": pyops}
    if (needed := name.partition(".")[2]) in ("torch", "dask"):
        names[needed] = peer(needed)
    module = importlib.import_module(name)
    examples = 0
    for public in module.__all__:
        docstring = getattr(module, public).__doc__
        assert docstring, public
        examples += run(docstring, dict(names), f"{name}.{public}")
    assert examples > 0


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = BLOCK.findall(page.read_text())
    imports = re.findall(
        r"^(?:>>> )?(?:import|from) (\w+)", "".join(b for _, b in blocks), re.MULTILINE
    )
    for module in sorted(set(imports) - {"numpy", "pyops"}):
        peer(module)
    names = {"np": np, "pyops": pyops}
    for language, source in blocks:
        if language == "pycon":
            assert run(source, names, page.name) > 0
        else:
            exec(compile(source, page.name, "exec"), names)
