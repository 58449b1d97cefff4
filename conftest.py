"""The names that examples in docstrings and in the docs take for granted."""

import numpy as np
import pytest

import pyops


@pytest.fixture(scope="session", autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(np=np, pyops=pyops)
