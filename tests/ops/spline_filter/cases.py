"""The cases of spline_filter."""

from dataclasses import dataclass

from tests.support.accuracy import FLOATS, NARROW_INTEGERS, Expected, relative_error
from tests.support.calls import XPU, Call
from tests.support.cases import BOTH, PACKINGS, Case, noise, rotate
from tests.support.memory import LAYOUTS

from . import reference

ORDERS = (2, 3, 4, 5)
PADDINGS = ("reflection", "reflection", "wrap")
TYPES = (*FLOATS, *NARROW_INTEGERS)


@dataclass(frozen=True)
class SplineFilter(Case):
    shape: tuple = (2, 3, 11, 29)
    order: int = 3
    padding_mode: str = "reflection"
    align_corners: bool = False
    axes: tuple | None = None
    dtype: str = "float32"
    layout: str = "contiguous"

    def build(self, rng):
        input = noise(rng, self.shape, self.dtype)
        options = {
            "order": self.order,
            "padding_mode": self.padding_mode,
            "align_corners": self.align_corners,
            "axes": self.axes,
        }
        common = {
            "layouts": {"input": self.layout, "grad_output": self.layout},
            "unsupported": () if self.dtype == "float32" else XPU,
        }
        dtype = self.dtype if self.dtype in FLOATS else "float32"
        error = relative_error(dtype)
        expected = Expected(reference.spline_filter(input, **options), dtype, error)
        forward = Call("spline_filter", {"input": input}, options, {"output": expected}, **common)
        if self.dtype not in FLOATS:
            return [forward]

        upstream = noise(rng, self.shape, dtype)
        grad = Expected(reference.spline_filter_backward(upstream, **options), dtype, error)
        backward = Call(
            "spline_filter_backward", {"grad_output": upstream}, options, {"input": grad}, **common
        )
        return [forward, backward]


PLANE = SplineFilter()
VOLUME = SplineFilter(shape=(1, 2, 7, 5, 13))


def mixed(cases, **choices):
    """Deal out the options that the row is not about."""
    options = {
        "order": ORDERS,
        "padding_mode": PADDINGS,
        "align_corners": BOTH,
        "dtype": ("float32", "float32", "float64"),
    }
    return rotate(cases, **{**options, **choices})


ROWS = {
    "options": PLANE.vary(
        order=ORDERS, padding_mode=PADDINGS[1:], align_corners=BOTH, dtype=FLOATS[:2]
    ),
    "types": rotate(VOLUME.vary(dtype=TYPES, layout=PACKINGS), order=ORDERS, align_corners=BOTH),
    "axes": mixed(VOLUME.vary(axes=((), (0,), (-1,), (1, 3), (4, 2, 1)), layout=PACKINGS)),
    "ranks": mixed(
        [
            SplineFilter(shape=(), axes=()),
            SplineFilter(shape=(40,), axes=(0,)),
            SplineFilter(shape=(9, 40), axes=(0, 1)),
            SplineFilter(shape=(2, 3, 40)),
            SplineFilter(shape=(1, 2, 3, 4, 5, 6)),
        ]
    ),
    "short-axes": mixed(PLANE.vary(shape=[(1, 2, m, n) for m in (1, 2, 3) for n in range(1, 9)])),
    "layouts": mixed([*PLANE.vary(layout=LAYOUTS), *VOLUME.vary(layout=LAYOUTS)]),
    "empty": PLANE.vary(shape=((0, 3, 4, 5), (2, 3, 0, 5))),
    # Order 3 in float32 has a kernel of its own on a GPU.
    "cubic": rotate(
        PLANE.vary(shape=((2, 3, 70, 45), (1, 5, 2, 33, 8), (1, 1, 32, 300)), layout=PACKINGS),
        padding_mode=PADDINGS,
        align_corners=BOTH,
    ),
    # Several tiles along the filtered axis, the axes after it and those before it.
    "tiles": mixed(
        PLANE.vary(
            shape=((1, 1, 530, 141), (1, 3, 600, 9), (1, 7, 210, 33), (40, 50, 5, 3)),
            layout=PACKINGS * 2,
        )
    ),
}
