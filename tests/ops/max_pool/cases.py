"""The cases of max_pool2d and max_pool3d."""

from dataclasses import dataclass

import numpy as np

from tests.support.accuracy import FLOATS, Expected, relative_error
from tests.support.calls import XPU, Call
from tests.support.cases import BOTH, CHANNELS, PACKINGS, TAILS, Case, cast, noise, rotate, sprinkle
from tests.support.memory import LAYOUTS
from tests.support.reference import is_integer

from . import reference

DTYPES = (*FLOATS, "int32", "int64")


@dataclass(frozen=True)
class MaxPool(Case):
    batch: int | None = 2  # None leaves the axis out
    channels: int = 3
    size: tuple = (9, 12)
    kernel_size: int | tuple = 2
    stride: int | tuple | None = None
    padding: int | tuple = 0
    dilation: int | tuple = 1
    ceil_mode: bool = False
    values: str = "random"  # or "ties", "extreme"
    dtype: str = "float32"
    index_dtype: str = "int64"  # of the backward call
    layout: str = "contiguous"

    def build(self, rng):
        rank = len(self.size)
        input = self._input(rng)
        fields = "kernel_size", "stride", "padding", "dilation", "ceil_mode"
        options = {name: getattr(self, name) for name in fields}
        value, indices = reference.max_pool(input, **options, rank=rank)
        upstream = noise(rng, value.shape, self.dtype)
        grad = reference.max_pool_backward(upstream, indices, input.shape, rank=rank)
        error = 0 if is_integer(self.dtype) else relative_error(self.dtype)

        name, output = f"max_pool{rank}d", {"output": Expected(value, self.dtype)}
        common = {
            "layouts": dict.fromkeys(("input", "grad_output", "indices"), self.layout),
            "unsupported": () if self.dtype in ("float32", "int32", "int64") else XPU,
        }
        return [
            Call(name, {"input": input}, options, output, **common),
            Call(
                name,
                {"input": input},
                {**options, "return_indices": True},
                {**output, "indices": Expected(indices, "int64")},
                **common,
            ),
            Call(
                f"{name}_backward",
                {"grad_output": upstream, "indices": indices.astype(self.index_dtype)},
                {"input_shape": input.shape, **options},
                {"input": Expected(grad, self.dtype, error)},
                **common,
            ),
        ]

    def _input(self, rng):
        shape = (*([] if self.batch is None else [self.batch]), self.channels, *self.size)
        if self.values == "ties":
            return cast(rng.integers(-2, 1, shape), self.dtype)
        if self.values == "random":
            return noise(rng, shape, self.dtype)
        if is_integer(self.dtype):
            low, high = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
            picks = np.array([low + 1, high - 1, high], self.dtype)
            return sprinkle(rng, np.full(shape, low, self.dtype), picks, 0.3)
        picks = np.nan, np.nan, np.inf, -1, 1
        return cast(sprinkle(rng, np.full(shape, -np.inf), picks, 0.3), self.dtype)


PLANE = MaxPool()
VOLUME = MaxPool(size=(5, 6, 8))
MOSTLY_FLOAT32 = ("float32", "float32", "float32", *DTYPES)
VALUES = ("random", "ties", "extreme")
# The windows that networks use most, and so the likely fast paths.
WINDOWS = {
    "2s2": {"kernel_size": 2},
    "3s2": {"kernel_size": 3, "stride": 2, "padding": 1},
    "3s1": {"kernel_size": 3, "stride": 1, "padding": 1},
}


def _mixed(cases, **choices):
    """Deal out the options that the row is not about."""
    return rotate(cases, values=VALUES, index_dtype=("int64", "int64", "int32"), **choices)


def _rows(name, window):
    plane, volume = PLANE.but(**window), VOLUME.but(**window)
    yield f"{name}-types", plane.but(size=(6, 36)).vary(dtype=DTYPES, values=VALUES)
    yield (
        f"{name}-tails",
        _mixed(
            plane.but(batch=1).vary(size=[(4, n + 1) for n in (*TAILS, *range(35, 67))]),
            dtype=MOSTLY_FLOAT32,
            ceil_mode=(False, False, True),
        ),
    )
    yield (
        f"{name}-channels-last",
        _mixed(
            plane.but(size=(4, 5), layout="channels_last").vary(channels=CHANNELS),
            dtype=MOSTLY_FLOAT32,
        ),
    )
    yield f"{name}-3d", _mixed(volume.vary(dtype=DTYPES, layout=PACKINGS), ceil_mode=BOTH)
    # Large enough for several threads and blocks.
    yield (
        f"{name}-medium",
        [
            *plane.but(channels=17, size=(50, 68)).vary(layout=PACKINGS),
            plane.but(batch=1, channels=1, size=(301, 403), values="ties"),
            plane.but(batch=1, channels=16, size=(48, 64), dtype="float16"),
            volume.but(batch=1, channels=2, size=(18, 30, 44)),
        ],
    )


