"""A pass that libpyops has checked, for one combination of options and array layouts."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from pyops._arrays.view import DTYPE_NAMES, Array, Library, Tensor, View
from pyops._backends import Context, Device
from pyops._core.options import NativeOptions
from pyops._core.record import Options, Pass
from pyops._library import check, fail, ffi, lib

_Maker: TypeAlias = Callable[[], tuple[Array, Any]]
_run = lib.pyops_plan_run


class _Workspace:
    """Serves a plan's workspace from the library of the caller's arrays.

    The first run calls back for each buffer. Later ones bring a block that holds them all.
    """

    def __init__(self, plan: Any, context: Context, library: Library, device: Device) -> None:
        held: dict[Hashable, Array] = {}
        errors: list[BaseException] = []
        called: list[int] = []

        def maker(size: int) -> _Maker:
            return library.maker(View((size,), (1,), "uint8", device))

        def allocate(_: object, size: int) -> Any:
            called.append(size)
            array, pointer = maker(size)()
            held[pointer] = array
            return pointer

        def release(_: object, pointer: Any) -> None:
            del held[pointer]

        def keep(kind: object, error: BaseException, traceback: object) -> None:
            errors.append(error)

        self._plan, self._context, self._maker = plan, context.struct, maker
        self._held, self._errors, self._called = held, errors, called
        self._size = 0
        self._block: _Maker = lambda: (None, ffi.NULL)
        self._callbacks = context.struct.allocate, context.struct.release = (
            ffi.callback("void *(void *, size_t)", allocate, onerror=keep),
            ffi.callback("void (void *, void *)", release, onerror=keep),
        )

    def run(self, pointers: list[Any], results: Any) -> int:
        block, pointer = self._block()
        status: int = _run(self._plan, self._context, pointers, results, pointer, self._size)
        del block
        if self._errors:  # What could not pass through C, such as a KeyboardInterrupt.
            self._held.clear()
            del self._errors[1:]
            raise self._errors.pop()
        if self._called and not status:
            self._called.clear()
            self._size = lib.pyops_plan_workspace(self._plan)
            self._block = self._maker(self._size)
        return status


class Plan:
    """Everything for a call but the data pointers. One thread uses it at a time.

    Each of `results` is the view of a caller's array, True for a new one, or False. The arrays live
    on `home`, and the pass runs on `device`.
    """

    def __init__(
        self,
        step: Pass,
        options: Options,
        arguments: Sequence[View | None],
        results: Sequence[View | bool],
        library: Library,
        home: Device,
        device: Device,
    ) -> None:
        self._library, self._home = library, home
        self._plan, layouts = _create(step, options, arguments)
        self._context = Context(device)
        pooled = home.backend == "cuda" and library.pools_memory
        self._workspace = _Workspace(self._plan, self._context, library, home) if pooled else None

        self._tensors: list[Tensor | None] = []
        self._new: list[tuple[int, Any, _Maker]] = []
        self._given: list[tuple[int, Any]] = []
        self.outs: list[int] = []
        """Where the caller's own results stand among the tensors."""
        for index, result in enumerate(results):
            tensor = None
            if result is True:
                view = _view_of(layouts[index], home)
                tensor = Tensor(view)
                self._new.append((index, tensor.struct, library.maker(view)))
            elif result:
                tensor = Tensor(result)
                self.outs.append(len(arguments) + index)
                self._given.append((self.outs[-1], tensor.struct))
            self._tensors.append(tensor)
        self._results = _pointers(self._tensors)

    def run(self, pointers: list[Any], outs: tuple[Any, ...]) -> list[Array]:
        """Make the call, with a pointer for each argument and result, and return the results."""
        for index, struct in self._given:
            struct.data = pointers[index]
        results, context = list(outs), self._context.struct
        try:
            for index, struct, make in self._new:
                results[index], struct.data = make()
            if self._workspace:
                context.stream = ffi.cast("void *", self._library.stream(self._home))
                status = self._workspace.run(pointers, self._results)
            else:
                status = _run(self._plan, context, pointers, self._results, ffi.NULL, 0)
            if status:
                fail(status)
        except BaseException:
            results.clear()  # The traceback would hold on to their memory.
            raise
        return results

    def wait(self, caller: str) -> None:
        self._context.call(caller, lib.pyops_synchronize)


def _pointers(tensors: Sequence[Tensor | None]) -> Any:
    return ffi.new("pyops_tensor *[]", [t.struct if t else ffi.NULL for t in tensors])


def _create(step: Pass, options: Options, arguments: Sequence[View | None]) -> tuple[Any, Any]:
    """Return a pyops_plan, and the layouts of its results."""
    named = NativeOptions(step.convert(options))
    tensors = [Tensor(view) if view else None for view in arguments]
    layouts, plan = ffi.new("pyops_layout[]", len(step.results)), ffi.new("pyops_plan **")
    name, array = step.name.encode(), named.array
    check(lib.pyops_plan_create(name, array, len(array), _pointers(tensors), layouts, plan))
    return ffi.gc(plan[0], lib.pyops_plan_destroy), layouts


def _view_of(layout: Any, device: Device) -> View:
    rank, dtype = layout.ndim, layout.dtype
    shape, strides = ffi.unpack(layout.shape, rank), ffi.unpack(layout.strides, rank)
    return View(tuple(shape), tuple(strides), DTYPE_NAMES[dtype.code, dtype.bits], device)
