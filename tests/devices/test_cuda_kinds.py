"""The GPU's kernels for awkward kinds of call, with the tails and the sizes that reach them."""

from functools import partial
from itertools import product

import numpy as np
import pytest

import pyops
from tests.ops.cross.cases import Cross
from tests.ops.deform_conv.cases import DeformConv
from tests.ops.grid_sample.cases import MODES, PADDINGS, GridSample
from tests.ops.max_pool.cases import DTYPES as POOLED_DTYPES
from tests.ops.max_pool.cases import VALUES, MaxPool
from tests.ops.max_unpool.cases import KINDS as INDEX_KINDS
from tests.ops.max_unpool.cases import MaxUnpool
from tests.ops.upsample.cases import Upsample
from tests.support.accuracy import FLOATS
from tests.support.backends import peer
from tests.support.cases import BOTH, CHANNELS, PACKINGS, TAILS, rotate, subsets
from tests.support.memory import LAYOUTS

pytestmark = pytest.mark.backends("cuda")

POINTS = {"padding_mode": PADDINGS, "hostile": BOTH, "align_corners": BOTH}
CROWDED = MaxPool(batch=1, size=(9, 10, 11), kernel_size=3, stride=1, padding=1)
OVERLAPPING = MaxUnpool(kernel_size=3, stride=2, padding=1)
MANY_POINTS = GridSample(batch=2, channels=9, out=(131, 133), layout="channels_last")
DOUBLES = DeformConv(dtype="float64")

