"""What an operator tells the tests that all operators share."""

from collections.abc import Callable
from dataclasses import dataclass

from hypothesis.strategies import SearchStrategy

from tests.support.cases import Case


@dataclass(frozen=True, kw_only=True)
class Operator:
    #: Lists of cases by name. A row is one test of the table.
    rows: dict[str, list[Case]]
    #: Small float32 cases that call each of the operator's public functions.
    examples: list[Case]
    #: Draws cases of every shape, layout, dtype and option.
    strategy: SearchStrategy
    #: Cases whose points lie away from every kink, for finite differences.
    smooth: list[Case]
    #: Cases that are linear in each of `linear_in`, for the adjoint identity.
    linear: list[Case]
    linear_in: tuple[str, ...] = ("input",)
    #: Tells whether PyTorch has a case's options, and defines its result as pyops does.
    torch_has: Callable[[Case], bool]
    #: Takes a case, its tensors by name and its options, and returns PyTorch's output.
    torch_forward: Callable
    #: Prefixes of the rows that take PyTorch seconds, and differ from others only in size.
    slow_in_torch: tuple[str, ...] = ()

    def __post_init__(self):
        # The shared tests loop over these, and would pass if one were empty.
        assert self.rows and self.examples and self.smooth and self.linear and self.linear_in
