"""An operator's record as a PyTorch function. `torch.compile` traces the calls."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pyops._backends import choose
from pyops._core.layout import spatial_size
from pyops._core.record import Arrays, Derivative, Operator, Options
from pyops.torch._arguments import KINDS, chosen_backend, is_channels_last, require_tensors
from pyops.torch._autograd import Gradient
from pyops.torch._eager import is_eager, is_transformed
from pyops.torch._kernel import Call, as_key
from pyops.torch._operator import CustomOperator
from pyops.torch._outline import check_call

_OUTPUT = ("output",)
_PLAIN = {str, bool, int, type(None)}


class Adapter:
    """Registers an operator's two passes with PyTorch.

    Parameters
    ----------
    record : Operator
    autocast : mapping, optional
        For each type of device on which autocast changes the tensors, the function that does.
    casts_back : bool
        Whether a result under autocast gets the dtype that the first tensor came with.
    images : bool
        Whether the first tensor is an image, whose layout the result keeps.
    first, second : Derivative, optional
        Replace the record's. `first` must give what the backward pass does, which eager calls run.
    saved_for, follows_upstream
        As in `Gradient`.
    """

    def __init__(
        self,
        record: Operator,
        *,
        autocast: Mapping[str, Callable[[Arrays], Arrays]] | None = None,
        casts_back: bool = False,
        images: bool = True,
        first: Derivative | None = None,
        second: Derivative | None = None,
        saved_for: Mapping[str, str] | None = None,
        follows_upstream: bool = False,
    ) -> None:
        self.name = record.name
        step = self._step = record.forward
        self._autocast, self._casts_back, self._images = autocast or {}, casts_back, images
        self._first, self._optional = step.arguments[0], tuple(step.optional)
        self._options = {p.name: (KINDS[p.kind][1], p.nullable) for p in step.parameters}
        second_order = Gradient(second or record.second, {}, follows_upstream)
        backward = CustomOperator(record.backward, second_order).kernel
        whole = backward if record.backward_suffices else None
        first_order = Gradient(first or record.first, saved_for or {}, follows_upstream, whole)
        self.forward = CustomOperator(step, first_order)
        self._known = lru_cache(maxsize=256)(self._bind)

    def __call__(
        self, tensors: Arrays, given: Options, backend: str | None, needs: tuple[str, ...] = _OUTPUT
    ) -> dict[str, Tensor]:
        """Check a user's arguments, and return the results by name."""
        arguments: list[Any] = [*map(tensors.get, self._step.arguments)]
        image, autocast = arguments[0], torch._C._is_any_autocast_enabled()
        eager = not autocast and image is not None and is_eager(arguments)
        if not eager:
            require_tensors(self._step.title(given), tensors, self._optional)
        dims = given.get("dims") or image.ndim - 2
        if isinstance(given.get("layout"), str):
            dims = len(spatial_size(image.shape, given["layout"]))
        dims = max(dims, 1)  # libpyops refuses an image without spatial axes in its own words.
        layout = self._images and is_channels_last(image) and image.ndim == dims + 2
        try:
            if eager:
                key = self._keys(given, dims)
                call = self._known(
                    dims, layout, choose("pyops.torch", backend), needs, *given, *key
                )
            else:
                options = self._convert(given, dims, layout, chosen_backend(backend))
        except ValueError:
            if not (is_compiling() or is_transformed()):
                self._explain(tensors, given)
            raise
        if eager:
            return self.forward.directly(call, arguments)
        return (self.with_autocast if autocast else self.forward)(tensors, options, needs)

    def _explain(self, tensors: Arrays, given: Options) -> None:
        """Raise libpyops' own error, which knows causes such as a forgotten layout."""
        try:
            check_call(self._step, tensors, given)
        except ValueError as error:
            raise error from None

    def _convert(self, given: Options, dims: int, channels_last: bool, backend: str) -> Options:
        title = self._step.title(given)
        options = {"channels_last": channels_last, "backend": backend, "counted": False}
        for name, value in given.items():
            convert, nullable = self._options[name]
            options[name] = (
                None if value is None and nullable else convert(title, name, value, dims)
            )
        return options

    def _keys(self, given: Options, dims: int) -> Iterable[Hashable]:
        """Convert the options whose equals might not all be treated alike, such as 2 and 2.0."""
        if _PLAIN.issuperset(map(type, given.values())):
            return given.values()
        title, kinds = self._step.title(given), self._options
        return [
            value if type(value) in _PLAIN else as_key(kinds[name][0](title, name, value, dims))
            for name, value in given.items()
        ]

    def _bind(
        self, dims: int, channels_last: bool, backend: str, needs: tuple[str, ...], *flat: Any
    ) -> Call:
        """`flat` has the names of the options, and then their values."""
        given = dict(zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=True))
        return self.forward.kernel.bind(self._convert(given, dims, channels_last, backend), needs)

    def cast(self, tensors: Arrays) -> Arrays:
        """Return the tensors that the operator gets under the current autocast."""
        device_type = tensors[self._first].device.type
        if device_type in self._autocast and torch.is_autocast_enabled(device_type):
            return self._autocast[device_type](tensors)
        return tensors

    def with_autocast(
        self, tensors: Arrays, options: Options, needs: tuple[str, ...] = _OUTPUT
    ) -> dict[str, Tensor]:
        results = self.forward(self.cast(tensors), options, needs)
        if self._casts_back:
            results["output"] = results["output"].to(tensors[self._first].dtype)
        return results
