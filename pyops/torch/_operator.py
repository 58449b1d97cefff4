"""A pass as a differentiable `pyops::` operator."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from pyops._arrays.torch import PLAIN_TYPES
from pyops._core.record import Arrays, Options, Pass
from pyops.torch._autograd import Gradient, recorder
from pyops.torch._batching import batching_rule
from pyops.torch._eager import is_eager, untraced
from pyops.torch._kernel import Call, Kernel
from pyops.torch._onnx import is_exporting, translate
from pyops.torch._outline import check_call
from pyops.torch._schema import Schema

_LIBRARY = torch.library.Library("pyops", "FRAGMENT")
_OPERATORS: dict[Pass, "CustomOperator"] = {}


def apply(step: Pass, arrays: Arrays, options: Options, needs: Collection[str]) -> Arrays:
    """Run a pass for a derivative rule."""
    return _OPERATORS[step](arrays, options, tuple(needs))


class CustomOperator:
    """Its options are in the form that `KINDS` gives, with those that `Schema` adds."""

    def __init__(self, step: Pass, gradient: Gradient) -> None:
        self._step, self._schema = step, Schema(step)
        self._arguments, self._results = step.arguments, step.results
        self.kernel = Kernel(step, keeps_layout="channels_last" in self._schema.names)
        self._record = recorder(step, gradient, apply)
        _LIBRARY.define(self._schema.text, tags=[torch.Tag.pt2_compliant_tag])
        self._overload = getattr(torch.ops.pyops, step.name).default
        _LIBRARY.impl(step.name, untraced(self._on_device), "CompositeExplicitAutograd")
        _LIBRARY.impl(step.name, untraced(self._on_autograd), "Autograd", with_keyset=True)
        torch.library.register_fake(self._overload, self._on_fake, lib=_LIBRARY)
        torch.library.register_vmap(self._overload, self._on_vmap, lib=_LIBRARY)
        _OPERATORS[step] = self

    def __call__(
        self, tensors: Arrays, options: Options, needs: tuple[str, ...]
    ) -> dict[str, Tensor]:
        """Return the results by name. One that is not needed is None or empty."""
        arguments = [tensors.get(name) for name in self._arguments]
        if is_eager(arguments):
            return self.directly(self.kernel.bind(options, needs), arguments)
        if is_exporting():
            return dict(zip(self._results, translate(self._step, tensors, options), strict=True))
        if options.get("fill_values") and not is_compiling() and torch._C._is_tracing():
            problem = "torch.jit.trace cannot hold a fill_value for each channel; use torch.export"
            raise NotImplementedError(f"{self._step.title(options)}: {problem}")
        outputs = self._overload(*self._schema.pack(tensors, options, needs))
        outputs = (outputs,) if len(self._results) == 1 else outputs
        return dict(zip(self._results, outputs, strict=True))

    def directly(self, call: Call, arguments: Sequence[Any]) -> dict[str, Tensor]:
        """Run a call for which `is_eager` holds."""
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            outputs = self._record(call, call.run, *arguments)
        else:
            outputs = call.run(*arguments)
        if len(outputs) == 1:
            return {self._results[0]: outputs[0]}
        return dict(zip(self._results, outputs, strict=True))

    # ---- What the dispatcher calls ----

    def _for_dispatcher(self, first: Tensor, outputs: Sequence[Tensor | None]) -> Any:
        """An operator cannot return None."""
        filled = tuple(
            first.new_empty(0, dtype=_dtype_of(name, first)) if output is None else output
            for name, output in zip(self._results, outputs, strict=True)
        )
        return filled if len(filled) > 1 else filled[0]

    def _on_device(self, *args: Any) -> Any:
        tensors, options, needs = self._schema.unpack(args)
        outputs = self.kernel.bind(options, needs).run(*tensors.values())
        return self._for_dispatcher(args[0], outputs)

    def _on_fake(self, *args: Any) -> Any:
        tensors, options, needs = self._schema.unpack(args)
        # One meta tensor sends the call here, and a result beside the others would be unwritten.
        given = {name: t for name, t in tensors.items() if t is not None}
        if len({t.is_meta for t in given.values()}) > 1:
            places = ", ".join(f"{name} on {t.device}" for name, t in given.items())
            raise ValueError(
                f"{self._step.title(options)}: tensors must share a device, got {places}"
            )
        if all(type(t) in PLAIN_TYPES for t in given.values()):  # No real call will follow.
            check_call(self._step, given, options)
        shapes = {name: None if t is None else t.shape for name, t in tensors.items()}

        def result(name: str) -> Tensor | None:
            like = tensors.get(name, args[0])
            if name not in needs or like is None:
                return None
            shape = self._step.shape_of(name, shapes, options)
            layout = torch.contiguous_format
            if options.get("channels_last") and self._step.is_image(name):
                layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
            dtype = _dtype_of(name, like)
            return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)

        return self._for_dispatcher(args[0], [result(name) for name in self._results])

    def _on_vmap(self, info: Any, in_dims: Sequence[int | None], *args: Any) -> Any:
        tensors, options, needs = self._schema.unpack(args)
        axes = dict(zip(self._arguments, in_dims, strict=False))
        found = batching_rule(self._step, self, tensors, axes, options, needs)
        outputs = self._for_dispatcher(args[0], [found.get(name) for name in self._results])
        out_dims = tuple(0 if name in found else None for name in self._results)
        return outputs, out_dims if len(out_dims) > 1 else 0

    def _on_autograd(self, keys: Any, *args: Any) -> Any:
        """Record every call, since only PyTorch knows whether a tensor has a tangent.

        `torch.library.register_autograd` would drop one without a word.
        """
        tensors, options, needs = self._schema.unpack(args)
        reverse, forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def redispatch(*_: Any) -> Any:
            with ExitStack() as modes:
                # Recording turns both off, but an outer transform has yet to see the call.
                if torch._C._are_functorch_transforms_active():
                    modes.enter_context(torch.set_grad_enabled(reverse))
                    modes.enter_context(forward_ad._set_fwd_grad_enabled(forward))
                modes.enter_context(torch._C._AutoDispatchBelowAutograd())
                outputs = self._overload.redispatch(keys & torch._C._after_autograd_keyset, *args)
            return (outputs,) if len(self._results) == 1 else tuple(outputs)

        with enable_single_level_autograd_function():
            outputs = self._record(Call(self.kernel, options, needs), redispatch, *tensors.values())
        return outputs if len(outputs) > 1 else outputs[0]


def _dtype_of(result: str, like: Tensor) -> torch.dtype:
    return torch.int64 if result == "indices" else like.dtype
