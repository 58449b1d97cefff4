"""The counts that `enable` and `accelerate` keep."""

import threading
from collections import Counter
from dataclasses import dataclass, field

from pyops._library import lib

# Why a call is left to PyTorch. native/bridges/torch/operators.cpp has the same words.
INVALID = "invalid call"
DTYPE = "dtype"
EMPTY = "empty tensor"
SCALE = "scale_factor"
NO_BACKEND = "backend cannot run"
REASONS = {
    lib.PYOPS_ERROR_VALUE: INVALID,
    lib.PYOPS_ERROR_INDEX: INVALID,
    lib.PYOPS_ERROR_TYPE: DTYPE,
    lib.PYOPS_ERROR_MEMORY: "out of memory",
    lib.PYOPS_ERROR_UNSUPPORTED: "backend's limits",
    lib.PYOPS_ERROR_BACKEND: NO_BACKEND,
}


@dataclass
class Run:
    """What has happened under `enable`, or inside an `accelerate` block.

    Attributes
    ----------
    calls : collections.Counter
        The forward calls that pyops ran, by the name of its function.
    skipped : collections.Counter
        The calls that it left to PyTorch, by the same names.
    reasons : collections.Counter
        The same calls by name and reason, such as ``("upsample_bilinear", "dtype")``.
    """

    calls: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    reasons: Counter[tuple[str, str]] = field(default_factory=Counter, repr=False)

    def _skip(self, name: str, reason: str) -> None:
        # Unlike `+=`, this counts in C, where no other thread can come between.
        self.skipped.update([name])
        self.reasons.update([(name, reason)])


class _Blocks(threading.local):
    """The `accelerate` blocks that this thread is in."""

    def __init__(self) -> None:
        self.open: list[Run] = []


blocks = _Blocks()
