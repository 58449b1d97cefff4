"""The derivatives of an operator that samples `input` at points: `grid_sample` or `warp`.

With y for `grad_output`, x for `input` and p for the grid or the matrix, all of them are
derivatives of the number <y, sample(x, p)>. That is linear in y, and in x but for the fill value.
So moving y or x takes the ordinary passes with other arguments. Moving p takes a second operator,
`along`, whose result is the samples' rate of change along a `direction` of p.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from pyops._core.layout import spatial_size
from pyops._core.options import fill_options
from pyops._core.record import Apply, Arrays, Derivative, Made, Operator, Options, total

UNFILLED = fill_options(0)
SAMPLING: dict[str, Any] = {
    "floating": True,
    "labels": lambda options: options["mode"] == "nearest",
}
"""What a record says of an operator that samples an image, which may be one of labels."""


def _pull_back(
    operator: Operator, apply: Apply, arrays: Arrays, options: Options, needs: Collection[str]
) -> Arrays:
    """Differentiate <grad_output, the operator's result> by each of `needs`."""
    grads = dict(operator.backward.run(apply, arrays, options, needs))
    if "grad_output" in needs:
        size = spatial_size(arrays["grad_output"].shape, options.get("layout"))
        result = operator.forward.run(apply, arrays, {**options, "size": size}, ["output"])
        grads["grad_output"] = result["output"]
    return grads


class Sampler(Operator):
    """The record of such an operator. Other keywords are `Operator`'s, and serve `along` too.

    `adjoint` names an operator whose derivatives are these same passes. They cannot tell which of
    the two they serve, so an error names both.
    """

    def __init__(
        self, name: str, shape: Callable[..., Sequence[Any]], adjoint: str = "", **shared: Any
    ) -> None:
        super().__init__(name, shape, **SAMPLING, **shared)
        self._title = f"{name} or {adjoint}" if adjoint else name
        _, self.points = self.forward.arguments
        self.second = Derivative(self.backward.arguments, self._second)
        moving = (*self.forward.arguments, "direction")
        self.along: Operator = Operator(
            f"{name}_tangent",
            shape,
            linear=("direction",),
            first=Derivative(moving, self._first_along),
            second=Derivative(("grad_output", *moving), self._second_along),
            **shared,
        )

    def hessian_product(
        self, apply: Apply, at: Arrays, moves: Arrays, options: Options, needs: Collection[str]
    ) -> Arrays:
        """Give the rates at which the gradients by `needs` change, as some arguments move."""
        terms = []
        for name, move in moves.items():
            if name == self.points:
                terms.append(
                    _pull_back(self.along, apply, {**at, "direction": move}, options, needs)
                )
            else:
                own = {**options, **UNFILLED} if name == "input" else options
                terms.append(_pull_back(self, apply, {**at, name: move}, own, {*needs} - {name}))
        return total(terms)

    def _second(self, apply: Apply, made: Made, upstream: Arrays) -> Arrays:
        return self.hessian_product(apply, made.saved, upstream, made.options, made.needs)

    def _by_direction(self, apply: Apply, arrays: Arrays, options: Options) -> Arrays:
        """The gradient by the direction is the ordinary one by the points."""
        return {"direction": self.backward.run(apply, arrays, options, [self.points])[self.points]}

    def _first_along(self, apply: Apply, made: Made, upstream: Arrays) -> Arrays:
        arrays = {**made.saved, "grad_output": upstream["output"]}
        terms = [self.along.backward.run(apply, arrays, made.options, made.needs)]
        if "direction" in made.needs:
            terms.append(self._by_direction(apply, arrays, made.options))
        return total(terms)

    def _second_along(self, apply: Apply, made: Made, upstream: Arrays) -> Arrays:
        """Give the third derivatives that need no third one by the points.

        No pass moves the points along two directions either, as forward over forward mode would.
        """
        terms = []
        if "input" in upstream:
            arrays = {**made.saved, "input": upstream["input"]}
            options = {**made.options, **UNFILLED}
            terms.append(_pull_back(self.along, apply, arrays, options, {*made.needs} - {"input"}))
            if "direction" in made.needs:
                terms.append(self._by_direction(apply, arrays, options))
        if self.points in upstream:
            if {*made.needs} - {"direction"}:
                raise NotImplementedError(
                    f"{self._title}: third derivatives, and forward mode over forward mode, are "
                    f"not supported for {self.points}; take one of two derivatives in reverse mode"
                )
            arrays = {**made.saved, "direction": upstream[self.points]}
            grads = self.along.backward.run(apply, arrays, made.options, [self.points])
            terms.append({"direction": grads[self.points]})
        return total(terms)
