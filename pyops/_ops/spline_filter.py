"""The prefilter that turns an image into the coefficients of its B-spline."""

from collections.abc import Collection, Sequence
from typing import Any

from pyops._arrays.view import Array, Shape
from pyops._core.batching import Batching, Shapes
from pyops._core.call import single
from pyops._core.record import Apply, Arrays, Derivative, Made, Operator, Options


def _shape(input: Shape, **_: Any) -> Shape:
    return input


def _input_shape(grad_output: Shape, **_: Any) -> Shape:
    return grad_output


def _second_derivative(apply: Apply, made: Made, upstream: Arrays) -> Arrays:
    """The operator is linear, so its backward's backward is itself."""
    filtered = apply(SPLINE_FILTER.forward, {"input": upstream["input"]}, made.options, ["output"])
    return {"grad_output": filtered["output"]}


def _unbatched(shapes: Shapes, options: Options) -> tuple[Collection[str], Options]:
    """The first axis serves as the batch, unless it is filtered."""
    axes, rank = options["axes"], len(shapes["input"])
    if axes is None or (rank > 0 and all(axis % rank for axis in axes)):
        return (), options
    later = tuple(axis % rank + 1 for axis in axes)
    return shapes.keys(), {**options, "axes": later}


SPLINE_FILTER = Operator(
    "spline_filter",
    _shape,
    input_shape=_input_shape,
    linear=("input",),
    second=Derivative((), _second_derivative),
    batching=Batching(unbatched=_unbatched),
    floating=True,
)


def spline_filter(
    input: Array,
    order: int = 3,
    padding_mode: str = "reflection",
    align_corners: bool = False,
    *,
    axes: Sequence[int] | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Compute the coefficients of the B-spline that passes through an image's values.

    ``mode="spline"`` does this on every call of `grid_sample`, `warp` and `resize`. To sample one
    image often, filter it once, and give them the coefficients with ``prefilter=False`` and the
    same `order`, `padding_mode` and `align_corners`.

    Parameters
    ----------
    input : array_like, (N, C, ...), or any shape if `axes` is given
        Floating, or an 8- or 16-bit integer.
    order : {3, 2, 4, 5}
        The degree of the spline's pieces.
    padding_mode : {"reflection", "wrap"}
        How the image goes on past its edges. `resize` reflects.
    align_corners : bool
        Whether it is reflected about the centres of the outermost pixels, rather than their edges.
    axes : sequence of int, optional
        The axes to filter. By default, all after the first two.
    out : array, optional
        Receives the result.
    backend : str, optional
        Overrides `get_backend`.

    Returns
    -------
    array
        With the shape of `input`, and channels-last if that is. It has the dtype of a floating
        input, and is float32 otherwise. A value that is not finite spoils the coefficients up to 28
        pixels away along each axis, or 58 in float64.

    Examples
    --------
    >>> pyops.spline_filter([0, 1, 4, 1, 0], axes=[0], padding_mode="wrap").round(9) + 0
    array([0., 0., 6., 0., 0.])
    """
    options = {
        "order": order,
        "padding_mode": padding_mode,
        "align_corners": align_corners,
        "axes": axes,
    }
    return single(SPLINE_FILTER.forward, (input,), options, out, backend)


def spline_filter_backward(
    grad_output: Array,
    order: int = 3,
    padding_mode: str = "reflection",
    align_corners: bool = False,
    *,
    axes: Sequence[int] | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Compute the gradient of `spline_filter`. It has the same bits on every run.

    Parameters
    ----------
    grad_output : array_like
        The gradient of the coefficients. Floating.
    order, padding_mode, align_corners, axes, out, backend
        As in `spline_filter`.

    Returns
    -------
    array
        With the shape and dtype of `grad_output`, and channels-last if that is.

    Examples
    --------
    >>> pyops.spline_filter_backward([1, 0], align_corners=True, axes=[0])
    array([ 2., -1.])
    """
    options = {
        "order": order,
        "padding_mode": padding_mode,
        "align_corners": align_corners,
        "axes": axes,
    }
    return single(SPLINE_FILTER.backward, (grad_output,), options, out, backend)
