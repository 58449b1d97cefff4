"""Devices and seeded tensors. Importing this skips a test module if PyTorch is missing."""

import contextlib
import importlib
import re

import pytest

import pyops
from tests.support.backends import peer

torch = peer("torch")
ops = importlib.import_module("pyops.torch")
assert_close = torch.testing.assert_close

HAS_CUDA = torch.cuda.is_available() and "cuda" in pyops.available_backends()
needs_cuda = pytest.mark.cuda  # `-k cuda` selects by this name too.
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


class Draw:
    """Draws the same tensors on any device."""

    def __init__(self, device="cpu", dtype=torch.float64, channels_last=False):
        self.device, self.dtype, self.channels_last = device, dtype, channels_last
        self.generator = torch.Generator().manual_seed(0)

    def _arrange(self, tensor):
        if self.channels_last:
            tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        return tensor.to(self.device)

    def uniform(self, *shape, scale=1.2):
        """A differentiable tensor with values from -scale to scale."""
        values = torch.rand(shape, generator=self.generator, dtype=torch.float64)
        return (scale * (2 * values - 1)).to(self.device, self.dtype).requires_grad_()

    def image(self, *shape):
        return self._arrange(self.uniform(*shape).detach()).requires_grad_()

    def indices(self, *shape, dims=2, among):
        """Distinct indices within each plane."""
        order = torch.rand(*shape[:-dims], among, generator=self.generator).argsort(-1)
        return self._arrange(order[..., : torch.Size(shape[-dims:]).numel()].reshape(shape))


def bind(case, *draw_options):
    """Return a case's function as one of the tensors alone, and the tensors."""
    return case.on(ops, case.draw(Draw(*draw_options)))


def differentiable(tensors):
    return [tensor for tensor in tensors if tensor.requires_grad]


def upstream_for(result):
    ramp = torch.arange(result.numel(), device=result.device).view(result.shape)
    return torch.empty_like(result).copy_(ramp.double().cos())


def gradients(result, tensors, **options):
    return torch.autograd.grad(result, differentiable(tensors), upstream_for(result), **options)


class Spy:
    """Records the calls of some passes that pyops.torch's own operators hand to the bridge."""

    def __init__(self, monkeypatch, *passes):
        self.calls = []
        call_class = importlib.import_module("pyops.torch._kernel").Call
        launch = call_class._launch

        def recording(call, arguments):
            call._recipes.clear()
            results = launch(call, arguments)
            if call.kernel.step.name in passes:
                (recipe,) = call._recipes.values()
                self.calls.append({**call.options, **recipe.values, "needs": call.needs})
            return results

        monkeypatch.setattr(call_class, "_launch", recording)

    def option(self, key):
        return [options[key] for options in self.calls]


def pass_of(function):
    """Name the forward pass of a public function."""
    return re.sub(r"\dd$|_\w+linear$", "", function)


@contextlib.contextmanager
def enabled():
    try:
        yield ops.enable()
    finally:
        ops.disable()


on_each_takeover = pytest.mark.parametrize(
    "takeover", [enabled, ops.accelerate], ids=["enable", "accelerate"]
)
