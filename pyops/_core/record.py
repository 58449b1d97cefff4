"""What Python knows of an operator. Every framework's adapter works from these records alone.

libpyops describes each pass: the names of its tensors and options, their checks, and the layouts of
its results. A record adds what only a framework needs: the shape of the result for sizes that may
be symbolic, the derivatives, as calls of other passes, and the axes along which it can be mapped.

A backward pass is the gradient of the number <grad_output, output>, and that number's second
derivatives are symmetric. So one rule, the backward pass's own vector-Jacobian product, also gives
the forward mode of both passes.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias

from pyops._arrays.view import Array, Shape
from pyops._core.batching import Batching
from pyops._core.options import OptionError, Parameter, checked
from pyops._library import check, lib, new_sized, text

Arrays: TypeAlias = Mapping[str, Array]
Options: TypeAlias = Mapping[str, Any]

_PLAIN = {str, bool, int, type(None)}
_SIZE_KINDS = lib.PYOPS_KIND_INTEGERS, lib.PYOPS_KIND_AXIS_INTEGERS, lib.PYOPS_KIND_AXIS_REALS


class Pass:
    """A forward or backward pass, as libpyops describes it."""

    def __init__(self, operator: "Operator", suffix: str) -> None:
        self.operator, self.suffix = operator, suffix
        self.name = operator.name + suffix
        info = new_sized("pyops_pass_info")
        check(lib.pyops_describe_pass(self.name.encode(), info))
        arguments = info.arguments[0 : info.argument_count]
        self.arguments = tuple(text(operand.name) for operand in arguments)
        self.optional = {text(operand.name) for operand in arguments if operand.optional}
        self.results = tuple(text(operand.name) for operand in info.results[0 : info.result_count])
        """A gradient has the name of its argument."""
        self.parameters = tuple(map(_parameter, info.parameters[0 : info.parameter_count]))
        self.linear = operator.linear
        if suffix:  # An argument that has no gradient here is a factor of all of them.
            self.linear = ("grad_output", *[n for n in self.linear if n not in self.results])
        """The arguments in which the pass is linear, each while the others are held."""
        self._converters = {p.name: p.converter() for p in self.parameters}
        self._sizes = {p.name for p in self.parameters if p.kind in _SIZE_KINDS}

    def title(self, options: Options) -> str:
        """Name the public function, for messages."""
        functions = self.operator.functions
        return (functions[options["dims"]] if functions else self.operator.name) + self.suffix

    def shape_of(self, result: str, shapes: Mapping[str, Any], options: Options) -> Sequence[Any]:
        """Give a result's shape from those of the arguments. Sizes may be symbolic."""
        if not self.suffix:
            return self.operator.shape(**shapes, **options)
        shape: Shape = (
            shapes[result] if result in shapes else self.operator.input_shape(**shapes, **options)
        )
        return shape

    def floating(self, name: str, options: Options) -> bool:
        """Tell whether a list of integers stands for floats in an argument."""
        labels = not self.suffix and name == self.arguments[0] and self.operator.labels(options)
        return self.operator.floating and not labels

    def is_image(self, result: str) -> bool:
        """Tell whether a result can be channels-last, as the forward pass's first argument can."""
        return not self.suffix or result == self.results[0]

    def convert(self, options: Options) -> dict[str, Hashable]:
        """Check the options of this pass, and leave out any others and those that are not set."""
        caller = self.title(options)
        return {
            name: checked(caller, name, self._converters[name], options[name])
            for name, _, nullable, _ in self.parameters
            if name in options and (options[name] is not None or not nullable)
        }

    def key(self, options: Options) -> tuple[list[Hashable], list[Any]]:
        """Split the options into a key, and the (name, value) of each size or scale.

        Those may change on every call, so a plan takes new ones in place. Both parts are equal for
        two calls only if `convert` would treat them alike.
        """
        if _PLAIN.issuperset(map(type, options.values())):
            return [*options, *options.values()], []
        key, sizes = [], []
        try:
            for name, convert in self._converters.items():
                value = options[name]
                if type(value) not in _PLAIN:
                    value = convert(value)
                    if name in self._sizes:
                        sizes.append((name, value))
                        value = ...
                key.append(value)
        except OptionError as error:
            raise error.about(self.title(options), name) from None
        return key, sizes

    def run(
        self, apply: "Apply", arrays: Arrays, options: Options, needs: Collection[str]
    ) -> Arrays:
        """Apply the pass to its own among `arrays`, for those of `needs` that are its results."""
        wanted = [name for name in self.results if name in needs]
        if not wanted:
            return {}
        results = apply(self, {name: arrays.get(name) for name in self.arguments}, options, wanted)
        return {name: results[name] for name in wanted}

    def tangent(self, apply: "Apply", made: "Made", tangents: Arrays) -> Arrays:
        """Carry the tangents of some arguments to the results: the Jacobian-vector product.

        `made` has saved all arguments and results, and needs some results. One that is left out
        has a tangent of zero.
        """
        terms = [
            self.run(apply, {**made.saved, name: tangent}, made.options, made.needs)
            for name, tangent in tangents.items()
            if name in self.linear
        ]
        others = {name: tangent for name, tangent in tangents.items() if name not in self.linear}
        if not others:
            return total(terms)
        second = self.operator.second
        if second is None:
            problem = f"forward-mode derivatives are not supported for {next(iter(others))}"
            raise NotImplementedError(f"{self.title(made.options)}: {problem}")
        if not self.suffix:
            # The derivative by grad_output does not depend on its values, so the result stands in.
            output = made.saved["output"]
            made = Made(
                {**made.saved, "grad_output": output},
                {**made.shapes, "grad_output": output.shape},
                self.operator.backward_options(made),
                ("grad_output",),
            )
        saved = {name: made.saved[name] for name in second.saves}
        found = second.rule(apply, made._replace(saved=saved), others)
        return total([*terms, found if self.suffix else {"output": found["grad_output"]}])


