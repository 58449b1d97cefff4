"""Runs one call of the table of cases on a backend, and checks all that can be seen of it."""

import functools
import inspect
from dataclasses import dataclass, field

import pyops
from tests.support.accuracy import Expected, assert_same_bits
from tests.support.backends import team_of
from tests.support.checks import refused
from tests.support.memory import Guarded

XPU = ("xpu-kunlun1", "xpu-kunlun2")


@dataclass(frozen=True)
class Call:
    """The name of a pyops function, its arguments, and the results that it must give."""

    name: str
    arrays: dict
    options: dict
    #: By name, in the order of the function's results. Gradients that are left out must be None.
    expected: dict[str, Expected]
    #: The memory layout of each array that is not contiguous.
    layouts: dict = field(default_factory=dict)
    #: The backends that must raise NotImplementedError.
    unsupported: tuple = ()
    #: What `cuda` may add to the error by rounding the operands of a matrix product.
    cuda_error: float = 0.0
    #: Whether `cuda` has more than one right answer without ``deterministic=True``.
    needs_determinism: bool = False

    @property
    def function(self):
        return getattr(pyops, self.name)

    @functools.cached_property
    def parameters(self):
        return inspect.signature(self.function).parameters

    @property
    def deterministic(self):
        """The options that make this call reproducible on every backend."""
        return {"deterministic": True} if "deterministic" in self.parameters else {}

    def run(self, **overrides):
        """Call the function, and return by name the results that are not None."""
        result = self.function(**{**self.arrays, **self.options, **overrides})
        if hasattr(result, "_asdict"):
            return {name: grad for name, grad in result._asdict().items() if grad is not None}
        results = result if isinstance(result, tuple) else [result]
        return dict(zip(self.expected, results, strict=True))

    def run_guarded(self, *, at_end=True, **overrides):
        """Run on guarded arrays in the call's layouts, and check that they stay unchanged."""
        inputs = {
            name: Guarded.copy_of(array, self.layouts.get(name, "contiguous"), at_end=at_end)
            for name, array in self.arrays.items()
        }
        before = {name: guarded.bytes.tobytes() for name, guarded in inputs.items()}
        results = self.run(**{name: g.array for name, g in inputs.items()}, **overrides)
        changed = [name for name, g in inputs.items() if g.bytes.tobytes() != before[name]]
        assert not changed, f"{self.name} wrote to its inputs"
        return results

    def as_out(self, arrays):
        """Return `arrays`, named as the results are, in the form that ``out=`` takes."""
        if "needs" in self.parameters:
            return arrays
        return tuple(arrays.values()) if len(arrays) > 1 else next(iter(arrays.values()))

    def check_results(self, results, backend):
        assert list(results) == list(self.expected), f"{self.name} gave the wrong set of results"
        extra_error = self.cuda_error if backend.name == "cuda" else 0.0
        for name, expected in self.expected.items():
            expected.check(results[name], f"{self.name}, {name}", extra_error=extra_error)

    def check(self, backend, threads):
        """Run on one thread, and then on several into poisoned ``out=`` buffers: the same bits."""
        if str(backend) in self.unsupported:
            with refused(NotImplementedError, self.name):
                self.run()
            return
        racy = backend.name == "cuda" and bool(self.deterministic)
        if racy and not self.needs_determinism:
            self.check_results(self.run_guarded(), backend)
        with team_of(1):
            first = self.run_guarded(**(self.deterministic if racy else {}))
        self.check_results(first, backend)

        out = {name: Guarded.like(result) for name, result in first.items()}
        arrays = {name: guarded.array for name, guarded in out.items()}
        with team_of(threads):
            second = self.run_guarded(at_end=False, out=self.as_out(arrays), **self.deterministic)
        for name, guarded in out.items():
            assert second[name] is guarded.array, f"{self.name} did not return out for {name}"
            assert_same_bits(second[name], first[name], f"{self.name}, {name}, {threads} threads")
            assert guarded.gaps_are_intact(), f"{self.name} wrote outside of {name}"
