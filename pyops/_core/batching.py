"""The rule for `vmap`, free of any framework: one call of a pass serves all examples.

The mapped axis, of length B, merges into an axis along which the operator already works
independently, and is split off the results again:

    B x (N, C, H, W)  ->  (B * N, C, H, W)    into the batch
    B x (N, C, H, W)  ->  (N, B * C, H, W)    into the channels

Operands are named as in the forward pass. A gradient or a tangent is treated as its operand is.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

from pyops._arrays.view import Array, Shape

Shapes: TypeAlias = Mapping[str, Shape]
_Named: TypeAlias = Mapping[str, Any]

TANGENT = "'"
"""Ends the name of an operand's tangent."""


class Fold(NamedTuple):
    """One way to merge the mapped axis."""

    axes: Mapping[str, int] | None = None
    """For each operand, the axis that takes the examples. By default that is axis 0 of them all.

    An operand that is not listed must be the same for all examples. It must not need a gradient
    either, since that would be summed over them.
    """
    shared: Collection[str] = ()
    """The operands for which a length of 1 on that axis stands for any length."""
    fits: Callable[[_Named], bool] = lambda options: True
    """Tells whether a call's options allow this fold."""


def by_layout(shapes: Shapes, options: _Named) -> tuple[Collection[str], _Named]:
    """Under a layout such as "HWC", no operand has a batch axis."""
    layout = options.get("layout")
    if layout is None or layout.startswith("N"):
        return (), options
    return shapes.keys(), {**options, "layout": "N" + layout}


class Batching(NamedTuple):
    """How an operator is mapped."""

    folds: tuple[Fold, ...] = (Fold(),)
    """Of those that suit a call, the first that copies the fewest elements is taken."""
    unbatched: Callable[[Shapes, _Named], tuple[Collection[str], _Named]] = by_layout
    """Names the operands that must first get a batch axis, and gives the options for after that."""
    alike: Mapping[str, str] = {}
    """Maps an argument to another one whose shape it has, and which it is merged like."""
    needs_an_example: bool = False
    """Whether an axis that takes the examples must not be empty. All operands are then floating."""

    def operand(self, name: str) -> str:
        name = name.removesuffix(TANGENT)
        return "output" if name == "grad_output" else self.alike.get(name, name)


def fold(
    library: Any,
    batching: Batching,
    run: Callable[[_Named, _Named], _Named],
    arrays: _Named,
    mapped: Collection[str],
    results: Shapes,
    options: _Named,
) -> dict[str, Array]:
    """Run all examples of a valid call at once, and return results that have the mapped axis first.

    Parameters
    ----------
    library : namespace
        Has NumPy's `broadcast_to` and `moveaxis`.
    batching : Batching
    run : callable
        Takes arrays and options, and returns the results.
    arrays : mapping
        The arguments that are present.
    mapped : collection of str
        Those that have the mapped axis, as their first. It is not empty.
    results : mapping
        The shape of each needed result, for one example.
    options : mapping
    """
    operand, size = batching.operand, arrays[next(iter(mapped))].shape[0]
    if batching.needs_an_example and size == 0:
        # A sum over no examples is one of zeros, through which derivatives still pass.
        zeros = {name: a.sum(0)[None] if name in mapped else a for name, a in arrays.items()}
        single = fold(library, batching, run, zeros, mapped, results, options)
        return {name: array[:0] for name, array in single.items()}

    shapes = {operand(name): tuple(a.shape[name in mapped :]) for name, a in arrays.items()}
    shapes |= {operand(name): tuple(shape) for name, shape in results.items()}
    unbatched, options = batching.unbatched(shapes, options)
    shapes = {name: (1, *shape) if name in unbatched else shape for name, shape in shapes.items()}

    given, varying = {*map(operand, mapped)}, {*map(operand, (*mapped, *results))}
    candidates = [_places(way, shapes, varying) for way in batching.folds if way.fits(options)]
    places = min(
        (places for places in candidates if varying <= places.keys()),
        key=lambda places: _repeated(places, shapes, given),
    )

    def merge(name: str, array: Array, has_axis: bool) -> Array:
        if name not in places:
            return array.reshape(shapes[name])
        array = array.reshape((size if has_axis else 1, *shapes[name]))
        array = library.broadcast_to(array, (size, *places[name].shape))
        return library.moveaxis(array, 0, places[name].axis).reshape(places[name].merged(size))

    def split(name: str, array: Array) -> Array:
        axis, shape = places[name]
        array = library.moveaxis(array.reshape((*shape[:axis], size, *shape[axis:])), axis, 0)
        return array if shape == shapes[name] else array.sum(axis + 1)

    if options.get("input_shape") is not None and "input" in places:
        options = {**options, "input_shape": places["input"].merged(size)}
    found = run({n: merge(operand(n), a, n in mapped) for n, a in arrays.items()}, options)
    return {n: split(operand(n), found[n]).reshape((size, *shape)) for n, shape in results.items()}


class _Place(NamedTuple):
    """Where an operand takes the mapped axis, and the shape that one example of it has there."""

    axis: int
    shape: Shape

    def with_length(self, length: int) -> Shape:
        return (*self.shape[: self.axis], length, *self.shape[self.axis + 1 :])

    def merged(self, size: int) -> Shape:
        return self.with_length(size * self.shape[self.axis])


def _places(way: Fold, shapes: Shapes, varying: Collection[str]) -> dict[str, _Place]:
    """A shared operand stays as it is, unless it varies. Then each example repeats its own."""
    axes = way.axes or dict.fromkeys(shapes, 0)
    places = {name: _Place(axes[name], shapes[name]) for name in shapes if name in axes}
    length = shapes["output"][axes["output"]]
    for name in way.shared:
        if name in places and shapes[name][axes[name]] == 1:
            place = places.pop(name)
            if name in varying:
                places[name] = _Place(place.axis, place.with_length(length))
    return places


def _repeated(places: Mapping[str, _Place], shapes: Shapes, mapped: Collection[str]) -> int:
    """Count the elements that each example would hold as copies."""
    return sum(
        math.prod(place.shape)
        for name, place in places.items()
        if name not in mapped or place.shape != shapes[name]
    )
