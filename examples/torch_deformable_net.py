"""Train one deformable layer to undo a lens's swirl, which a plain convolution cannot reach.

It learns from smooth noise, and is then shown a photograph. Needs torch, scikit-image, matplotlib
and tqdm.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from skimage import data, transform
from torch import Tensor, nn
from tqdm import trange

import pyops.torch

SIDE, STEPS, BATCH = 96, 400, 4
Y, X = torch.meshgrid(*[torch.linspace(-1, 1, SIDE)] * 2, indexing="ij")


def through_lens(images: Tensor) -> Tensor:
    angle = 0.6 * torch.exp(-4 * (X**2 + Y**2))
    grid = torch.stack([X * angle.cos() - Y * angle.sin(), X * angle.sin() + Y * angle.cos()], -1)
    return pyops.torch.grid_sample(images, grid[None], "bicubic", "border", align_corners=True)


class Deformable(nn.Module):
    """A 3x3 layer whose taps move together, by a smooth field of offsets that is learnt too."""

    def __init__(self) -> None:
        super().__init__()
        self.field = nn.Parameter(torch.zeros(1, 2, 16, 16))
        self.layer = pyops.torch.DeformConv2d(3, 3, kernel_size=3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        offset = pyops.torch.upsample_bilinear(10 * self.field, SIDE)
        return self.layer(images, offset.repeat(len(images), 9, 1, 1))


def train(model: nn.Module, name: str) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in trange(STEPS, desc=name, ncols=80):
        detail = 8 + 40 * step // STEPS  # coarse first, so that far offsets have a slope to follow
        images = pyops.torch.upsample_bilinear(torch.rand(BATCH, 3, detail, detail), SIDE)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(through_lens(images)), images).backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out/deformable_net.png"))
    output = parser.parse_args().output

    torch.manual_seed(0)
    pixels = transform.resize(data.astronaut(), (SIDE, SIDE))
    photograph = torch.from_numpy(pixels).float().permute(2, 0, 1)[None]
    results = {"Through the lens": through_lens(photograph)}
    for name, model in {
        "Conv2d": nn.Conv2d(3, 3, 3, padding=1),
        "DeformConv2d": Deformable(),
    }.items():
        train(model, name)
        results[name] = model(results["Through the lens"]).detach()

    figure = Figure((10, 2.8), layout="constrained")
    panels = figure.subplots(1, 4)
    for panel, (name, image) in zip(
        panels, [("Original", photograph), *results.items()], strict=True
    ):
        if image is not photograph:
            name += f": {-10 * nn.functional.mse_loss(image, photograph).log10():.1f} dB"
            print(name)
        panel.imshow(image[0].permute(1, 2, 0).clamp(0, 1))
        panel.set_title(name)
        panel.set_axis_off()
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    main()
