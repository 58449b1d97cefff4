"""Putting pooled values back where they came from."""

from collections.abc import Collection, Sequence
from typing import Any

from pyops._arrays.view import Array, Shape
from pyops._core.batching import Batching, Shapes
from pyops._core.call import single
from pyops._core.options import Ints
from pyops._core.record import Operator, Options


def _shape(
    input: Shape, kernel_size: Shape, stride: Shape, padding: Shape, output_size: Any, **_: Any
) -> Shape:
    dims = len(kernel_size)
    if output_size is None:
        axes = zip(input[-dims:], kernel_size, stride, padding, strict=True)
        output_size = [(n - 1) * step + kernel - 2 * pad for n, kernel, step, pad in axes]
    return (*input[:-dims], *output_size[-dims:])


def _spatial_size_alone(shapes: Shapes, options: Options) -> tuple[Collection[str], Options]:
    """An `output_size` that is a whole shape would not fit a larger batch."""
    size = options.get("output_size")
    return (), {**options, "output_size": size and size[-options["dims"] :]}


MAX_UNPOOL = Operator(
    "max_unpool",
    _shape,
    input_shape=lambda indices, **_: indices,
    linear=("input",),
    batching=Batching(unbatched=_spatial_size_alone),
    functions={2: "max_unpool2d", 3: "max_unpool3d"},
)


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
    options = {
        "dims": 2,
        "kernel_size": kernel_size,
        "stride": stride,
        "padding": padding,
        "output_size": output_size,
        "check_indices": check_indices,
        "deterministic": deterministic,
    }
    return single(MAX_UNPOOL.forward, (input, indices), options, out, backend)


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
    arrays = (grad_output, indices)
    options = {"dims": 2, "check_indices": check_indices}
    return single(MAX_UNPOOL.backward, arrays, options, out, backend)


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
    options = {
        "dims": 3,
        "kernel_size": kernel_size,
        "stride": stride,
        "padding": padding,
        "output_size": output_size,
        "check_indices": check_indices,
        "deterministic": deterministic,
    }
    return single(MAX_UNPOOL.forward, (input, indices), options, out, backend)


def max_unpool3d_backward(
    grad_output: Array,
    indices: Array,
    *,
    check_indices: bool = True,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Compute the gradient of `max_unpool3d`, as `max_unpool2d_backward` does in 2-D."""
    arrays = (grad_output, indices)
    options = {"dims": 3, "check_indices": check_indices}
    return single(MAX_UNPOOL.backward, arrays, options, out, backend)
