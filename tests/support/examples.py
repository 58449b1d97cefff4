"""Runs the examples of docstrings and of Markdown pages."""

import doctest
import re

import numpy as np

import pyops
from tests.support.backends import peer

BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run(source, names, where):
    """Run the examples in `source`, and return how many there were."""
    test = doctest.DocTestParser().get_doctest(source, names, where, where, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, clear_globs=False)
    assert result.failed == 0
    names.update(test.globs)
    return result.attempted


def run_page(page):
    blocks = BLOCK.findall(page.read_text())
    assert blocks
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
