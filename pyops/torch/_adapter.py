"""An operator's record as a PyTorch function. `torch.compile` traces the calls."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pyops._core.record import Arrays, Derivative, Operator, Options
from pyops.torch._arguments import KINDS, chosen_backend, is_channels_last, require_tensors
from pyops.torch._autograd import Gradient
from pyops.torch._operator import CustomOperator

_OUTPUT = ("output",)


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
        Replace the record's.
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
        step = self._step = record.forward
        self._autocast, self._casts_back, self._images = autocast or {}, casts_back, images
        self._first, self._optional = step.arguments[0], tuple(step.optional)
        self._options = {p.name: (KINDS[p.kind][1], p.nullable) for p in step.parameters}
        first_order = Gradient(first or record.first, saved_for or {}, follows_upstream)
        self.forward = CustomOperator(step, first_order)
        CustomOperator(record.backward, Gradient(second or record.second, {}, follows_upstream))

    def __call__(
        self, tensors: Arrays, given: Options, backend: str | None, needs: tuple[str, ...] = _OUTPUT
    ) -> dict[str, Tensor]:
        """Check a user's arguments, and return the results by name."""
        title, image = self._step.title(given), tensors[self._first]
        require_tensors(title, tensors, self._optional)
        dims = given["dims"] if "dims" in given else image.ndim - 2
        options: dict[str, Any] = {
            "channels_last": self._images and image.ndim == dims + 2 and is_channels_last(image),
            "backend": chosen_backend(backend),
            "counted": False,
        }
        for name, value in given.items():
            convert, nullable = self._options[name]
            options[name] = (
                None if value is None and nullable else convert(title, name, value, dims)
            )
        if not torch._C._is_any_autocast_enabled():
            return self.forward(tensors, options, needs)
        return self.with_autocast(tensors, options, needs)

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
