"""Stopwatches for the CPU and the GPU, and the hardware rates that bound any kernel."""

import ctypes
import math
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

import pyops
from pyops import release_memory

from .cases import named_results

MIN_ROUNDS, MAX_ROUNDS = 5, 25
SLOW_SECONDS = 1.0  # once its calls have taken this long, a contender gets no more rounds


@dataclass
class FirstCall:
    """The call that warms a contender up, and whose result is checked."""

    result: Any
    seconds: float
    peak_bytes: int | None = None  # of scratch memory, where it can be measured


class DeviceTimes(list):
    """Seconds between events on a GPU, which leave out the host's time."""


class Cpu:
    """Wall-clock timing."""

    # Idle workers of OpenMP spin for about 9 ms, and those of OpenBLAS for about 100 ms.
    OPENMP_SPIN, OPENBLAS_SPIN = 0.02, 0.15

    def __init__(self):
        self.threads = pyops.backend_info("cpu").threads

    @cached_property
    def name(self):
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        isa = pyops.backend_info("cpu").instruction_set
        return f"{model[1] if model else os.uname().machine}, {self.threads} threads, {isa}"

    def first_call(self, call):
        start = time.perf_counter()
        return FirstCall(call(), time.perf_counter() - start)

    def first_call_with_memory(self, call):
        """Scratch is how far the resident set peaks above the results."""

        def resident(field):
            return 1024 * int(re.search(rf"{field}:\s*(\d+)", status.read_text())[1])

        status, reset = Path("/proc/self/status"), Path("/proc/self/clear_refs")
        if not os.access(reset, os.W_OK):
            return self.first_call(call)
        ctypes.CDLL(None).malloc_trim(0)  # or freed blocks would be reused unseen
        release_memory()
        reset.write_text("5")
        before = resident("VmRSS")
        first = self.first_call(call)
        results = sum(array.nbytes for array in named_results(first.result).values())
        first.peak_bytes = max(0, resident("VmHWM") - before - results)
        return first

    def samples(self, call, budget):
        time.sleep(self.OPENMP_SPIN)
        times = []
        while len(times) < MIN_ROUNDS or (sum(times) < budget and len(times) < MAX_ROUNDS):
            times.append(self.first_call(call).seconds)
            if sum(times) > SLOW_SECONDS:
                break
        return times

    def copy_rate(self):
        source = np.ones((self.threads, 2**28 // self.threads), np.uint8)
        target = np.empty_like(source)
        with ThreadPoolExecutor(self.threads) as pool:
            times = self.samples(lambda: list(pool.map(np.copyto, target, source)), 0.1)
        return 2 * source.nbytes / min(times)

    def gemm_rate(self, dtype):
        """Half types are multiplied in float32."""
        matrix, product = np.ones((2, 2048, 2048), np.float32)
        times = self.samples(lambda: np.dot(matrix, matrix, out=product), 0.15)
        time.sleep(self.OPENBLAS_SPIN)
        return 2 * len(matrix) ** 3 / min(times)


class Gpu:
    """Timing by events, with a cold L2 cache and without the host's time."""

    ROUNDS = 15
    MAX_LEAD_SECONDS = 2e-3  # a call that waits for the device gains nothing from more

    def __init__(self):
        import torch

        self.torch = torch
        self.name = torch.cuda.get_device_name()
        self.flush = torch.empty(2**28, dtype=torch.uint8, device="cuda").zero_
        self.flush_seconds = min(self._rounds(self.flush, flushes=2))

    def _rounds(self, call, flushes, rounds=ROUNDS):
        events = [
            [self.torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(rounds)
        ]
        for start, end in events:
            for _ in range(flushes):
                self.flush()
            start.record()
            call()
            end.record()
        self.torch.cuda.synchronize()
        return DeviceTimes(start.elapsed_time(end) / 1000 for start, end in events)

    def first_call(self, call):
        return FirstCall(call(), seconds=0.0)  # it loads kernels, so its time is never used

    def first_call_with_memory(self, call):
        """Scratch is the workspace, which comes from PyTorch's allocator."""
        self.torch.cuda.reset_peak_memory_stats()
        first = self.first_call(call)
        first.peak_bytes = (
            self.torch.cuda.max_memory_allocated() - self.torch.cuda.memory_allocated()
        )
        return first

    def samples(self, call, budget=None, rounds=ROUNDS):
        """Flushes keep the device busy until the host has queued the whole call."""
        for _ in range(2):
            self.torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            host_seconds = time.perf_counter() - start
        lead = min(2 * host_seconds, self.MAX_LEAD_SECONDS)
        return self._rounds(call, 1 + math.ceil(lead / self.flush_seconds), rounds)

    def copy_rate(self):
        source, target = self.torch.ones((2, 2**28), device="cuda")
        return 2 * source.nbytes / min(self._rounds(lambda: target.copy_(source), flushes=1))

    def gemm_rate(self, dtype):
        matrix = self.torch.randn((8192, 8192), dtype=getattr(self.torch, dtype), device="cuda")
        return 2 * len(matrix) ** 3 / min(self._rounds(lambda: matrix @ matrix, flushes=1))


@cache
def stopwatch(device):
    """Return the stopwatch of `cpu` or `cuda`."""
    return Gpu() if device == "cuda" else Cpu()


@cache
def copy_rate(device):
    """Return the bytes a second that a plain copy reads and writes."""
    return stopwatch(device).copy_rate()


@cache
def gemm_rate(device, dtype):
    """Return the flops a second of a large matrix product."""
    return stopwatch(device).gemm_rate(dtype)


class Replay:
    """A timer for pytest-benchmark that plays back times taken by a stopwatch.

    Its own timer can neither read GPU events nor stop after one slow call.
    """

    now = 0.0

    @classmethod
    def timer(cls):
        return cls.now

    @classmethod
    def play(cls, benchmark, times):
        remaining = iter(times)

        def rewind():
            cls.now = 0.0

        def advance():
            cls.now = next(remaining)

        benchmark.pedantic(advance, setup=rewind, rounds=len(times))
