"""The benchmarks' grid_sample in PyTorch, with the options that it lacks."""

import torch
from torch.nn import functional

from tests.benchmarks.records import near_integer


def _extent(input, grid):
    return grid.new_tensor(input.shape[:1:-1])


def _displaced(grid):
    axes = [torch.arange(n, dtype=grid.dtype, device=grid.device) for n in grid.shape[1:-1]]
    return grid + torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], dim=-1)


def _pixels(input, grid, coords="normalized", align_corners=False, **_):
    if coords != "normalized":
        return _displaced(grid) if coords == "displacement" else grid
    extent = _extent(input, grid)
    return (grid + 1) / 2 * (extent - 1) if align_corners else ((grid + 1) * extent - 1) / 2


def grid_sample(
    input,
    grid,
    mode="bilinear",
    padding_mode="zeros",
    align_corners=False,
    coords="normalized",
    fill_value=0,
):
    """Sample as a PyTorch user would, with extra passes for the options that it lacks."""
    if not input.is_floating_point():
        result = grid_sample(input.float(), grid, mode, padding_mode, align_corners, coords)
        return result.round().to(input.dtype)
    if padding_mode == "constant":
        result = grid_sample(input - fill_value, grid, mode, "zeros", align_corners, coords)
        return result + fill_value
    if padding_mode == "wrap":
        pixels = _pixels(input, grid, coords, align_corners) % _extent(input, grid)
        input = functional.pad(input, (0, 1) * grid.shape[-1], mode="circular")
        return grid_sample(input, pixels, mode, coords="pixel")
    if coords != "normalized":
        grid = _pixels(input, grid, coords) * (2 / (_extent(input, grid) - 1)) - 1
        align_corners = True
    if len(input) != len(grid):
        batch = max(len(input), len(grid))
        input, grid = (t.expand(batch, *t.shape[1:]) for t in (input, grid))
    return functional.grid_sample(input, grid, mode, padding_mode, align_corners)


def kinks(tensors, name, options):
    if name != "grid" and options.get("mode") != "nearest":
        return None
    pixels = _pixels(tensors["input"], tensors["grid"].double(), **options)
    if name == "grid":
        return near_integer(pixels)
    ties = near_integer(pixels + 0.5).any(-1).unsqueeze(1)
    if name == "result":
        return ties
    # The input's gradient: a tie goes to one of the pixels around it.
    marks = torch.zeros_like(tensors["input"][:, :1], dtype=torch.float32, requires_grad=True)
    reach = grid_sample(marks, tensors["grid"].float(), **options | {"mode": "bilinear"})
    return torch.autograd.grad(reach, marks, ties.float())[0] > 0
