"""Whole PyTorch models: as they are, after `enable`, and after `fuse` too."""

import copy
import time
from functools import lru_cache
from typing import NamedTuple


class Input(NamedTuple):
    batch: int
    size: tuple
    settings: tuple = ()


# The GPU gets the inputs that each model is trained on, and the suite `single` one of those images.
INPUTS = {
    "deformable_detr": {"cpu": Input(1, (384, 512)), "cuda": Input(4, (800, 1200))},
    "mask2former": {"cpu": Input(1, (384, 384)), "cuda": Input(4, (1024, 1024))},
    "rt_detr_v2": {"cpu": Input(1, (416, 416)), "cuda": Input(16, (640, 640))},
    "segformer": {"cpu": Input(1, (512, 512)), "cuda": Input(16, (512, 512))},
    "raft": {"cpu": Input(1, (128, 160)), "cuda": Input(2, (440, 1024))},
    "deeplabv3": {"cpu": Input(2, (161, 161)), "cuda": Input(8, (513, 513))},
    "deformable_stack": {
        "cpu": Input(2, (48, 48), (("layers", 2),)),
        "cuda": Input(8, (128, 128), (("layers", 8),)),
    },
    "registration": {"cpu": Input(1, (80, 96, 112)), "cuda": Input(1, (160, 192, 224))},
}
WITH_ATTENTION = ("deformable_detr", "mask2former", "rt_detr_v2")
# The rounds that warm up, and those that are timed. On the CPU, only the best one counts.
ROUNDS = {"cpu": (0, 3), "cuda": (2, 9)}


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    cases = [
        (suite, name, device, step, contender)
        for name in INPUTS
        for device in option.devices
        for suite in ("models", "single")
        if suite in option.suites and (suite == "models" or INPUTS[name][device].batch > 1)
        for step in ("inference", "training")
        for contender in _contenders(name)
    ]
    metafunc.parametrize(("suite", "name", "device", "step", "contender"), cases)


def _contenders(name):
    return ("torch", "pyops", "fused") if name in WITH_ATTENTION else ("torch", "pyops")


@lru_cache(maxsize=1)
def _build(name, device, given):
    """Return the model for each contender, and the function that runs one."""
    import torch

    import pyops.torch
    from tests.integrations.pytorch import models

    torch.manual_seed(0)
    model, forward = getattr(models, name)(device, given.size, given.batch, **dict(given.settings))
    by_contender = dict.fromkeys(_contenders(name), model)
    if "fused" in by_contender:
        by_contender["fused"] = copy.deepcopy(model)
        assert pyops.torch.fuse(by_contender["fused"])
    return by_contender, forward


def _step(model, forward, device, training):
    import torch

    with (
        torch.inference_mode(not training),
        torch.autocast(device, torch.bfloat16, device == "cuda"),
    ):
        loss = forward(model).mean()
    if training:
        loss.backward()
        model.zero_grad()
    assert loss.isfinite().item()  # this also waits for the GPU


@lru_cache(maxsize=1)
def _measure(name, device, given, step):
    """Return each contender's wall times and peak GPU memory. They take turns against drift."""
    import torch

    import pyops.torch

    models, forward = _build(name, device, given)
    times, peaks = {contender: [] for contender in models}, {}
    warm_up, rounds = ROUNDS[device]
    for _ in range(warm_up + rounds):
        for contender, model in models.items():
            model.train(step == "training")
            run = None if contender == "torch" else pyops.torch.enable()
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            try:
                _step(model, forward, device, step == "training")
                times[contender].append(time.perf_counter() - start)
            finally:
                pyops.torch.disable()
            assert contender != "pyops" or (run.calls and not run.skipped), run
            peaks[contender] = torch.cuda.max_memory_allocated() if device == "cuda" else None
    return {contender: (times[contender][warm_up:], peaks[contender]) for contender in models}


def test_model(suite, name, device, step, contender, record):
    given = INPUTS[name][device]
    given = given._replace(batch=1) if suite == "single" else given
    times, peak = _measure(name, device, given, step)[contender]
    record(
        times,
        row=f"{suite}-{name}-{step}-{device}",
        device=device,
        contender=contender,
        suite=suite,
        workload=f"{name}, {' x '.join(map(str, (given.batch, *given.size)))}",
        direction=step,
        peak_bytes=peak,
    )
