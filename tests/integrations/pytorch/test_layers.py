"""The deformable convolution layers of pyops.torch."""

import pytest

from tests.integrations.cases import IMAGE
from tests.support.backends import peer
from tests.support.processes import run_python

from .support import Draw, assert_close, gradients, on_each_device, ops, torch


@on_each_device
def test_layer_under_autocast_keeps_its_inputs_type(device):
    layer = ops.DeformConv2d(2, 2, 1, device=device)
    image = Draw(device, torch.bfloat16).image(*IMAGE)
    with torch.autocast(device, torch.bfloat16):
        result = layer(image, image)
    result.sum().backward()
    assert (result.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_close(result.float(), layer(image.float(), image.float()), atol=0.02, rtol=0.02)


@on_each_device
@pytest.mark.parametrize("bias", [True, False])
def test_layer_loads_torchvisions_state_dict(device, bias):
    settings = (4, 6, (3, 2), (2, 1), (1, 0), 1, 2, bias)
    theirs = peer("torchvision").ops.DeformConv2d(*settings).to(device, torch.float64)
    ours = ops.DeformConv2d(*settings, device=device, dtype=torch.float64)
    ours.load_state_dict(theirs.state_dict())
    draw = Draw(device)
    tensors = draw.image(2, 4, 5, 5), draw.uniform(2, 24, 3, 4), draw.uniform(2, 12, 3, 4)
    actual, expected = ours(*tensors), theirs(*tensors)
    assert_close(actual, expected)
    assert_close(
        gradients(actual, [*tensors, *ours.parameters()]),
        gradients(expected, [*tensors, *theirs.parameters()]),
    )


def test_layer_with_zero_offsets_starts_as_a_convolution():
    torch.manual_seed(0)
    ours = ops.DeformConv3d(2, 4, 3, padding=1)
    torch.manual_seed(0)
    plain = torch.nn.Conv3d(2, 4, 3, padding=1)
    volume = Draw("cpu", torch.float32).image(1, 2, 3, 4, 5)
    assert_close(ours(volume, torch.zeros(1, 81, 3, 4, 5)), plain(volume))


def test_torchvision_is_not_needed():
    script = (
        "import sys; sys.modules['torchvision'] = None; import torch, pyops.torch\n"
        "x = torch.ones(1, 2, 2, 2)\n"
        "with pyops.torch.accelerate(): print(*pyops.torch.DeformConv2d(2, 5, 1)(x, x).shape)"
    )
    assert run_python("-c", script).stdout == "1 5 2 2\n"
