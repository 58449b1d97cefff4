"""The derivative rules that need operators of PyTorch's, and so cannot be in a record."""

import math

import torch
from torch.autograd import forward_ad

from pyops._core.record import Apply, Arrays, Made
from pyops._ops.cross import CROSS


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
