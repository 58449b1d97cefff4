"""Real models with random weights, for the tests and the benchmarks.

Each builder returns a model and a function that runs it, or a copy of it, on a seeded batch and
gives one tensor.
"""

import torch
import torchvision
from torch import nn
from torch.nn import functional

STAGES = ["stage1", "stage2", "stage3", "stage4"]


def _images(model, *shape):
    weight = next(model.parameters())
    return torch.randn(shape).to(weight)


def _off_centre(model, device):
    """A new model's first samples lie on pixel centres, where either slope is right."""
    for name, parameter in model.named_parameters():
        if name.endswith("sampling_offsets.bias"):
            parameter.data += torch.empty_like(parameter).uniform_(0.1, 0.9)
    return model.to(device)


def _detector(model, device, size, batch, **inputs):
    images = _images(_off_centre(model, device), batch, 3, *size)
    return model, lambda model=model: model(images, **inputs).last_hidden_state


def deformable_detr(device, size, batch=1, backbone=(), **settings):
    from transformers import DeformableDetrConfig, DeformableDetrModel, ResNetConfig

    resnet = ResNetConfig(out_features=STAGES[1:], **dict(backbone))
    config = DeformableDetrConfig(backbone_config=resnet, dropout=0.0, **settings)
    return _detector(DeformableDetrModel(config), device, size, batch)


def grounding_dino(device, size, batch=1, backbone=(), **settings):
    from transformers import GroundingDinoConfig, GroundingDinoModel, SwinConfig

    swin = SwinConfig(out_features=STAGES[1:], **dict(backbone))
    model = GroundingDinoModel(GroundingDinoConfig(backbone_config=swin, **settings))
    words = torch.tensor([[101, 1037, 4937, 1012, 102]] * batch, device=device)  # "a cat."
    return _detector(model, device, size, batch, input_ids=words)


def rt_detr_v2(device, size, batch=1, backbone=(), **settings):
    from transformers import RTDetrResNetConfig, RTDetrV2Config, RTDetrV2Model

    resnet = RTDetrResNetConfig(out_features=STAGES[1:], **dict(backbone))
    config = RTDetrV2Config(backbone_config=resnet, **settings)
    return _detector(RTDetrV2Model(config), device, size, batch)


def d_fine(device, size, batch=1, backbone=(), **settings):
    from transformers import DFineConfig, DFineModel, HGNetV2Config

    hgnet = HGNetV2Config(out_features=STAGES[1:], **dict(backbone))
    config = DFineConfig(backbone_config=hgnet, **settings)
    return _detector(DFineModel(config), device, size, batch)


def mask2former(device, size, batch=1, backbone=(), **settings):
    from transformers import Mask2FormerConfig, Mask2FormerModel, ResNetConfig

    resnet = ResNetConfig(out_features=STAGES, **dict(backbone))
    model = Mask2FormerModel(Mask2FormerConfig(backbone_config=resnet, **settings))
    images = _images(_off_centre(model, device), batch, 3, *size)
    return model, lambda model=model: model(images).masks_queries_logits[-1]


def segformer(device, size, batch=1):
    """SegFormer-B0, with the logits of 150 classes at full size."""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=150)).to(device)
    images = _images(model, batch, 3, *size)
    return model, lambda model=model: functional.interpolate(
        model(images).logits, size, mode="bilinear"
    )


def raft(device, size, batch=1, small=False, updates=12):
    flow = torchvision.models.optical_flow
    model = (flow.raft_small if small else flow.raft_large)().to(device)
    first, second = _images(model, 2, batch, 3, *size)
    return model, lambda model=model: torch.stack(model(first, second, num_flow_updates=updates))


def deeplabv3(device, size, batch=2, backbone="resnet50"):
    model = torchvision.models.get_model(f"deeplabv3_{backbone}", weights_backbone=None)
    if batch == 1:  # One image gives the pooled branch a single value to normalise.
        model.classifier[0].convs[-1][2] = nn.Identity()
    images = _images(model.to(device), batch, 3, *size)
    return model, lambda model=model: model(images)["out"]


class DeformableBlock(nn.Module):
    """A modulated deformable layer that predicts its own offsets and mask."""

    def __init__(self, channels, layer=torchvision.ops.DeformConv2d):
        super().__init__()
        self.steer = nn.Conv2d(channels, 27, 3, padding=1)
        self.convolve = layer(channels, channels, 3, padding=1)

    def forward(self, x):
        offset, mask = self.steer(x).split([18, 9], dim=1)
        return x + self.convolve(x, offset, mask.sigmoid()).relu()


def deformable_stack(device, size, batch=2, channels=64, layers=4):
    model = nn.Sequential(*(DeformableBlock(channels) for _ in range(layers))).to(device)
    images = _images(model, batch, channels, *size)
    return model, lambda model=model: model(images)


class Registration(nn.Module):
    """Warps a scan by a smooth velocity field, integrated by scaling and squaring."""

    SQUARINGS = 7

    def __init__(self, size, batch):
        super().__init__()
        coarse = 0.05 * torch.randn(batch, 3, *(n // 16 + 2 for n in size))
        self.velocity = nn.Parameter(functional.interpolate(coarse, size, mode="trilinear"))
        identity = functional.affine_grid(torch.eye(3, 4)[None], [1, 1, *size], align_corners=True)
        self.register_buffer("identity", identity)

    def warp(self, volume, field):
        grid = self.identity + field.movedim(1, -1)
        return functional.grid_sample(volume, grid, align_corners=True)

    def forward(self, scan):
        field = self.velocity / 2**self.SQUARINGS
        for _ in range(self.SQUARINGS):
            field = field + self.warp(field, field)
        return self.warp(scan, field)


def registration(device, size, batch=1):
    model = Registration(size, batch).to(device)
    scan = _images(model, batch, 1, *size)
    return model, lambda model=model: model(scan)
