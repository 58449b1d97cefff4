"""A pickled layer and an exported program that calls every operator, with their results."""

import importlib
from pathlib import Path

import pytest

from tests.support.backends import peer

STORED = Path(__file__).with_name("stored")

torch = peer("torch")
importlib.import_module("pyops.torch")  # registers the operators


@pytest.fixture(scope="module")
def expected():
    return torch.load(STORED / "expected.pt")


def test_a_pickled_layer(expected):
    x, _, offset = expected["arguments"]
    layer = torch.load(STORED / "layer.pt", weights_only=False)
    torch.testing.assert_close(layer(x, offset), expected["layer"])


def test_its_state_dict(expected):
    x, _, offset = expected["arguments"]
    old = torch.load(STORED / "layer.pt", weights_only=False)
    layer = type(old)(old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding)
    layer.load_state_dict(old.state_dict())
    torch.testing.assert_close(layer(x, offset), expected["layer"])


def test_an_exported_program(expected):
    program = torch.export.load(STORED / "program.pt2").module()
    torch.testing.assert_close(program(*expected["arguments"]), expected["program"])