def total(terms: Iterable[Arrays]) -> Arrays:
    """Add up the arrays of each name."""
    sums: dict[str, Array] = {}
    for term in terms:
        for name, array in term.items():
            sums[name] = sums[name] + array if name in sums else array
    return sums


def _parameter(native: Any) -> Parameter:
    words = tuple(text(native.choices[index].word) for index in range(native.choice_count))
    return Parameter(text(native.name), native.kind, bool(native.nullable), words)


class Apply(Protocol):
    """How a rule has its framework run a pass, differentiably. It returns the needed results."""

    def __call__(
        self, step: Pass, arrays: Arrays, options: Options, needs: Collection[str]
    ) -> Arrays: ...


class Made(NamedTuple):
    """A call whose derivative is wanted."""

    saved: Arrays
    """The arguments and results that its rule asked for."""
    shapes: Mapping[str, Shape]
    """Of all its arguments."""
    options: Options
    needs: Collection[str]
    """The arguments whose gradients are wanted."""


class Derivative(NamedTuple):
    """The vector-Jacobian product of a pass."""

    saves: tuple[str, ...]
    rule: Callable[[Apply, Made, Arrays], Arrays]
    """Takes the gradients of some results by name, and gives the arguments' that are not zero."""


class Operator:
    """The record of an operator.

    Parameters
    ----------
    name : str
        That of its forward pass in libpyops.
    shape : callable
        Gives the result's shape. It takes the arguments' shapes and the options as keywords, with
        one value for each axis where that applies. Sizes may be symbolic, so it uses only
        arithmetic, and leaves all checks to libpyops.
    input_shape : callable, optional
        The same for a backward pass that does not take the input. By default it is an option.
    linear : tuple of str, optional
        The arguments in which the forward pass is linear, which gives their tangents.
    first : Derivative, optional
        The derivative of the forward pass, if that is more than a call of the backward pass.
    second : Derivative, optional
        The derivative of the backward pass, if pyops' own passes can express it. It gives all other
        tangents.
    batching : Batching, optional
        Its rule for `vmap`, which every operator with differentiable functions needs.
    functions : mapping, optional
        The public function for each value of the option `dims`, if there are several.
    floating : bool
        Whether a list of integers stands for floats.
    labels : callable, optional
        Tells from the options whether the forward pass keeps them in its input all the same.
    """

    def __init__(
        self,
        name: str,
        shape: Callable[..., Sequence[Any]],
        *,
        input_shape: Callable[..., Shape] = lambda input_shape, **_: input_shape,
        linear: tuple[str, ...] = (),
        first: Derivative | None = None,
        second: Derivative | None = None,
        batching: Batching | None = None,
        functions: Mapping[int, str] | None = None,
        floating: bool = False,
        labels: Callable[[Options], bool] = lambda options: False,
    ) -> None:
        self.labels = labels
        self.name, self.shape, self.functions, self.floating = name, shape, functions, floating
        self.input_shape, self.linear = input_shape, linear
        self.forward, self._first = Pass(self, ""), first
        self.backward_suffices = first is None
        """Whether `first` is one call of the backward pass."""
        self.second, self.batching = second, batching

    @cached_property
    def backward(self) -> Pass:
        """An operator that no framework offers may have none."""
        return Pass(self, "_backward")

    @cached_property
    def first(self) -> Derivative:
        return self._first or Derivative(self.backward.arguments[1:], self._by_backward_pass)

    def backward_options(self, made: Made) -> Options:
        # Indices are the forward pass's own, or it has checked them if that was wanted.
        return {**made.options, "input_shape": made.shapes.get("input"), "check_indices": False}

    def _by_backward_pass(self, apply: Apply, made: Made, upstream: Arrays) -> Arrays:
        arrays = {"grad_output": upstream["output"], **made.saved}
        return apply(self.backward, arrays, self.backward_options(made), made.needs)
