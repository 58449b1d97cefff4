"""The manual's figures follow from docs/results.csv, and runs reach that file intact."""

import json

import pytest

from tests.benchmarks import archive, report
from tests.benchmarks.results import load
from tests.benchmarks.summary import blocks


def _run(operator, device="cpu", error=None, **milliseconds):
    facts = {"suite": "main", "operator": operator, "workload": f"a_{operator}", "device": device}
    facts |= {"direction": "forward", "dtype": "float32", "clock": "wall", "hardware": "Box"}
    return [
        facts | {"row": (operator, device), "contender": name, "seconds": ms / 1000, "error": error}
        for name, ms in milliseconds.items()
    ]


def _publish(path, *runs):
    old = archive.read(path) if path.exists() else []
    archive.write(archive.merged(old, archive.published(runs)), path)
    return {name: " ".join(text.split()) for name, text in blocks(archive.read(path)).items()}


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_a_page_shows_what_the_archive_holds(page):
    assert "<!-- generated: " in page.read_text()
    assert report.filled(page.read_text(), archive.read(report.ARCHIVE)) == page.read_text()


def test_a_ratio_is_against_the_fastest_peer_of_any_file(tmp_path):
    texts = _publish(tmp_path / "a.csv", _run("warp", pyops=2, torch=12), _run("warp", opencv=1))
    assert "| `warp` | 1 | PyTorch, OpenCV | wall | 0.50x |" in texts["cpu"]
    assert "| OpenCV | wall | 0.50x |" in texts["losses"]


def test_a_run_replaces_only_what_it_measured(tmp_path):
    path = tmp_path / "a.csv"
    warps = [_run("warp", device, pyops=1, torch=3, opencv=2) for device in ("cpu", "cuda")]
    before = _publish(path, *warps, _run("resize", pyops=1, torch=4))
    after = _publish(path, _run("warp", pyops=1, torch=5))
    assert after["cuda"] == before["cuda"]
    assert "| `warp` | 1 | PyTorch | wall | 5.0x |" in after["cpu"]
    assert "| `resize` | 1 | PyTorch | wall | 4.0x |" in after["cpu"]


def test_a_wrong_result_gets_no_ratio(tmp_path):
    texts = _publish(tmp_path / "a.csv", _run("warp", error=1.5, pyops=1, torch=7))
    assert "7.0x" not in texts["cpu"]
    assert "wrong result" in texts["losses"]


def test_the_seeds_of_a_sweep_add_up(tmp_path):
    call = {"device": "cpu", "hardware": "Box", "operator": "cross", "pass": "forward"}
    call |= {"clock": "wall", "peer": "torch", "wrong": False}
    files = [tmp_path / "0.json", tmp_path / "1.json"]
    for file, ratios in zip(files, ([0.5, 2], [2, 8]), strict=True):
        file.write_text(json.dumps([call | {"ratio": r, "label": f"at {r}"} for r in ratios]))
    texts = _publish(tmp_path / "a.csv", *map(load, files))
    assert "| CPU | wall | 4 | 2.0x | 25.0% | 0.50x | 0 |" in texts["sweep"]
    assert "| 1 of 4 | 0.50x | forward, `at 0.5` |" in texts["sweep losses"]
