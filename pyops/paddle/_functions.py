"""The differentiable functions, for Paddle's tensors in eager mode."""

from collections.abc import Mapping

import paddle
from paddle import Tensor

from pyops._backends import choose
from pyops._core.functions import Functions
from pyops._core.record import Operator, Options
from pyops.paddle._autograd import apply


def _require_tensor(caller: str, name: str, tensor: object) -> None:
    if not paddle.in_dynamic_mode():
        raise NotImplementedError(f"{caller}: pyops.paddle runs only in Paddle's eager mode")
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{caller}: {name} must be a tensor, got {type(tensor).__name__}")
    if not tensor.is_dense():
        raise TypeError(f"{caller}: {name} must be a dense tensor")


class _PaddleFunctions(Functions[Tensor]):
    def _run(
        self,
        operator: Operator,
        arrays: Mapping[str, Tensor | None],
        options: Options,
        backend: str | None,
        needs: tuple[str, ...],
    ) -> Mapping[str, Tensor]:
        step = operator.forward
        for name, tensor in arrays.items():
            if tensor is not None or name not in step.optional:
                _require_tensor(step.title(options), name, tensor)
        for name, value in options.items():
            if isinstance(value, Tensor) and not value.stop_gradient and paddle.is_grad_enabled():
                problem = "wants a gradient, but would get none; pass it detached"
                raise TypeError(f"{step.title(options)}: {name} {problem}")
        return apply(step, arrays, {**options, "backend": choose("pyops.paddle", backend)}, needs)

    def _promoted(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        _require_tensor("cross", "x", x)
        _require_tensor("cross", "y", y)
        if x.dtype != y.dtype:  # as in paddle.cross
            raise TypeError(f"cross: x and y must have one dtype, got {x.dtype} and {y.dtype}")
        return x, y

    def _moveaxis(self, array: Tensor, source: int, destination: int) -> Tensor:
        return paddle.moveaxis(array, source, destination)


FUNCTIONS = _PaddleFunctions()
