"""Max pooling, which makes the indices for unpooling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pyops._arrays.view import Array, View
from pyops._call import NEW, call, single
from pyops._options import Ints, flag, integer, integers, per_axis, window
from pyops._plan import Operator, Query


class _Settings(NamedTuple):
    kernel_size: Ints
    stride: Ints | None
    padding: Ints
    dilation: Ints
    ceil_mode: bool
    check_indices: bool = True

    def options(self, caller: str, dims: int) -> tuple[Any, ...]:
        return (
            dims,
            *window(caller, dims, self.kernel_size, self.stride, self.padding),
            per_axis(caller, "dilation", self.dilation, dims, integer),
            flag(caller, "ceil_mode", self.ceil_mode),
            not flag(caller, "check_indices", self.check_indices),
        )


def _describe_results(query: Query) -> list[View]:
    output = query.layout()
    return [output, output._replace(dtype="int64")]


def _backward_operator(dims: int) -> Operator:
    return Operator(
        f"max_pool{dims}d_backward",
        "max_pool_backward",
        ("grad_output", "indices"),
        lambda query: [query.views[0].like(query.shape, len(query.shape) - dims - 1)],
    )


_FORWARD = {
    dims: Operator(f"max_pool{dims}d", "max_pool", ("input",), _describe_results) for dims in (2, 3)
}
_BACKWARD = {dims: _backward_operator(dims) for dims in (2, 3)}


def _forward(
    dims: int,
    input: Array,
    settings: _Settings,
    return_indices: bool,
    out: Any,
    backend: str | None,
) -> Any:
    operator = _FORWARD[dims]
    options = settings.options(operator.name, dims)
    if not flag(operator.name, "return_indices", return_indices):
        return call(operator, (input,), options, (*single(out), None), backend)[0]
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(f"{operator.name}: out must be a pair of arrays with return_indices=True")
    outs = (NEW, NEW) if out is None else single(out[0]) + single(out[1])
    return tuple(call(operator, (input,), options, outs, backend))


def _backward(
    dims: int,
    arrays: tuple[Array, Array],
    input_shape: Sequence[int],
    settings: _Settings,
    out: Array,
    backend: str | None,
) -> Array:
    operator = _BACKWARD[dims]
    shape = integers(operator.name, "input_shape", input_shape)
    options = settings.options(operator.name, dims)
    return call(operator, arrays, options, single(out), backend, shape)[0]


def max_pool2d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """Take the maximum of each window. The first maximum wins, and a NaN wins over numbers.

    Parameters
    ----------
    input : array_like, (N, C, H, W) or (C, H, W)
        Floating, int32 or int64.
    kernel_size, stride, padding, dilation : int, or one for each axis
        `stride` defaults to `kernel_size`. Every window must hold an element of the input.
    ceil_mode : bool
        Keep a last window that reaches past the padding.
    return_indices : bool
        Also return where each maximum lies, as a flat int64 index within its plane.
    out : array, optional
        Receives the result. With `return_indices` it is a pair.
    backend : str, optional
        Overrides `get_backend`.

    Returns
    -------
    array, or a pair of values and indices

    Examples
    --------
    >>> pyops.max_pool2d([[[1, 5, 2, 0], [3, 4, 7, 7]]], 2, return_indices=True)
    (array([[[5, 7]]]), array([[[1, 6]]]))
    """
    settings = _Settings(kernel_size, stride, padding, dilation, ceil_mode)
    return _forward(2, input, settings, return_indices, out, backend)


def max_pool2d_backward(
    grad_output: Array,
    indices: Array,
    input_shape: Sequence[int],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    check_indices: bool = True,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Compute the gradient of `max_pool2d`.

    Parameters
    ----------
    grad_output : array_like
        The gradient of the values.
    indices : array_like
        As `max_pool2d` returned them, in int32 or int64.
    input_shape : sequence of int
    kernel_size, stride, padding, dilation, ceil_mode, out, backend
        As in `max_pool2d`.
    check_indices : bool
        Raise IndexError for an index outside its own window. If False, such an index is skipped,
        and a call on a GPU does not wait.

    Examples
    --------
    >>> pyops.max_pool2d_backward([[[10, 20]]], [[[1, 6]]], (1, 2, 4), 2)
    array([[[ 0, 10,  0,  0],
            [ 0,  0, 20,  0]]])
    """
    settings = _Settings(kernel_size, stride, padding, dilation, ceil_mode, check_indices)
    return _backward(2, (grad_output, indices), input_shape, settings, out, backend)


def max_pool3d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """Pool (N, C, D, H, W) or (C, D, H, W) volumes as `max_pool2d` does images.

    Examples
    --------
    >>> pyops.max_pool3d(np.arange(8).reshape(1, 2, 2, 2), 2)
    array([[[[7]]]])
    """
    settings = _Settings(kernel_size, stride, padding, dilation, ceil_mode)
    return _forward(3, input, settings, return_indices, out, backend)


def max_pool3d_backward(
    grad_output: Array,
    indices: Array,
    input_shape: Sequence[int],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    check_indices: bool = True,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Compute the gradient of `max_pool3d`, as `max_pool2d_backward` does in 2-D."""
    settings = _Settings(kernel_size, stride, padding, dilation, ceil_mode, check_indices)
    return _backward(3, (grad_output, indices), input_shape, settings, out, backend)
