"""What a framework provides to the differentiable functions, and the steps that it may replace."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from pyops._core.options import checked, flag, integer
from pyops._core.record import Operator, Options
from pyops._ops.max_pool import MAX_POOL

T = TypeVar("T")


class Framework(ABC, Generic[T]):
    """T is the framework's type of array. `torch.compile` traces all of this."""

    # ---- What a framework provides ----

    @abstractmethod
    def _run(
        self,
        operator: Operator,
        arrays: Mapping[str, T | None],
        options: Options,
        backend: str | None,
        needs: tuple[str, ...],
    ) -> Mapping[str, T]:
        """Check a user's arguments, and return by name at least the needed results."""

    @abstractmethod
    def _promoted(self, x: T, y: T) -> tuple[T, T]:
        """Check the operands of `cross`, and give them one type, by the framework's own rules."""

    @abstractmethod
    def _moveaxis(self, array: Any, source: int, destination: int) -> Any: ...

    # ---- What it may replace ----

    def _output(
        self,
        operator: Operator,
        arrays: Mapping[str, T | None],
        options: Options,
        backend: str | None,
    ) -> T:
        return self._run(operator, arrays, options, backend, ("output",))["output"]

    def _pool(self, input: T, options: Options, return_indices: bool, backend: str | None) -> Any:
        if not checked(MAX_POOL.forward.title(options), "return_indices", flag, return_indices):
            return self._output(MAX_POOL, {"input": input}, options, backend)
        results = self._run(MAX_POOL, {"input": input}, options, backend, ("output", "indices"))
        return results["output"], results["indices"]

    def _axis(self, axis: Any) -> int:
        whole: int = checked("cross", "axis", integer, axis)
        return whole

    def __reduce__(self) -> str:
        """A function pickles with its instance, which is found again by this name."""
        return "FUNCTIONS"

    # ---- The operands of `cross` ----

    def _aligned(self, x: Any, y: Any, axis: int | None) -> tuple[T, T, int]:
        """Give the operands one rank, and find their axis if it is None."""
        if x.ndim == y.ndim:
            return x, y, _first_axis_of_3(x.shape, y.shape) if axis is None else axis
        least, rank = sorted((x.ndim, y.ndim))
        axis = None if axis is None else self._axis(axis)
        if axis is None or not -least <= axis < least:
            raise ValueError(
                "cross: operands of different ranks need an axis that both have, got axis "
                f"{axis} for shapes {tuple(x.shape)} and {tuple(y.shape)}"
            )
        return self._with_rank(x, rank, axis), self._with_rank(y, rank, axis), axis

    def _with_rank(self, array: Any, rank: int, axis: int) -> Any:
        """The axis counts in each operand alone, so it takes no part in broadcasting."""
        vectors = self._moveaxis(array, axis, -1)
        return self._moveaxis(vectors[(None,) * (rank - array.ndim)], -1, axis)


def _first_axis_of_3(x: Sequence[int], y: Sequence[int]) -> int:
    for axis in range(len(x)):
        if x[axis] == 3 and y[axis] == 3:
            return axis
    raise ValueError(
        "cross: axis=None needs an axis of length 3 in both x and y, "
        f"got shapes {tuple(x)} and {tuple(y)}"
    )
