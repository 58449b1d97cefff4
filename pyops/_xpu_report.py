"""What an emulated card did, as figures, as a table and as a trace."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple


class Event(NamedTuple):
    """One launch, or one copy between host and card."""

    name: str
    kind: str
    """``"launch"`` or ``"host copy"``."""
    dma_bytes: int
    """Moved to and from main memory and L3."""
    matrix_ops: int
    """The matrix engine's multiplications and additions."""
    live_bytes: int
    """Allocated on the card at the time."""
    estimated_seconds: float


def _row(name: str, events: Sequence[Event]) -> str:
    return (
        f"{name:24}{len(events):6}{sum(event.dma_bytes for event in events) / 1e6:12.3f}"
        f"{sum(event.matrix_ops for event in events) / 1e9:14.3f}"
        f"{sum(event.estimated_seconds for event in events) * 1e3:14.3f}"
    )


class Report(NamedTuple):
    """A card's record. It prints as a table. Bytes count main memory and L3 together."""

    events: tuple[Event, ...]
    """Launches and host copies, in order."""
    peak_bytes: int
    live_bytes: int

    @property
    def launches(self) -> list[Event]:
        return [event for event in self.events if event.kind == "launch"]

    @property
    def dma_bytes(self) -> int:
        """The sum over the launches."""
        return sum(launch.dma_bytes for launch in self.launches)

    @property
    def estimated_seconds(self) -> float:
        """The sum over the launches and the host copies."""
        return sum(event.estimated_seconds for event in self.events)

    def __repr__(self) -> str:
        groups: dict[str, list[Event]] = {}
        for event in self.events:
            groups.setdefault(event.name, []).append(event)
        return "\n".join(
            [
                f"{'':24}{'count':>6}{'moved MB':>12}{'matrix Gops':>14}{'estimated ms':>14}",
                *(_row(name, events) for name, events in groups.items()),
                _row("total", self.events),
                f"memory: {self.peak_bytes:,} bytes at the peak, {self.live_bytes:,} live",
            ]
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the events in the Chrome trace format, which Perfetto opens."""
        import json  # Here, to keep it out of the time that `import pyops` takes.

        tracks = {"launch": 1, "host copy": 2}
        trace: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": kind}}
            for kind, track in tracks.items()
        ]
        now = 0.0
        for event in self.events:
            place = {"pid": 1, "tid": tracks[event.kind], "ts": now}
            counts = {"dma_bytes": event.dma_bytes, "matrix_ops": event.matrix_ops}
            duration = event.estimated_seconds * 1e6
            trace.append({"ph": "X", "name": event.name, "dur": duration, "args": counts} | place)
            trace.append({"ph": "C", "name": "memory", "args": {"bytes": event.live_bytes}} | place)
            now += duration
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": trace}, file)
