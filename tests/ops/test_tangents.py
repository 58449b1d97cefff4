"""The passes that differentiate grid_sample and warp along a direction, on every backend.

Frameworks build forward mode and second derivatives from them. They have no public functions, and
are compared with central differences of the references.
"""

import inspect
import math
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings

import pyops
from pyops._core.call import NEW, call, single
from pyops._core.options import fill_options
from pyops._ops.grid_sample import GRID_SAMPLE
from pyops._ops.warp import WARP
from tests.ops.grid_sample import cases as sampling
from tests.ops.grid_sample import reference as sampling_reference
from tests.ops.grid_sample.cases import MODES, PADDINGS, SPLINES, UNFILTERED
from tests.ops.table import OPERATORS
from tests.ops.test_properties import seeded
from tests.ops.warp import cases as warping
from tests.ops.warp import reference as warp_reference
from tests.support.accuracy import FLOATS, Expected
from tests.support.calls import Call
from tests.support.cases import BOTH, PACKINGS, Case, cast, rotate, subsets
from tests.support.checks import assert_values, refused
from tests.support.memory import LAYOUTS, arrange
from tests.support.reference import widen

RECORDS = {"grid_sample": GRID_SAMPLE, "warp": WARP}
REFERENCES = {"grid_sample": sampling_reference, "warp": warp_reference}
STEP = 1e-7
# Of a difference quotient, whose terms are rounded in float64.
QUOTIENT_ERROR = 1e-6


def _prepare(name, step, given):
    """Sort keywords into a pass's arrays and its options, with the public function's defaults."""
    parameters = inspect.signature(getattr(pyops, name)).parameters.values()
    options = {p.name: p.default for p in parameters if p.default is not p.empty} | given
    options |= fill_options(options["fill_value"])
    arrays = tuple(options[argument] for argument in step.arguments)
    return arrays, {p.name: options[p.name] for p in step.parameters}


def tangent(name, *, out=None, **given):
    step = RECORDS[name].along.forward
    return single(step, *_prepare(name, step, given), out, None)


def second(name, *, needs=None, deterministic=False, out=None, **given):
    step = RECORDS[name].along.backward
    arrays, options = _prepare(name, step, {**given, "deterministic": deterministic})
    kind = pyops.WarpGrads if name == "warp" else pyops.GridSampleGrads
    outs = [(out or {}).get(n, NEW) if n in (needs or step.results) else None for n in step.results]
    return kind(*call(step, arrays, options, tuple(outs), None))


class TangentCall(Call):
    @property
    def function(self):
        name, _, suffix = self.name.partition("_tangent")
        function = second if suffix else tangent
        return lambda **keywords: function(name, **keywords)

    @property
    def parameters(self):
        return ("needs", "deterministic") if "grad_output" in self.arrays else ()


@dataclass(frozen=True)
class Moving(Case):
    """A case of grid_sample or warp whose points are away from kinks, and a random direction."""

    still: Case

    def build(self, rng):
        forward, backward = self.still.calls()
        points = RECORDS[forward.name].points
        at = forward.arrays[points]
        direction = cast(rng.standard_normal(at.shape), at.dtype)
        if forward.name == "warp" and self.still.coords == "pixel":
            direction[..., :-1] /= max(self.still.out)
            direction[..., len(self.still.size) :, :] /= max(self.still.size)

        def rate(ordinary):
            function = getattr(REFERENCES[forward.name], ordinary.name)
            options = {name: value for name, value in ordinary.options.items() if name != "needs"}
            arrays = {name: widen(array) for name, array in ordinary.arrays.items()}
            ahead, behind = (
                function(**{**arrays, points: arrays[points] + step * widen(direction)}, **options)
                for step in (STEP, -STEP)
            )
            if ordinary is forward:
                ahead, behind = {"output": ahead}, {"output": behind}
            return {name: (ahead[name] - behind[name]) / (2 * STEP) for name in ordinary.expected}

        def moving(ordinary, name):
            # A position's rounding moves a slope several times as much as it does a weight.
            expected = {
                result: Expected(
                    value,
                    (still := ordinary.expected[result]).dtype,
                    QUOTIENT_ERROR + 4 * still.error,
                    still.typical * self._speed(),
                )
                for result, value in rate(ordinary).items()
            }
            arrays = {**ordinary.arrays, "direction": direction}
            layouts = {**ordinary.layouts, "direction": ordinary.layouts[points]}
            return TangentCall(
                name, arrays, ordinary.options, expected, layouts, ordinary.unsupported
            )

        return [
            moving(forward, f"{forward.name}_tangent"),
            moving(backward, f"{forward.name}_tangent_backward"),
        ]

    def _speed(self):
        """Return the pixels that a point typically moves."""
        return max(self.still.size) / 2 if self.still.coords == "normalized" else 1


