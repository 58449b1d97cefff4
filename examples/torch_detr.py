"""Run Deformable DETR on a photograph: as it is, after `enable`, and after `fuse` too.

The weights are random, so nothing is downloaded, and the boxes mean nothing: they only have to
agree. Needs torch, transformers, scikit-image and tabulate.
"""

import argparse
import time

import torch
from skimage import data
from tabulate import tabulate
from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection, ResNetConfig

import pyops.torch


def build_model() -> torch.nn.Module:
    torch.manual_seed(0)
    backbone = ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    model = DeformableDetrForObjectDetection(DeformableDetrConfig(backbone_config=backbone))
    # As it is initialised, the model samples on pixel centres and predicts constant boxes.
    for name, parameter in model.named_parameters():
        if name.endswith("sampling_offsets.bias"):
            parameter.data += torch.rand_like(parameter)
        elif "bbox_embed" in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def detect(model: torch.nn.Module, pixels: torch.Tensor) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    with torch.inference_mode():
        boxes = model(pixels).pred_boxes.cpu()
    return boxes, time.perf_counter() - start


def bytes_kept_for_training(model: torch.nn.Module, pixels: torch.Tensor) -> int:
    """Add up the tensors that a forward pass saves for its backward pass."""
    storages = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(pixels)
    return sum(storage.nbytes() for storage in storages.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    model = build_model().to(device)
    photograph = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None].contiguous()
    pixels = photograph.to(device) / 127.5 - 1

    steps = {
        "PyTorch": lambda: None,
        "enable()": pyops.torch.enable,
        "and fuse(model)": lambda: pyops.torch.fuse(model),
    }
    rows, boxes = [], []
    for name, step in steps.items():
        step()
        results, times = zip(*(detect(model, pixels) for _ in range(3)), strict=True)
        boxes.append(results[0])
        megabytes = bytes_kept_for_training(model, pixels) // 10**6
        rows.append([name, min(times), megabytes, f"{(boxes[-1] - boxes[0]).abs().max():.0e}"])
    headers = ["", "Seconds to detect", "MB kept for training", "Largest change in a box"]
    print(tabulate(rows, headers, floatfmt=".3f", disable_numparse=[3]))


if __name__ == "__main__":
    main()
