"""The cross product."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pyops._arrays.view import Array, Shape
from pyops._core.batching import Batching, Fold, Shapes
from pyops._core.call import Needs, gradients, single
from pyops._core.record import Apply, Arrays, Derivative, Made, Operator, Options


class CrossGrads(NamedTuple):
    """The gradients of `cross`. One that was not asked for is None."""

    x: Array
    y: Array


def _shape(x: Shape, y: Shape, axis: int | None, **_: Any) -> Shape:
    def broadcast(left: list[int], right: list[int]) -> list[int]:
        extra = len(right) - len(left)
        pairs = zip([1] * extra + left, [1] * -extra + right, strict=True)
        return [b if a == 1 else a for a, b in pairs]

    if axis is None or len(x) == len(y):
        return tuple(broadcast(list(x), list(y)))
    # The axis counts in each operand alone, so it takes no part in broadcasting.
    others = broadcast(*([n for i, n in enumerate(s) if i != axis % len(s)] for s in (x, y)))
    others.insert(axis % (len(others) + 1), 3)
    return tuple(others)


def _second_derivative(apply: Apply, made: Made, upstream: Arrays) -> Arrays:
    """Each gradient is linear in grad_output and in the other operand."""
    grads: dict[str, Array] = {}
    for name, other in (("x", "y"), ("y", "x")):
        if name not in upstream:
            continue
        arrays = {**made.saved, name: upstream[name]}
        if other in made.needs:
            grads[other] = apply(CROSS.backward, arrays, made.options, [other])[other]
        if "grad_output" in made.needs:
            term = apply(CROSS.forward, arrays, made.options, ["output"])["output"]
            grads["grad_output"] = grads["grad_output"] + term if "grad_output" in grads else term
    return grads


def _unbatched(shapes: Shapes, options: Options) -> tuple[Collection[str], Options]:
    """The operands, whose ranks are equal in every framework, broadcast along one more axis."""
    return shapes.keys(), {**options, "axis": options["axis"] + (options["axis"] >= 0)}


CROSS = Operator(
    "cross",
    _shape,
    linear=("x", "y"),
    second=Derivative(("grad_output", "x", "y"), _second_derivative),
    batching=Batching((Fold(shared=("x", "y")),), _unbatched),
)


def cross(
    x: Array, y: Array, axis: int | None = -1, *, out: Array = None, backend: str | None = None
) -> Array:
    """Take the cross product of 3-vectors.

    Parameters
    ----------
    x, y : array_like
        Floating, complex, int32 or int64. They broadcast, and integers wrap.
    axis : int or None
        The axis of length 3, in each operand and in the result. None takes the first such axis,
        and needs operands of equal rank.
    out : array, optional
        Receives the result.
    backend : str, optional
        Overrides `get_backend`.

    Returns
    -------
    array
        With NumPy's promotion of the two dtypes.

    Examples
    --------
    >>> pyops.cross([[1, 0, 0], [0, 0, 2]], [0, 1, 0])
    array([[ 0,  0,  1],
           [-2,  0,  0]])
    """
    return single(CROSS.forward, (x, y), {"axis": axis}, out, backend)


def cross_backward(
    grad_output: Array,
    x: Array,
    y: Array,
    axis: int | None = -1,
    *,
    needs: Needs = None,
    out: Mapping[str, Array] | None = None,
    backend: str | None = None,
) -> CrossGrads:
    """Compute the gradients of `cross`, summed over the axes that were broadcast.

    Parameters
    ----------
    grad_output : array_like
        The gradient of the result.
    x, y, axis, backend
        As in `cross`. The operands must be both real, both complex or both integer.
    needs : str or collection of str, optional
        The wanted ones of ``"x"`` and ``"y"``. The default is both.
    out : mapping, optional
        Arrays that receive gradients, by name.

    Returns
    -------
    CrossGrads
        ``cross(conj(y), grad_output)`` and ``cross(grad_output, conj(x))``.

    Examples
    --------
    >>> pyops.cross_backward([0, 0, 1], [1, 0, 0], [0, 1, 0], needs="x")
    CrossGrads(x=array([1, 0, 0]), y=None)
    """
    return CrossGrads(*gradients(CROSS, (grad_output, x, y), {"axis": axis}, needs, out, backend))