def _rows(name, base, points, kinds):
    modes = [mode for mode in MODES if mode != "nearest"]
    usual = {"mode": modes, "padding_mode": PADDINGS, "align_corners": BOTH, **kinds}

    def mixed(cases, **choices):
        return rotate(cases, **{**usual, **choices})

    options = base.vary(mode=MODES, padding_mode=PADDINGS, **kinds)
    yield (
        f"{name}-options",
        rotate(options, align_corners=BOTH, dtype=FLOATS[:2], channels=(1, 3, 9)),
    )
    splines = base.but(batch=1).vary(mode=(*SPLINES, UNFILTERED[1]), channels=(2, 8))
    yield (
        f"{name}-splines",
        rotate(splines, padding_mode=PADDINGS, align_corners=BOTH, dtype=FLOATS[:2], **kinds),
    )
    yield f"{name}-channels", mixed(base.vary(channels=(2, 4, 8, 18, 67), layout=PACKINGS))
    dtypes = base.vary(dtype=FLOATS, **{f"{points}_dtype": FLOATS[:2]})
    yield f"{name}-dtypes", mixed(dtypes, channels=(3, 8), layout=PACKINGS)
    yield f"{name}-layouts", mixed(base.vary(layout=LAYOUTS), **{f"{points}_layout": LAYOUTS})
    sharing = base.but(batch=3).vary(shared=("input", points), needs=subsets("input", points))
    yield f"{name}-shared", mixed(sharing, channels=(3, 8))
    fills = base.but(fills=True, padding_mode="constant", channels=5)
    yield f"{name}-fills", rotate(fills.vary(mode=modes, layout=PACKINGS), **kinds)
    lead = (1,) * (len(base.size) - 2)
    sizes = [(*lead, 1, 5), (2,) * len(base.size)]
    yield f"{name}-sizes", mixed(base.vary(size=sizes, out=[(*lead, 1, 1), (*lead, 2, 600)]))
    yield f"{name}-empty", [base.but(batch=0), base.but(channels=0)]


GRIDS = {"coords": sampling.COORDS}
MATRICES = {"coords": warping.COORDS, "projective": BOTH}
ROWS = {
    **dict(_rows("grid-2d", sampling.PLANE, "grid", GRIDS)),
    **dict(_rows("grid-3d", sampling.VOLUME, "grid", GRIDS)),
    **dict(_rows("matrix-2d", warping.PLANE, "matrix", MATRICES)),
    **dict(_rows("matrix-3d", warping.VOLUME, "matrix", MATRICES)),
    "grid-crowded": sampling.PLANE.but(pattern="collapsed", out=(40, 60)).vary(
        channels=(1, 8), padding_mode=("zeros", "border")
    ),
}


@pytest.mark.parametrize("cases", ROWS.values(), ids=list(ROWS))
def test_table(cases, backend):
    for case in cases:
        Moving(case).check(backend)


