"""The derivative rules of a record, as a `torch.autograd.Function`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from pyops._core.record import Apply, Derivative, Made, Options, Pass
from pyops.torch._arguments import is_channels_last

_SETTINGS = 3  # the arguments of `forward` that come before the tensors


class Gradient(NamedTuple):
    """How a pass is differentiated in reverse mode."""

    derivative: Derivative | None
    saved_for: Mapping[str, str] = {}
    """The tensors that are saved only if a certain argument's gradient is needed."""
    follows_upstream: bool = False
    """Whether the gradient has the upstream gradient's layout, and not the result's."""


def recorder(step: Pass, gradient: Gradient, apply: Apply) -> Callable[..., Any]:
    """Return a function that runs a pass, and records it for the current level of autograd.

    It takes what computes the results, the options, the needed results, and then the tensors.
    """
    derivative, saved_for, follows_upstream = gradient
    saves = derivative.saves if derivative else ()
    names = (*step.arguments, *step.results)
    saved_at = [names.index(name) for name in saves]

    def forward(
        ctx: Any, compute: Any, options: Options, needs: tuple[str, ...], *arguments: Any
    ) -> Any:
        outputs = compute(arguments, options, needs)
        ctx.options, ctx.results = options, needs
        ctx.shapes = {n: t.shape for n, t in zip(names, arguments) if t is not None}  # noqa: B905
        tensors = arguments + outputs
        saved = [tensors[at] for at in saved_at]
        for name, user in saved_for.items():
            if not ctx.needs_input_grad[_SETTINGS + names.index(user)]:
                saved[saves.index(name)] = None
        ctx.save_for_backward(*saved)
        ctx.saved_for_forward = arguments
        ctx.set_materialize_grads(False)
        return outputs

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        options = {**ctx.options, "counted": False}
        if derivative is None:
            title = step.operator.forward.title(options)
            raise NotImplementedError(f"{title}: second derivatives are not supported")
        upstream = {
            name: grad
            for name, grad in zip(step.results, grads)  # noqa: B905
            if grad is not None and name in ctx.results
        }
        wanted = ctx.needs_input_grad
        if not upstream:
            return (None,) * len(wanted)
        saved = dict(zip(saves, ctx.saved_tensors))  # noqa: B905
        if options.get("masked") is False:
            saved["mask"] = None
        if follows_upstream:
            options["channels_last"] = is_channels_last(grads[0])
        needs = [name for name, flag in zip(names, wanted[_SETTINGS:]) if flag]  # noqa: B905
        found = derivative.rule(apply, Made(saved, ctx.shapes, options, needs), upstream)
        if options.get("masked") is False:
            needs = [name for name in needs if name != "mask"]
        return (None,) * _SETTINGS + tuple(
            [found.get(n) if n in needs else None for n in step.arguments]
        )

    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        """A pass that is linear in an argument carries its tangent as it would a value."""
        options, totals = {**ctx.options, "counted": False}, dict.fromkeys(step.results)
        with forward_ad._set_fwd_grad_enabled(True):  # for an outer transform
            primals = {
                name: None if tensor is None else torch._unpack_dual(tensor, 0).primal
                for name, tensor in zip(step.arguments, ctx.saved_tensors, strict=True)
            }
            for name, tangent in zip(step.arguments, tangents[_SETTINGS:], strict=True):
                if tangent is None:
                    continue
                if name not in step.linear:
                    problem = f"forward-mode derivatives are not supported for {name}"
                    raise NotImplementedError(f"{step.title(options)}: {problem}")
                terms = apply(step, {**primals, name: tangent}, options, ctx.results)
                for result, term in terms.items():
                    totals[result] = term if totals[result] is None else totals[result] + term
        return tuple(totals.values())

    # An ordinary Function would hand a transform the call again, which the dispatcher has done.
    key = torch.autograd.Function._compiled_autograd_key
    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp, key)}
    function: Any = type(f"pyops_{step.name}", (_SingleLevelFunction,), methods)
    record: Callable[..., Any] = function.apply
    return record