KINDS = {
    "pool-tiles": rotate(
        [
            MaxPool(size=size, kernel_size=k, stride=stride, padding=k // 2, layout=layout)
            for size in ((67, 131), (19, 21, 37))
            for k, stride in ((2, 2), (3, 1), (3, 2), (3, 4), (5, 1))
            for layout in PACKINGS
        ],
        dtype=POOLED_DTYPES,
        values=VALUES,
        dilation=(1, 1, 2),
    ),
    # An input lies in over 25 windows.
    "pool-columns": rotate(
        [
            *CROWDED.vary(size=[(n, 4, 5) for n in TAILS[:34]]),
            *CROWDED.vary(size=[(3, 3, n) for n in TAILS]),
            *CROWDED.but(layout="channels_last").vary(channels=(2, 5, 8, 21, 33)),
            *CROWDED.but(size=(33, 30, 41), channels=2, layout="channels_last").vary(
                dilation=(1, (2, 1, 1), (1, 2, 2))
            ),
            CROWDED.but(size=(40, 41, 45), kernel_size=7, stride=2, padding=3, ceil_mode=True),
            CROWDED.but(batch=90, size=(3, 3, 3)),
            *CROWDED.but(size=(70, 131), kernel_size=9, padding=4).vary(stride=(1, (1, 3))),
            *CROWDED.but(size=(1, 9001), padding=0).vary(
                kernel_size=((1, 16), (1, 40)), dilation=(1, 2)
            ),
        ],
        dtype=FLOATS,
        values=VALUES,
        index_dtype=("int32", "int64"),
    ),
    "pool-teams": rotate(
        [
            MaxPool(channels=channels, size=(2, n), kernel_size=(2, n), layout="channels_last")
            for channels, n in zip(CHANNELS, range(11, 3000, 97), strict=False)
        ],
        dtype=POOLED_DTYPES,
        values=VALUES,
    ),
    "unpool-overlapping": rotate(
        OVERLAPPING.but(batch=1).vary(size=[(37, 30 + n) for n in TAILS]),
        dtype=FLOATS,
        indices=INDEX_KINDS,
        index_dtype=("int32", "int64"),
        layout=PACKINGS,
    ),
    "cross-broadcast": rotate(
        [
            Cross(shape, tuple(1 if a == shared else n for a, n in enumerate(shape)), axis)
            for sides in ((5, 2), (2, 1031), (1031, 8), (40, 64))
            for axis in range(3)
            for shape in [(*sides[:axis], 3, *sides[axis:])]
            for shared in {0, 1, 2} - {axis}
        ]
        * 3,
        dtype=(*FLOATS, "int32", "complex64"),
        needs=(None, None, *subsets("x", "y")),
    ),
    "upsample-thin": rotate(
        [
            Upsample(input_size=size, size=tuple(max(round(n * scale), 1) for n in size))
            for size in ((1, 301), (150, 2), (2, 6), (2, 70, 3))
            for scale in (0.03, 0.3, 0.5, 0.9, 1.1, 2, 4)
        ]
        + Upsample(batch=1, channels=1, size=(90, 2)).vary(input_size=((41, 1), (70, 2)))
        + Upsample(batch=1, input_size=(1030, 2), size=(2050, 3)).vary(channels=(1, 2)) * 2
        + [Upsample(batch=2, channels=16, input_size=(1030, 3), size=(2050, 6))],
        dtype=FLOATS,
        layout=LAYOUTS,
        align_corners=BOTH,
    ),
    "upsample-signals-that-share-taps": rotate(
        Upsample(batch=1901, input_size=(1, 201), size=(1, 307)).vary(layout=PACKINGS),
        dtype=("float32", "float16"),
    ),
    # Smaller results take a thread for each element.
    "upsample-tiles": rotate(
        [
            Upsample(batch=batch, channels=channels, input_size=size, scale_factor=scale)
            for batch, channels, size, scale in (
                (3, 5, (70, 71), 2),
                (3, 4, (41, 400), 1.5),
                (30, 70, (7, 7), 2),
                (2, 3, (20, 17, 19), 2),
                (3, 5, (200, 211), 0.7),
                (2, 4, (45, 46, 47), 0.9),
            )
        ]
        * 4,
        dtype=FLOATS,
        layout=PACKINGS,
        align_corners=BOTH,
    ),
    "sample-doubles": rotate(
        [
            *GridSample(size=(40, 70), out=(33, 67), dtype="float64").vary(
                mode=MODES, layout=LAYOUTS
            ),
            *GridSample(size=(5, 9, 40), out=(6, 7, 37), channels=9, dtype="float64").vary(
                mode=MODES, layout=PACKINGS
            ),
            *GridSample(grid_dtype="float64").vary(
                mode=MODES, dtype=FLOATS, out=((1, 2), (30, 41))
            ),
        ],
        **POINTS,
        pattern=("scattered", "smooth", "collapsed"),
        shared=(None, None, "input", "grid"),
    ),
    # A thread takes several points.
    "sample-doubles-in-rounds": rotate(
        GridSample(batch=1, channels=1, out=(541, 503), grid_dtype="float64").vary(mode=MODES[:2]),
        dtype=("float64", "float32"),
    ),
    "sample-consecutive-doubles": rotate(
        GridSample(out=(9, 37), layout="channels_last", grid_dtype="float64").vary(
            channels=(*range(3, 18), 33)
        ),
        **POINTS,
        dtype=("float64", *FLOATS),
    ),
    "sample-consecutive-channels": rotate(
        GridSample(out=(9, 37), layout="channels_last").vary(
            channels=(*range(4, 35), 65, 130), mode=("nearest", "bilinear")
        ),
        **POINTS,
        dtype=FLOATS,
        pattern=("scattered", "smooth", "collapsed"),
    ),
    "sample-unpacked-channels": rotate(
        [
            *MANY_POINTS.vary(channels=(3, 4, 5), mode=("bicubic",)),
            *MANY_POINTS.vary(channels=(10, 21, 35)),
            *MANY_POINTS.but(size=(4, 5, 6), out=(13, 35, 39)).vary(channels=(3, 7)),
            *(MANY_POINTS.but(out=(1, 17000 + n)) for n in (1, 23, 24, 25)),
            MANY_POINTS.but(batch=1201, out=(1, 29)),
        ],
        **POINTS,
        dtype=("float32", "float16", "bfloat16"),
        shared=(None, None, "input", "grid"),
    ),
    "sample-sparse-halves": rotate(
        GridSample(size=(40, 70), out=(2, 19), grid_dtype="float64").vary(
            mode=MODES, dtype=("float16", "bfloat16"), layout=PACKINGS
        ),
        **POINTS,
        pattern=("scattered", "collapsed"),
        shared=(None, None, "input", "grid"),
    ),
    "deform-doubles": rotate(
        [
            *DOUBLES.but(channels=9).vary(filters=(16, 17, 31, 127, 128, 129)),
            *DOUBLES.but(channels=12, filters=40, groups=2).vary(offset_groups=(1, 3, 12)),
            DOUBLES.but(filters=16, size=(3, 4, 5)),
            DOUBLES.but(batch=5, channels=2, filters=16, size=(61, 63)),
        ],
        layout=PACKINGS,
        offsets=("random", "hostile"),
        bias=BOTH,
    ),
    "deform-few-points": rotate(
        [
            DeformConv(channels=channels, filters=filters, groups=groups, offset_groups=fields)
            for channels, filters, groups, fields in (
                (21, 4, 1, 21),
                (42, 9, 3, 2),
                (38, 2, 2, 1),
                (26, 26, 26, 2),
            )
        ]
        * 4,
        dtype=FLOATS,
        kernel=(1, 3),
        layout=PACKINGS,
    ),
}


@pytest.mark.parametrize("cases", KINDS.values(), ids=list(KINDS))
def test_kind(cases, backend):
    for case in cases:
        case.check(backend)


@pytest.mark.parametrize("dilation", [1, 2])
def test_columns_skip_the_indices_outside_their_windows(dilation, backend):
    rng, shape = np.random.default_rng(0), (1, 2, 19, 20, 37)
    window = {"kernel_size": 3, "stride": 1, "padding": 1, "dilation": dilation}
    indices = pyops.max_pool3d(rng.random(shape), **window, return_indices=True)[1]
    indices += rng.choice([0, 0, 1, -1, 37, -37, 740, -740, 2**32, -(2**40)], indices.shape)
    upstream = rng.integers(-9, 9, indices.shape).astype(np.float32)
    gradient = partial(
        pyops.max_pool3d_backward, upstream, indices, shape, **window, check_indices=False
    )
    np.testing.assert_array_equal(gradient(), gradient(backend="cpu"))


@pytest.mark.parametrize("channels_last", BOTH)
@pytest.mark.parametrize("kernel_size", [2, (1, 3, 20), (3, 2, 41)])
def test_pooling_a_crop_of_a_tensor_on_the_device(kernel_size, channels_last, backend):
    torch = peer("torch")
    whole = torch.randn(2, 9, 12, 44, 3, device="cuda").movedim(-1, 1)
    crop = (whole if channels_last else whole.contiguous())[:, :, 1::2, 2:-1, 1:-2]
    expected = torch.nn.functional.max_pool3d(crop, kernel_size, return_indices=True)
    torch.testing.assert_close(pyops.max_pool3d(crop, kernel_size, return_indices=True), expected)


@pytest.mark.parametrize(
    ("mode", "antialias"), [("nearest", False), *product(("linear", "cubic"), BOTH)]
)
def test_a_column_of_a_tensor_on_the_device(mode, antialias, backend):
    torch = peer("torch")
    column = torch.randn(2, 3, 4001, 4, device="cuda")[..., 1:2]
    options = {"mode": mode, "antialias": antialias}
    expected = pyops.resize(column.contiguous(), (120, 1), **options)
    torch.testing.assert_close(pyops.resize(column, (120, 1), **options), expected)
