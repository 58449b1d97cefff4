"""Memory for large NumPy results, which is used again once a result is gone.

The system clears fresh memory page by page, which takes longer than most operators do. So the
block under a dead result is kept for the next one of about its size. Only a few such spare blocks
are kept, and they are given up as soon as an allocation fails.

There is no lock, since blocks come back from finalizers and across forks. Each list operation is
atomic, and whoever removes a block from the list owns it.
"""

import mmap
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from pyops._arrays.view import Array

_Result = TypeVar("_Result")

_HUGE_PAGE = 2 << 20
_MOST_SPARE_BYTES = 256 << 20
# A block is longer than its result by this share at most.
_MOST_WASTE = 1 / 12

_spares: list[mmap.mmap] = []  # the oldest first


def lease(size: int) -> Array:
    """Return `size` uninitialized bytes that start at a page."""
    block = _take_spare(size) or with_room(_new_block, size)
    memory = np.frombuffer(block, np.uint8, size)
    weakref.finalize(memory, _keep, block).atexit = False
    return memory


def release_spare_blocks() -> bool:
    """Unmap every spare block, and tell whether there was one."""
    found = bool(_spares)
    _spares.clear()
    return found


def with_room(allocate: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `allocate`. If memory runs out, call it once more without the spare blocks."""
    try:
        return allocate(*arguments)
    except MemoryError:
        if not release_spare_blocks():
            raise
    return allocate(*arguments)


def _spare_bytes() -> int:
    return sum(map(len, _spares[:]))


def _take_spare(size: int) -> mmap.mmap | None:
    for block in _spares[::-1]:
        if 0 <= len(block) - size <= size * _MOST_WASTE:
            with suppress(ValueError):  # Another thread was faster.
                _spares.remove(block)
                return block
    return None


def _new_block(size: int) -> mmap.mmap:
    page = _HUGE_PAGE if -size % _HUGE_PAGE <= size * _MOST_WASTE else mmap.PAGESIZE
    try:
        block = mmap.mmap(-1, size + -size % page, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"could not allocate {size} bytes for a result") from None
    with suppress(OSError):  # The kernel may be built without huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _keep(block: mmap.mmap) -> None:
    if len(block) <= _MOST_SPARE_BYTES:
        _spares.append(block)
        with suppress(IndexError):  # Another thread took the last one.
            while _spare_bytes() > _MOST_SPARE_BYTES:
                del _spares[0]
