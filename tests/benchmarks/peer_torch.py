"""PyTorch, torchvision and torch.compile as contenders. PyTorch also checks everyone's results."""

from functools import lru_cache, partial

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from .cases import arrays_of, named_results
from .timing import stopwatch

# The largest error allowed, as a share of the largest result. In float32 it covers the rounding of
# positions in a large image; in the half types, that of the result and of matrix operands.
TOLERANCE = {"float32": 1e-3, "float16": 4e-3, "bfloat16": 3e-2}
KINK_PIXELS = 2e-3  # this close to a kink, float32 positions may fall on either side of it

# The first gradient imports for seconds, which would be taken for a slow call and timed only once.
_leaf = torch.ones(1, requires_grad=True)
torch.autograd.grad(2 * _leaf, _leaf, torch.ones(1))


def _tensor(array):
    if isinstance(array, torch.Tensor):
        return array
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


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


def _grid_sample(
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
        result = _grid_sample(input.float(), grid, mode, padding_mode, align_corners, coords)
        return result.round().to(input.dtype)
    if padding_mode == "constant":
        result = _grid_sample(input - fill_value, grid, mode, "zeros", align_corners, coords)
        return result + fill_value
    if padding_mode == "wrap":
        pixels = _pixels(input, grid, coords, align_corners) % _extent(input, grid)
        input = functional.pad(input, (0, 1) * grid.shape[-1], mode="circular")
        return _grid_sample(input, pixels, mode, coords="pixel")
    if coords != "normalized":
        grid = _pixels(input, grid, coords) * (2 / (_extent(input, grid) - 1)) - 1
        align_corners = True
    if len(input) != len(grid):
        batch = max(len(input), len(grid))
        input, grid = (t.expand(batch, *t.shape[1:]) for t in (input, grid))
    return functional.grid_sample(input, grid, mode, padding_mode, align_corners)


def _forward(workload):
    match workload.operator:
        case "grid_sample":
            return partial(_grid_sample, **workload.options)
        case "deform_conv":
            from torchvision.ops import deform_conv2d

            return partial(deform_conv2d, **workload.options)
        case "upsample":
            mode = workload.function.removeprefix("upsample_")
            return partial(functional.interpolate, mode=mode, **workload.options)
        case "max_unpool":
            return partial(getattr(functional, workload.function), **workload.options)
    return lambda x, y: torch.linalg.cross(x, y, dim=workload.options["axis"])


def prepare(row, compiled=False, widen=False):
    """Return PyTorch's call for a row. Backward is one call that returns every gradient."""

    def operand(array):
        tensor = _tensor(array).detach()
        return tensor.float() if widen and tensor.is_floating_point() else tensor

    arrays, grad_output = arrays_of(row)
    tensors = {name: operand(array) for name, array in arrays.items()}
    forward = _forward(row.workload)
    if compiled:
        torch.compiler.reset()
        torch._functorch.config.donated_buffer = False  # the graph is run backward many times
        forward = torch.compile(forward, dynamic=False)
    if row.direction == "forward":
        return partial(forward, **tensors)

    leaves = {name: t.requires_grad_() for name, t in tensors.items() if t.is_floating_point()}
    output, upstream = forward(**tensors), operand(grad_output)

    def backward():
        grads = torch.autograd.grad(output, list(leaves.values()), upstream, retain_graph=True)
        return dict(zip(leaves, grads, strict=True))

    return backward


@lru_cache(maxsize=1)
def oracle(row):
    """Return PyTorch's float32 call on the row's (rounded) inputs, and its first run."""
    call = prepare(row, widen=True)
    return call, stopwatch(row.device).first_call(call)


def _kinks(row, name):
    """Mark the elements of a result that jump with the rounding of a position."""
    tensors = {key: _tensor(array) for key, array in arrays_of(row)[0].items()}

    def near_integer(positions):
        return (positions - positions.round()).abs() < KINK_PIXELS

    def pixels():
        return _pixels(tensors["input"], tensors["grid"].double(), **row.workload.options)

    if name == "offset":
        return near_integer(tensors["offset"].float())
    if name == "grid":
        return near_integer(pixels())
    if row.workload.options.get("mode") != "nearest":
        return None
    ties = near_integer(pixels() + 0.5).any(-1).unsqueeze(1)
    if name == "result":
        return ties
    # The input's gradient: a tie goes to one of the pixels around it.
    marks = torch.zeros_like(tensors["input"][:, :1], dtype=torch.float32, requires_grad=True)
    reach = _grid_sample(
        marks, tensors["grid"].float(), **row.workload.options | {"mode": "bilinear"}
    )
    return torch.autograd.grad(reach, marks, ties.float())[0] > 0


def error(row, result):
    """Return the largest error of a result, in units of the tolerance."""
    expected, actual = named_results(oracle(row)[1].result), named_results(result)
    if "result" in actual and "input" in expected:  # the only gradient comes without a name
        actual = {"input": actual["result"]}
    errors = []
    for name, wanted in expected.items():
        got = _tensor(actual[name])
        assert got.shape == wanted.shape, name
        difference = (got.float() - wanted.float()).abs_()
        if (kinks := _kinks(row, name)) is not None:
            difference.masked_fill_(kinks, 0)
        allowed = 1  # an integer result may round the other way
        if wanted.is_floating_point():
            allowed = TOLERANCE[row.dtype] * wanted.abs().max().clamp_min(1e-30)
        errors.append(float((difference.max() / allowed).nan_to_num(nan=1e30)))
    return max(errors)
