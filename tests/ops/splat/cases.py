"""The cases of splat: those of grid_sample, in which the image and the samples change places."""

from dataclasses import dataclass, replace

from tests.ops.grid_sample.cases import COORDS, MODES, PADDINGS, PATTERNS, GridSample
from tests.support.accuracy import FLOATS
from tests.support.cases import BOTH, PACKINGS, rotate, subsets
from tests.support.memory import LAYOUTS

from . import reference

PADDINGS = tuple(padding for padding in PADDINGS if padding != "constant")


@dataclass(frozen=True)
class Splat(GridSample):
    """`size` is the result's, and `out` the input's."""

    def build(self, rng):
        sampling, pulling_back = GridSample.build(self.but(needs=None), rng)
        image, grid = sampling.arrays["input"], sampling.arrays["grid"]
        arrays = {"input": pulling_back.arrays["grad_output"], "grid": grid}
        names = "mode", "padding_mode", "align_corners", "coords"
        options = {name: getattr(self, name) for name in names}
        value = reference.splat(**arrays, size=self.size, **options)
        grads = reference.splat_backward(image, **arrays, **options)
        expected = {
            "input": replace(sampling.expected["output"], value=grads["input"]),
            "grid": replace(pulling_back.expected["grid"], value=grads["grid"]),
        }
        forward = replace(
            sampling,
            name="splat",
            arrays=arrays,
            options={**options, "size": self.size},
            expected={"output": replace(pulling_back.expected["input"], value=value)},
        )
        backward = replace(
            sampling,
            name="splat_backward",
            arrays={"grad_output": image, **arrays},
            options={**options, "needs": self.needs},
            expected={name: e for name, e in expected.items() if name in (self.needs or expected)},
        )
        return [forward, backward]


PLANE = Splat()
VOLUME = Splat(size=(5, 6, 9), out=(3, 4, 7))


def _mixed(cases, **choices):
    """Deal out the options that the row is not about."""
    usual = {"padding_mode": PADDINGS, "align_corners": BOTH, "coords": COORDS, "mode": MODES}
    return rotate(cases, **{**usual, **choices})


def _rows(name, base):
    options = base.vary(mode=MODES, padding_mode=PADDINGS)
    yield f"{name}-options", rotate(options, coords=COORDS, align_corners=BOTH, channels=(1, 3, 16))
    yield f"{name}-hostile", rotate([case.but(hostile=True) for case in options], coords=COORDS)
    yield f"{name}-patterns", _mixed(base.vary(pattern=PATTERNS), layout=PACKINGS)
    yield f"{name}-dtypes", _mixed(base.vary(dtype=FLOATS, grid_dtype=(None, "float32", "float64")))
    yield f"{name}-layouts", _mixed(base.vary(layout=LAYOUTS), grid_layout=LAYOUTS, channels=(3, 8))
    yield f"{name}-shared", _mixed(base.but(shared="grid").vary(needs=subsets("input", "grid")))
    empty = (0,) * len(base.out)
    yield f"{name}-empty", [base.but(batch=0), base.but(channels=0), base.but(out=empty)]


ROWS = {**dict(_rows("2d", PLANE)), **dict(_rows("3d", VOLUME))}
