"""The examples of the docstrings and the manual do what they claim, and no link is broken."""

import importlib
import re
import textwrap

import numpy as np
import pytest

import pyops
from tests.support.backends import peer
from tests.support.examples import BLOCK, run, run_page
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "name", ["pyops", *(f"pyops.{m}" for m in ("xpu", "ndimage", "torch", "jax", "paddle", "dask"))]
)
def test_docstrings(name):
    names = {"np": np, "pyops": pyops}
    if (needed := name.partition(".")[2]) in ("torch", "jax", "paddle", "dask"):
        names[needed] = peer(needed)
    module = importlib.import_module(name)
    examples = run(module.__doc__, dict(names), name)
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


def test_the_c_excerpt_is_from_the_example():
    (excerpt,) = re.findall(r"^```c\n(.*?)^```", (ROOT / "docs/c-api.md").read_text(), re.M | re.S)
    assert textwrap.indent(excerpt, "  ") in (ROOT / "examples/c/shift.c").read_text()


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in _anchors(target), f"{path}#{anchor}"
