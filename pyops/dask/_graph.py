"""Computes single chunks of a Dask array from within a task.

Dask's own `compute` takes time for every chunk of an array, however few are asked for, and forgets
what it has computed. Here a task is looked up by its key, and results are shared between the
threads of a process: the latest ones in memory, and those that keep being needed in a file.
"""

import mmap
import pickle
import shutil
import sys
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import IO, Any

import dask
import dask.array as da
import dask.core
import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import MaterializedLayer
from dask.sizeof import sizeof
from dask.typing import Key

_MEMORY_BYTES = 128 << 20
_MOST_COMPUTATIONS = 3


class Graph:
    """The tasks of an array. Those of blockwise layers are made only when they are asked for."""

    def __init__(self, array: da.Array) -> None:
        self._blockwise: dict[Key, Blockwise] = {}
        self._listed: dict[Key, Any] = {}
        for layer in array.dask.layers.values():
            if isinstance(layer, Blockwise):
                self._blockwise[layer.output] = layer
            else:
                self._listed.update(
                    layer.mapping if isinstance(layer, MaterializedLayer) else layer
                )
        self.futures: dict[Key, Any] = {}
        """What exists only in the memory of a cluster's workers."""
        if distributed := sys.modules.get("distributed"):
            arguments = [layer.indices for layer in self._blockwise.values()]
            found = distributed.futures_of([self._listed, arguments])
            self.futures = {future.key: future for future in found}

    def _layer_of(self, key: object) -> Blockwise | None:
        return self._blockwise.get(key[0]) if type(key) is tuple and key else None

    def __contains__(self, key: object) -> bool:
        return key in self._listed or key in self.futures or self._layer_of(key) is not None

    def __getitem__(self, key: Key) -> Any:
        if key in self.futures:
            return (_fetch, _Quoted(self.futures[key]))
        layer = self._layer_of(key)
        return self._listed[key] if layer is None else layer.cull({key}, ())[0][key]

    def waiting(self) -> AbstractContextManager[Any]:
        """Give up the task's place on its worker, which the futures may be waiting for."""
        if self.futures:
            import distributed

            try:
                distributed.get_worker()
            except ValueError:  # A local scheduler has no places to give up.
                return nullcontext()
            return distributed.worker_client()
        return nullcontext()


@dataclass
class _Quoted:
    """Hides a future from Dask, which would take it for a dependency."""

    future: Any


def _fetch(quoted: _Quoted) -> Any:
    import distributed

    client = distributed.get_client()
    # A future that was unpickled knows only its key, so a task has to ask for its value.
    return client.submit(lambda value: value, quoted.future, pure=False).result()


class _Spill:
    """Arrays in a nameless temporary file, which takes at most half of the disk's free space."""

    def __init__(self) -> None:
        self._folder = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
        self._file: IO[bytes] | None = None
        self._places: dict[Key, list[slice]] = {}
        self._lock = threading.Lock()

    def __contains__(self, key: Key) -> bool:
        return key in self._places

    def add(self, key: Key, array: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        header = pickle.dumps(array, protocol=5, buffer_callback=buffers.append)
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            if self._file.tell() + 2 * array.nbytes > shutil.disk_usage(self._folder).free:
                return
            places = []
            for part in memoryview(header), *(buffer.raw() for buffer in buffers):
                start = self._file.tell()
                places.append(slice(start, start + self._file.write(part)))
            self._file.flush()
            self._places[key] = places

    def __getitem__(self, key: Key) -> Any:
        """Map an array, so that only the pages that a task looks at are read."""
        assert self._file
        memory = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        header, *buffers = (memory[place] for place in self._places[key])
        return pickle.loads(header, buffers=buffers)

    def __del__(self) -> None:
        if self._file:
            self._file.close()


@dataclass
class _Record:
    """What has happened to one key. Its lock makes threads wait for each other's work."""

    first_asker: Key | None
    shared: bool = False
    computations: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Results:
    """The values of a graph's keys, each of which is computed a few times at most."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._records: dict[Key, _Record] = {}
        self._recent: OrderedDict[Key, tuple[Any, int]] = OrderedDict()  # with sizes; oldest first
        self._recent_bytes = 0
        self._recent_lock = threading.Lock()
        self._spill = _Spill()
        self._kept: dict[Key, Any] = {}  # what is no array, such as a mean or an open file

    def __reduce__(self) -> tuple[Any, ...]:
        return Results, (self._graph,)

    def __getitem__(self, key: Key) -> Any:
        # Recursion on a stack of its own, since chains of tasks can be thousands long.
        stack, value = [self._evaluate(key, None)], None
        try:
            while stack:
                try:
                    stack.append(stack[-1].send(value))
                    value = None
                except StopIteration as finished:
                    stack.pop()
                    value = finished.value
        finally:
            for pending in stack:
                pending.close()
        return value

    def _evaluate(self, key: Key, asker: Key | None) -> Generator[Any, Any, Any]:
        """Return a key's value. For each input, yield an evaluation and be sent its result."""
        record = self._records.setdefault(key, _Record(asker))
        with record.lock:
            # What only one other task reads need not be kept for good: that task's result is.
            record.shared |= asker is None or asker != record.first_asker
            with self._recent_lock:
                if key in self._recent:
                    self._recent.move_to_end(key)
                    return self._recent[key][0]
            if key in self._kept:
                return self._kept[key]
            if key in self._spill:
                return self._spill[key]

            task, inputs = self._graph[key], {}
            for name in dask.core.keys_in_tasks(self._graph, [task]):  # type: ignore[arg-type]
                inputs[name] = yield self._evaluate(name, key)
            value = dask.core.get({key: task}, [key], inputs)[0]
            if dask.core.istask(task):
                record.computations += 1
                self._remember(key, value, record)
            return value

    def _remember(self, key: Key, value: Any, record: _Record) -> None:
        if record.shared and record.computations >= _MOST_COMPUTATIONS:
            if isinstance(value, np.ndarray):
                self._spill.add(key, value)
            else:
                self._kept[key] = value
        if isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
            # A view would keep more alive than it is counted for.
            value = value.copy() if value.base.nbytes > 2 * value.nbytes else value
        size = sizeof(value)
        with self._recent_lock:
            self._recent[key] = value, size
            self._recent_bytes += size
            while self._recent_bytes > _MEMORY_BYTES and len(self._recent) > 1:
                self._recent_bytes -= self._recent.popitem(last=False)[1][1]
