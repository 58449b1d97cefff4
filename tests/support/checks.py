"""Checks of single values and of errors."""

import contextlib
import re

import numpy as np
import pytest


def assert_values(actual, expected, *, atol=0.0):
    """Compare with a short list of values, whatever the shape."""
    actual, expected = np.ravel(actual), np.ravel(expected)
    assert actual.size > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)


@contextlib.contextmanager
def refused(exception, operator, *words):
    """Expect exactly `exception`, with a message that begins "operator: " and holds the words.

    A word must stand alone: "y" is not found in "array", nor "3" in "float32".
    """
    with pytest.raises(exception) as caught:
        yield caught
    name, _, message = str(caught.value).partition(": ")
    assert caught.type is exception
    assert name == operator, caught.value
    missing = [word for word in words if not re.search(_whole(word), message)]
    assert not missing, f"{missing} not in: {message}"


def _whole(word):
    return r"\b" * word[0].isalnum() + re.escape(word) + r"\b" * word[-1].isalnum()
