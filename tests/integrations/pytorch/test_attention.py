"""`deform_attention` on tensors, and the `DeformAttention` layer."""

import pickle

import pytest

from tests.support.backends import peer
from tests.support.checks import refused

from .support import Draw, gradients, on_each_device, ops, torch

SHAPES = [(3, 4), (2, 3)]


def operands(device="cpu", dtype=torch.float64, queries=3):
    draw = Draw(device, dtype)
    points = (2, queries, 2, 2, 2)
    return draw.uniform(2, 18, 2, 3), draw.uniform(*points, 2), draw.uniform(*points)


def attend(value, locations, weights, **options):
    return ops.deform_attention(value, SHAPES, locations, weights, **options)


@on_each_device
@pytest.mark.parametrize("options", [{}, {"softmax": True}, {"mode": "discrete"}], ids=str)
def test_gradients(options, device):
    assert torch.autograd.gradcheck(
        lambda *tensors: attend(*tensors, **options), operands(device), nondet_tol=1e-12
    )


@on_each_device
def test_shapes_may_be_a_tensor(device):
    value, *rest = operands(device)
    result = ops.deform_attention(value, torch.tensor(SHAPES, device=device), *rest)
    assert torch.equal(result, attend(value, *rest))


@on_each_device
def test_autocast_keeps_half_values_and_float32_locations(device):
    value, *rest = operands(device, torch.float32)
    tensors = (value.detach().bfloat16().requires_grad_(), *rest)
    with torch.autocast(device, torch.bfloat16):
        result = attend(*tensors)
    assert torch.equal(result, attend(*tensors)) and result.dtype == torch.bfloat16
    assert [grad.dtype for grad in gradients(result, tensors)] == [t.dtype for t in tensors]


def test_compiled_for_any_number_of_queries():
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for queries in 3, 7:
        tensors = operands(queries=queries)
        result, expected = compiled(*tensors), attend(*tensors)
        assert torch.equal(result, expected)
        assert all(map(torch.equal, gradients(result, tensors), gradients(expected, tensors)))


def test_levels_that_do_not_add_up():
    value, *rest = operands()
    with refused(ValueError, "deform_attention", "18", "17"):
        attend(value[:, 1:], *rest)


def layer_of_transformers():
    """It has the parameters of the original module, under the same names."""
    modeling = peer("transformers.models.deformable_detr.modeling_deformable_detr")
    config = modeling.DeformableDetrConfig(
        d_model=16, num_feature_levels=2, backbone_config=peer("transformers").ResNetConfig()
    )
    return modeling.DeformableDetrMultiscaleDeformableAttention(config, num_heads=4, n_points=3)


@on_each_device
@pytest.mark.parametrize("coordinates", [2, 4], ids=["points", "boxes"])
def test_the_layer_agrees_with_that_of_transformers(coordinates, device):
    torch.manual_seed(0)
    theirs = layer_of_transformers().to(device, torch.float64)
    ours = ops.DeformAttention(16, 2, 4, 3, device=device, dtype=torch.float64)
    ours.load_state_dict(theirs.state_dict())
    ours, draw = pickle.loads(pickle.dumps(ours)), Draw(device)
    query, pyramid = draw.uniform(2, 5, 16), draw.uniform(2, 18, 16)
    references, padding = draw.uniform(2, 5, 2, coordinates), draw.uniform(2, 18) > 0.8
    shapes = torch.tensor(SHAPES, device=device)

    result = ours(query, references, pyramid, shapes, None, padding)
    expected, _ = theirs(query, ~padding, pyramid, None, None, references, shapes, SHAPES)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-10)
    inputs = (query, pyramid, references)
    torch.testing.assert_close(
        gradients(result, [*inputs, *ours.parameters()]),
        gradients(expected, [*inputs, *theirs.parameters()]),
        rtol=0,
        atol=1e-10,
    )


def test_a_new_layer_looks_in_eight_directions():
    layer = ops.DeformAttention(n_levels=2, n_points=2)
    offsets = layer.sampling_offsets.bias.view(8, 2, 2, 2).round()
    assert offsets[:3, 1].tolist() == [[[1, 0], [2, 0]], [[1, 1], [2, 2]], [[0, 1], [0, 2]]]
    assert not layer.attention_weights.weight.any() and layer.value_proj.weight.any()


def test_bad_layers_and_arguments():
    with refused(ValueError, "DeformAttention", "d_model=30", "n_heads=8"):
        ops.DeformAttention(30)
    layer, query = ops.DeformAttention(8, 2, 2), torch.ones(1, 18, 8)
    with refused(ValueError, "DeformAttention", "reference_points", "(1, 18, 2, 3)"):
        layer(query, torch.ones(1, 18, 2, 3), query, SHAPES)
    with refused(ValueError, "DeformAttention", "reference_points", "2 levels", "(1, 18, 3, 2)"):
        layer(query, torch.ones(1, 18, 3, 2), query, SHAPES)
    with refused(ValueError, "DeformAttention", "2", "1"):
        layer(query, torch.ones(1, 18, 2, 2), query, [(3, 6)])
