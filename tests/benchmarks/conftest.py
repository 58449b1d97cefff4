"""Options of the benchmarks, and the tables that end a run."""

import os
import re
import statistics
import sys

import pytest

import pyops

from . import workloads
from .contenders import PEERS, Field, installed_peers
from .results import LIBRARIES, OURS, gather, load
from .tables import OTHER_SUITES, tables
from .timing import DeviceTimes, Replay, stopwatch

# NumPy asks for huge pages. Without them, page faults would make PyTorch up to 3x slower.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"

SUITES = (*workloads.SUITES, *OTHER_SUITES)
DTYPES = ("float32", "float16", "bfloat16")
_RECORDS = pytest.StashKey[list]()


def _some_of(valid, everything=None):
    """Return a parser of `all`, `none`, or names separated by commas."""

    def names(text):
        if text == "all":
            return tuple(everything() if everything else valid)
        chosen = () if text == "none" else tuple(text.split(","))
        if unknown := [name for name in chosen if name not in valid]:
            raise pytest.UsageError(f"unknown name {unknown[0]!r}: choose from {', '.join(valid)}")
        return chosen

    return names


def pytest_addoption(parser):
    group = parser.getgroup("pyops", "pyops benchmarks (lists take commas, `all` or `none`)")

    def add_list(option, valid, default, text, everything=None):
        text = f"{text}: {', '.join(valid)} (default: {default})"
        group.addoption(option, type=_some_of(valid, everything), default=default, help=text)

    add_list("--suites", SUITES, "main", "what to measure")
    add_list("--backends", ("cpu", "cuda", "xpu"), "cpu", "where", pyops.available_backends)
    add_list("--cpu-dtypes", DTYPES, "float32", "types on the CPU")
    add_list("--cuda-dtypes", DTYPES, "all", "types on the GPU")
    add_list("--peers", PEERS, "all", "who to time beside pyops", installed_peers)
    add_list("--compile", DTYPES, "none", "types in which torch.compile is a peer on the GPU")
    group.addoption("--budget", type=float, default=0.2, help="CPU seconds for each contender")
    group.addoption(
        "--beside",
        action="append",
        default=[],
        metavar="JSON",
        help="take the peers' times that this run lacks from an earlier --benchmark-json",
    )


def pytest_configure(config):
    option = config.option
    config.stash[_RECORDS] = []
    option.devices = [name for name in option.backends if name != "xpu"]
    option.field = Field(option.peers, option.compile, xpu="xpu" in option.backends)
    if "xpu" in option.backends and "cpu" not in option.backends:
        raise pytest.UsageError("xpu is shown beside cpu: use --backends cpu,xpu")


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=Replay.timer))


@pytest.fixture(scope="session", autouse=True)
def _same_threads_for_torch(pytestconfig):
    if "torch" in pytestconfig.option.peers:
        threads = stopwatch("cpu").threads
        import torch

        torch.set_num_threads(threads)


def _version(contender):
    """Return a peer's release, as in 2.11.0, without the name of its build."""
    module = sys.modules.get(LIBRARIES[contender].module) if contender in LIBRARIES else None
    release = re.match(r"[\d.]*\d", getattr(module, "__version__", ""))
    return release and release[0]


@pytest.fixture
def record(benchmark, pytestconfig):
    """Return a function that hands measured times to pytest-benchmark and to the final tables."""

    def record(times, *, row, device, contender, **facts):
        benchmark.group = row
        benchmark.extra_info.update(
            row=row,
            device=device,
            hardware=stopwatch(device).name,
            clock="device" if isinstance(times, DeviceTimes) else "wall",
            contender=contender,
            version=_version(contender),
            **facts,
        )
        Replay.play(benchmark, times)
        # Other processes and the page allocator only ever add to a CPU time.
        benchmark.extra_info["seconds"] = (min if device == "cpu" else statistics.median)(times)
        pytestconfig.stash[_RECORDS].append(benchmark.extra_info)

    return record


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    records = config.stash[_RECORDS]
    if records:
        earlier = [record for path in config.option.beside for record in load(path)]
        rows = {record["row"] for record in records}
        peers = [r for r in earlier if r["row"] in rows and r["contender"] not in OURS]
        terminalreporter.section("pyops beside its peers")
        terminalreporter.write_line(tables(gather([peers, records])))
