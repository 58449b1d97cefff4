"""deform_attention against the loops that `transformers` ships, in float64."""

import numpy as np
import pytest

from tests.support.backends import peer

from .cases import MODES, PYRAMID

pytestmark = pytest.mark.backends("cpu", "cuda")
CASE = PYRAMID.but(dtype="float64", queries=40, shapes=((12, 17), (6, 9), (3, 5)))


def assert_agreement(case, loop):
    torch = peer("torch")
    forward, backward = case.calls()
    leaves = {name: torch.tensor(a, requires_grad=True) for name, a in forward.arrays.items()}
    output = loop(**leaves)
    upstream = torch.tensor(backward.arrays["grad_output"])
    grads = torch.autograd.grad(output, list(leaves.values()), upstream, materialize_grads=True)
    theirs = {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}
    for name, ours in (forward.run() | backward.run()).items():
        np.testing.assert_allclose(ours, theirs[name].numpy(), rtol=0, atol=1e-10, err_msg=name)


def test_deformable_detr(backend):
    module = peer("transformers.models.deformable_detr.modeling_deformable_detr")

    def loop(value, locations, weights):
        attention = module.MultiScaleDeformableAttention()
        return attention(value, None, CASE.shapes, None, locations, weights, 64)

    assert_agreement(CASE, loop)


@pytest.mark.parametrize("mode", MODES)
def test_rt_detr_v2(mode, backend):
    module = peer("transformers.models.rt_detr_v2.modeling_rt_detr_v2")
    case = CASE.but(points=(3, 6, 3), mode=mode)

    def loop(value, locations, weights):
        method = "default" if mode == "bilinear" else mode
        return module.multi_scale_deformable_attention_v2(
            value, case.shapes, locations, weights, list(case.points), method
        )

    assert_agreement(case, loop)
