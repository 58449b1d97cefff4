"""The emulated Kunlun card: its settings, and a report of what it did.

The emulation has not been compared with real hardware, and its times are estimates.
"""

import functools
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from pyops._core.options import checked, choice, integer
from pyops._library import check, ffi, lib, new_sized, text
from pyops._xpu_report import Event, Report

__all__ = ["Card", "Event", "Report", "device"]

_MODELS = {"kunlun1": lib.PYOPS_XPU_KUNLUN1, "kunlun2": lib.PYOPS_XPU_KUNLUN2}
_GEMMS = {"int31": lib.PYOPS_XPU_INT31, "int16": lib.PYOPS_XPU_INT16, "int8": lib.PYOPS_XPU_INT8}


class Card:
    """An emulated card, as `device` gives it. It lasts while it or an array on it is in use."""

    def __init__(self, *options: int) -> None:
        device = ffi.new("int32_t *")
        check(lib.pyops_xpu_open(new_sized("pyops_xpu_options", *options), device))
        self._device: int = device[0]
        weakref.finalize(self, lib.pyops_xpu_close, self._device).atexit = False

    def report(self) -> Report:
        """Take stock of everything that the card has done so far."""
        totals = new_sized("pyops_xpu_report")
        records: Any = ffi.new("pyops_xpu_event[]", 0)
        while True:  # Another thread may add events between two readings.
            check(lib.pyops_xpu_read(self._device, totals, records, len(records)))
            if totals.events == len(records):
                break
            records = ffi.new("pyops_xpu_event[]", totals.events)
        events = tuple(
            Event(
                text(record.name),
                "launch" if record.kind == lib.PYOPS_XPU_LAUNCH else "host copy",
                record.dma_bytes,
                record.matrix_ops,
                record.live_bytes,
                record.estimated_seconds,
            )
            for record in records
        )
        return Report(events, totals.peak_bytes, totals.live_bytes)


_own_card: ContextVar[Card | None] = ContextVar("pyops_xpu_card", default=None)
_open_cards: list[Card] = []


def _code(name: str, word: str, codes: dict[str, int]) -> int:
    return codes[checked("xpu", name, partial(choice, codes), word)]


def _positive(name: str, value: int | None) -> int:
    """Return 0, which stands for the default in C, for None."""
    if value is not None and checked("xpu", name, integer, value) < 1:
        raise ValueError(f"xpu: {name} must be a positive integer, got {value}")
    return int(value or 0)


@contextmanager
def device(
    model: str = "kunlun1",
    gemm: str = "int31",
    memory: int | None = None,
    *,
    fail_allocation: int | None = None,
) -> Iterator[Card]:
    """Run the ``xpu`` calls of a ``with`` block on a new card.

    Threads that have no block of their own use the newest one that is open.

    Parameters
    ----------
    model : {"kunlun1", "kunlun2"}
    gemm : {"int31", "int16", "int8"}
        The integers that the matrix engine multiplies.
    memory : int, optional
        Bytes of main memory, in place of the model's. L3 keeps its size.
    fail_allocation : int, optional
        Refuse the card's n-th allocation, counted from 1, to test how a program copes.

    Examples
    --------
    >>> x = np.ones((1000, 3), np.float32)
    >>> with pyops.xpu.device("kunlun2") as card:
    ...     result = pyops.cross(x, x, backend="xpu")
    >>> [(launch.name, launch.dma_bytes) for launch in card.report().launches]
    [('cross', 36000)]
    """
    card = Card(
        _code("model", model, _MODELS),
        _code("gemm", gemm, _GEMMS),
        True,
        _positive("memory", memory),
        _positive("fail_allocation", fail_allocation),
    )
    token = _own_card.set(card)
    _open_cards.append(card)
    try:
        yield card
    finally:
        _open_cards.remove(card)
        _own_card.reset(token)


@functools.cache
def _card_from_variables(model: str, gemm: str, memory: str) -> Card:
    """Nobody can ask this card for a report, so it keeps no record."""
    if memory and not memory.isdecimal():
        raise ValueError(
            f"xpu: PYOPS_XPU_MEMORY must be a positive integer, in bytes, got {memory!r}"
        )
    return Card(
        _code("PYOPS_XPU_MODEL", model or "kunlun1", _MODELS),
        _code("PYOPS_XPU_GEMM", gemm or "int31", _GEMMS),
        False,
        _positive("PYOPS_XPU_MEMORY", int(memory) if memory else None),
    )


def _current_device() -> int:
    card = _own_card.get() or next(iter(_open_cards[-1:]), None)
    if card is None:
        names = ("PYOPS_XPU_MODEL", "PYOPS_XPU_GEMM", "PYOPS_XPU_MEMORY")
        card = _card_from_variables(*(os.environ.get(name, "") for name in names))
    return card._device
