"""Compares `enable` with the stock kernels on PyTorch's own OpInfo samples.

Importing those changes PyTorch's global state, so this runs in a process of its own, with the
devices as arguments.
"""

import sys
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db

import pyops.torch

# By name and variant. The plain variants of max_unpool have duplicate indices, among which only the
# CPU's winner is defined.
OPERATORS = {
    ("cross", ""),
    ("linalg.cross", ""),
    ("grid_sampler_2d", ""),
    ("grid_sampler_3d", ""),
    ("nn.functional.grid_sample", ""),
    ("nn.functional.upsample_bilinear", ""),
    ("nn.functional.interpolate", "bilinear"),
    ("nn.functional.interpolate", "trilinear"),
    *(
        ("nn.functional.interpolate", mode)
        for mode in ("nearest", "nearest-exact", "linear", "bicubic", "area")
    ),
    ("nn.functional.adaptive_avg_pool2d", ""),
    ("nn.functional.adaptive_avg_pool3d", ""),
    *(
        (f"nn.functional.max_unpool{dims}d", variant)
        for dims in (1, 2, 3)
        for variant in ("", "grad")
    ),
}
# As a share of the largest value. The half types are compared with the stock kernel in float32,
# since its own are coarse, and on the CPU its grid_sample overruns the memory of a large image.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def on_a_step(sample):
    """Mark the points of a grid that rounding may put on either side of a pixel's centre or edge.

    Slopes jump at the one and nearest values at the other, so no two kernels need agree there.
    """
    grid, sizes = sample.args[0].double(), torch.tensor(sample.input.shape[:1:-1])
    aligned = sample.kwargs.get("align_corners", sample.args[-1]) is True
    halves = (grid + 1) * (sizes.to(grid.device) - int(aligned))
    rounding = torch.finfo(torch.promote_types(sample.input.dtype, torch.float32)).eps
    near = (halves - halves.round()).abs() < 4 * rounding * (halves.abs() + sizes.max())
    return (near & (halves != halves.round())).any(-1).unsqueeze(1)


def outcome(op, sample, dtype=None):
    """Return the result and the gradients, with the floating tensors in `dtype`."""
    leaves = []

    def leaf(value):
        if not isinstance(value, torch.Tensor) or not (
            value.is_floating_point() or value.is_complex()
        ):
            return value
        leaves.append(value.detach().to(dtype or value.dtype).requires_grad_())
        return leaves[-1]

    result = op(leaf(sample.input), *map(leaf, sample.args), **sample.kwargs)
    if not leaves:
        return [result]
    ramp = torch.arange(result.numel(), device=result.device).view(result.shape) % 7 - 3
    if "grid_sample" in op.name:
        unsure = on_a_step(sample)
        result.data.masked_fill_(unsure, 0), ramp.masked_fill_(unsure, 0)
    return [result.detach(), *torch.autograd.grad(result, leaves, ramp.to(result.dtype))]


def under_pyops(function, *args):
    run = pyops.torch.enable()
    try:
        return function(*args), run
    finally:
        pyops.torch.disable()


def compare_samples(op, device, dtype):
    """Return how many samples pyops served, and how many it left to PyTorch."""
    counts, wide = Counter(), torch.float32 if dtype in (torch.float16, torch.bfloat16) else None
    torch.manual_seed(0)
    further = op.reference_inputs(device, dtype) if op.reference_inputs_func else ()
    for sample in (*op.sample_inputs(device, dtype), *further):
        actual, run = under_pyops(outcome, op, sample)
        widens = wide and run.calls
        for ours, exact in zip(actual, outcome(op, sample, wide if widens else None), strict=True):
            where = f"{op.name} {device} {dtype} {sample.summary()}"
            assert (ours.dtype, ours.stride()) == (dtype, exact.stride()), where
            if dtype == torch.float16:  # Some gradients are beyond its range.
                limit = torch.finfo(dtype).max
                ours, exact = ours.clamp(-limit, limit), exact.clamp(-limit, limit)
            largest = exact.abs().max().item() if exact.numel() else 0
            tolerance = TOLERANCES.get(dtype.to_real(), 0) * largest
            torch.testing.assert_close(
                ours.to(exact.dtype),
                exact,
                atol=tolerance,
                rtol=0,
                msg=lambda m, w=where: f"{w}\n{m}",
            )
        counts.update(served=bool(run.calls), skipped=bool(run.skipped))
    return counts


def error_of(op, sample):
    try:
        op(sample.input, *sample.args, **sample.kwargs)
    except Exception as error:
        return type(error), str(error)
    return None


def compare_errors(op, device):
    cases = list(op.error_inputs(device)) if op.error_inputs_func else []
    for case in cases:
        actual, _ = under_pyops(error_of, op, case.sample_input)
        assert actual and actual == error_of(op, case.sample_input), (op.name, actual)
    return len(cases)


def main(device):
    found, total = set(), Counter()
    for op in op_db:
        key = op.name, op.variant_test_name
        if key not in OPERATORS:
            continue
        found.add(key)
        total["errors"] += compare_errors(op, device)
        if "max_unpool" in op.name and not op.variant_test_name and device != "cpu":
            continue
        for dtype in op.supported_dtypes(device) - {torch.complex32}:
            counts = compare_samples(op, device, dtype)
            assert counts["served"] > counts["skipped"] or not dtype.is_floating_point, (key, dtype)
            total += counts
    assert found == OPERATORS, OPERATORS - found
    assert total["errors"]
    print(device, dict(total))


if __name__ == "__main__":
    torch.set_num_threads(1)  # Other tests run beside this one.
    for device in sys.argv[1:]:
        main(device)
