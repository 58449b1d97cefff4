"""Under `enable`, the way to pyops' reproducible kernels on CUDA.

With `torch.use_deterministic_algorithms`, two pieces of Python keep calls from reaching any kernel,
because the stock ones are not reproducible. Both find a function by name each time, which is
replaced here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, _prims_common
from torch._decomp import decompositions

from pyops.torch._run import DTYPE, EMPTY, NO_BACKEND, SCALE, Run
from pyops.torch._served import has_cuda
from pyops.torch._stand_ins import composed_is_channels_last, keeps_an_axis

_RESIZES = {
    4: ("upsample_bilinear", torch._C._nn.upsample_bilinear2d),
    5: ("upsample_trilinear", torch._C._nn.upsample_trilinear3d),
}


def _unfit(input: Tensor, align_corners: bool, scales: Any) -> str | None:
    if not has_cuda():
        return NO_BACKEND
    if not input.is_floating_point():
        return DTYPE
    if input.numel() == 0:
        return EMPTY
    return SCALE if scales and not align_corners and keeps_an_axis(input, scales) else None


def _resize(
    composed: Callable[..., Tensor], run: Run, input: Tensor, size: Any, corners: bool, scales: Any
) -> Tensor:
    """`interpolate` would compose the call from indexing operators."""
    if torch.compiler.is_compiling() or not input.is_cuda or input.ndim not in _RESIZES:
        return composed(input, size, corners, scales)
    name, operator = _RESIZES[input.ndim]
    if reason := _unfit(input, corners, scales):
        run._skip(name, reason)
        return composed(input, size, corners, scales)
    with torch.autocast("cuda", enabled=False):
        result: Tensor = operator(input, size, corners, scales)
    return result if composed_is_channels_last(input) else result.contiguous()


def _alert(original: Callable[[str], None], caller: str) -> None:
    """The gradient of torchvision's `deform_conv2d` would raise, under this name."""
    if caller != "compute_grad_input" or not has_cuda():
        original(caller)


@contextmanager
def reaching_the_kernels(run: Run) -> Iterator[None]:
    composed, alert = decompositions._upsample_linear_vec, _prims_common.alert_not_deterministic
    decompositions._upsample_linear_vec = partial(_resize, composed, run)
    _prims_common.alert_not_deterministic = partial(_alert, alert)
    try:
        yield
    finally:
        decompositions._upsample_linear_vec = composed
        _prims_common.alert_not_deterministic = alert
