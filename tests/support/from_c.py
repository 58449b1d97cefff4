"""Calls of the C ABI on PyTorch's tensors, without the Python operators in between."""

from pyops._arrays import library_of
from pyops._arrays.view import Tensor
from pyops._library import ffi


def describe(tensor):
    return Tensor(library_of(tensor).view(tensor), ffi.cast("void *", tensor.data_ptr()))


def call_from_c(context, function, options, *tensors):
    described = [None if t is None else describe(t) for t in tensors]
    context.call("C", function, options, *(ffi.NULL if t is None else t.struct for t in described))