def test_drawn_cases(backend):
    """Half-precision coordinates often lie on kinks, as do those of a lattice."""

    @settings(seeded, max_examples=seeded.max_examples // 2)
    @given(case=OPERATORS["grid_sample"].strategy)
    def check(case):
        dtype = case.dtype if case.dtype in FLOATS else "float32"
        smooth = case.but(pattern="scattered", hostile=False, grid_dtype="float32")
        Moving(smooth.but(dtype=dtype)).check(backend)

    check()


def along_a_row(values, xs, speeds, channels=1, layout="contiguous"):
    image = arrange(np.tile(np.float32(values), (1, channels, 2, 1)), layout)
    grid, direction = (np.float32([[[[x, y] for x in row]]]) for row, y in ((xs, 0.5), (speeds, 0)))
    return {"input": image, "grid": grid, "direction": direction, "coords": "pixel"}


def test_known_values(backend):
    """Amid 1, 2, 4, 8, Keys' cubic has a slope of 1.3125 and a curvature of 2.25."""
    given = along_a_row([1, 2, 4, 8], [1.5], [2]) | {"padding_mode": "border"}
    assert_values(tangent("grid_sample", **given), 4)
    assert_values(tangent("grid_sample", **given, mode="bicubic"), 2 * 1.3125)
    upstream = np.ones((1, 1, 1, 1), np.float32)
    grads = second("grid_sample", grad_output=upstream, **given)
    assert_values(grads.input, [0, -1, 1, 0] * 2)
    assert_values(grads.grid, [0, 0])
    grads = second("grid_sample", grad_output=upstream, **given, mode="bicubic")
    assert_values(grads.grid, [2 * 2.25, 0])


@pytest.mark.parametrize(
    ("channels", "layout"), [(1, PACKINGS[0]), (3, PACKINGS[1]), (20, PACKINGS[1])]
)
def test_holes_reach_only_what_needs_them(channels, layout, backend):
    given = along_a_row([1, 2, 4, 8], [0.5, 2.5, 2.5, np.nan], [1, 1, 0, 1], channels, layout)
    given["input"][0, 0, :, 3] = np.nan
    result = tangent("grid_sample", **given)
    assert_values(result[0, 0], [1, np.nan, 0, np.nan])
    for plane in result[0, 1:]:
        assert_values(plane, [1, 4, 0, np.nan])
    upstream = np.zeros_like(result)
    upstream[...] = 1, 0, np.inf, 1
    grads = second("grid_sample", grad_output=upstream, **given)
    assert_values(grads.input, [-0.5, 0.5, 0, 0] * 2 * channels)
    assert np.isfinite(grads.grid[0, 0, 0]).all() and np.isnan(grads.grid[0, 0, 3]).all()


def test_a_divisor_of_zero_moves_nothing(backend):
    image, matrix = np.ones((1, 1, 2, 2), np.float32), np.float32(np.diag([1, 1, 0]))
    given = {"input": image, "matrix": matrix, "direction": np.ones_like(matrix), "fill_value": 3}
    assert not tangent("warp", **given).any()
    assert not any(grad.any() for grad in second("warp", grad_output=image, **given))


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("channels", [1, 8])
def test_long_sums_keep_five_digits(channels, backend):
    count = 2**17
    given = along_a_row([0, 0], [0.5] * count, [0.1] * count, channels)
    upstream = np.ones((1, channels, 1, count), np.float32)
    grad = second("grid_sample", grad_output=upstream, needs="input", **given).input
    np.testing.assert_allclose(grad * [-1, 1], 0.05 * count, rtol=1e-5)


@pytest.mark.backends("cpu", "cuda")
def test_a_large_shared_grid_is_summed_in_parts(backend):
    rng, batch, side = np.random.default_rng(0), 48, 256
    image = rng.standard_normal((batch, 1, 4, 4), np.float32)
    grid, direction = rng.uniform(-1, 1, (2, 1, side, side, 2)).astype(np.float32)
    upstream = np.broadcast_to(np.float32(1), (batch, 1, side, side))
    shared = {"grid": grid, "direction": direction, "needs": "grid"}
    grad = second("grid_sample", grad_output=upstream, input=image, **shared).grid
    alone = second("grid_sample", grad_output=upstream[:1], input=image.sum(0)[None], **shared)
    np.testing.assert_allclose(grad, alone.grid, atol=1e-4 * math.sqrt(batch))


@pytest.mark.parametrize("name", RECORDS)
def test_bad_arguments(name):
    forward = OPERATORS[name].examples[0].calls()[0]
    at = forward.arrays[RECORDS[name].points]
    given = {**forward.arrays, **forward.options, "direction": at}
    with refused(ValueError, f"{name}_tangent", "direction"):
        tangent(name, **{**given, "direction": at[:1]})
    with refused(TypeError, f"{name}_tangent", "direction"):
        tangent(name, **{**given, "direction": at.astype(int)})
    with refused(TypeError, f"{name}_tangent", "input"):
        tangent(name, **{**given, "input": given["input"].astype(np.uint8), "fill_value": 0})
