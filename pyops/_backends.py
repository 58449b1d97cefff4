"""Which backend a call runs on, and what each can do here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from pyops import xpu
from pyops._library import BackendError, check, ffi, lib, new_sized, text

BACKENDS = {
    "cpu": lib.PYOPS_BACKEND_CPU,
    "cuda": lib.PYOPS_BACKEND_CUDA,
    "xpu": lib.PYOPS_BACKEND_XPU,
}
DEVICE_TYPES = {
    "cpu": lib.PYOPS_DEVICE_CPU,
    "cuda": lib.PYOPS_DEVICE_CUDA,
    "xpu": lib.PYOPS_DEVICE_XPU,
}
_CHOICES = (*BACKENDS, "auto")

# The dict behind os.environ, whose own get() would take a fifth of a small call's time.
_environment: dict[bytes, bytes] = vars(os.environ)["_data"]

_chosen: ContextVar[str | None] = ContextVar("pyops_backend", default=None)


class Device(NamedTuple):
    backend: str
    id: int

    def __str__(self) -> str:
        return f"{self.backend}:{self.id}"


HOST = Device("cpu", 0)


class BackendInfo(NamedTuple):
    """What `backend_info` returns."""

    name: str
    available: bool
    reason: str
    """Why the backend is not available, and otherwise empty."""
    instruction_set: str
    threads: int
    """The most host threads that a call would use now."""
    devices: tuple[str, ...]


def parse(subject: str, name: object, valid: tuple[str, ...] = _CHOICES) -> str:
    if isinstance(name, str) and name.lower() in valid:
        return name.lower()
    raise ValueError(f"{subject} must be one of {', '.join(map(repr, valid))}, got {name!r}")


def choose(caller: str, backend: str | None) -> str:
    """Apply the order of precedence: the argument, the block, the variable."""
    if backend is not None:
        if type(backend) is str and backend in _CHOICES:
            return backend
        return parse(f"{caller}: backend", backend)
    if chosen := _chosen.get():
        return chosen
    variable = _environment.get(b"PYOPS_BACKEND")
    return parse(f"{caller}: PYOPS_BACKEND", os.fsdecode(variable)) if variable else "auto"


def default_device(backend: str) -> Device:
    """The device that host arrays are sent to."""
    return Device(backend, xpu._current_device() if backend == "xpu" else 0)


def cpu_isa() -> bytes:
    return _environment.get(b"PYOPS_CPU_ISA", b"")


class Context:
    """A pyops_context, with the string that it points to."""

    def __init__(self, device: Device, stream: int = 0) -> None:
        self._isa = ffi.new("char[]", cpu_isa())
        self.struct: Any = new_sized(
            "pyops_context",
            BACKENDS[device.backend],
            device.id,
            ffi.cast("void *", stream),
            self._isa,
        )

    def call(self, name: str, function: Any, *arguments: Any) -> None:
        check(function(self.struct, *arguments), name)


def get_backend() -> str:
    """Name the current choice: that of `use_backend`, else ``PYOPS_BACKEND``, else ``"auto"``.

    ``"auto"`` computes where the data lives.
    """
    return choose("get_backend", None)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose the backend within a ``with`` block, for this thread or task.

    Parameters
    ----------
    name : {"cpu", "cuda", "xpu", "auto"}
        In any letter case. A call's own ``backend=`` still comes first.

    Examples
    --------
    >>> with pyops.use_backend("CPU"):
    ...     pyops.get_backend()
    'cpu'
    """
    token = _chosen.set(parse("use_backend: name", name))
    try:
        yield
    finally:
        _chosen.reset(token)


def backend_info(name: str) -> BackendInfo:
    """Describe a backend, or say why it cannot run.

    Parameters
    ----------
    name : {"cpu", "cuda", "xpu"}

    Examples
    --------
    >>> pyops.backend_info("cpu").available
    True
    """
    name = parse("backend_info: name", name, tuple(BACKENDS))
    info = new_sized("pyops_backend_info")
    try:
        device = default_device(name)
    except BackendError:  # A build without the XPU opens no card, and its description says why.
        device = Device(name, 0)
    Context(device).call("backend_info", lib.pyops_describe_backend, info)
    return BackendInfo(
        name,
        bool(info.available),
        text(info.reason),
        text(info.instruction_set),
        info.threads,
        tuple(text(info.devices).splitlines()),
    )


def available_backends() -> list[str]:
    """List the backends that can run on this machine.

    Examples
    --------
    >>> "cpu" in pyops.available_backends()
    True
    """
    return [name for name in BACKENDS if backend_info(name).available]


# The CPU module makes forking safe, so it has to be there before any fork. Whatever stops it from
# loading is raised by the first call that needs it.
lib.pyops_describe_backend(ffi.NULL, new_sized("pyops_backend_info"))
