"""Whole models give the same outputs and gradients on pyops as on PyTorch."""

import pytest

from tests.support.backends import peer

from .support import gradients, on_each_device, on_each_takeover, torch

peer("torchvision")
peer("transformers")

from . import models  # noqa: E402

SMALL_DETR = {
    "backbone": {"hidden_sizes": [16, 32, 32, 32], "depths": [1, 1, 1, 1], "embedding_size": 8},
    "d_model": 64,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "num_queries": 20,
}
# How each model is built, and the calls that one pass makes.
MODELS = {
    "deformable_detr": ({"size": (96, 128), **SMALL_DETR}, {"grid_sample": 16, "resize": 4}),
    "raft": (
        {"size": (128, 128), "small": True, "updates": 2},
        {"grid_sample": 8, "upsample_bilinear": 2},
    ),
    "deeplabv3": ({"size": (65, 65), "backbone": "mobilenet_v3_large"}, {"upsample_bilinear": 2}),
    "deformable_stack": ({"size": (12, 14), "channels": 8, "layers": 2}, {"deform_conv2d": 2}),
}


@pytest.fixture(autouse=True)
def _all_in_float64(float64, monkeypatch):
    """So that rounding cannot flip a ReLU, and a small real difference shows."""
    raft = peer("torchvision.models.optical_flow.raft")
    coordinates = raft.make_coords_grid  # always float32
    monkeypatch.setattr(raft, "make_coords_grid", lambda *args: coordinates(*args).double())


@on_each_takeover
@on_each_device
@pytest.mark.parametrize("name", MODELS)
def test_model_agrees(name, device, takeover):
    settings, calls = MODELS[name]
    torch.manual_seed(0)
    model, forward = getattr(models, name)(device, **settings)

    def outputs():
        torch.manual_seed(0)  # for dropout
        result = forward()
        grads = gradients(result, model.parameters(), materialize_grads=True)
        return result, torch.cat([grad.flatten() for grad in grads])

    with takeover() as run:
        actual = outputs()
    assert (run.calls, run.skipped) == (calls, {})
    for ours, theirs in zip(actual, outputs(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9 * theirs.abs().max().item())
