"""The differentiable functions, for tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pyops._core.functions import Functions
from pyops._core.record import Operator, Options
from pyops.torch import _table
from pyops.torch._adapter import Adapter
from pyops.torch._arguments import autocasts, flag, number, require_tensors, widened

_ADAPTERS = {a.name: a for a in vars(_table).values() if isinstance(a, Adapter)}


class _TensorFunctions(Functions[Tensor]):
    def _run(
        self,
        operator: Operator,
        arrays: Mapping[str, Tensor | None],
        options: Options,
        backend: str | None,
        needs: tuple[str, ...],
    ) -> Mapping[str, Tensor]:
        return _ADAPTERS[operator.name](arrays, options, backend, needs)

    def _promoted(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        require_tensors("cross", {"x": x, "y": y})
        if x.dtype == y.dtype:
            return x, y
        dtype = torch.promote_types(x.dtype, y.dtype)
        return x.to(dtype), y.to(dtype)

    def _moveaxis(self, array: Tensor, source: int, destination: int) -> Tensor:
        # The TorchScript exporter to ONNX mistranslates a negative axis.
        return array.movedim(source % array.ndim, destination % array.ndim)

    def _pool(
        self, input: Tensor, options: Options, return_indices: bool, backend: str | None
    ) -> Any:
        return_indices = flag(f"max_pool{options['dims']}d", "return_indices", return_indices)
        given = isinstance(input, Tensor)
        if options["dims"] == 3 and given and not return_indices and autocasts(input, "cpu"):
            input = widened(input)  # PyTorch's one rule for pooling
        # A traced program may be differentiated although it was traced without gradients.
        traced = is_compiling() or torch._C._is_tracing()
        # The wrapper of an inner transform hides that an outer one wants a derivative.
        transformed = torch._C._are_functorch_transforms_active()
        dual = torch.autograd.forward_ad._current_level >= 0
        trains = given and input.requires_grad and torch.is_grad_enabled()
        indexed = return_indices or traced or transformed or dual or trains
        needs = ("output", "indices") if indexed else ("output",)
        results = _table.MAX_POOL({"input": input}, options, backend, needs)
        return (results["output"], results["indices"]) if return_indices else results["output"]

    def _axis(self, axis: Any) -> int:
        whole: int = number("cross", "axis", axis)
        return whole


FUNCTIONS = _TensorFunctions()

cross = FUNCTIONS.cross
deform_attention = FUNCTIONS.deform_attention
deform_conv2d = FUNCTIONS.deform_conv2d
deform_conv3d = FUNCTIONS.deform_conv3d
grid_sample = FUNCTIONS.grid_sample
max_pool2d = FUNCTIONS.max_pool2d
max_pool3d = FUNCTIONS.max_pool3d
max_unpool2d = FUNCTIONS.max_unpool2d
max_unpool3d = FUNCTIONS.max_unpool3d
resize = FUNCTIONS.resize
splat = FUNCTIONS.splat
spline_filter = FUNCTIONS.spline_filter
upsample_bilinear = FUNCTIONS.upsample_bilinear
upsample_trilinear = FUNCTIONS.upsample_trilinear
warp = FUNCTIONS.warp
