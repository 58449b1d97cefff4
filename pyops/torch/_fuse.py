"""Moves the deformable attention layers of other libraries onto `deform_attention`.

Such a layer computes its locations and weights, and hands them to a core: a loop of `grid_sample`,
stack, multiply and sum. Only the core is replaced. Its name tells which form it has, and a trial on
a small input tells whether it computes what that name promises.
"""

import re
import types
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from pyops._backends import use_backend
from pyops.torch._arguments import widened
from pyops.torch._functions import deform_attention
from pyops.torch._modules import DeformAttention

_Core = Callable[..., Tensor]

# ---- The cores, with the signatures that `transformers` gives them ----


def _by_level(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    return deform_attention(value, value_spatial_shapes, sampling_locations, attention_weights)


def _by_point(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
) -> Tensor:
    tensors = (value, value_spatial_shapes, sampling_locations, attention_weights)
    mode = "bilinear" if method == "default" else method
    result = deform_attention(*tensors, points=num_points_list, mode=mode)
    # The loop gives float32 under autocast. Elsewhere a projection follows, but not in D-FINE.
    return widened(result) if torch.is_autocast_enabled(value.device.type) else result


def _as_method(
    self: nn.Module | None,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Any,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return deform_attention(value, value_spatial_shapes_list, sampling_locations, attention_weights)


_CLASS = "MultiScaleDeformableAttention"
_FUNCTIONS: dict[str, _Core] = {
    "multi_scale_deformable_attention": _by_level,
    "multi_scale_deformable_attention_v2": _by_point,
}


def _trials(core: _Core) -> list[tuple[Any, ...]]:
    """Return small arguments for a core, with some locations outside their levels."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")

    shapes = [(3, 4), (2, 3)]
    value, weights = draw(2, 18, 2, 3), draw(2, 5, 2, 2, 3)
    locations = 1.6 * draw(*weights.shape, 2) - 0.3
    if core is _by_point:
        flat = (value, shapes, locations.flatten(3, 4), weights.flatten(3), [4, 2])
        return [(*flat, "default"), (*flat, "discrete")]
    if core is _by_level:
        return [(value, shapes, locations, weights)]
    sizes, starts = (torch.tensor(numbers, device="cpu") for numbers in (shapes, [0, 12]))
    return [(None, value, sizes, shapes, starts, locations, weights, 64)]


@cache
def _agrees(theirs: _Core, ours: _Core) -> bool:
    for arguments in _trials(ours):
        with use_backend("cpu"):
            expected = ours(*arguments)
        try:
            torch.testing.assert_close(theirs(*arguments), expected)
        except Exception:  # Whatever is wrong with it, it is not the core that we know.
            return False
    return True


# ---- Replacing them ----


class _Fused:
    """Marks a subclass that `_fused_class` made. Its instances are pickled by their base class."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _new_fused, (type(self).__bases__[-1],), self.__getstate__()


def _new_fused(base: type) -> object:
    return object.__new__(_fused_class(base) or base)


@cache
def _fused_class(base: Any) -> type | None:
    """Return a subclass whose `forward` uses our core, if `base`'s is or calls a known one."""
    forward = getattr(base, "forward", None)  # A TorchScript class has none.
    if not isinstance(forward, types.FunctionType):
        return None
    if base.__name__ == _CLASS and _agrees(forward, _as_method):
        ours: _Core = _as_method
    else:
        # Changing the module's own function would change every model in the process. So the same
        # code gets a copy of the globals. It lacks `__name__`, or Dynamo would read the originals.
        scope = {name: value for name, value in forward.__globals__.items() if name != "__name__"}
        called = [
            name for name in forward.__code__.co_names if name in _FUNCTIONS and name in scope
        ]
        if not called or not all(_agrees(scope[name], _FUNCTIONS[name]) for name in called):
            return None
        scope |= {name: _FUNCTIONS[name] for name in called}
        ours = types.FunctionType(
            forward.__code__, scope, None, forward.__defaults__, forward.__closure__
        )
        ours.__kwdefaults__ = forward.__kwdefaults__
    return type(base.__name__, (_Fused, base), {"forward": ours, "__module__": __name__})


def _fuse_one(module: nn.Module) -> bool:
    if isinstance(module, _Fused):
        return False
    base: Any = type(module)
    # A `forward` on the instance would go on calling that of the present class.
    if "forward" not in vars(module) and (fused := _fused_class(base)):
        module.__class__ = fused
        return True
    for name, theirs in vars(module).items():
        ours = _FUNCTIONS.get(theirs.__name__) if isinstance(theirs, types.FunctionType) else None
        if ours and _agrees(theirs, ours):
            setattr(module, name, ours)
            return True
    return False


def _is_ours(module: nn.Module) -> bool:
    kept = (value for value in vars(module).values() if isinstance(value, types.FunctionType))
    return isinstance(module, (_Fused, DeformAttention)) or any(
        function in _FUNCTIONS.values() for function in kept
    )


def _looks_deformable(module: nn.Module) -> bool:
    named = re.search("deform(able)?att", type(module).__name__, re.IGNORECASE)
    return bool(named) or hasattr(module, "sampling_offsets")


def fuse(model: nn.Module) -> int:
    """Move a model's deformable attention layers onto `deform_attention`, in place.

    This knows the layers of `transformers`: those of Deformable DETR, Grounding DINO, Mask2Former,
    RT-DETR, D-FINE and their relatives. The state dict stays as it is, and other models in the
    process are not touched. A layer that looks deformable but computes something else is left
    alone, with a warning.

    Returns
    -------
    int
        How many layers were moved.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> pyops.torch.fuse(torch.nn.Linear(2, 2))
    0
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse: model must be a torch.nn.Module, got {type(model).__name__}")
    count = sum(map(_fuse_one, model.modules()))
    reported: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in reported or not _looks_deformable(module):
            continue
        if not any(map(_is_ours, module.modules())):
            reported.update(module.modules())
            warnings.warn(
                f"fuse: {name or 'the model'} ({type(module).__name__}) looks like deformable "
                "attention, but its form is not known, so it was left as it is",
                stacklevel=2,
            )
    return count
