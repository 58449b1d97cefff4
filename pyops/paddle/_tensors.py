"""A pass, run on Paddle's tensors. Nothing here is recorded."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import paddle

from pyops._arrays import LIBRARIES
from pyops._arrays.view import Array, Inspected, Library, View, known_dtype
from pyops._backends import HOST
from pyops._core.call import NEW, call
from pyops._core.record import Arrays, Options, Pass
from pyops._library import ffi


class _OnHost(NamedTuple):
    """A contiguous tensor. The plain functions take bare ones by DLPack, and return NumPy's."""

    tensor: Any


class _HostTensors(Library):
    def inspect(self, array: Array) -> Inspected:
        tensor = array.tensor
        return tensor.dtype, (tuple(tensor.shape), None), _pointer(tensor), array

    def view(self, array: Array) -> View:
        dtype = known_dtype(str(array.tensor.dtype).removeprefix("paddle."))
        return View.dense(tuple(array.tensor.shape), dtype, HOST)

    def maker(self, view: View) -> Callable[[], tuple[Array, Any]]:
        """The results of contiguous arguments are contiguous."""
        shape, dtype, place = list(view.shape), getattr(paddle, view.dtype), paddle.CPUPlace()

        def make() -> tuple[Array, Any]:
            tensor = paddle.empty(shape, dtype, device=place)
            return _OnHost(tensor), _pointer(tensor)

        return make


LIBRARIES[_OnHost] = _HostTensors()


def _pointer(tensor: Any) -> Any:
    return ffi.cast("void *", tensor.data_ptr())


def _lend(tensor: Any) -> Any:
    if tensor is None:
        return None
    if not tensor.place.is_cpu_place():
        return tensor.detach()
    # `contiguous` would change the caller's tensor, and part a view from its base.
    return _OnHost(tensor if tensor.is_contiguous() else tensor.detach().clone().contiguous())


def _is_deterministic() -> bool:
    flag = "FLAGS_cudnn_deterministic"  # Only builds for a GPU have it.
    return bool(paddle.device.is_compiled_with_cuda() and paddle.get_flags(flag)[flag])


def run(step: Pass, tensors: Arrays, options: Options, needs: Collection[str]) -> dict[str, Any]:
    """Return the needed results, in the pass's order. Tensors on a GPU come and go by DLPack."""
    given = {**options, "deterministic": _is_deterministic()}
    own = {p.name: given.get(p.name) for p in step.parameters}
    arrays = tuple([_lend(tensors.get(name)) for name in step.arguments])
    outs = tuple([NEW if name in needs else None for name in step.results])
    results = zip(step.results, call(step, arrays, own, outs, options["backend"]), strict=True)
    return {
        name: result.tensor if isinstance(result, _OnHost) else paddle.from_dlpack(result)
        for name, result in results
        if name in needs
    }
