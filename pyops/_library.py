"""libpyops, and the exceptions that its statuses become."""

import os
from typing import Any, NoReturn

import _pyops

FOLDER: str = os.path.dirname(_pyops.__spec__.origin)
ffi: Any = _pyops.ffi


def open_library(name: str) -> Any:
    path = os.path.join(FOLDER, name)
    if not os.path.exists(path):
        raise ImportError(f"this build of pyops has no {name}; `pip install .` builds all of it")
    return ffi.dlopen(path)


lib = open_library("libpyops.so")


class BackendError(RuntimeError):
    """A backend is missing, or its device has failed."""

    __module__ = "pyops"


EXCEPTIONS = {
    lib.PYOPS_ERROR_VALUE: ValueError,
    lib.PYOPS_ERROR_TYPE: TypeError,
    lib.PYOPS_ERROR_INDEX: IndexError,
    lib.PYOPS_ERROR_MEMORY: MemoryError,
    lib.PYOPS_ERROR_UNSUPPORTED: NotImplementedError,
    lib.PYOPS_ERROR_BACKEND: BackendError,
}


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


VERSION = text(lib.pyops_version())


def fail(status: int, name: str | None = None) -> NoReturn:
    """Raise this thread's last failure, under `name` in place of the C function's own."""
    message = text(lib.pyops_last_error())
    raise EXCEPTIONS[status](f"{name}:{message.partition(':')[2]}" if name else message)


def check(status: int, name: str | None = None) -> None:
    if status:
        fail(status, name)


def new_sized(struct: str, *fields: Any) -> Any:
    """Make a struct that begins with its own size."""
    return ffi.new(f"{struct} *", (ffi.sizeof(struct), *fields))
