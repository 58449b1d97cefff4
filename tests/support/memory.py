"""Arrays in every memory layout, placed so that a stray read or write shows.

A buffer lies between two inaccessible pages and touches one of them. Each byte that the array
does not own is poison, which reads as NaN in every floating type and as -1 in the integers.
"""

import ctypes
import mmap

import numpy as np

POISON = 0xFF
LAYOUTS = (
    "contiguous",
    "channels_last",
    "attention",  # channel stride 1, and the batch interleaved within each pixel
    "some_channels",  # channel stride 1 and a gap after each pixel, as RGB within RGBA
    "planar",  # the last axis stored second, as a flow field that serves as a grid
    "fortran",
    "cropped",
    "strided",
    "reversed",
    "misaligned",
    "byte_swapped",
)

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_PROT_NONE = 0


def _axis_order(layout, ndim):
    """Return the axes from the slowest in memory to the fastest."""
    axes = list(range(ndim))
    if layout == "fortran":
        return axes[::-1]
    if ndim > 2 and layout in ("channels_last", "some_channels"):
        return [0, *axes[2:], 1]
    if ndim > 2 and layout == "attention":
        return [*axes[2:], 0, 1]
    if ndim > 2 and layout == "planar":
        return [0, axes[-1], *axes[1:-1]]
    return axes


def _geometry(shape, itemsize, layout):
    """Return the strides in bytes, and the distance from the first byte to past the last."""
    assert layout in LAYOUTS, layout
    strides = [0] * len(shape)
    step = itemsize * (2 if layout == "strided" else 1)
    for depth, axis in enumerate(reversed(_axis_order(layout, len(shape)))):
        strides[axis] = step
        padded = layout in ("cropped", "strided") or (layout == "some_channels" and depth == 0)
        step *= max(shape[axis], 1) + padded
    span = itemsize + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return strides, 0 if 0 in shape else span


class Guarded:
    """A poisoned `array` that ends against a guard page, or else starts against one."""

    def __init__(self, shape, dtype, layout="contiguous", *, at_end=True):
        dtype = np.dtype(dtype).newbyteorder() if layout == "byte_swapped" else np.dtype(dtype)
        strides, span = _geometry(shape, dtype.itemsize, layout)
        page, shift = mmap.PAGESIZE, int(layout == "misaligned")
        usable = -(-max(span + shift, 1) // page) * page
        pages = np.frombuffer(mmap.mmap(-1, usable + 2 * page, flags=mmap.MAP_PRIVATE), np.uint8)
        for guard in (0, page + usable):
            assert _mprotect(pages.ctypes.data + guard, page, _PROT_NONE) == 0
        self.bytes = pages[page:-page]
        self.bytes[:] = POISON
        offset = usable - span - shift if at_end else shift
        self.array = np.ndarray(shape, dtype, self.bytes, offset, strides)
        if layout == "reversed":
            self.array = np.flip(self.array)

    @classmethod
    def copy_of(cls, values, layout="contiguous", *, at_end=True):
        guarded = cls(values.shape, values.dtype, layout, at_end=at_end)
        guarded.array[...] = values
        return guarded

    @classmethod
    def like(cls, result, *, batch=None):
        """Return a buffer in the layout of a dense result, if need be with a longer batch."""
        shape = result.shape if batch is None else (batch, *result.shape[1:])
        return cls(
            shape, result.dtype, "contiguous" if result.flags.c_contiguous else "channels_last"
        )

    def gaps_are_intact(self):
        """Tell whether only the array's own elements were written. This poisons them again."""
        self.array.view(f"V{self.array.itemsize}")[...] = bytes([POISON]) * self.array.itemsize
        return bool((self.bytes == POISON).all())


def arrange(values, layout):
    """Return a guarded copy of `values` in one of the `LAYOUTS`."""
    return Guarded.copy_of(values, layout).array
