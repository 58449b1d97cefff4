r"""A record's first derivative, in Paddle's graph.

Under `paddle.grad`, a PyLayer fails if it returns a gradient that was not asked for, and it cannot
learn which were. So each PyLayer here has one input, and Paddle's own sum joins them:

    input -> _Argument -> token \
                                 + -> _Pass -> results
    grid  -> _Argument -> token /

Going back, `_Pass` runs the backward pass once, and each `_Argument` that is reached takes its
gradient. The tokens are scalars of no meaning.
"""

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from pyops._core.outline import own_options
from pyops._core.record import Arrays, Made, Options, Pass
from pyops.paddle._tensors import run


def apply(step: Pass, arrays: Arrays, options: Options, needs: Collection[str]) -> Arrays:
    """Run a pass. A backward one is recorded too, or a second derivative would silently be 0."""
    given = {name: arrays[name] for name in step.arguments if arrays.get(name) is not None}
    wanted = [name for name, t in given.items() if not t.stop_gradient and _is_inexact(t)]
    if not wanted or not paddle.is_grad_enabled():
        return run(step, given, options, needs)
    # Converted options are copies, which later changes to a caller's list cannot reach.
    options = {**own_options(step, options), "backend": options["backend"]}
    shapes = {name: tuple(tensor.shape) for name, tensor in given.items()}
    node = _Node(step, Made({}, shapes, options, wanted))
    first, *others = [_apply_argument(node, name, given[name]) for name in wanted]
    names = [name for name in step.results if name in needs or name in node.saves]
    results = _apply_pass(node, given, names, sum(others, first))
    for result in results:
        if not result.stop_gradient:
            result.register_hook(node.refuse_if_spent)
    return dict(zip(names, results, strict=True))


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@dataclass
class _Node:
    """What the PyLayers of one call share."""

    step: Pass
    made: Made
    grads: dict[str, Tensor] = field(default_factory=dict)
    context: Callable[[], Any] = lambda: None
    """A weak reference to that of `_Pass`."""

    def refuse_if_spent(self, grad: Tensor) -> None:
        """`backward` frees a PyLayer's context even under retain_graph, and crashes without it."""
        if self.context() is None:
            raise RuntimeError(
                f"{self.step.operator.forward.title(self.made.options)}: Paddle cannot run "
                "backward() through this call twice; add up the losses, or use only paddle.grad"
            )

    @property
    def saves(self) -> tuple[str, ...]:
        """Arguments, and results such as a pooling's indices."""
        return () if self.step.suffix else self.step.operator.first.saves


class _Argument(PyLayer):
    @staticmethod
    def forward(ctx: Any, node: _Node, name: str, tensor: Tensor) -> Any:
        ctx.node, ctx.argument = node, name
        return paddle.zeros([], "float32")

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> Any:
        return ctx.node.grads.pop(ctx.argument)


class _Pass(PyLayer):
    @staticmethod
    def forward(ctx: Any, node: _Node, arguments: Arrays, needs: Any, token: Tensor) -> Any:
        results = run(node.step, arguments, node.made.options, needs)
        saved = {name: t for name, t in (results | dict(arguments)).items() if name in node.saves}
        ctx.save_for_backward(token.detach(), *saved.values())
        ctx.mark_non_differentiable(*[t for t in results.values() if not _is_inexact(t)])
        ctx.node, ctx.versions = node, {name: t.inplace_version for name, t in saved.items()}
        node.context = weakref.ref(ctx)
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        node, (token, *tensors) = ctx.node, ctx.saved_tensor()
        operator = node.step.operator
        title = operator.forward.title(node.made.options)
        if node.step.suffix:
            raise NotImplementedError(f"{title}: pyops.paddle has no second derivatives")
        saved = dict(zip(ctx.versions, tensors, strict=True))
        for name, tensor in saved.items():
            if tensor.inplace_version != ctx.versions[name]:
                raise RuntimeError(f"{title}: {name} was changed in place before the backward pass")
        made = node.made._replace(saved=dict.fromkeys(node.saves) | saved)
        node.grads = dict(operator.first.rule(apply, made, {"output": grads[0]}))
        return token


_apply_argument: Callable[..., Tensor] = _Argument.apply
_apply_pass: Callable[..., tuple[Tensor, ...]] = _Pass.apply
