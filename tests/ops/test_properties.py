"""Hypothesis draws cases of every shape, layout, dtype and option, with non-finite values too."""

import os

from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.ops.deform_conv.reference import output_size
from tests.ops.table import cross, deform_conv, grid_sample, max_pool, max_unpool, upsample
from tests.support.accuracy import FLOATS
from tests.support.cases import subsets
from tests.support.memory import LAYOUTS

seeded = settings(
    max_examples=int(os.environ.get("PYOPS_TEST_EXAMPLES", 40)),
    derandomize=True,
    database=None,
    deadline=None,
    # The `backend` fixture only sets variables, which hold for all of a test's examples.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def one_of(*values):
    return st.sampled_from(values)


ranks = one_of(2, 3)
batches = one_of(1, 2, 3, 0)
channels = st.integers(1, 40)
floats = one_of("float32", *FLOATS)
layouts = one_of("contiguous", "channels_last", *LAYOUTS)


def per_axis(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


def sizes(rank, widest=40):
    return st.tuples(*[st.integers(1, 6)] * (rank - 1), st.integers(1, widest))


def needs(*names):
    return st.none() | st.sampled_from(subsets(*names))


@st.composite
def grid_sample_cases(draw):
    rank, mode = draw(ranks), draw(one_of(*grid_sample.MODES))
    integers = grid_sample.LABELS if mode == "nearest" else grid_sample.NARROW_INTEGERS
    return grid_sample.GridSample(
        batch=draw(batches),
        channels=draw(channels),
        size=draw(sizes(rank)),
        out=draw(sizes(rank, 20)),
        mode=mode,
        padding_mode=draw(one_of(*grid_sample.PADDINGS)),
        align_corners=draw(st.booleans()),
        coords=draw(one_of(*grid_sample.COORDS)),
        pattern=draw(one_of(*grid_sample.PATTERNS, "lattice")),
        hostile=draw(st.booleans()),
        shared=draw(one_of(None, None, "input", "grid")),
        dtype=draw(floats | one_of("float32", *integers)),
        grid_dtype=draw(st.none() | floats),
        layout=draw(layouts),
        grid_layout=draw(layouts),
        needs=draw(needs("input", "grid")),
    )


@st.composite
def deform_conv_cases(draw):
    rank, groups, offset_groups = draw(ranks), draw(one_of(1, 1, 2, 3)), draw(one_of(1, 1, 2, 4))
    case = deform_conv.DeformConv(
        batch=draw(batches),
        channels=groups * offset_groups * draw(st.integers(1, 17)),
        filters=groups * draw(channels),
        size=draw(sizes(rank, 12)),
        kernel=draw(per_axis(rank, 1, 6 - rank)),
        stride=draw(per_axis(rank, 1, 3)),
        padding=draw(per_axis(rank, 0, 2)),
        dilation=draw(per_axis(rank, 1, 2)),
        groups=groups,
        offset_groups=offset_groups,
        bias=draw(st.booleans()),
        mask=draw(st.booleans()),
        offsets=draw(one_of("random", "lattice", "infinite", "hostile")),
        im2col_step=draw(st.none() | st.integers(1, 4)),
        dtype=draw(floats),
        offset_dtype=draw(st.none() | floats),
        layout=draw(layouts),
        other_layout=draw(layouts),
        needs=draw(needs("input", "offset", "weight")),
    )
    room = output_size(case.size, case.kernel, case.stride, case.padding, case.dilation)
    return case.but(
        size=tuple(
            n + s * max(1 - r, 0) for n, s, r in zip(case.size, case.stride, room, strict=True)
        )
    )


@st.composite
def upsample_cases(draw):
    rank = draw(ranks)
    input_size = draw(sizes(rank))
    factors = st.tuples(*(st.floats(1.01 / n, 4) | one_of(1, 2) for n in input_size))
    how = draw(one_of("size", "scale_factor", "scales"))
    return upsample.Upsample(
        batch=draw(batches),
        channels=draw(st.integers(1, 20)),
        input_size=input_size,
        align_corners=draw(st.booleans()),
        dtype=draw(floats),
        layout=draw(layouts),
        **{how: draw(sizes(rank, 90) if how == "size" else factors)},
    )


@st.composite
def max_pool_cases(draw):
    rank = draw(ranks)
    kernel, dilation = draw(per_axis(rank, 1, 4)), draw(per_axis(rank, 1, 2))
    axes = zip(draw(sizes(rank)), kernel, dilation, strict=True)
    return max_pool.MaxPool(
        batch=draw(st.none() | batches),
        channels=draw(channels),
        size=tuple(n + (k - 1) * d for n, k, d in axes),
        kernel_size=kernel,
        stride=draw(st.none() | per_axis(rank, 1, 3)),
        padding=tuple(draw(st.integers(0, k // 2)) for k in kernel),
        dilation=dilation,
        ceil_mode=draw(st.booleans()),
        values=draw(one_of(*max_pool.VALUES)),
        dtype=draw(one_of("float32", *max_pool.DTYPES)),
        index_dtype=draw(one_of("int64", "int32")),
        layout=draw(layouts),
    )


@st.composite
def max_unpool_cases(draw):
    rank = draw(ranks)
    kernel, indices = draw(per_axis(rank, 1, 3)), draw(one_of(*max_unpool.KINDS))
    case = max_unpool.MaxUnpool(
        batch=draw(st.none() | batches),
        channels=draw(channels),
        size=draw(sizes(rank)),
        kernel_size=kernel,
        stride=draw(st.none() | per_axis(rank, 1, 3)),
        padding=tuple(draw(st.integers(0, (k - 1) // 2)) for k in kernel),
        output_size=None if indices == "distinct" else draw(st.none() | sizes(rank, 90)),
        indices=indices,
        dtype=draw(one_of("float32", *max_pool.DTYPES)),
        index_dtype=draw(one_of("int64", "int32")),
        layout=draw(layouts),
        index_layout=draw(st.none() | layouts),
    )
    assume(case.batch != 0 or indices != "stray")
    return case


@st.composite
def cross_cases(draw):
    lengths = draw(st.lists(st.integers(1, 9), max_size=4))
    x, y = ([draw(one_of(n, n, 1)) for n in lengths] for _ in "xy")
    axis = draw(st.integers(0, len(lengths)))
    return cross.Cross(
        shape=(*x[:axis], 3, *x[axis:]),
        y_shape=(*y[:axis], 3, *y[axis:]),
        axis=draw(one_of(axis, axis - len(lengths) - 1)),
        dtype=draw(one_of("float32", *cross.DTYPES)),
        layout=draw(layouts),
        y_layout=draw(layouts),
        needs=draw(needs("x", "y")),
    )


@seeded
@given(case=grid_sample_cases())
def test_grid_sample(case, backend):
    case.check(backend)


@seeded
@given(case=deform_conv_cases())
def test_deform_conv(case, backend):
    case.check(backend)


@seeded
@given(case=upsample_cases())
def test_upsample(case, backend):
    case.check(backend)


@seeded
@given(case=max_pool_cases())
def test_max_pool(case, backend):
    case.check(backend)


@seeded
@given(case=max_unpool_cases())
def test_max_unpool(case, backend):
    case.check(backend)


@seeded
@given(case=cross_cases())
def test_cross(case, backend):
    case.check(backend)
