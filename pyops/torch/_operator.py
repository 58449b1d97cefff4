"""A pass as a differentiable `pyops::` operator, which ordinary eager calls go around.

The way through PyTorch's dispatcher to a kernel in Python takes several times as long as a small
call itself. Only what traces, transforms or watches operators has a use for it.
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from pyops._core.record import Arrays, Options, Pass
from pyops.torch._autograd import Gradient, recorder
from pyops.torch._bridge import Kernel, untraced
from pyops.torch._run import blocks
from pyops.torch._schema import Schema

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_LIBRARY = torch.library.Library("pyops", "FRAGMENT")
_OPERATORS: dict[Pass, "CustomOperator"] = {}


def is_transformed() -> bool:
    """Tell whether a tracer, `torch.func` or a dispatch mode expects to see each operator."""
    return (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def _is_watched() -> bool:
    return (
        is_compiling()
        or is_transformed()
        or forward_ad._current_level >= 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
    )


def apply(step: Pass, arrays: Arrays, options: Options, needs: Collection[str]) -> Arrays:
    """Run a pass for a derivative rule."""
    return _OPERATORS[step](arrays, options, tuple(needs))


class CustomOperator:
    """Its options are in the form that `KINDS` gives, with those that `Schema` adds."""

    def __init__(self, step: Pass, gradient: Gradient) -> None:
        self._step, self._schema, self._kernel = step, Schema(step), Kernel(step)
        self._arguments, self._results = step.arguments, step.results
        self._has_layout = "channels_last" in self._schema.names
        self._record = recorder(step, gradient, apply)
        _LIBRARY.define(self._schema.text, tags=[torch.Tag.pt2_compliant_tag])
        self._overload = getattr(torch.ops.pyops, step.name).default
        _LIBRARY.impl(step.name, untraced(self._on_device), "CompositeExplicitAutograd")
        _LIBRARY.impl(step.name, untraced(self._on_autograd), "Autograd", with_keyset=True)
        torch.library.register_fake(self._overload, self._on_fake, lib=_LIBRARY)
        _OPERATORS[step] = self

    def __call__(
        self, tensors: Arrays, options: Options, needs: tuple[str, ...]
    ) -> dict[str, Tensor]:
        """Return the results by name. One that is not needed is None or empty."""
        outputs = None if _is_watched() else self._directly(tensors, options, needs)
        if outputs is None:
            outputs = self._overload(*self._schema.pack(tensors, options, needs))
            outputs = (outputs,) if len(self._results) == 1 else outputs
        return dict(zip(self._results, outputs))  # noqa: B905, since `strict` takes 0.2 us

    def _directly(self, tensors: Arrays, options: Options, needs: tuple[str, ...]) -> Any:
        arguments, differentiable = tuple(map(tensors.get, self._arguments)), False
        for tensor in arguments:
            if tensor is None:
                continue
            # Batched and sparse tensors have no storage.
            if (
                type(tensor) not in PLAIN_TYPES
                or tensor.is_meta
                or not torch._C._has_storage(tensor)
            ):
                return None
            differentiable |= tensor.requires_grad
        if differentiable and torch.is_grad_enabled():
            return self._record(self._compute, options, needs, *arguments)
        return self._compute(arguments, options, needs)

    def _compute(
        self, arguments: Sequence[Any], options: Options, needs: tuple[str, ...]
    ) -> tuple[Any, ...]:
        if options.get("masked") is False:
            named = zip(self._arguments, arguments, strict=True)
            arguments = [None if name == "mask" else tensor for name, tensor in named]
        if options.get("check_indices") and _is_capturing(arguments[0]):
            return self._compute_in_graph(arguments, options, needs)
        channels_last = self._has_layout and options["channels_last"]
        outputs = self._kernel(arguments, options, needs, channels_last)
        if options.get("counted"):  # Kernels do the counting, so that it goes on in compiled code.
            for run in blocks.open:
                run.calls[self._step.title(options)] += 1
        return outputs

    def _compute_in_graph(
        self, arguments: Sequence[Any], options: Options, needs: tuple[str, ...]
    ) -> tuple[Any, ...]:
        """A CUDA graph cannot wait for a check, so a bad index fails on the device."""
        outputs = self._compute(arguments, {**options, "check_indices": False}, needs)
        indices = arguments[self._arguments.index("indices")]
        if indices.numel():
            least, most = indices.aminmax()
            valid = (least >= 0) & (most < outputs[0].shape[-options["dims"] :].numel())
            torch._assert_async(valid, f"{self._step.title(options)}: an index is out of range")
        return outputs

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
        return self._for_dispatcher(args[0], self._compute([*tensors.values()], options, needs))

    def _on_fake(self, *args: Any) -> Any:
        tensors, options, needs = self._schema.unpack(args)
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
            outputs = self._record(redispatch, options, needs, *tensors.values())
        return outputs if len(outputs) > 1 else outputs[0]


def _dtype_of(result: str, like: Tensor) -> torch.dtype:
    return torch.int64 if result == "indices" else like.dtype


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
