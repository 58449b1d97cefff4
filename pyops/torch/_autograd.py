"""The derivative rules of a record, as a `torch.autograd.Function`."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from pyops._core.record import Apply, Derivative, Made, Pass
from pyops.torch._arguments import is_channels_last
from pyops.torch._eager import is_eager
from pyops.torch._kernel import Call, Kernel

_SETTINGS = (None, None)  # the gradients of what `forward` takes before the tensors


class Gradient(NamedTuple):
    """How a pass is differentiated in reverse mode."""

    derivative: Derivative | None
    saved_for: Mapping[str, str] = {}
    """The tensors that are saved only if a certain argument's gradient is needed."""
    follows_upstream: bool = False
    """Whether the gradient has the upstream gradient's layout, and not the result's."""
    kernel: Kernel | None = None
    """The backward pass, if the derivative comes to one call of it."""


def recorder(step: Pass, gradient: Gradient, apply: Apply) -> Callable[..., Any]:
    """Return a function that runs a pass, and records it for the current level of autograd.

    It takes a `Call`, the function that computes the results, and then the tensors.
    """
    derivative, saved_for, follows_upstream, kernel = gradient
    saves = derivative.saves if derivative else ()
    names = (*step.arguments, *step.results)
    saved_at = [names.index(name) for name in saves]
    # For a tensor that only one gradient needs: its place in `saves`, and that gradient's place.
    optional = [(saves.index(k), len(_SETTINGS) + names.index(v)) for k, v in saved_for.items()]
    # A tensor that is always saved tells its own shape.
    measured = [(n, names.index(n)) for n in step.arguments if n not in saves or n in saved_for]

    def forward(ctx: Any, call: Call, compute: Any, *arguments: Any) -> Any:
        outputs = compute(*arguments)
        tensors = arguments + outputs
        saved, shapes = [*map(tensors.__getitem__, saved_at)], []
        for at, user in optional:
            if not ctx.needs_input_grad[user]:
                saved[at] = None
        for name, at in measured:
            if tensors[at] is not None:
                shapes.append((name, tensors[at].shape))
        ctx.call, ctx.shapes = call, tuple(shapes)
        ctx.to_save, ctx.saved_for_forward = tuple(saved), tensors
        ctx.materialize_grads = False
        return outputs

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        wanted, saved, first = ctx.needs_input_grad, ctx.saved_tensors, grads[0]
        if (
            kernel
            and first is not None
            and not torch.is_grad_enabled()
            and is_eager((first, *saved))
        ):
            layout = follows_upstream and is_channels_last(first)
            if known := shortcut(ctx.call, wanted, ctx.shapes, layout):
                run, order, padding = known
                found: tuple[Any, ...] = _SETTINGS + run(*order((*saved, None, first))) + padding
                return found
        return by_rule(ctx, dict(zip(saves, saved, strict=True)), grads)

    def made_by(call: Call, wanted: tuple[bool, ...], shapes: Any, layout: bool) -> Made:
        options = {**call.options, "counted": False}
        if follows_upstream:
            options["channels_last"] = layout
        flags = zip(step.arguments, wanted[len(_SETTINGS) :], strict=True)
        unused = "mask" if options.pop("masked", True) is False else None
        return Made(
            {}, dict(shapes), options, tuple(n for n, flag in flags if flag and n != unused)
        )

    @lru_cache(maxsize=256)
    def shortcut(call: Call, wanted: tuple[bool, ...], shapes: Any, layout: bool) -> Any:
        """Settle what `by_rule` would do, which takes longer than a small backward pass.

        Return the function that runs that pass, one that picks its arguments out of the tuple
        (*saved, None, grad_output), and a None for each argument that has no gradient.
        """
        assert kernel
        made = made_by(call, wanted, shapes, layout)
        if not all(user in made.needs for user in saved_for.values()):
            return None
        unused = "mask" if call.options.get("masked") is False else None
        places = [-2 if name == unused else saves.index(name) for name in kernel.step.arguments[1:]]
        padding = (None,) * (len(step.arguments) - len(kernel.step.results))
        run = kernel.bind(step.operator.backward_options(made), tuple(made.needs)).run
        return run, itemgetter(-1, *places) if places else lambda tensors: tensors[-1:], padding

    def by_rule(ctx: Any, saved: dict[str, Any], grads: tuple[Any, ...]) -> tuple[Any, ...]:
        if derivative is None:
            title = step.operator.forward.title(ctx.call.options)
            raise NotImplementedError(f"{title}: second derivatives are not supported")
        given = zip(step.results, grads, strict=True)
        upstream = {n: grad for n, grad in given if grad is not None and n in ctx.call.needs}
        if not upstream:
            return (None,) * len(ctx.needs_input_grad)
        if ctx.call.options.get("masked") is False:
            saved["mask"] = None
        shapes = (*ctx.shapes, *[(n, t.shape) for n, t in saved.items() if t is not None])
        layout = follows_upstream and is_channels_last(grads[0])
        made = made_by(ctx.call, _asked_for(ctx), shapes, layout)._replace(saved=saved)
        found = derivative.rule(apply, made, upstream)
        return _SETTINGS + tuple(
            [found.get(n) if n in made.needs else None for n in step.arguments]
        )

    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        given = zip(step.arguments, tangents[len(_SETTINGS) :], strict=True)
        moved = {name: tangent for name, tangent in given if tangent is not None}
        with forward_ad._set_fwd_grad_enabled(True):  # for an outer transform
            primals: list[Any] = [
                t if t is None else torch._unpack_dual(t, 0).primal for t in ctx.saved_tensors
            ]
            arguments, outputs = primals[: len(step.arguments)], primals[len(step.arguments) :]
            # A gradient has the name of its argument, which is the one that rules mean.
            saved = dict(zip((*step.results, *step.arguments), outputs + arguments, strict=True))
            shapes = {name: t.shape for name, t in saved.items() if t is not None}
            made = Made(saved, shapes, {**ctx.call.options, "counted": False}, ctx.call.needs)
            found = step.tangent(apply, made, moved) if any(map(_is_inexact, outputs)) else {}
        # PyTorch takes None for a tangent only where the result cannot have one.
        return tuple(
            (found[name] if name in found else torch.zeros_like(output))
            if _is_inexact(output)
            else None
            for name, output in zip(step.results, outputs, strict=True)
        )

    # The dispatcher has shown the call to each transform. An ordinary Function would do so again.
    key = torch.autograd.Function._compiled_autograd_key
    functions: list[Any] = [forward, backward, jvp, key]
    methods = {method.__name__: staticmethod(method) for method in functions}
    function: Any = type(f"pyops_{step.name}", (_SingleLevelFunction,), methods)
    record: Callable[..., Any] = function.apply
    return record


def _asked_for(ctx: Any) -> tuple[bool, ...]:
    """Narrow `needs_input_grad` to the gradients that this run of autograd will use.

    The gradient by a field's points, for one, has no use for that of its features.
    """
    flags: tuple[bool, ...] = ctx.needs_input_grad
    if sum(flags) < 2 or torch.compiler.is_compiling():
        return flags
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return tuple([flag and _is_reached(next(nodes)) for flag in flags])


def _is_reached(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It is a leaf that `torch.autograd.grad` was asked for.
        return True


def _is_inexact(output: Any) -> bool:
    return output is not None and (output.is_floating_point() or output.is_complex())
