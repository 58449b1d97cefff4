"""The examples in the docstrings and in the manual print what they claim."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import pyops
from tests.support.backends import peer
from tests.support.examples import BLOCK, run, run_page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    run_page(page)
