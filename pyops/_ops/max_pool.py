"""Max pooling, which makes the indices for unpooling."""

from collections.abc import Sequence
from typing import Any

from pyops._arrays.view import Array, Shape
from pyops._core.batching import Batching
from pyops._core.call import NEW, call, single
from pyops._core.options import Ints, checked, flag
from pyops._core.record import Apply, Arrays, Derivative, Made, Operator, Options
from pyops._ops.max_unpool import MAX_UNPOOL


def _shape(
    input: Shape,
    kernel_size: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    ceil_mode: bool,
    **_: Any,
) -> Shape:
    def windows(n: int, kernel: int, step: int, pad: int, spacing: int) -> int:
        beyond = 2 * pad - spacing * (kernel - 1) - 1  # where the last window may start, less n
        if ceil_mode:  # It may reach past the padding, but must not start in it.
            beyond = min(beyond + step - 1, pad - 1)
        return (n + beyond) // step + 1

    dims = len(kernel_size)
    return (*input[:-dims], *map(windows, input[-dims:], kernel_size, stride, padding, dilation))


def _second_derivative(apply: Apply, made: Made, upstream: Arrays) -> Arrays:
    """The backward pass scatters to the indices, so its own gathers from them."""
    arrays = {"grad_output": upstream["input"], **made.saved}
    return {"grad_output": apply(MAX_UNPOOL.backward, arrays, made.options, ["input"])["input"]}


MAX_POOL = Operator(
    "max_pool",
    _shape,
    second=Derivative(("indices",), _second_derivative),
    batching=Batching(),
    functions={2: "max_pool2d", 3: "max_pool3d"},
)


def _pool(
    input: Array, options: Options, return_indices: bool, out: Any, backend: str | None
) -> Any:
    step = MAX_POOL.forward
    caller = step.title(options)
    if not checked(caller, "return_indices", flag, return_indices):
        return call(step, (input,), options, (NEW if out is None else out, None), backend)[0]
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(f"{caller}: out must be a pair of arrays with return_indices=True")
    outs = tuple(NEW if array is None else array for array in out or (None, None))
    return tuple(call(step, (input,), options, outs, backend))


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
    options = {
        "dims": 2,
        "kernel_size": kernel_size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
    }
    return _pool(input, options, return_indices, out, backend)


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
    options = {
        "dims": 2,
        "input_shape": input_shape,
        "kernel_size": kernel_size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
        "check_indices": check_indices,
    }
    return single(MAX_POOL.backward, (grad_output, indices), options, out, backend)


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
    options = {
        "dims": 3,
        "kernel_size": kernel_size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
    }
    return _pool(input, options, return_indices, out, backend)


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
    options = {
        "dims": 3,
        "input_shape": input_shape,
        "kernel_size": kernel_size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
        "check_indices": check_indices,
    }
    return single(MAX_POOL.backward, (grad_output, indices), options, out, backend)
