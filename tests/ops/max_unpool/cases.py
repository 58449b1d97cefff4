"""The cases of max_unpool2d and max_unpool3d."""

import math
from dataclasses import dataclass

import numpy as np

from tests.ops.max_pool.cases import DTYPES
from tests.support.accuracy import Expected
from tests.support.calls import XPU, Call
from tests.support.cases import CHANNELS, PACKINGS, TAILS, Case, noise, rotate, sprinkle
from tests.support.memory import LAYOUTS
from tests.support.reference import per_axis

from . import reference


@dataclass(frozen=True)
class MaxUnpool(Case):
    batch: int | None = 2  # None leaves the axis out
    channels: int = 3
    size: tuple = (4, 6)
    kernel_size: int | tuple = 2
    stride: int | tuple | None = None
    padding: int | tuple = 0
    output_size: tuple | None = None
    # "window": as from pooling; "stray": so, but for a few; "distinct", "anywhere" and "few"
    # ignore the windows; "invalid" mixes in indices outside the plane, which are not checked.
    indices: str = "window"
    dtype: str = "float32"
    index_dtype: str = "int64"
    layout: str = "contiguous"
    index_layout: str | None = None

    def build(self, rng):
        rank = len(self.size)
        shape = (*([] if self.batch is None else [self.batch]), self.channels, *self.size)
        input = noise(rng, shape, self.dtype)
        fields = "kernel_size", "stride", "padding", "output_size"
        options = {name: getattr(self, name) for name in fields}
        large = reference.max_unpool(input, np.full(shape, -1), **options, rank=rank).shape
        indices = self._indices(rng, shape, large[-rank:]).astype(self.index_dtype)
        value = reference.max_unpool(input, indices, **options, rank=rank)
        upstream = noise(rng, large, self.dtype)
        grad = reference.max_unpool_backward(upstream, indices, rank=rank)

        planes = np.sort(indices.reshape(-1, math.prod(self.size)))
        checked = {"check_indices": self.indices != "invalid"}
        layouts = {"input": self.layout, "grad_output": self.layout}
        common = {
            "layouts": {**layouts, "indices": self.index_layout or self.layout},
            "unsupported": () if self.dtype in ("float32", "int32", "int64") else XPU,
        }
        return [
            Call(
                f"max_unpool{rank}d",
                {"input": input, "indices": indices},
                {**options, **checked},
                {"output": Expected(value, self.dtype)},
                needs_determinism=bool((planes[:, 1:] == planes[:, :-1]).any()),
                **common,
            ),
            Call(
                f"max_unpool{rank}d_backward",
                {"grad_output": upstream, "indices": indices},
                checked,
                {"input": Expected(grad, self.dtype)},
                **common,
            ),
        ]

    def _indices(self, rng, shape, size):
        rank, plane = len(size), math.prod(size)
        if self.indices == "anywhere":
            return rng.integers(0, plane, shape)
        if self.indices == "few":
            return rng.choice([0, plane // 2, plane - 1], shape)
        if self.indices == "distinct":
            order = np.argsort(rng.random((*shape[:-rank], plane)))
            return order[..., : math.prod(self.size)].reshape(shape)
        options = self.kernel_size, self.stride or self.kernel_size, self.padding
        axes = zip(np.indices(self.size), *(per_axis(o, rank) for o in options), strict=True)
        at = [window * s - p + rng.integers(0, k, shape) for window, k, s, p in axes]
        indices = np.ravel_multi_index(at, size, mode="clip")
        if self.indices == "stray":
            indices.flat[rng.integers(0, indices.size, 3)] = rng.integers(0, plane, 3)
        elif self.indices == "invalid":
            limits = np.iinfo(self.index_dtype)
            wrapping = [2**32 + 3, 3 - 2**32] if self.index_dtype == "int64" else []
            indices = sprinkle(rng, indices, [-1, plane, limits.min, limits.max, *wrapping], 0.2)
        return indices


PLANE = MaxUnpool()
VOLUME = MaxUnpool(size=(2, 3, 5))
MAP = MaxUnpool(channels=17, size=(30, 44))
INDEX_DTYPES = ("int64", "int32")
MOSTLY_FLOAT32 = ("float32", "float32", "float32", *DTYPES)
KINDS = ("window", "stray", "distinct", "anywhere", "few", "invalid")


def _mixed(cases, **choices):
    """Deal out the options that the row is not about."""
    return rotate(cases, dtype=MOSTLY_FLOAT32, index_dtype=INDEX_DTYPES, **choices)


ROWS = {
    **{
        f"{kind}-indices": [
            case
            for base in (PLANE.but(size=(3, 20)), VOLUME, PLANE.but(layout="channels_last"))
            for case in base.but(indices=kind).vary(dtype=DTYPES, index_dtype=INDEX_DTYPES)
        ]
        for kind in KINDS
    },
    "geometry": _mixed(
        PLANE.vary(kernel_size=(2, 3, (4, 2)), stride=(None, 1, 2, (5, 3)), padding=(0, 1, (1, 0))),
        indices=("window", "window", "stray"),
        layout=PACKINGS,
    ),
    "geometry-3d": _mixed(
        VOLUME.vary(kernel_size=(3, (2, 3, 2)), stride=(None, 2, (1, 2, 3)), padding=(0, 1))
    ),
    "output-size": _mixed(
        [
            *PLANE.vary(
                output_size=((9, 13), (7, 11), (2, 3, 8, 13), (30, 41), (1, 1), (3, 2), (1, 96)),
                indices=("window", "anywhere"),
            ),
            *VOLUME.vary(output_size=((5, 7, 11), (2, 3, 4, 6, 10), (1, 2, 3))),
        ]
    ),
    "tails": PLANE.vary(size=[(2, n) for n in TAILS], index_dtype=INDEX_DTYPES),
    "tails-mixed": _mixed(PLANE.vary(size=[(3, n) for n in TAILS]), indices=KINDS),
    "3d-tails": _mixed(VOLUME.vary(size=[(2, 1, n) for n in TAILS]), indices=KINDS[:2]),
    "channels": _mixed(PLANE.vary(channels=CHANNELS, layout=PACKINGS), indices=KINDS),
    "windows-that-tile": _mixed(
        [
            *PLANE.vary(kernel_size=(1, 2, (3, 2)), channels=(16, 37, 64), indices=KINDS[:2]),
            *VOLUME.vary(kernel_size=(2, (1, 3, 2)), channels=(17, 32), indices=KINDS[::5]),
            PLANE.but(channels=130, size=(2, 70)),
        ],
        layout=("channels_last",),
    ),
    "tiny-planes": _mixed(
        MaxUnpool(batch=61).vary(
            size=((1, 1), (1, 3), (4, 1), (3, 4), (2, 1, 2)), channels=(1, 5, 21), layout=PACKINGS
        ),
        indices=KINDS,
        kernel_size=(2, 3, 7),
    ),
    "overlapping-bands": _mixed(
        MAP.but(batch=1, size=(70, 90), kernel_size=5, stride=1, padding=2).vary(
            channels=(1, 3, 33), layout=PACKINGS
        ),
        indices=("window", "window", "stray", "invalid"),
    ),
    "layouts": rotate(
        [*PLANE.vary(layout=LAYOUTS), *VOLUME.vary(layout=LAYOUTS)], index_layout=LAYOUTS
    ),
    "mixed-packings": PLANE.but(channels=16).vary(layout=PACKINGS, index_layout=PACKINGS),
    "no-batch-axis": [
        PLANE.but(batch=None),
        PLANE.but(batch=None, output_size=(3, 9, 13)),
        VOLUME.but(batch=None),
    ],
    "empty": [PLANE.but(batch=0), PLANE.but(channels=0), VOLUME.but(batch=0)],
    # Large enough for several threads and blocks.
    "medium": _mixed(MAP.vary(indices=KINDS)),
    "medium-channels-last": MAP.but(layout="channels_last").vary(indices=KINDS[:2]),
    "medium-overlapping": [MAP.but(kernel_size=3, stride=2, padding=1)],
    "medium-one-plane": MaxUnpool(batch=1, channels=1, size=(210, 330)).vary(indices=KINDS),
    "medium-3d": MaxUnpool(batch=1, channels=2, size=(14, 20, 33)).vary(indices=KINDS[:2]),
    "medium-cut-along-each-axis": _mixed(
        MaxUnpool(batch=1, channels=2).vary(
            size=((30, 9, 11), (3, 70, 41), (2, 3, 2500)), kernel_size=(2, 3), padding=(0, 1)
        ),
        indices=KINDS[:2],
        layout=PACKINGS,
    ),
    # Enough boxes on a GPU that several blocks look for the inputs outside them.
    "many-boxes": _mixed(MaxUnpool(batch=1, channels=5, size=(91, 93)).vary(indices=KINDS)),
    "long-axes": PLANE.but(batch=1, channels=1).vary(size=((1, 70001), (70001, 1))),
    "long-batch": [MaxUnpool(batch=66000, channels=1, size=(1, 1))],
    "many-channels": MaxUnpool(batch=1, channels=5000, size=(1, 2)).vary(layout=PACKINGS),
}
