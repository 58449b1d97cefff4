"""What an operator tells the benchmarks: its workloads, and how each contender runs them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

KINK_PIXELS = 2e-3  # this close to a kink, float32 positions may fall on either side of it
# Drawing is slower than most operators, so large arrays repeat after this (prime) many values.
_PERIOD = 2_000_003


def normal(rng, shape):
    """Draw float32 values from the standard normal distribution."""
    count = min(int(np.prod(shape)), _PERIOD)
    return np.resize(rng.standard_normal(count, dtype=np.float32), shape)


def near_integer(positions):
    return (positions - positions.round()).abs() < KINK_PIXELS


@dataclass(frozen=True, eq=False)
class Workload:
    """One call. Each operator has a subclass, which says what differs from the defaults here.

    A subclass that names ONNX Runtime or OpenVINO in `runtimes` has `onnx_node(arrays)` or
    `openvino_node(ops, nodes)`, and one that names another library has a method of that name.
    """

    operator: ClassVar[str]
    #: The arguments with a channel axis, which follow `channels_last`.
    images: ClassVar[tuple[str, ...]] = ("input",)
    #: The arguments that a runtime gets as constants of its graph.
    constants: ClassVar[tuple[str, ...]] = ()
    #: The arguments that have no gradient.
    fixed: ClassVar[tuple[str, ...]] = ()
    #: The direction that takes ``deterministic=True``.
    scatters: ClassVar[str | None] = None
    #: Whether torch.compile can do more than call PyTorch's kernel.
    compiles: ClassVar[bool] = True
    #: Libraries of GPU kernels for PyTorch. Each names a method that is like `torch_forward`.
    specialists: ClassVar[tuple[str, ...]] = ()

    name: str
    shape: tuple[int, ...]  # of the first argument
    options: dict[str, Any] = field(default_factory=dict)  # passed on to the call
    recipe: dict[str, Any] = field(default_factory=dict)  # says how to draw the arrays
    channels_last: bool = False
    image_dtype: str | None = None  # an integer type, which has no backward pass
    plain: "Workload | None" = None  # the workload that this one varies
    work: float = 1  # its size, relative to `plain`

    def vary(self, suffix, options=None, **changes):
        """Return a variant, which is reported relative to this workload."""
        options = self.options | (options or {})
        return replace(self, name=f"{self.name}_{suffix}", options=options, plain=self, **changes)

    @property
    def rank(self):
        return len(self.shape) - 2

    # ---- pyops ----

    @property
    def function(self):
        """The name of the pyops function."""
        return self.operator

    @property
    def result_shape(self):
        return self.shape

    @property
    def runs_on_xpu(self):
        return True

    @property
    def runs_in_half(self):
        return True

    def draw(self, rng):
        """Return the arrays of the forward call by name, C-contiguous."""
        return {"input": normal(rng, self.shape)}

    def arguments(self, arrays, direction, device):
        """Return the keyword arguments of the pyops call, but for `grad_output`."""
        return arrays | self.options

    def least_bytes(self, arrays, direction):
        """Return the bytes that any implementation must move: by default, each array once."""
        gradients = self.gradient_bytes(arrays) if direction == "backward" else 0
        return sum(a.nbytes for a in arrays.values()) + self.result_bytes(arrays) + gradients

    def result_bytes(self, arrays):
        return math.prod(self.result_shape) * next(iter(arrays.values())).itemsize

    def gradient_bytes(self, arrays):
        return sum(array.nbytes for name, array in arrays.items() if name not in self.fixed)

    def flops(self, arrays, direction):
        """Return the operations of the call's matrix products."""
        return 0

    # ---- Peers ----

    @property
    def runs_in_torch(self):
        return True

    def torch_forward(self):
        """Return PyTorch's function of the forward call's tensors."""
        raise NotImplementedError

    def kinks(self, tensors, name):
        """Mark the elements of a result or gradient that jump with the rounding of a position."""
        return None

    @property
    def runtimes(self):
        """The forward-only CPU peers that have this workload's operator and options."""
        if self.plain:
            return []
        return ["onnxruntime", "openvino"] if self.rank == 2 else ["onnxruntime"]


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """An operator's part of each suite."""

    #: Layer shapes of real models. The speed targets are stated for these.
    main: list[Workload]
    #: Awkward shapes of the same kinds, which show whether the speed carries over.
    shapes: list[Workload]
    #: Each option, as a variant of its nearest plain workload.
    options: list[Workload] = field(default_factory=list)
    #: The main workloads that are also run at ten times the batch.
    large: list[Workload]
    #: The main workloads whose scaling is measured. PyTorch must not take many seconds for them.
    threads: list[Workload]
    #: By device and dtype, the geometric mean of the ratios that is aimed at, forward and backward.
    targets: dict[tuple[str, str], tuple[float, float]]
