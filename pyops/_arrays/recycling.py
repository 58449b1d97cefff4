"""Memory that pyops keeps for later calls.

The system clears fresh memory page by page, which takes longer than most operators do. So large
NumPy results lie in blocks of the CPU backend, which keeps a few once their results are gone.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from pyops._backends import HOST, Context
from pyops._library import check, ffi, lib

_Result = TypeVar("_Result")
_ADDRESS = ffi.typeof("void **")


def release_memory() -> None:
    """Return the memory that pyops keeps for later calls to the system.

    That is the spare blocks on the host, and the unused part of pyops' own pool on each GPU. Arrays
    that are alive keep theirs, and so do the allocators of PyTorch and CuPy.

    Examples
    --------
    >>> pyops.release_memory()
    """
    check(lib.pyops_release_memory())


def make_room(error: MemoryError) -> bool:
    """Release what pyops keeps, and tell whether what raised `error` is worth another try.

    It is not if an emulated card refused, which its error code shows: nothing is kept there.
    """
    if "(xpu " in str(error):
        return False
    release_memory()
    return True


def with_room(allocate: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `allocate`. If memory runs out, release what pyops keeps and call it once more."""
    try:
        return allocate(*arguments)
    except MemoryError as error:
        if not make_room(error):
            raise
    return allocate(*arguments)


def leaser(size: int) -> Callable[[], Any]:
    """Return a function that gives a buffer of `size` bytes, which starts at a cache line."""
    context = Context(HOST)

    def free(memory: Any) -> None:
        if status := lib.pyops_free(context.struct, memory):
            check(status, "free")

    def lease() -> Any:
        memory = ffi.new(_ADDRESS)
        if status := lib.pyops_malloc(context.struct, size, memory):
            check(status, "result")
        return ffi.buffer(ffi.gc(memory[0], free), size)

    return lease
