"""A pass, run on real tensors through the bridge. Nothing here is recorded or traced.

A small call takes about 5 us natively. So whatever does not depend on the tensors is worked out
once, and kept in a `Call`.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _get_deterministic_algorithms

from pyops._arrays.torch import OutOfMemoryError
from pyops._arrays.view import DTYPES
from pyops._backends import BACKENDS, cpu_isa, default_device
from pyops._core.options import number
from pyops._core.record import Options, Pass
from pyops._core.torch_bridge import Recipe, bridge, private_operator, take_failure
from pyops._library import EXCEPTIONS, lib
from pyops.torch._arguments import require_tensors
from pyops.torch._run import blocks


class Kernel:
    """The private operator of a pass.

    The public one cannot have the native kernel itself: the stable ABI does not carry a `Scalar`,
    and the choice of backend, the counts and pyops' exceptions live in Python.
    """

    def __init__(self, step: Pass, keeps_layout: bool) -> None:
        self.step, self.keeps_layout = step, keeps_layout
        self.operator = private_operator(step)

    def bind(self, options: Options, needs: tuple[str, ...]) -> "Call":
        """Find the call for options that hold no symbols."""
        return _bound(self, tuple([(k, as_key(v)) for k, v in options.items()]), needs)


def as_key(value: Any) -> Hashable:
    """Plain floats would make -0.0 equal 0.0, and NaN nothing."""
    if type(value) is tuple and float in map(type, value):
        return tuple(map(as_key, value))
    return number(value) if type(value) is float else value


@lru_cache(maxsize=1024)
def _bound(kernel: Kernel, items: tuple[tuple[str, Any], ...], needs: tuple[str, ...]) -> "Call":
    return Call(kernel, dict(items), needs)


class Call:
    """A pass with its options and its needed results."""

    def __init__(self, kernel: Kernel, options: Options, needs: tuple[str, ...]) -> None:
        self.kernel, self.options, self.needs = kernel, options, needs
        self._on_card = options["backend"] == "xpu"
        self._is_plain = not (
            options.get("masked") is False or options.get("check_indices") or options.get("counted")
        )
        self._recipes: dict[tuple[bool, bytes, int], Recipe] = {}

    def run(self, *arguments: Any) -> tuple[Any, ...]:
        """Return a tensor for each needed result, and None for each other."""
        if self._is_plain:
            return self._launch(arguments)
        step, options = self.kernel.step, self.options
        if options.get("masked") is False:
            named = zip(step.arguments, arguments, strict=True)
            arguments = tuple([None if name == "mask" else tensor for name, tensor in named])
        if options.get("check_indices") and _is_capturing(arguments[0]):
            return self._run_in_graph(arguments)
        outputs = self._launch(arguments)
        if options.get("counted"):  # Kernels do the counting, so that it goes on in compiled code.
            for run in blocks.open:
                run.calls[step.title(options)] += 1
        return outputs

    def _run_in_graph(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """A CUDA graph cannot wait for a check, so a bad index fails on the device."""
        step, options = self.kernel.step, self.options
        outputs = self.kernel.bind({**options, "check_indices": False}, self.needs).run(*arguments)
        indices = arguments[step.arguments.index("indices")]
        if indices.numel():
            least, most = indices.aminmax()
            valid = (least >= 0) & (most < outputs[0].shape[-options["dims"] :].numel())
            torch._assert_async(valid, f"{step.title(options)}: an index is out of range")
        return outputs

    def _launch(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        card = default_device("xpu").id if self._on_card else 0
        state = _get_deterministic_algorithms(), cpu_isa(), card
        if not (recipe := self._recipes.get(state)):
            recipe = self._recipes[state] = self._write_recipe(*state)
        try:
            results = self.kernel.operator(recipe.address, *arguments)
            return results if type(results) is tuple else (results,)
        except RuntimeError:
            status, message = take_failure()
            step, title = self.kernel.step, self.kernel.step.title(self.options)
            _check_tensors(title, dict(zip(step.arguments, arguments, strict=True)), step.optional)
            if not status:
                raise
        _refuse(status, message if message.startswith(title) else f"{title}: {message}")

    def _write_recipe(self, deterministic: bool, isa: bytes, card: int) -> Recipe:
        step = self.kernel.step
        given = {name: value for name, value in self.options.items() if value is not None}

        def form(result: str) -> Any:
            if result not in self.needs:
                return bridge.PYOPS_TORCH_UNWANTED
            last = self.kernel.keeps_layout and given["channels_last"] and step.is_image(result)
            return bridge.PYOPS_TORCH_CHANNELS_LAST if last else bridge.PYOPS_TORCH_CONTIGUOUS

        values = step.convert({**given, "deterministic": deterministic})
        backend = BACKENDS.get(given["backend"], lib.PYOPS_BACKEND_AUTO)
        return Recipe(step, values, [*map(form, step.results)], isa, backend, card)


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _refuse(status: int, message: str) -> NoReturn:
    """Raise the exception for a status. It carries the status, which tells it from a bug's."""
    error: Any = (OutOfMemoryError if status == lib.PYOPS_ERROR_MEMORY else EXCEPTIONS[status])(
        message
    )
    error.pyops_status = status
    try:
        raise error from None
    finally:
        del error  # Its traceback holds this frame, and the cycle would hold the caller's tensors.


def _check_tensors(title: str, tensors: dict[str, Tensor | None], optional: set[str]) -> None:
    """Name the tensor that is at fault, where the dispatcher or the bridge cannot."""
    require_tensors(title, tensors, optional)
    given = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    first, home = given[0][0], given[0][1].device
    for name, tensor in given:
        subject, dtype = f"{title}: {name}", str(tensor.dtype).removeprefix("torch.")
        if tensor.layout != torch.strided or tensor.is_nested:
            form = "a nested one" if tensor.is_nested else tensor.layout
            _refuse(lib.PYOPS_ERROR_TYPE, f"{subject} must be a dense tensor, got {form}")
        if dtype not in DTYPES:
            _refuse(lib.PYOPS_ERROR_TYPE, f"{subject} has the unsupported dtype {dtype}")
        if tensor.device.type not in ("cpu", "cuda"):
            _refuse(lib.PYOPS_ERROR_VALUE, f"{subject} must be on cpu or cuda, got {tensor.device}")
        if tensor.device != home:
            _refuse(
                lib.PYOPS_ERROR_VALUE, f"{subject} is on {tensor.device}, but {first} is on {home}"
            )
