"""The sweep runs every operator, and notices a wrong value. No time is judged here."""

import pytest

import pyops
from tests.support.backends import peer

SMALL = 0.01


@pytest.fixture
def sweep(monkeypatch):
    for name in ("torch", "torchvision", "scipy"):
        peer(name)
    from tests.benchmarks import sweep

    monkeypatch.setattr(sweep, "_seconds", lambda *_: [1, 1])
    return sweep


def test_every_operator_gives_its_peers_values(sweep, monkeypatch):
    for operator in dict.fromkeys(sweep.OPERATORS):
        monkeypatch.setattr(sweep, "OPERATORS", [operator])
        rows = [row for number in range(3) for row in sweep.measure("cpu", 0, number, SMALL)]
        assert rows
        assert [row["label"] for row in rows if row["wrong"]] == []


def test_a_wrong_value_is_noticed(sweep, monkeypatch):
    right = pyops.cross
    monkeypatch.setattr(pyops, "cross", lambda x, y, axis: right(y, x, axis))
    monkeypatch.setattr(sweep, "OPERATORS", [o for o in sweep.OPERATORS if o.__name__ == "cross"])
    assert [row["wrong"] for row in sweep.measure("cpu", 0, 0, SMALL)] == [True, False]
