"""`fuse` on the models of transformers."""

import copy
import pickle

import pytest

from tests.support.backends import peer
from tests.support.processes import run_silently

from .support import gradients, on_each_device, ops, torch

peer("torchvision")
peer("transformers")

from . import models  # noqa: E402

RESNET = {"hidden_sizes": [16, 32, 32, 32], "depths": [1, 1, 1, 1], "embedding_size": 8}
DETR = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 10}
DETR |= {"encoder_layers": 1, "decoder_layers": 2}
REAL_TIME = {**DETR, "encoder_hidden_dim": 32, "encoder_in_channels": [32] * 3, "num_denoising": 0}
REAL_TIME |= {"decoder_in_channels": [32] * 3}
HGNET = {
    "stem_channels": [3, 8, 8],
    "hidden_sizes": [32] * 4,
    "stage_in_channels": [8, 32, 32, 32],
    "stage_mid_channels": [8] * 4,
    "stage_out_channels": [32] * 4,
    "stage_num_blocks": [1] * 4,
    "stage_numb_of_layers": [1] * 4,
}
SWIN = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2}
BERT = {"model_type": "bert", "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16}
BERT |= {"num_attention_heads": 2, "vocab_size": 5000}
MASKS = {"feature_size": 32, "mask_feature_size": 32, "hidden_dim": 32, "dim_feedforward": 32}
MASKS |= {"encoder_feedforward_dim": 32, "encoder_layers": 2, "decoder_layers": 2, "num_queries": 5}

# The builder, its settings, and how many deformable layers the model has.
MODELS = {
    "deformable_detr": ("deformable_detr", {"backbone": RESNET, **DETR}, 3),
    "grounding_dino": ("grounding_dino", {"backbone": SWIN, "text_config": BERT, **DETR}, 3),
    "mask2former": ("mask2former", {"backbone": RESNET, **MASKS}, 2),
    "rt_detr_v2": ("rt_detr_v2", {"backbone": RESNET, **REAL_TIME}, 2),
    "rt_detr_v2_discrete": (
        "rt_detr_v2",
        {"backbone": RESNET, "decoder_method": "discrete", **REAL_TIME},
        2,
    ),
    "d_fine": ("d_fine", {"backbone": HGNET, "decoder_n_points": [3, 6, 2], **REAL_TIME}, 2),
}
# One model for each way in which a layer holds its core: a class, a global and an attribute.
each_form = pytest.mark.parametrize("name", ["deformable_detr", "mask2former", "d_fine"])


def build(name, device="cpu"):
    builder, settings, _ = MODELS[name]
    torch.manual_seed(0)
    model, forward = getattr(models, builder)(device, (64, 96), 2, **settings)
    # Some of these layers start with weights of 0, which would hide the locations and weights.
    for key, parameter in model.named_parameters():
        if key.endswith(("sampling_offsets.weight", "attention_weights.weight")):
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval(), forward


def fused_calls(forward, model):
    """Return the result, and how often the fused operator ran. `grid_sample` must not."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = forward(model)
    names = [event.name for event in profile.events()]
    calls = names.count("pyops::deform_attention")
    assert not (calls and "aten::grid_sampler" in names)
    return result, calls


def assert_agree(actual, expected, tolerance):
    atol = tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


@on_each_device
@pytest.mark.parametrize("name", MODELS)
def test_a_fused_model_agrees_with_the_original(name, device, float64, recwarn):
    original, forward = build(name, device)
    model, layers = copy.deepcopy(original), MODELS[name][2]
    recwarn.clear()
    random_state = torch.get_rng_state()
    assert (ops.fuse(model), ops.fuse(model)) == (layers, 0)
    assert not recwarn and torch.equal(torch.get_rng_state(), random_state)
    assert list(model.state_dict()) == list(original.state_dict())

    outcomes = []
    for each, expected_calls in ((model, layers), (original, 0)):
        result, calls = fused_calls(forward, each)
        assert calls == expected_calls
        grads = gradients(result, each.parameters(), materialize_grads=True)
        outcomes.append((result, torch.cat([grad.flatten() for grad in grads])))
    for ours, theirs in zip(*outcomes, strict=True):
        assert_agree(ours, theirs, 1e-9)


@each_form
def test_copies_stay_fused_and_use_their_own_weights(name):
    model, forward = build(name)
    layers = ops.fuse(model)
    expected, copies = forward(model), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for parameter in model.parameters():
        parameter.data.zero_()
    for other in copies:
        result, calls = fused_calls(forward, other)
        assert calls == layers and torch.equal(result, expected)


@on_each_device
@each_form
def test_autocast(name, device):
    model, forward = build(name, device)
    with torch.autocast(device, torch.bfloat16):
        expected = forward(model)
        ops.fuse(model)
        result = forward(model)
    assert result.dtype == expected.dtype
    assert (result - expected).abs().mean() < 0.03 * expected.abs().mean()
    grads = gradients(result, model.parameters(), materialize_grads=True)
    assert all(grad.isfinite().all() for grad in grads)


def first_layer(model, forward):
    """Return a deformable layer, and the arguments that the model gives it."""
    layer = next(module for module in model.modules() if hasattr(module, "sampling_offsets"))
    seen = []
    with layer.register_forward_pre_hook(lambda _, *call: seen.append(call), with_kwargs=True):
        forward(model)
    return layer, *seen[0]


@each_form
def test_compile_sees_the_fused_operator(name, monkeypatch):
    # PyTorch 2.11 cannot trace D-FINE's own check of its shapes, fused or not.
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")
    model, forward = build(name)
    ops.fuse(model)
    with torch.no_grad():
        layer, args, kwargs = first_layer(model, forward)
    code = []

    def backend(graph, inputs):
        code.append(graph.code)
        return graph

    result = torch.compile(layer, backend=backend, fullgraph=True)(*args, **kwargs)
    assert "pyops.deform_attention" in code[0] and "grid_sample" not in code[0]
    assert torch.equal(result[0], layer(*args, **kwargs)[0])


def test_distributed_data_parallel(tmp_path):
    original, forward = build("mask2former")
    model = copy.deepcopy(original)
    ops.fuse(model)
    store = f"file://{tmp_path / 'store'}"
    torch.distributed.init_process_group("gloo", store, world_size=1, rank=0)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        forward(parallel).square().mean().backward()
    finally:
        torch.distributed.destroy_process_group()
    forward(original).square().mean().backward()
    ours, theirs = (m.pixel_level_module.decoder.level_embed.grad for m in (model, original))
    assert_agree(ours, theirs, 1e-3)


class MultiScaleDeformableAttention(torch.nn.Module):
    """It has the name and the signature of a known core, but takes each level's mean."""

    def forward(self, value, shapes, shapes_list, starts, locations, weights, step):
        return value.mean(1, keepdim=True).flatten(2).expand(-1, weights.shape[1], -1)


def test_a_layer_that_computes_something_else_is_named_and_left_alone():
    model, _ = build("deformable_detr")
    impostor = model.decoder.layers[1].encoder_attn.attn = MultiScaleDeformableAttention()
    with pytest.warns(UserWarning, match=r"decoder\.layers\.1\.encoder_attn \(") as caught:
        assert ops.fuse(model) == 2
    assert len(caught) == 1 and type(impostor) is MultiScaleDeformableAttention


def test_nothing_to_fuse(recwarn):
    assert ops.fuse(torch.nn.Sequential(torch.nn.Linear(2, 2), ops.DeformAttention())) == 0
    assert not recwarn
    with pytest.raises(TypeError, match=r"fuse: model must be a torch\.nn\.Module, got dict"):
        ops.fuse({})


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_part_is_left_alone():
    traced = torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2))
    assert ops.fuse(torch.nn.Sequential(traced)) == 0


def test_transformers_is_not_imported():
    program = "import sys, torch, pyops.torch; pyops.torch.fuse(torch.nn.Linear(1, 1))"
    run_silently(f"{program}; assert 'transformers' not in sys.modules")
