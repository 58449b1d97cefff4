"""Whole PyTorch models, with and without `accelerate`."""

import contextlib
import time
from functools import lru_cache

# The size of each model's input. The GPU gets the sizes that they are trained at.
SIZES = {
    "deformable_detr": {"cpu": (480, 640), "cuda": (800, 1200)},
    "raft": {"cpu": (256, 320), "cuda": (440, 1024)},
    "deeplabv3": {"cpu": (257, 257), "cuda": (513, 513)},
    "deformable_stack": {"cpu": (64, 64), "cuda": (128, 128)},
}
ROUNDS = {"cpu": 3, "cuda": 10}


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    cases = [
        (name, device, step, contender)
        for name in (SIZES if "models" in option.suites else [])
        for device in option.devices
        for step in ("inference", "training")
        for contender in ("pyops", "torch")
    ]
    metafunc.parametrize(("name", "device", "step", "contender"), cases)


@lru_cache(maxsize=1)
def _build(name, device):
    import torch

    from tests.integrations.pytorch import models

    torch.manual_seed(0)
    return getattr(models, name)(device, SIZES[name][device])


@lru_cache(maxsize=1)
def _measure(name, device, step):
    """Return wall-clock times by contender. They take turns, so that drift affects both alike."""
    import torch

    import pyops.torch

    model, forward = _build(name, device)
    training = step == "training"
    model.train(training)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    blocks = {"pyops": pyops.torch.accelerate, "torch": contextlib.nullcontext}

    def seconds(contender):
        start = time.perf_counter()
        with torch.inference_mode(not training), blocks[contender]() as run:
            loss = forward().sin().mean()
        if training:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert loss.isfinite().item()  # this also waits for the GPU
        assert run is None or (run.calls and not run.skipped)
        return time.perf_counter() - start

    _warm_up, *rounds = [[seconds(block) for block in blocks] for _ in range(1 + ROUNDS[device])]
    return dict(zip(blocks, zip(*rounds, strict=True), strict=True))


def test_model(name, device, step, contender, record):
    height, width = SIZES[name][device]
    record(
        _measure(name, device, step)[contender],
        row=f"{name}-{step}-{device}",
        device=device,
        contender=contender,
        suite="models",
        workload=f"{name}, {height} x {width}",
        direction=step,
    )
