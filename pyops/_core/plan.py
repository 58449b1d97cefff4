"""A pass that libpyops has checked, for one combination of options, types and devices."""

from collections.abc import Callable, Hashable, Sequence
from struct import Struct
from typing import Any, TypeAlias

from pyops._arrays.view import DTYPE_NAMES, Array, Library, Tensor, View
from pyops._backends import DEVICE_TYPES, Context, Device
from pyops._core.options import NativeOptions
from pyops._core.record import Options, Pass
from pyops._library import fail, ffi, lib

_Maker: TypeAlias = Callable[[], tuple[Array, Any]]
_create, _run, _destroy = lib.pyops_plan_create, lib.pyops_plan_run, lib.pyops_plan_destroy


class _Workspace:
    """Serves a plan's workspace from the library of the caller's arrays.

    A shape's first run calls back for each buffer. Later ones bring a block that holds them all.
    """

    def __init__(self, context: Context, library: Library, device: Device) -> None:
        held: dict[Hashable, Array] = {}
        errors: list[BaseException] = []
        missed = [False]

        def maker(size: int) -> _Maker:
            return library.maker(View((size,), (1,), "uint8", device))

        def allocate(_: object, size: int) -> Any:
            missed[0] = True
            array, pointer = maker(size)()
            held[pointer] = array
            return pointer

        def release(_: object, pointer: Any) -> None:
            del held[pointer]

        def keep(kind: object, error: BaseException, traceback: object) -> None:
            errors.append(error)

        self._context, self._maker = context.struct, maker
        self._held, self._errors, self._missed = held, errors, missed
        self.forget()
        self._callbacks = context.struct.allocate, context.struct.release = (
            ffi.callback("void *(void *, size_t)", allocate, onerror=keep),
            ffi.callback("void (void *, void *)", release, onerror=keep),
        )

    def forget(self) -> None:
        self._size = 0
        self._block: _Maker = _no_block

    def run(self, plan: Any, pointers: list[Any], results: Any) -> int:
        block, pointer = self._block()
        status: int = _run(plan, self._context, pointers, results, pointer, self._size)
        del block
        if self._errors:  # What could not pass through C, such as a KeyboardInterrupt.
            self._held.clear()
            del self._errors[1:]
            raise self._errors.pop()
        if self._missed[0] and not status:
            self._missed[0] = False
            self._size = lib.pyops_plan_workspace(plan)
            self._block = self._maker(self._size)
        return status


def _no_block() -> tuple[Array, Any]:
    return None, ffi.NULL


class _Result:
    """A result that each run allocates, as the pyops_layout of the latest shape says."""

    def __init__(self, index: int, layout: Any, library: Library, home: Device) -> None:
        fields = {"shape": layout.shape, "strides": layout.strides, "ndim": -1}
        self.struct = ffi.new("pyops_tensor *", fields)
        self.struct.device = DEVICE_TYPES[home.backend], home.id
        self.index, self._layout, self._maker, self._home = index, layout, library.maker, home
        self._shape, self._strides = ffi.buffer(layout.shape), ffi.buffer(layout.strides)

    def lay_out(self) -> None:
        if (rank := self._layout.ndim) != self.struct.ndim:
            dtype = self.struct.dtype = self._layout.dtype  # which no shape changes
            self.struct.ndim, self._dtype = rank, DTYPE_NAMES[dtype.code, dtype.bits]
            self._unpack = Struct(f"{rank}q").unpack_from
        fields = self._unpack(self._shape), self._unpack(self._strides), self._dtype, self._home
        self.make = self._maker(tuple.__new__(View, fields))  # in half the time of View(*fields)


class Plan:
    """Everything for a call but the data pointers. One thread uses it at a time.

    Each of `results` is the view of a caller's array, True for a new one, or False. The arrays live
    on `home`, and the pass runs on `device`. Shapes are checked by `reshape`, which comes first.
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
        self._library, self._home, self._context = library, home, Context(device)
        pooled = home.backend == "cuda" and library.pools_memory
        self._workspace = _Workspace(self._context, library, home) if pooled else None
        self._options = NativeOptions(step.convert(options))
        self._handle = ffi.gc(ffi.new("pyops_plan **"), lambda handle: _destroy(handle[0]))
        self._layouts = ffi.new("pyops_layout[]", len(results))
        self.sizes: list[Any] = []

        self._tensors = [Tensor(view) for view in (*arguments, *results) if isinstance(view, View)]
        described = (tensor.struct for tensor in self._tensors)
        pointers = [next(described) if view else ffi.NULL for view in arguments]
        array, name = self._options.array, step.name.encode()
        self._request = name, array, len(array), ffi.new("pyops_tensor *[]", pointers)

        self._new: list[_Result] = []
        self._given: list[tuple[int, Any]] = []
        pointers = []
        for index, (result, layout) in enumerate(zip(results, self._layouts, strict=True)):
            struct = ffi.NULL
            if result is True:
                self._new.append(_Result(index, layout, library, home))
                struct = self._new[-1].struct
            elif result:
                self._given.append((len(arguments) + index, struct := next(described)))
            pointers.append(struct)
        self._results = ffi.new("pyops_tensor *[]", pointers)
        self.outs = [index for index, _ in self._given]
        """Where the caller's own results stand among the tensors."""

    def reshape(self, sizes: list[Any]) -> None:
        """Check the call for the sizes that `Pass.key` gives, and the geometry of each array.

        A plan for which this fails cannot be used again.
        """
        at = len(sizes) - len(self._tensors)
        if at:
            for name, value in sizes[:at]:
                self._options.replace(name, value)
        for tensor in self._tensors:
            tensor.reshape(sizes[at])
            at += 1

        handle = self._handle
        former, handle[0] = handle[0], ffi.NULL
        _destroy(former)
        if status := _create(*self._request, self._layouts, handle):
            fail(status)
        self._plan, self.sizes = handle[0], sizes

        for result in self._new:
            result.lay_out()
        if self._workspace:
            self._workspace.forget()

    def run(self, pointers: list[Any], outs: tuple[Any, ...]) -> list[Array]:
        """Make the call, with a pointer for each argument and result, and return the results."""
        for index, struct in self._given:
            struct.data = pointers[index]
        results, context = list(outs), self._context.struct
        try:
            for new in self._new:
                results[new.index], new.struct.data = new.make()
            if self._workspace:
                context.stream = ffi.cast("void *", self._library.stream(self._home))
                status = self._workspace.run(self._plan, pointers, self._results)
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
