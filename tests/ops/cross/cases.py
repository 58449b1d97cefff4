"""The cases of cross."""

import math
from dataclasses import dataclass

import numpy as np

from tests.support.accuracy import FLOATS, Expected, relative_error
from tests.support.calls import XPU, Call
from tests.support.cases import TAILS, Case, noise, rotate, subsets
from tests.support.memory import LAYOUTS
from tests.support.reference import is_integer

from . import reference

DTYPES = (*FLOATS, "int32", "int64", "complex64", "complex128")


def _kind(dtype):
    return "integer" if is_integer(dtype) else "complex" if dtype.kind == "c" else "real"


@dataclass(frozen=True)
class Cross(Case):
    shape: tuple = (5, 3)
    y_shape: tuple | None = None
    axis: int | None = -1
    dtype: str = "float32"
    y_dtype: str | None = None
    layout: str = "contiguous"  # of x and the upstream gradient
    y_layout: str | None = None
    needs: tuple | None = None

    def build(self, rng):
        x = noise(rng, self.shape, self.dtype)
        y = noise(rng, self.y_shape or self.shape, self.y_dtype or self.dtype)
        dtype = np.result_type(x, y)
        if _kind(x.dtype) == "integer" != _kind(dtype):
            x %= 7
        value = reference.cross(x, y, self.axis)

        def expect(value, own_dtype):
            if is_integer(own_dtype):
                return Expected(value.astype(own_dtype), own_dtype)
            terms = max(1, math.prod(shape) / max(value.size, 1))
            error = relative_error(dtype, terms=terms)
            return Expected(value, own_dtype, error, math.sqrt(terms))

        shape, arrays = value.shape, {"x": x, "y": y}
        layouts = {"x": self.layout, "grad_output": self.layout, "y": self.y_layout or self.layout}
        on_xpu = x.dtype == y.dtype == "float32"
        common = {"layouts": layouts, "unsupported": () if on_xpu else XPU}
        output = {"output": expect(value, dtype)}
        forward = Call("cross", arrays, {"axis": self.axis}, output, **common)
        if _kind(x.dtype) != _kind(y.dtype):
            return [forward]

        upstream = noise(rng, shape, dtype)
        grads = reference.cross_backward(upstream, x, y, self.axis)
        grads = {name: expect(grads[name], arrays[name].dtype) for name in self.needs or grads}
        arrays, options = {"grad_output": upstream, **arrays}, {"axis": self.axis}
        options["needs"] = self.needs
        return [forward, Call("cross_backward", arrays, options, grads, **common)]


def _pairs(*pairs, axis=-1):
    return [Cross(x, y, axis) for a, b in pairs for x, y in ((a, b), (b, a))]


ROWS = {
    **{
        f"tails-{dtype}": [
            *Cross(dtype=dtype).vary(shape=[(n, 3) for n in TAILS]),
            *Cross(dtype=dtype, axis=1).vary(shape=[(2, 3, n) for n in TAILS]),
        ]
        for dtype in DTYPES
    },
    "one-vector": Cross((3,)).vary(dtype=DTYPES, axis=(-1, 0, None)),
    "axes": [
        *Cross((3, 3, 3, 3)).vary(axis=(*range(-4, 4), None)),
        *Cross((2, 3, 4, 3)).vary(axis=(1, 3, None)),
        Cross((3, 40), axis=0),
        Cross((2, 1, 2, 1, 2, 3, 1, 2, 1, 2, 1, 2, 1, 1, 2, 1), axis=5),
    ],
    "broadcast": [
        case.but(dtype=dtype)
        for case in [
            *_pairs(((37, 3), (3,)), ((37, 3), (1, 3)), ((4, 1, 3), (5, 3))),
            *_pairs(((2, 1, 4, 1, 3), (1, 5, 1, 6, 3))),
            *_pairs(((3, 37), (3,)), ((3, 4, 1), (3, 5)), axis=0),
            *_pairs(((2, 3, 5, 7), (1, 3, 1, 1)), ((2, 3, 1, 7), (1, 3, 5, 1)), axis=1),
        ]
        for dtype in ("float32", "float16", "int32", "complex128")
    ],
    "promotion": [
        *Cross().vary(dtype=FLOATS[:3], y_dtype=FLOATS[:3]),
        Cross(dtype="bfloat16", y_dtype="float32"),
        Cross(dtype="int32", y_dtype="int64"),
        Cross(dtype="complex128", y_dtype="complex64"),
        Cross(dtype="int32", y_dtype="float32"),
        Cross(dtype="float32", y_dtype="complex64"),
        Cross(dtype="float64", y_dtype="complex64"),
    ],
    "layouts": [
        *Cross((2, 19, 3)).vary(layout=LAYOUTS, y_layout=(None, "contiguous")),
        *Cross((2, 3, 4, 5), axis=1).vary(layout=LAYOUTS, y_layout=(None, "contiguous")),
        *rotate(Cross((21, 3)).vary(layout=LAYOUTS), dtype=("float64", "complex64", "int64")),
    ],
    "needs": [
        case
        for base in (Cross((37, 3)), Cross((3, 37), axis=0), *_pairs(((37, 3), (3,))))
        for case in base.vary(needs=subsets("x", "y"))
    ],
    "empty": [Cross((0, 3)), Cross((2, 3, 0), axis=1), *_pairs(((0, 3), (1, 3)))],
    # Large enough for several threads and blocks.
    "medium": [
        *Cross((70001, 3)).vary(dtype=("float32", "float16", "complex64")),
        *Cross((2, 3, 150, 201), axis=1).vary(dtype=("float32", "bfloat16")),
        Cross((66000, 3, 2), axis=1),
    ],
    "long-odd-planes": [
        *Cross(axis=1).vary(
            shape=[(2, 3, n) for n in (1025, 1030, 2047, 2059)], dtype=("float16", "bfloat16")
        ),
        *Cross((3, 1101), axis=0, dtype="float16").vary(needs=subsets("x", "y")),
    ],
    "medium-broadcast": [
        *_pairs(((70001, 3), (3,)), ((300, 1, 3), (200, 3))),
        Cross((2, 3, 150, 201), (1, 3, 1, 1), axis=1, dtype="float16"),
    ],
    # So large that the backward pass goes in halves. In the last case both do, and halve again.
    "both-broadcast": [
        Cross((1601, 1, 3), (1501, 3)),
        Cross((1, 3, 1, 1001), (3, 3, 821, 1), axis=1, dtype="float16", needs=("y",)),
        *Cross((3, 701, 1), (3, 1, 619), axis=0, dtype="complex128").vary(layout=LAYOUTS[:3]),
        Cross((83, 1, 3, 61), (83, 171, 3, 1), axis=2, dtype="int64"),
        Cross((1101, 1, 3), (1091, 3), dtype="complex128"),
    ],
}
