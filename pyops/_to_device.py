"""Puts arrays on a device."""

from pyops._arrays import LIBRARIES, adopt
from pyops._arrays.device import DeviceArray, copy_to
from pyops._arrays.view import Array, RefusedError
from pyops._backends import BACKENDS, HOST, Context, default_device, parse
from pyops._library import lib


def to_device(array: Array, backend: str) -> DeviceArray:
    """Copy an array to a backend's device, where it stays between calls.

    Parameters
    ----------
    array : array_like
        On the host or on any device.
    backend : {"cuda", "xpu", "cpu"}

    Returns
    -------
    DeviceArray
        Channels-last if `array` is, and otherwise C-contiguous.

    Examples
    --------
    >>> x = pyops.to_device([1.0, 0.0, 0.0], "cpu")
    >>> y = pyops.to_device([0.0, 1.0, 0.0], "cpu")
    >>> pyops.cross(x, y).numpy()
    array([0., 0., 1.])
    """
    device = default_device(parse("to_device: backend", backend, tuple(BACKENDS)))
    try:
        array = adopt(array)
        library = LIBRARIES[type(array)]
        *_, pointer, array = library.inspect(array)
        view = library.view(array)
    except RefusedError as error:
        raise error.about("to_device", "array") from None
    result = copy_to("to_device", view, pointer, device)
    if view.device != HOST:  # Its owner may reuse the source as soon as this returns.
        Context(view.device).call("to_device", lib.pyops_synchronize)
    return result
