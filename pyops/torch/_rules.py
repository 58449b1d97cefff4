"""The derivative rules that need operators of PyTorch's, and so cannot be in a record."""

import math
from collections.abc import Callable

import torch
from torch.autograd import forward_ad

from pyops._core.record import Apply, Arrays, Made
from pyops._ops.cross import CROSS

# The options for which PyTorch has a kernel, in the order of its codes for them.
ATEN_MODES = ("bilinear", "nearest", "bicubic")
ATEN_PADDINGS = ("zeros", "border", "reflection")
_SPELLINGS = {"linear": "bilinear", "trilinear": "bilinear", "cubic": "bicubic"}


def cross_first(apply: Apply, made: Made, upstream: Arrays) -> Arrays:
    """Each gradient is a cross product with the other operand, which alone has to be saved.

    In that form it can also be differentiated in forward mode.
    """
    if len(made.needs) == 2 and not torch.is_grad_enabled() and forward_ad._current_level < 0:
        return CROSS.first.rule(apply, made, upstream)
    grads = {}
    for name in made.needs:
        if name == "x":
            operands = {"x": made.saved["y"].conj(), "y": upstream["output"]}
        else:
            operands = {"x": upstream["output"], "y": made.saved["x"].conj()}
        product = apply(CROSS.forward, operands, made.options, ["output"])["output"]
        grads[name] = product.sum_to_size(made.shapes[name])
    return grads


def grid_sample_second(apply: Apply, made: Made, upstream: Arrays) -> Arrays:
    """Differentiate PyTorch's own backward kernel, which raises if it has no formula."""
    options, input, grid = made.options, made.saved["input"], made.saved["grid"]
    mode, dims = _SPELLINGS.get(options["mode"], options["mode"]), input.ndim - 2
    if (
        options["coords"] != "normalized"
        or options["padding_mode"] not in ATEN_PADDINGS
        or input.shape[0] != grid.shape[0]
        or (mode, dims) == ("bicubic", 3)
        or (mode, options.get("ties")) == ("nearest", "up")
    ):
        raise NotImplementedError(
            "grid_sample: second derivatives need options that PyTorch's grid_sample has: "
            "normalized coordinates, equal batches, its paddings and ties, and no cubic in 3-D"
        )
    kernel = getattr(torch.ops.aten, f"grid_sampler_{dims}d_backward")
    codes = ATEN_MODES.index(mode), ATEN_PADDINGS.index(options["padding_mode"])
    mask = [name in upstream for name in ("input", "grid")]

    def firsts(saved: Arrays) -> Arrays:
        tensors = saved["grad_output"], saved["input"], saved["grid"]
        of_input, of_grid = kernel(*tensors, *codes, options["align_corners"], mask)
        return {name: of_input if name == "input" else of_grid for name in upstream}

    return _pull_back(firsts, made.saved, upstream)


def _pull_back(function: Callable[[Arrays], Arrays], at: Arrays, upstream: Arrays) -> Arrays:
    """`torch.func` forbids `requires_grad_`, and its `vjp` forbids a checkpoint's hooks."""
    if torch._C._are_functorch_transforms_active():
        found: Arrays = torch.func.vjp(function, dict(at))[1](dict(upstream))[0]
        return found
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # The tensors may depend on each other. Aliases keep those paths out of this derivative.
        aliases = {
            name: t.view_as(t) if t.requires_grad else t.detach().requires_grad_()
            for name, t in at.items()
        }
        results = function(aliases)
    grads = torch.autograd.grad(
        [results[name] for name in upstream],
        list(aliases.values()),
        list(upstream.values()),
        create_graph=create_graph,
        allow_unused=True,
    )
    return dict(zip(aliases, grads, strict=True))


def max_unpool_second(apply: Apply, made: Made, upstream: Arrays) -> Arrays:
    """A gather's derivative sums over duplicates, where unpooling would keep one.

    The batched tensors of `torch.autograd.functional` can do `reshape`, but not `flatten`.
    """
    shape, dims = made.shapes["grad_output"], made.options["dims"]
    planes, pixels = math.prod(shape[:-dims]), math.prod(shape[-dims:])
    rows = planes, math.prod(made.shapes["indices"][-dims:])
    indices, values = made.saved["indices"].reshape(rows), upstream["input"].reshape(rows)
    inside = (indices >= 0) & (indices < pixels)
    zeros = values.new_zeros(planes, pixels)
    summed = zeros.scatter_add(1, indices.long() * inside, values.where(inside, 0))
    return {"grad_output": summed.reshape(shape)}
