"""Real models with random weights, for the tests and the benchmarks.

Each builder returns a model and a function that runs it on a seeded batch and gives one tensor.
"""

import torch
import torchvision
from torch import nn


def _images(model, *shape):
    weight = next(model.parameters())
    return torch.randn(shape).to(weight)


def deformable_detr(device, size, **settings):
    from transformers import DeformableDetrConfig, DeformableDetrModel, ResNetConfig

    backbone = ResNetConfig(
        out_features=["stage2", "stage3", "stage4"], **settings.pop("backbone", {})
    )
    config = DeformableDetrConfig(backbone_config=backbone, dropout=0.0, **settings)
    model = DeformableDetrModel(config)
    # The first samples lie on pixel centres, where either slope is right.
    for name, parameter in model.named_parameters():
        if name.endswith("sampling_offsets.bias"):
            parameter.data += torch.empty_like(parameter).uniform_(0.1, 0.9)
    images = _images(model.to(device), 1, 3, *size)
    return model, lambda: model(images).last_hidden_state


def raft(device, size, small=False, updates=12):
    flow = torchvision.models.optical_flow
    model = (flow.raft_small if small else flow.raft_large)().to(device)
    first, second = _images(model, 2, 1, 3, *size)
    return model, lambda: torch.stack(model(first, second, num_flow_updates=updates))


def deeplabv3(device, size, backbone="resnet50"):
    model = torchvision.models.get_model(f"deeplabv3_{backbone}", weights_backbone=None)
    images = _images(model.to(device), 2, 3, *size)
    return model, lambda: model(images)["out"]


class DeformableBlock(nn.Module):
    """A modulated deformable layer that predicts its own offsets and mask."""

    def __init__(self, channels, layer=torchvision.ops.DeformConv2d):
        super().__init__()
        self.steer = nn.Conv2d(channels, 27, 3, padding=1)
        self.convolve = layer(channels, channels, 3, padding=1)

    def forward(self, x):
        offset, mask = self.steer(x).split([18, 9], dim=1)
        return x + self.convolve(x, offset, mask.sigmoid()).relu()


def deformable_stack(device, size, channels=64, layers=4):
    model = nn.Sequential(*(DeformableBlock(channels) for _ in range(layers))).to(device)
    images = _images(model, 2, channels, *size)
    return model, lambda: model(images)
