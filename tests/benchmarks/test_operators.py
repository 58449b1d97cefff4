"""Each operator, forward and backward, beside its peers."""

import pytest
from threadpoolctl import threadpool_limits

from .cases import Row, float32_footprint, least_work
from .contenders import prepare
from .results import BASELINE, DIRECTIONS, OURS
from .timing import SLOW_SECONDS, copy_rate, gemm_rate, stopwatch
from .workloads import SCALING, SUITES

THREAD_COUNTS = (1, 2, 4, 8, 16)


def _suite_of(workload, suites):
    return next((name for name in suites if workload in SUITES.get(name, ())), BASELINE)


def _chosen_workloads(suites):
    """The workloads of the suites, each after the plain one that it is set against."""
    chosen = [workload for name, suite in SUITES.items() if name in suites for workload in suite]
    return dict.fromkeys(w for workload in chosen for w in (workload.plain, workload) if w)


def _rows(option):
    dtypes = {"cpu": option.cpu_dtypes, "cuda": option.cuda_dtypes}
    return [
        Row(workload, direction, device, dtype)
        for workload in _chosen_workloads(option.suites)
        for device in option.devices
        for dtype in dtypes[device]
        for direction in DIRECTIONS
        if dtype == "float32" or workload.runs_in_half
        if direction == "forward" or not workload.image_dtype  # Integers have no gradient.
    ]


def _scaling_cases(option):
    return [
        (Row(workload, direction, "cpu", "float32"), contender, threads)
        for workload in SCALING
        if "threads" in option.suites
        for direction in DIRECTIONS
        for contender in (("pyops", "torch") if "torch" in option.peers else ("pyops",))
        for threads in THREAD_COUNTS
        if threads <= stopwatch("cpu").threads
    ]


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    if metafunc.function is test_speed:
        cases = [
            pytest.param(row, name, id=f"{row.workload.operator}-{row}-{name}")
            for row in _rows(option)
            for name in option.field.on(row)
            if name == "pyops" or _suite_of(row.workload, option.suites) != BASELINE
        ]
        metafunc.parametrize(("row", "contender"), cases)
    else:
        metafunc.parametrize(("row", "contender", "threads"), _scaling_cases(option), ids=str)


def _times(watch, call, first, budget):
    return [first.seconds] if first.seconds > SLOW_SECONDS else watch.samples(call, budget)


def _limit(row):
    """The least time that the hardware allows, and the rates that it follows from."""
    moved, flops = least_work(row)
    facts = {"copy_rate": copy_rate(row.device)}
    facts["limit"] = moved / facts["copy_rate"]
    if flops:
        facts["gemm_rate"] = gemm_rate(row.device, row.dtype if row.device == "cuda" else "float32")
        facts["limit"] = max(facts["limit"], flops / facts["gemm_rate"])
    return facts


def test_speed(row, contender, record, pytestconfig):
    option, workload, watch = pytestconfig.option, row.workload, stopwatch(row.device)
    checked = "torch" in option.peers and workload.runs_in_torch
    if checked:
        from . import peer_torch

    if contender == "torch" and row.dtype == "float32":
        call, first = peer_torch.oracle(row)
    else:
        call = prepare(row, contender, stopwatch("cpu").threads)
        try:
            first = (watch.first_call_with_memory if contender in OURS else watch.first_call)(call)
        except NotImplementedError as error:
            if contender != "xpu":
                raise
            pytest.skip(str(error))

    facts = _limit(row) if contender == "pyops" else {}
    if contender in OURS:
        facts |= {"scratch": first.peak_bytes, "footprint": float32_footprint(row)}
        facts["error"] = peer_torch.error(row, first.result) if checked else None
    elif checked and contender in ("onnxruntime", "openvino", "scipy"):
        assert peer_torch.error(row, first.result) <= 1, f"{contender} computes something else"
    record(
        _times(watch, call, first, option.budget),
        row=str(row),
        device=row.device,
        contender=contender,
        suite=_suite_of(workload, option.suites),
        workload=workload.name,
        operator=workload.operator,
        direction=row.direction,
        dtype=row.dtype,
        plain=workload.plain and workload.plain.name,
        work=workload.work,
        **facts,
    )
    assert (facts.get("error") or 0) <= 1, "the result differs from PyTorch's"


def test_threads(row, contender, threads, record, pytestconfig):
    watch, call = stopwatch("cpu"), prepare(row, contender, threads)
    with threadpool_limits(threads):
        times = _times(watch, call, watch.first_call(call), pytestconfig.option.budget)
    record(
        times,
        row=f"{row}-{threads}",
        device="cpu",
        contender=contender,
        suite="threads",
        workload=row.workload.name,
        direction=row.direction,
        threads=threads,
    )
