"""What is measured: the suites, gathered from each operator's `benchmark` module."""

from importlib import import_module
from importlib.util import find_spec

from tests.ops import NAMES

BENCHMARKS = {
    name: import_module(module).RECORD
    for name in NAMES
    if find_spec(module := f"tests.ops.{name}.benchmark")
}


def _gathered(part):
    return [workload for record in BENCHMARKS.values() for workload in getattr(record, part)]


MAIN = _gathered("main")
SCALING = _gathered("threads")
SUITES = {
    "main": MAIN,
    "shapes": _gathered("shapes"),
    "options": _gathered("options"),
    "channels_last": [
        workload.vary("channels_last", channels_last=True)
        for workload in MAIN
        if workload.images and len(workload.shape) > 2 and workload.shape[1] > 1
    ],
    "large": [
        workload.vary("x10", shape=(10 * workload.shape[0], *workload.shape[1:]), work=10)
        for workload in _gathered("large")
    ],
}
