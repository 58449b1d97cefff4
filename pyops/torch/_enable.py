"""Run a whole process on pyops, by putting the bridge's kernels over PyTorch's own."""

import atexit
import warnings
from collections import Counter
from contextlib import ExitStack
from functools import cache, partial
from itertools import product

import torch

from pyops._core.torch_bridge import DISPATCH_KEYS, PRIVATE, bridge, check
from pyops._library import ffi
from pyops.torch._determinism import reaching_the_kernels
from pyops.torch._imports import after_import
from pyops.torch._run import Run
from pyops.torch._served import SERVED
from pyops.torch._stock import stock_of


def _take_counts() -> Counter[str]:
    """Count the calls that the bridge has served since this was last asked."""
    counts: Counter[str] = Counter()
    for name, served in SERVED.items():
        counts[name] = sum(bridge.pyops_torch_take_count(op.encode()) for op in served.forward)
    return +counts


class _LiveRun(Run):
    """The bridge counts the calls. They are fetched whenever somebody looks."""

    @property
    def calls(self) -> Counter[str]:
        if _takeover and _takeover.run is self:
            self._calls.update(_take_counts())
        return self._calls

    @calls.setter
    def calls(self, value: Counter[str]) -> None:
        self._calls = value

    def __reduce__(self) -> tuple[type[Run], tuple[object, ...]]:
        """A copy or a pickle is a plain `Run`, with the counts so far."""
        return Run, (self.calls.copy(), self.skipped.copy(), self.reasons.copy())


_LiveRun.__qualname__ = Run.__qualname__  # for its repr


@cache
def _spend_the_warning() -> None:
    """PyTorch warns of the first kernel that is replaced, and prints that unless Python asked."""
    PRIVATE.define("replaced() -> ()")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            PRIVATE.impl("replaced", torch.library.fallthrough_kernel, "CPU", allow_override=True)


def _has_kernel(operator: str, key: str) -> bool:
    exists = torch._C._dispatch_has_kernel(operator)
    return exists and torch._C._dispatch_has_kernel_for_dispatch_key(operator, key)


class _Takeover:
    def __init__(self) -> None:
        self.run, self.undo = _LiveRun(), ExitStack()
        self._replaced: set[tuple[str, str]] = set()

    def start(self) -> None:
        _take_counts()  # of calls that outlasted an earlier run
        _spend_the_warning()
        self._replace_all()
        # The kernel that is registered last wins, so torchvision's must be there first.
        self.undo.enter_context(after_import("torchvision", self._replace_all))
        self.undo.enter_context(reaching_the_kernels(self.run))

    def _replace_all(self) -> None:
        for name, served in SERVED.items():
            for operator, key in product((*served.forward, *served.backward), DISPATCH_KEYS):
                if _has_kernel(operator, key) and (operator, key) not in self._replaced:
                    self._replace(operator, key, name if operator in served.forward else None)

    def _replace(self, operator: str, key: str, counted_as: str | None) -> None:
        stock, registration = stock_of(operator), ffi.new("void **")
        stock.keep(key)
        stock.on_skip = partial(self.run._skip, counted_as) if counted_as else None
        names = operator.encode(), key.encode(), stock.name.encode()
        check(bridge.pyops_torch_take_over(*names, registration))
        self.undo.callback(bridge.pyops_torch_give_back, registration[0])
        self._replaced.add((operator, key))


_takeover: _Takeover | None = None


def enable() -> Run:
    """Run PyTorch's sampling operators on pyops, in the whole process, until `disable`.

    This takes over `grid_sample`, `interpolate` with the adaptive pooling behind its mode "area",
    `max_unpool`, `cross` and torchvision's `deform_conv2d`, on the CPU and on CUDA. Other calls are
    not touched, and one that pyops cannot serve runs on PyTorch's kernel. Call it while no other
    thread runs those operators.

    Returns
    -------
    Run
        Counts that go on until `disable`. A second call of `enable` returns the same object.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> run = pyops.torch.enable()
    >>> result = torch.nn.Upsample(scale_factor=2, mode="bilinear")(torch.ones(1, 3, 8, 8))
    >>> pyops.torch.disable()
    >>> run.calls
    Counter({'upsample_bilinear': 1})
    """
    global _takeover
    if _takeover is None:
        takeover = _Takeover()
        with takeover.undo:
            takeover.start()
            takeover.undo = takeover.undo.pop_all()
        _takeover = takeover
    return _takeover.run


@atexit.register  # PyTorch drops kernels in Python at exit, and the bridge's lead to some.
def disable() -> None:
    """Bring back the kernels that `enable` replaced. Without `enable` it does nothing."""
    global _takeover
    takeover, _takeover = _takeover, None
    if takeover:
        takeover.undo.close()
        takeover.run.calls.update(_take_counts())
