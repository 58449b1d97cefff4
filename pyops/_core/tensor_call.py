"""The short way for a plain call on ordinary PyTorch tensors.

Reading tensors and allocating results from Python takes longer than a short GPU kernel runs, so the
bridge does both. It has no say in what a call means: whatever it does not take, or fails at, goes
the way of every other library's arrays, which also words the errors.
"""

import functools
from collections.abc import Hashable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from pyops._arrays.torch import PLAIN_TYPES, may_be_watched
from pyops._backends import cpu_isa
from pyops._core.call import NEW
from pyops._core.record import Options, Pass
from pyops._core.torch_bridge import Recipe, bridge, private_operator, take_failure


class _Prepared:
    """A recipe that one call at a time uses, so that its sizes can be replaced."""

    def __init__(self, step: Pass, options: Options, outs: tuple[Any, ...], sizes: Any) -> None:
        planned, unwanted = bridge.PYOPS_TORCH_AS_PLANNED, bridge.PYOPS_TORCH_UNWANTED
        forms = [unwanted if out is None else planned for out in outs]
        self.recipe = Recipe(step, step.convert(options), forms, cpu_isa())
        self.operator, self.address, self.sizes = private_operator(step), self.recipe.address, sizes


@functools.lru_cache(maxsize=1024)
def _idle(*key: Hashable) -> list[_Prepared]:
    return []


def call_natively(
    step: Pass, tensors: tuple[Any, ...], options: Options, outs: tuple[Any, ...]
) -> list[Tensor] | None:
    if is_compiling() or may_be_watched():
        return None
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES or (tensor.requires_grad and is_grad_enabled())
        ):
            return None
    for out in outs:
        if out is not NEW and out is not None:
            return None

    key, sizes = step.key(options)
    idle = _idle(step, outs, cpu_isa(), *key)
    try:
        prepared = idle.pop()
    except IndexError:
        prepared = None
    prepared = prepared or _Prepared(step, options, outs, sizes)
    if sizes != prepared.sizes:
        for name, value in sizes:
            prepared.recipe.options.replace(name, value)
        prepared.sizes = sizes

    try:
        results = prepared.operator(prepared.address, *tensors)
    except RuntimeError:
        take_failure()
        return None
    idle.append(prepared)
    return [*results] if type(results) is tuple else [results]
