"""Run an unmodified Deformable DETR on a photograph, with and without `accelerate`.

The weights are random, so nothing is downloaded, and the boxes mean nothing: they only have to
agree. Needs torch, transformers, scikit-image and tabulate.
"""

import argparse
import time
from contextlib import nullcontext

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    model = build_model().to(device)
    photograph = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None].contiguous()
    pixels = photograph.to(device) / 127.5 - 1

    def detect() -> tuple[torch.Tensor, float]:
        start = time.perf_counter()
        with torch.inference_mode():
            boxes = model(pixels).pred_boxes.cpu()
        return boxes, time.perf_counter() - start

    rows, boxes = [], []
    for name, block in {"PyTorch": nullcontext(), "accelerate()": pyops.torch.accelerate()}.items():
        with block as run:
            results, times = zip(detect(), detect(), detect(), strict=True)
        boxes.append(results[0])
        rows.append([name, min(times), run.calls.total() // len(times) if run else 0])
    print(tabulate(rows, ["", "Seconds", "Calls run by pyops"], floatfmt=".3f"))
    difference = (boxes[0] - boxes[1]).abs().max()
    print(f"\nLargest difference in a box, as a share of the image: {difference:.0e}")


if __name__ == "__main__":
    main()
