"""What the tests run on, and what they compare with."""

import contextlib
import functools
import importlib
import os
from typing import NamedTuple
from unittest import mock

import pytest
import threadpoolctl

import pyops

VARIANT_VARIABLES = {"cpu": "PYOPS_CPU_ISA", "xpu": "PYOPS_XPU_MODEL"}


class Target(NamedTuple):
    """A backend, with its instruction set or card model if it has several."""

    name: str
    variant: str = ""

    def __str__(self):
        return "-".join(filter(None, self))

    @property
    def environment(self):
        variant = {VARIANT_VARIABLES[self.name]: self.variant} if self.variant else {}
        return {"PYOPS_BACKEND": self.name, **variant}

    def is_available(self):
        with mock.patch.dict(os.environ, self.environment):
            info = pyops.backend_info(self.name)
        return info.available and (self.name != "cpu" or info.instruction_set == self.variant)


TARGETS = (
    Target("cpu", "baseline"),
    Target("cpu", "avx2"),
    Target("cpu", "avx512"),
    Target("cuda"),
    Target("xpu", "kunlun1"),
    Target("xpu", "kunlun2"),
)


@functools.cache
def available_targets():
    return [target for target in TARGETS if target.is_available()]


@functools.cache
def _openmp():
    available_targets()  # loads the modules, and OpenMP with them
    return threadpoolctl.ThreadpoolController().select(user_api="openmp")


def team_of(threads):
    """Return a context in which this thread's calls have that many threads, whatever the cores."""
    return _openmp().limit(limits=threads)


def determinisms(backend):
    """Return the values of ``deterministic`` that take different paths."""
    return (False, True) if backend.name == "cuda" else (False,)


def peer(module):
    """Import another library. Without it the test skips, or fails if peers are required."""
    required = os.environ.get("PYOPS_TEST_REQUIRE_PEERS") == "1"
    # Paddle sets OMP_NUM_THREADS, which the other tests' processes would inherit.
    with mock.patch.dict(os.environ) if module == "paddle" else contextlib.nullcontext():
        return importlib.import_module(module) if required else pytest.importorskip(module)
