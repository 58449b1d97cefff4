"""What a tiny PyTorch call costs on the host: stock, after `enable`, and through `pyops.torch`."""

import timeit
from functools import cache

CALLS, ROUNDS = 50, 30  # few enough calls that the GPU's launch queue never fills
OPERATORS = ("grid_sample", "interpolate", "deform_conv2d", "add")
WAYS = ("PyTorch", "`enable`", "`pyops.torch`")


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    cases = [
        (device, name, backward, way, contender)
        for device in (option.devices if "host" in option.suites else [])
        for name in OPERATORS
        for backward in (False, True)
        for way in (WAYS[1:2] if name == "add" else WAYS[1:])
        for contender in ("pyops", "torch")
    ]
    metafunc.parametrize(("device", "name", "backward", "way", "contender"), cases)


def _functions(name, new):
    """Return PyTorch's call, and pyops.torch's. `add` stands for all that is not served."""
    import torchvision
    from torch.nn import functional

    import pyops.torch

    image, grid = new(1, 4, 8, 8), new(1, 8, 8, 2)
    layer = (image, new(1, 18, 6, 6), new(4, 4, 3, 3))
    return {
        "grid_sample": (
            lambda: functional.grid_sample(image, grid, align_corners=False),
            lambda: pyops.torch.grid_sample(image, grid),
        ),
        "interpolate": (
            lambda: functional.interpolate(image, (16, 16), mode="bilinear", align_corners=True),
            lambda: pyops.torch.upsample_bilinear(image, (16, 16)),
        ),
        "deform_conv2d": (
            lambda: torchvision.ops.deform_conv2d(*layer),
            lambda: pyops.torch.deform_conv2d(*layer),
        ),
        "add": (lambda: image + image, None),
    }[name]


@cache
def _measure(device, name, backward):
    """Return each way's times for one call. They take turns against drift."""
    import torch

    import pyops.torch

    stock, ours = _functions(name, lambda *s: torch.randn(s, device=device, requires_grad=backward))
    upstream, wait = torch.randn_like(stock()), getattr(torch, device).synchronize
    calls = {way: call for way, call in zip(WAYS, (stock, stock, ours), strict=True) if call}
    times = {way: [] for way in calls}
    for _ in range(ROUNDS):
        for way, call in calls.items():
            step = (lambda call=call: call().backward(upstream)) if backward else call
            if way == "`enable`":
                pyops.torch.enable()
            try:
                step()
                times[way].append(timeit.timeit(step, wait, number=CALLS) / CALLS)
            finally:
                pyops.torch.disable()
    return times


def test_host_time(device, name, backward, way, contender, record):
    direction = "backward" if backward else "forward"
    record(
        _measure(device, name, backward)[way if contender == "pyops" else "PyTorch"],
        row=f"{name}-{direction}-{way}-{device}",
        device=device,
        contender=contender,
        suite="host",
        operator=f"{'Other' if name == 'add' else 'Tiny'} calls, {way}",
        workload=name,
        direction=direction,
    )
