"""The C structs of a call, built once for each combination of options and array layouts."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from pyops._arrays.view import DTYPE_NAMES, Array, Library, Shape, Tensor, View
from pyops._backends import Context, Device
from pyops._library import check, fail, ffi, lib, new_sized

_MAX_ELEMENTS = 2**48


class Query(NamedTuple):
    """What an operator may look at to describe its results."""

    views: Sequence[Any]
    """A View for each argument, or None for one that is absent."""
    shape: Shape
    """The shape that the caller gave for the result, if the operator takes one."""
    layout: Callable[[], View]
    """Asks libpyops for the result of a forward pass."""


def forward(query: Query) -> list[View]:
    return [query.layout()]


class Operator:
    """A C function, and the names that Python's messages use for it."""

    def __init__(
        self,
        name: str,
        function: str,
        arguments: tuple[str, ...],
        describe: Callable[[Query], Sequence[View]] = forward,
        *,
        floating: tuple[str, ...] = (),
        optional: tuple[str, ...] = (),
    ) -> None:
        self.name = name
        self.function = f"pyops_{function}"
        self.arguments = arguments
        self.describe = describe
        self.floating = floating
        self.optional = optional


class _Workspace:
    """Serves a context's workspace from the library of the caller's arrays."""

    def __init__(self, context: Context, library: Library, device: Device) -> None:
        held: dict[Hashable, Array] = {}
        errors: list[BaseException] = []

        @functools.cache  # A plan asks for the same sizes on every call.
        def maker(size: int) -> Callable[[], tuple[Array, Any]]:
            return library.maker(View((size,), (1,), "uint8", device))

        def allocate(_: object, size: int) -> Any:
            array, pointer = maker(size)()
            held[pointer] = array
            return pointer

        def release(_: object, pointer: Any) -> None:
            del held[pointer]

        def keep(kind: object, error: BaseException, traceback: object) -> None:
            errors.append(error)

        self._held, self._errors = held, errors
        self._callbacks = context.struct.allocate, context.struct.release = (
            ffi.callback("void *(void *, size_t)", allocate, onerror=keep),
            ffi.callback("void (void *, void *)", release, onerror=keep),
        )

    def settle(self) -> None:
        """Raise what could not pass through C, such as a KeyboardInterrupt."""
        if self._errors:
            self._held.clear()
            del self._errors[1:]
            raise self._errors.pop()


class Plan:
    """Everything for a call but the data pointers. One thread uses it at a time."""

    def __init__(
        self,
        operator: Operator,
        options: tuple[Any, ...],
        arguments: Sequence[View | None],
        library: Library,
        home: Device,
        device: Device,
    ) -> None:
        self._operator, self._arguments, self._library = operator, arguments, library
        self._home = home
        self._function = getattr(lib, operator.function)
        self._options = new_sized(ffi.typeof(self._function).args[1].item.cname, *options)
        self._context = Context(device)
        self._tensors = [view and Tensor(view) for view in arguments]
        pooled = home.backend == "cuda" and library.pools_memory
        self._workspace = _Workspace(self._context, library, home) if pooled else None
        self._new: list[tuple[int, Any, Callable[[], tuple[Array, Any]]]] = []
        self.outs: list[int] = []
        """Where the caller's own results stand among the tensors."""

    def add_results(self, results: Sequence[View | bool], shape: Shape) -> None:
        """Complete the plan. A result is a caller's array, True for a new one, or False."""
        query = Query(self._arguments, shape, self._layout)
        described = self._operator.describe(query) if True in results else ()
        given = [tensor.struct for tensor in self._tensors if tensor]
        for index, result in enumerate(results):
            if result is True:
                view = self._checked(described[index])
                tensor = Tensor(view)
                self._new.append((index, tensor.struct, self._library.maker(view)))
            elif result:
                tensor = Tensor(result)
                given.append(tensor.struct)
                self.outs.append(len(self._tensors))
            self._tensors.append(tensor if result else None)
        self._given, self._structs = list(enumerate(given)), self._pointers()

    def _pointers(self) -> list[Any]:
        return [tensor.struct if tensor else ffi.NULL for tensor in self._tensors]

    def _layout(self) -> View:
        layout = ffi.new("pyops_layout *")
        query = getattr(lib, f"{self._operator.function}_layout")
        check(query(self._options, *self._pointers()[: len(self._arguments)], layout))
        shape, strides = layout.shape[0 : layout.ndim], layout.strides[0 : layout.ndim]
        dtype = DTYPE_NAMES[layout.dtype.code, layout.dtype.bits]
        return View(tuple(shape), tuple(strides), dtype, self._home)

    def _checked(self, view: View) -> View:
        """Refuse a result that could not even be allocated for libpyops to refuse."""
        elements = math.prod(size or 1 for size in view.shape)
        negative = any(size < 0 for size in view.shape)
        if negative or elements > _MAX_ELEMENTS or len(view.shape) > lib.PYOPS_MAX_RANK:
            raise ValueError(
                f"{self._operator.name}: input_shape must have at most {lib.PYOPS_MAX_RANK} axes, "
                f"no negative size and at most 2^48 elements, got {view.shape}"
            )
        return view

    def run(self, pointers: list[Any], outs: tuple[Any, ...]) -> list[Array]:
        """Make the call, with a pointer for each of the caller's arrays, and return the results."""
        for index, struct in self._given:
            struct.data = pointers[index]
        results = list(outs)
        context, workspace = self._context.struct, self._workspace
        try:
            for index, struct, make in self._new:
                results[index], struct.data = make()
            if workspace:
                context.stream = ffi.cast("void *", self._library.stream(self._home))
            status = self._function(context, self._options, *self._structs)
            if workspace:
                workspace.settle()
            if status:
                fail(status)
        except BaseException:
            results.clear()  # The traceback would hold on to their memory.
            raise
        return results

    def wait(self) -> None:
        self._context.call(self._operator.name, lib.pyops_synchronize)
