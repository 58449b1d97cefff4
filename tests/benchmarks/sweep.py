"""Time awkward calls of every operator beside PyTorch, and check their values.

The calls are drawn at random. Each has a number, and is the same whenever its seed and its number
are. The exit status is 1 if any value is wrong.
"""

import argparse
import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

from .cases import named_results
from .peer_torch import TOLERANCE, as_tensor
from .summary import LOSS
from .sweep_calls import OPERATORS, Dice, pyops_calls
from .timing import stopwatch

ELEMENTS = {"cpu": (1e5, 8e5), "cuda": (2e6, 2e7)}  # of a call's first argument
ROUNDS, ROUNDS_IF_LOSING, SLOW_SECONDS = 3, 9, 0.02
# A position that rounds to the other side of a pixel's edge changes a nearest value or a slope.
KINKED_SHARE = 2e-3


def _plain(tensor):
    """pyops gets NumPy arrays on the CPU, as in the other benchmarks."""
    if tensor.is_cuda:
        return tensor
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


class PeerRefusedError(Exception):
    """PyTorch's kernels have limits of their own, such as how far they shrink on a GPU."""


def _or_refusal(peer, *arguments):
    try:
        return peer(*arguments)
    except RuntimeError as error:
        raise PeerRefusedError(str(error).partition("\n")[0]) from None


def _peer_calls(call, grad_output, dtype):
    """Yield the peer's forward call, and then its backward one. Each returns results by name."""
    tensors = {n: t.to(dtype) if t.is_floating_point() else t for n, t in call.tensors.items()}
    yield partial(_or_refusal, lambda: {"result": call.peer(*tensors.values())})
    leaves = {n: t.detach().requires_grad_() for n, t in tensors.items() if t.is_floating_point()}
    output, upstream = call.peer(*(tensors | leaves).values()), grad_output.to(dtype)

    def backward():
        grads = torch.autograd.grad(output, [*leaves.values()], upstream, retain_graph=True)
        return dict(zip(leaves, grads, strict=True))

    yield partial(_or_refusal, backward)


def is_wrong(result, expected, dtype, longest):
    """Compare with the peer's float64 results. float32 positions blur along the `longest` axis."""
    actual = named_results(result)
    if "result" not in expected:
        actual.setdefault("input", actual.get("result"))
    blur = 2**-22 * longest
    tolerance, share = 1e-8, blur  # PyTorch's float64 interpolate picks its taps in float32.
    if dtype != "float64":
        tolerance, share = TOLERANCE[dtype] + blur, KINKED_SHARE + blur
    for name, wanted in expected.items():
        got = as_tensor(actual[name])
        close = (got.double() - wanted).abs() <= tolerance * wanted.abs().max().clamp_min(1e-3)
        close |= got == wanted.to(got.dtype)  # which is infinite past the range of float16
        if (~close).double().mean() > share:
            return True
    return False


def _seconds(calls, device, rounds):
    """The least time of each call. They take turns, so that all meet the same disturbances."""
    watch = stopwatch(device)

    def once(call):
        if device == "cpu":
            return watch.first_call(call).seconds
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        wall = time.perf_counter() - start
        return wall if wall > SLOW_SECONDS else min(watch.samples(call, rounds=2))

    least = [once(call) for call in calls]
    for _ in range(rounds - 1):
        least = [
            seconds if seconds > SLOW_SECONDS else min(seconds, once(call))
            for seconds, call in zip(least, calls, strict=True)
        ]
    return least


def measure(device, seed, number, scale=1):
    """Yield a row for each pass of one call."""
    rng = np.random.default_rng([seed, number])
    operator = OPERATORS[rng.integers(len(OPERATORS))]
    dice = Dice(rng, device, scale * np.exp(rng.uniform(*np.log(ELEMENTS[device]))))
    call, dtype = operator(dice), str(dice.dtype).removeprefix("torch.")
    shape = tuple(next(iter(call.tensors.values())).shape)
    words = [f"{name}={value}" for name, value in (call.options | call.notes).items()]
    label = " ".join([f"{seed}/{number}", dtype, *dice.words, str(shape), *words])

    grad_output = dice.noise(*_or_refusal(call.peer, *call.tensors.values()).shape)
    passes = zip(
        ("forward", "backward") if call.backward else ("forward",),
        pyops_calls(call, grad_output, _plain),
        _peer_calls(call, grad_output, dice.dtype),
        _peer_calls(call, grad_output, torch.float64),
        strict=False,
    )
    longest = max(shape[2:]) if len(shape) > 3 else 0
    for direction, ours, peer, exact in passes:
        wrong = is_wrong(ours(), exact(), dtype, longest)
        seconds = _seconds((ours, peer), device, ROUNDS)
        if seconds[1] < LOSS * seconds[0]:
            seconds = [*map(min, seconds, _seconds((ours, peer), device, ROUNDS_IF_LOSING))]
        yield {
            "device": device,
            "hardware": stopwatch(device).name,
            "clock": "device" if device == "cuda" else "wall",
            "operator": operator.__name__,
            "pass": direction,
            "label": label,
            "peer": call.peer_name,
            "ms": 1e3 * seconds[0],
            "ratio": seconds[1] / seconds[0],
            "wrong": wrong,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=ELEMENTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first call")
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=600, help="stop early after this long")
    parser.add_argument("--json", type=Path, help="where to save the rows, for the report")
    args, rows = parser.parse_args(), []
    deadline = time.monotonic() + args.seconds
    try:
        for number in range(args.first, args.first + args.calls):
            try:
                rows += measure(args.device, args.seed, number)
            except PeerRefusedError as error:
                print(f"The peer refused call {number}: {error}")
            if time.monotonic() > deadline:
                break
    finally:
        if args.json:
            args.json.write_text(json.dumps(rows))

    for row in sorted(rows, key=lambda row: row["ratio"]):
        if row["wrong"] or row["ratio"] < LOSS:
            line = "{ratio:5.2f}x {ms:8.3f} ms {operator} {pass} {label}".format_map(row)
            print("WRONG " * row["wrong"] + line)
    ratios = [row["ratio"] for row in rows]
    losing = statistics.mean(ratio < LOSS for ratio in ratios)
    mean = statistics.geometric_mean(ratios)
    print(f"{len(rows)} rows to call {number}: {mean:.2f}x, and {losing:.1%} under {LOSS}x")
    return int(any(row["wrong"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