ROWS = {
    **{row: cases for name, window in WINDOWS.items() for row, cases in _rows(name, window)},
    "geometry": _mixed(
        PLANE.vary(
            kernel_size=(2, 3, (4, 2)),
            stride=(None, 1, (2, 3), 5),
            padding=(0, 1),
            dilation=(1, (2, 3)),
            ceil_mode=BOTH,
        ),
        layout=PACKINGS,
    ),
    "geometry-3d": _mixed(
        VOLUME.vary(
            kernel_size=(3, (2, 3, 2)), stride=(None, (1, 2, 3)), padding=(0, 1), dilation=(1, 2)
        ),
        ceil_mode=BOTH,
    ),
    "extreme-windows": _mixed(
        [
            *PLANE.vary(kernel_size=(1, (9, 12), (1, 12), (9, 1)), layout=PACKINGS),
            PLANE.but(kernel_size=1, stride=2),
            PLANE.but(kernel_size=13, stride=1, padding=6),
            PLANE.but(size=(1, 1), kernel_size=3, padding=1),
            PLANE.but(size=(40, 70), kernel_size=(20, 35)),
            VOLUME.but(kernel_size=(1, 2, 2)),
        ]
    ),
    # Global and row-wide pools, whose axes merge into one wide window.
    "wide-windows": _mixed(
        [
            *(PLANE.but(size=(1, n + 23), kernel_size=(1, n + 23)) for n in TAILS),
            *(PLANE.but(size=(7, n), kernel_size=(3, n), padding=(1, 0)) for n in TAILS[:12]),
            *PLANE.but(size=(9, 40), kernel_size=(5, 17), padding=(2, 8)).vary(stride=(3, 17, 50)),
            *VOLUME.vary(kernel_size=((5, 6, 8), (2, 6, 8), (5, 2, 8)), stride=(None, 1)),
            *VOLUME.but(kernel_size=(2, 2, 9), padding=1).vary(dilation=((1, 2, 1), (2, 1, 1))),
            *PLANE.but(size=(40, 57), kernel_size=(40, 57)).vary(layout=PACKINGS),
        ],
        dtype=MOSTLY_FLOAT32,
    ),
    "tiny-planes": _mixed(
        [
            PLANE.but(batch=7, channels=41, size=size, **window)
            for size in ((2, 2), (2, 7), (3, 3), (5, 4), (8, 3), (2, 2, 3), (3, 5, 2))
            for window in WINDOWS.values()
        ],
        dtype=MOSTLY_FLOAT32,
        layout=("contiguous", *LAYOUTS),
    ),
    "tiny-planes-tails": _mixed(
        MaxPool(channels=1, size=(3, 2), kernel_size=2, stride=1).vary(batch=TAILS),
        dtype=MOSTLY_FLOAT32,
    ),
    "thin-images": _mixed(
        [
            PLANE.but(batch=1, size=size, **window)
            for size in ((2300, 2), (1501, 3), (1400, 5), (900, 2, 3))
            for window in WINDOWS.values()
        ]
        + PLANE.but(kernel_size=3, stride=2, padding=1).vary(size=((4001, 1), (50, 1, 7))),
        dtype=MOSTLY_FLOAT32,
        layout=PACKINGS,
    ),
    "layouts": _mixed([*PLANE.vary(layout=LAYOUTS), *VOLUME.vary(layout=LAYOUTS)]),
    "no-batch-axis": _mixed([case.but(batch=None) for case in (PLANE, VOLUME)]),
    "empty": [PLANE.but(batch=0), PLANE.but(channels=0), VOLUME.but(batch=0)],
    "long-axes": PLANE.but(batch=1, channels=1).vary(size=((2, 140002), (140002, 2))),
    "long-batch": [MaxPool(batch=66000, channels=1, size=(2, 2))],
    "many-channels": MaxPool(batch=1, channels=5000, size=(2, 4)).vary(layout=PACKINGS),
}
