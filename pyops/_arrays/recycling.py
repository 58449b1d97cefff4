"""Memory for large NumPy results, which is used again once a result is gone.

The system clears fresh memory page by page, which takes longer than most operators do. So the
block under a dead result is kept for the next one of about its size. Spare blocks are offered to
the system, which takes their pages whenever it runs short, and they make way for new blocks:
results and spares together exceed the most that results have taken at one time by 256 MB at most.

There is no lock, since blocks come back from finalizers and across forks. Each list operation is
atomic, and whoever removes a block from the list owns it.
"""

import mmap
import os
import weakref
from contextlib import suppress

import numpy as np

from pyops._arrays.view import Array

_HUGE_PAGE = 2 << 20
_MOST_SPARE_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 8
# So much may stay spare beside a new block, or calls of a few sizes in turn would never reuse any.
_KEPT_BYTES = 256 << 20

_spares: list[mmap.mmap] = []  # the oldest first


def lease(size: int) -> Array:
    """Return `size` uninitialized bytes that start at a page."""
    length = size + -size % _HUGE_PAGE
    block = _take_spare(length) or _new_block(length)
    memory = np.frombuffer(block, np.uint8, size)
    weakref.finalize(memory, _keep, block).atexit = False
    return memory


def drop_spares(size: int = _MOST_SPARE_BYTES) -> None:
    """Unmap the oldest spare blocks until `size` bytes are gone, or all of them."""
    with suppress(IndexError):
        while size > 0:
            size -= len(_spares.pop(0))


def _spare_bytes() -> int:
    return sum(map(len, _spares[:]))


def _take_spare(length: int) -> mmap.mmap | None:
    for block in _spares[::-1]:
        if length <= len(block) <= length * 9 // 8:
            with suppress(ValueError):  # Another thread was faster.
                _spares.remove(block)
                return block
    return None


def _new_block(length: int) -> mmap.mmap:
    drop_spares(min(length, _spare_bytes() - _KEPT_BYTES))
    try:
        block = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        if not _spares:
            raise MemoryError(f"could not allocate {length} bytes for a result") from None
        drop_spares()
        return _new_block(length)
    _advise(block, "MADV_HUGEPAGE")
    return block


def _keep(block: mmap.mmap) -> None:
    if len(block) <= _MOST_SPARE_BYTES:
        _advise(block, "MADV_FREE")
        _spares.append(block)
        drop_spares(_spare_bytes() - _MOST_SPARE_BYTES)


def _advise(block: mmap.mmap, advice: str) -> None:
    with suppress(AttributeError, OSError):  # Not every system knows every advice.
        block.madvise(getattr(mmap, advice))
