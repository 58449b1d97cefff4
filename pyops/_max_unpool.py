"""Putting pooled values back where they came from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pyops._arrays.view import Array, View
from pyops._call import call, single
from pyops._options import Ints, flag, integers, window
from pyops._plan import Operator, Query


class _Settings(NamedTuple):
    kernel_size: Ints = 1
    stride: Ints | None = None
    padding: Ints = 0
    output_size: Sequence[int] | None = None
    check_indices: bool = True
    deterministic: bool = False

    def options(self, caller: str, dims: int) -> tuple[Any, ...]:
        size = () if self.output_size is None else integers(caller, "output_size", self.output_size)
        if self.output_size is not None and not dims <= len(size) <= dims + 2:
            raise ValueError(
                f"{caller}: output_size must be the spatial size or the whole shape, got {size}"
            )
        return (
            dims,
            *window(caller, dims, self.kernel_size, self.stride, self.padding),
            size,
            len(size),
            not flag(caller, "check_indices", self.check_indices),
            flag(caller, "deterministic", self.deterministic),
        )


def _backward_operator(dims: int) -> Operator:
    def describe(query: Query) -> list[View]:
        grad_output, indices = query.views
        return [grad_output.like(indices.shape, len(indices.shape) - dims - 1)]

    name = f"max_unpool{dims}d_backward"
    return Operator(name, "max_unpool_backward", ("grad_output", "indices"), describe)


_FORWARD = {
    dims: Operator(f"max_unpool{dims}d", "max_unpool", ("input", "indices")) for dims in (2, 3)
}
_BACKWARD = {dims: _backward_operator(dims) for dims in (2, 3)}


def _run(
    operator: Operator,
    dims: int,
    arrays: tuple[Array, Array],
    settings: _Settings,
    out: Array,
    backend: str | None,
) -> Array:
    return call(operator, arrays, settings.options(operator.name, dims), single(out), backend)[0]


def max_unpool2d(
    input: Array,
    indices: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
    *,
    check_indices: bool = True,
    deterministic: bool = False,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Put values at their indices in larger planes of zeros.

    Parameters
    ----------
    input : array_like, (N, C, H, W) or (C, H, W)
        Floating, int32 or int64.
    indices : array_like
        int32 or int64, with the shape of `input`. Each is flat within one plane of the result.
    kernel_size, stride, padding : int, or one for each axis
        Those of the pooling. `stride` defaults to `kernel_size`.
    output_size : sequence of int, optional
        The spatial size or the whole shape. The default is
        ``(n - 1) * stride + kernel_size - 2 * padding``.
    check_indices : bool
        Raise IndexError for an index outside the plane. If False, such an index is skipped, and a
        call on a GPU does not wait.
    deterministic : bool
        Let the last of duplicate indices win on ``cuda`` too.
    out : array, optional
        Receives the result.
    backend : str, optional
        Overrides `get_backend`.

    Returns
    -------
    array
        With the dtype of `input`, and channels-last if that is.

    Examples
    --------
    >>> pyops.max_unpool2d([[[5, 7]]], [[[1, 6]]], 2)
    array([[[0, 5, 0, 0],
            [0, 0, 7, 0]]])
    """
    settings = _Settings(kernel_size, stride, padding, output_size, check_indices, deterministic)
    return _run(_FORWARD[2], 2, (input, indices), settings, out, backend)


def max_unpool2d_backward(
    grad_output: Array,
    indices: Array,
    *,
    check_indices: bool = True,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Compute the gradient of `max_unpool2d`: a gather, so each duplicate index receives it.

    Parameters
    ----------
    grad_output : array_like
        The gradient of the result.
    indices, check_indices, out, backend
        As in `max_unpool2d`. An index that is skipped has a gradient of 0.

    Examples
    --------
    >>> pyops.max_unpool2d_backward(np.arange(8.0).reshape(1, 2, 4), [[[1, 6]]])
    array([[[1., 6.]]])
    """
    settings = _Settings(check_indices=check_indices)
    return _run(_BACKWARD[2], 2, (grad_output, indices), settings, out, backend)


def max_unpool3d(
    input: Array,
    indices: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
    *,
    check_indices: bool = True,
    deterministic: bool = False,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Unpool (N, C, D, H, W) or (C, D, H, W) volumes as `max_unpool2d` does images.

    Examples
    --------
    >>> pyops.max_unpool3d([[[[9]]]], [[[[6]]]], 2).ravel()
    array([0, 0, 0, 0, 0, 0, 9, 0])
    """
    settings = _Settings(kernel_size, stride, padding, output_size, check_indices, deterministic)
    return _run(_FORWARD[3], 3, (input, indices), settings, out, backend)


def max_unpool3d_backward(
    grad_output: Array,
    indices: Array,
    *,
    check_indices: bool = True,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Compute the gradient of `max_unpool3d`, as `max_unpool2d_backward` does in 2-D."""
    settings = _Settings(check_indices=check_indices)
    return _run(_BACKWARD[3], 3, (grad_output, indices), settings, out, backend)
