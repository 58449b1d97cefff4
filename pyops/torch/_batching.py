"""A record's rule for `torch.vmap`."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from pyops._core.batching import fold
from pyops._core.record import Arrays, Options, Pass
from pyops.torch._outline import check_call

_SYMBOLS = (torch.SymInt, torch.SymFloat)
# An outer vmap has no rule for the alias torch.moveaxis.
_LIBRARY = SimpleNamespace(broadcast_to=torch.broadcast_to, moveaxis=torch.movedim)


def batching_rule(
    step: Pass,
    operator: Callable[[Arrays, Options, tuple[str, ...]], Arrays],
    tensors: Arrays,
    axes: Mapping[str, int | None],
    options: Options,
    needs: tuple[str, ...],
) -> Arrays:
    """Return the needed results, with the mapped axis first. `axes` says where tensors have it."""
    batching = step.operator.batching
    assert batching
    mapped = [name for name, axis in axes.items() if axis is not None]
    given = {
        name: tensor.movedim(axes[name], 0) if name in mapped else tensor
        for name, tensor in tensors.items()
        if tensor is not None
    }
    shapes: dict[str, Any] = dict.fromkeys(tensors)
    shapes |= {name: tuple(tensor.shape[name in mapped :]) for name, tensor in given.items()}
    if not any(isinstance(leaf, _SYMBOLS) for leaf in tree_leaves((shapes, options))):
        check_call(step, given, options, shapes)  # An error should speak of one example.
    results = {name: tuple(step.shape_of(name, shapes, options)) for name in needs}

    def run(merged: Arrays, changed: Options) -> Arrays:
        return operator(merged, changed, needs)

    return fold(_LIBRARY, batching, run, given, mapped, results, options)
