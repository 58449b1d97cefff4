"""The cross product."""

from collections.abc import Mapping
from typing import NamedTuple

from pyops._arrays.view import Array
from pyops._call import Needs, call, gradients, single
from pyops._options import integer
from pyops._plan import Operator


class CrossGrads(NamedTuple):
    """The gradients of `cross`. One that was not asked for is None."""

    x: Array
    y: Array


_FORWARD = Operator("cross", "cross", ("x", "y"))
_BACKWARD = Operator(
    "cross_backward",
    "cross_backward",
    ("grad_output", "x", "y"),
    lambda query: [view.like() for view in query.views[1:]],
)


def _options(caller: str, axis: int | None) -> tuple[bool, int]:
    return (True, 0) if axis is None else (False, integer(caller, "axis", axis))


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
    return call(_FORWARD, (x, y), _options("cross", axis), single(out), backend)[0]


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
    name = _BACKWARD.name
    outs = gradients(name, {"x": x, "y": y}, needs, out)
    return CrossGrads(*call(_BACKWARD, (grad_output, x, y), _options(name, axis), outs, backend))
