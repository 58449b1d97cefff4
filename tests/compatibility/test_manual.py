"""The examples of that release's README and docs, page by page."""

from pathlib import Path

import pytest

from tests.support.examples import run_page

PAGES = sorted(Path(__file__).with_name("manual").glob("*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_unchanged(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)
