"""Bilinear and trilinear resizing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pyops._arrays.view import Array
from pyops._call import call, single
from pyops._library import lib
from pyops._options import Floats, Ints, flag, integer, integers, per_axis, real
from pyops._plan import Operator

NAMES = {2: "upsample_bilinear", 3: "upsample_trilinear"}
_FORWARD = {
    dims: Operator(name, "upsample", ("input",), floating=("input",))
    for dims, name in NAMES.items()
}
_BACKWARD = {
    dims: Operator(
        f"{name}_backward",
        "upsample_backward",
        ("grad_output",),
        lambda query: [query.views[0].like(query.shape)],
        floating=("grad_output",),
    )
    for dims, name in NAMES.items()
}


class _Settings(NamedTuple):
    size: Ints | None
    scale_factor: Floats | None
    scales: Floats | None
    align_corners: bool

    def options(self, caller: str, dims: int) -> tuple[Any, ...]:
        given = [index for index in range(3) if self[index] is not None]
        if len(given) != 1:
            raise ValueError(
                f"{caller}: exactly one of size, scale_factor and scales must set the size, "
                f"got {' and '.join(self._fields[index] for index in given) or 'none'}"
            )
        align = flag(caller, "align_corners", self.align_corners)
        name, value = self._fields[given[0]], self[given[0]]
        if name == "size":
            return dims, lib.PYOPS_RESIZE_SIZE, align, per_axis(caller, name, value, dims, integer)
        resize = lib.PYOPS_RESIZE_SCALES if name == "scales" else lib.PYOPS_RESIZE_SCALE_FACTOR
        return dims, resize, align, (), per_axis(caller, name, value, dims, real)


def _forward(
    dims: int, input: Array, settings: _Settings, out: Array, backend: str | None
) -> Array:
    operator = _FORWARD[dims]
    return call(operator, (input,), settings.options(operator.name, dims), single(out), backend)[0]


def _backward(
    dims: int,
    grad_output: Array,
    input_shape: Sequence[int],
    settings: _Settings,
    out: Array,
    backend: str | None,
) -> Array:
    operator = _BACKWARD[dims]
    shape = integers(operator.name, "input_shape", input_shape)
    if settings.scale_factor is None and settings.scales is None:
        settings = _Settings(0, None, None, settings.align_corners)  # That size is never read.
    options = settings.options(operator.name, dims)
    return call(operator, (grad_output,), options, single(out), backend, shape)[0]


def upsample_bilinear(
    input: Array,
    size: Ints | None = None,
    scale_factor: Floats | None = None,
    align_corners: bool = True,
    *,
    scales: Floats | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Resize images, up or down, with no antialiasing.

    Exactly one of `size`, `scale_factor` and `scales` sets the size. Each is one number, or one
    for each spatial axis. An axis whose size does not change is copied.

    Parameters
    ----------
    input : array_like, (N, C, H, W)
    size : int or sequence of int, optional
    scale_factor : float or sequence of float, optional
        Gives ``floor(n * scale_factor)`` in float64, as in PyTorch.
    align_corners : bool
        Whether the centres of the outermost pixels line up, rather than their edges. PyTorch's
        ``interpolate`` has the opposite default.
    scales : float or sequence of float, optional
        Gives ``trunc(n * scales)`` in float32, as in Caffe2 and ONNX Runtime.
    out : array, optional
        Receives the result.
    backend : str, optional
        Overrides `get_backend`.

    Returns
    -------
    array, (N, C, Ho, Wo)
        With the dtype of `input`, and channels-last if that is.

    Examples
    --------
    >>> pyops.upsample_bilinear([[[[0, 3]]]], (1, 4))
    array([[[[0., 1., 2., 3.]]]])
    >>> pyops.upsample_bilinear([[[[0, 3]]]], (1, 4), align_corners=False)
    array([[[[0.  , 0.75, 2.25, 3.  ]]]])
    """
    return _forward(2, input, _Settings(size, scale_factor, scales, align_corners), out, backend)


def upsample_bilinear_backward(
    grad_output: Array,
    input_shape: Sequence[int],
    *,
    scale_factor: Floats | None = None,
    align_corners: bool = True,
    scales: Floats | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Compute the gradient of `upsample_bilinear`.

    Parameters
    ----------
    grad_output : array_like
        The gradient of the result.
    input_shape : sequence of int
        (N, C, H, W).
    scale_factor, align_corners, scales, out, backend
        As in `upsample_bilinear`. Leave both scales out if that call was given a size.

    Returns
    -------
    array
        With the dtype of `grad_output`, and channels-last if that is.

    Examples
    --------
    >>> pyops.upsample_bilinear_backward(np.ones((1, 1, 1, 10)), (1, 1, 1, 2))
    array([[[[5., 5.]]]])
    """
    settings = _Settings(None, scale_factor, scales, align_corners)
    return _backward(2, grad_output, input_shape, settings, out, backend)


def upsample_trilinear(
    input: Array,
    size: Ints | None = None,
    scale_factor: Floats | None = None,
    align_corners: bool = True,
    *,
    scales: Floats | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Resize (N, C, D, H, W) volumes as `upsample_bilinear` does images.

    Examples
    --------
    >>> pyops.upsample_trilinear(np.ones((1, 1, 2, 3, 4)), scale_factor=2).shape
    (1, 1, 4, 6, 8)
    """
    return _forward(3, input, _Settings(size, scale_factor, scales, align_corners), out, backend)


def upsample_trilinear_backward(
    grad_output: Array,
    input_shape: Sequence[int],
    *,
    scale_factor: Floats | None = None,
    align_corners: bool = True,
    scales: Floats | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Compute the gradient of `upsample_trilinear`, as `upsample_bilinear_backward` does in 2-D."""
    settings = _Settings(None, scale_factor, scales, align_corners)
    return _backward(3, grad_output, input_shape, settings, out, backend)
