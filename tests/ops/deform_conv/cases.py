"""The cases of deform_conv2d and deform_conv3d."""

import math
from dataclasses import dataclass

import numpy as np

from tests.ops.deform_conv.reference import output_size, tap_positions
from tests.support.accuracy import (
    FLOATS,
    HALVES,
    Expected,
    epsilon,
    relative_error,
    working_epsilon,
)
from tests.support.calls import XPU, Call
from tests.support.cases import (
    BOTH,
    CHANNELS,
    HOSTILE,
    PACKINGS,
    TAILS,
    Case,
    cast,
    near,
    noise,
    rotate,
    sprinkle,
    subsets,
)
from tests.support.memory import LAYOUTS
from tests.support.reference import per_axis

from . import reference

TF32_EPSILON = 2.0**-10
XPU_LARGEST_KERNEL = 8


@dataclass(frozen=True)
class DeformConv(Case):
    batch: int = 2
    channels: int = 4
    filters: int = 6
    size: tuple = (6, 7)
    kernel: int | tuple = 3
    stride: int | tuple = 1
    padding: int | tuple = 1
    dilation: int | tuple = 1
    groups: int = 1
    offset_groups: int = 1
    bias: bool = True
    mask: bool = True
    spread: float = 1.5  # the offsets' standard deviation, in pixels
    offsets: str = "random"  # or "lattice" (halves of a pixel), "infinite", "hostile", "focused"
    im2col_step: int | None = None
    allow_tf32: bool = False
    dtype: str = "float32"
    offset_dtype: str | None = None
    weight_dtype: str | None = None  # of the weight, the bias and the mask
    layout: str = "contiguous"  # of the image and the upstream gradient
    other_layout: str = "contiguous"
    needs: tuple | None = None

    def build(self, rng):
        rank = len(self.size)
        kernel = per_axis(self.kernel, rank)
        geometry = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        out = output_size(self.size, kernel, **geometry)
        arrays = self._arrays(rng, kernel, out)
        upstream = noise(rng, (self.batch, self.filters, *out), self.dtype)
        rounded = {n: a if n == "offset" else cast(a, self.dtype) for n, a in arrays.items()}
        value = reference.deform_conv(**rounded, **geometry)
        grads = reference.deform_conv_backward(upstream, **rounded, **geometry)

        offset = arrays["offset"]
        position_error = working_epsilon(self.dtype, offset.dtype) * (max(self.size) + 1)
        position = tap_positions(offset, kernel, **geometry)
        on_edge = (near(position, 0, 8 * position_error) & ~near(position, 0, 0)).any(axis=3)
        on_edge &= ~np.isnan(position).any(axis=3)
        open_slope = np.broadcast_to(on_edge[:, :, :, None], position.shape).reshape(offset.shape)

        # The number of products, each about 1 in size, that one element of a result sums.
        taps, points = math.prod(kernel), self.batch * math.prod(out)
        fan_out = self.filters // self.groups
        per_tap = fan_out * self.channels // self.offset_groups
        terms = {"output": taps * self.channels // self.groups, "input": taps * fan_out}
        terms |= {"offset": per_tap, "mask": per_tap, "weight": points, "bias": points}

        def expect(name, value, dtype):
            error = relative_error(self.dtype, terms=terms[name], position_error=position_error)
            if name != "offset" and dtype != self.dtype:
                error += epsilon(self.dtype) / 2  # the gradient of the operand as it was cast
            unspecified = open_slope if name == "offset" else False
            return Expected(value, dtype, error, math.sqrt(terms[name]) / 2, unspecified)

        name = f"deform_conv{rank}d"
        options = {**geometry, "im2col_step": self.im2col_step, "allow_tf32": self.allow_tf32}
        layouts = dict.fromkeys(arrays, self.other_layout)
        common = {
            "layouts": layouts | {"input": self.layout, "grad_output": self.layout},
            "unsupported": self._unsupported(kernel, arrays),
            "cuda_error": self._cuda_error(),
        }
        output = {"output": expect("output", value, self.dtype)}
        wanted = [name for name in grads if name in (self.needs or grads)]
        grads = {name: expect(name, grads[name], arrays[name].dtype) for name in wanted}
        return [
            Call(name, arrays, options, output, **common),
            Call(
                f"{name}_backward",
                {"grad_output": upstream, **arrays},
                {**options, "needs": self.needs},
                grads,
                **common,
            ),
        ]

    def _arrays(self, rng, kernel, out):
        taps = self.offset_groups * math.prod(kernel)
        offset = self.spread * rng.standard_normal((self.batch, len(kernel) * taps, *out))
        if self.offsets == "lattice":
            offset = np.rint(2 * offset) / 2
        elif self.offsets == "infinite":
            offset = sprinkle(rng, offset, HOSTILE[1:], 0.1)
        elif self.offsets == "hostile":
            offset = sprinkle(rng, offset, HOSTILE, 0.05)
        elif self.offsets == "focused":  # all taps of all points sample around one pixel
            position = tap_positions(0 * offset, kernel, self.stride, self.padding, self.dilation)
            offset += 2.5 - position.reshape(offset.shape)
        dtype = self.weight_dtype or self.dtype
        arrays = {
            "input": noise(rng, (self.batch, self.channels, *self.size), self.dtype),
            "offset": cast(offset, self.offset_dtype or self.dtype),
            "weight": noise(rng, (self.filters, self.channels // self.groups, *kernel), dtype),
        }
        if self.bias:
            arrays["bias"] = noise(rng, self.filters, dtype)
        if self.mask:
            arrays["mask"] = cast(rng.uniform(-0.25, 1.25, (self.batch, taps, *out)), dtype)
        return arrays

    def _unsupported(self, kernel, arrays):
        if any(array.dtype != "float32" for array in arrays.values()):
            return XPU
        if self.batch == 0 or self.filters == 0:  # An empty result reaches no kernel.
            return ()
        if len(kernel) != 2 or max(kernel) > XPU_LARGEST_KERNEL:
            return XPU
        return ("xpu-kunlun1",) if self.groups > 1 or self.offset_groups > 1 else ()

    def _cuda_error(self):
        if self.dtype in HALVES:
            return 1.5 * epsilon(self.dtype)
        return 1.5 * TF32_EPSILON if self.allow_tf32 and self.dtype == "float32" else 0.0


PLANE = DeformConv()
VOLUME = DeformConv(size=(3, 4, 5))
WIDE = DeformConv(channels=32, filters=32)
DEPTHWISE = DeformConv(channels=24, filters=24, groups=24)
LAYER = DeformConv(channels=64, filters=64, size=(19, 23))
MOSTLY_FLOAT32 = ("float32", "float32", *FLOATS)
GRADIENTS = ("input", "offset", "weight", "bias", "mask")


def _mixed(cases, **choices):
    """Deal out the options that the row is not about."""
    return rotate(cases, mask=(True, True, False), bias=BOTH, layout=PACKINGS, **choices)


def _grouped(base, *splits):
    fields = "channels", "filters", "groups", "offset_groups"
    return [base.but(**dict(zip(fields, split, strict=True))) for split in splits]


# Channels, filters, groups, offset groups. The last two need not divide each other.
SPLITS = (
    (4, 6, 2, 1),
    (4, 6, 1, 2),
    (4, 6, 2, 4),
    (12, 6, 3, 2),
    (12, 8, 2, 3),
    (6, 6, 6, 6),
    (32, 32, 8, 1),
    (32, 64, 2, 2),
    (64, 32, 1, 4),
    (64, 64, 8, 2),
    (64, 16, 1, 8),
    (40, 34, 2, 5),
    (128, 128, 32, 1),
    (128, 64, 2, 4),
)

ROWS = {
    "plain": PLANE.vary(mask=BOTH, bias=BOTH, dtype=FLOATS[:2]),
    "geometry": _mixed(
        PLANE.but(size=(9, 11)).vary(
            stride=(1, 2, (3, 1)), padding=(0, 2, (1, 3)), dilation=(1, 2, (1, 3))
        ),
        channels=(3, 16),
    ),
    "kernels": _mixed(
        [
            PLANE.but(kernel=kernel, padding=padding, channels=channels)
            for kernel, padding in [
                *[(k, k // 2) for k in (1, 2, 4, 5, 7, 8, 9)],
                ((5, 1), (2, 0)),
                ((1, 7), (0, 3)),
                ((2, 3), 0),
                ((6, 7), 0),
            ]
            for channels in (3, 32)
        ]
    ),
    "channels": _mixed(PLANE.vary(channels=CHANNELS)),
    "channels-other-types": _mixed(PLANE.but(batch=1).vary(channels=CHANNELS, dtype=FLOATS[1:])),
    "filters": _mixed(PLANE.vary(filters=TAILS), channels=(3, 8, 16), dtype=MOSTLY_FLOAT32),
    "tails": _mixed(
        PLANE.vary(size=[(1, n) for n in TAILS]),
        channels=(2, 16, 17),
        batch=(1, 2, 3),
        dtype=MOSTLY_FLOAT32,
    ),
    "narrow-images": _mixed(
        PLANE.but(spread=0.7).vary(size=((1, 1), (1, 2), (2, 1), (9, 1), (2, 2)), channels=(1, 16))
    ),
    "groups": _mixed(_grouped(PLANE, *SPLITS)),
    "groups-other-types": _mixed(_grouped(PLANE, *SPLITS), dtype=FLOATS[1:], stride=(1, 2)),
    "depthwise": _mixed(
        _grouped(
            PLANE,
            *[(c, c, c, 1) for c in (2, 3, 8, 16, 17, 33, 64)],
            *[(c, c, c, g) for c, g in ((8, 8), (32, 2), (64, 4), (48, 4))],
            *[(c, m * c, c, 1) for c, m in ((3, 2), (16, 2), (17, 3))],
        ),
        kernel=(3, 3, 5),
        dtype=MOSTLY_FLOAT32,
    ),
    # On the GPU, groups that are no wider than eight channels are merged, to 8, 16 or 32.
    "merged-groups": _mixed(
        [
            case
            for channels, offset_groups in ((8, 1), (24, 3), (48, 2), (64, 1), (96, 4))
            for case in PLANE.but(
                channels=channels, filters=channels, offset_groups=offset_groups
            ).vary(groups=[channels // band for band in (1, 2, 4, 8)], dtype=("float32", *HALVES))
        ],
        kernel=(3, 3, 1, (2, 3), 5),
        stride=(1, 1, 2),
        offsets=("random", "random", "hostile"),
    ),
    "medium-merged-groups": _mixed(
        [
            *WIDE.but(batch=1, groups=32, size=(50, 53)).vary(
                stride=(1, 3), dtype=("float32", "float16")
            ),
            WIDE.but(batch=1, groups=32, size=(70, 75), dilation=30, padding=30),
            WIDE.but(batch=23, groups=16, size=(5, 7)),
            *VOLUME.but(batch=1, channels=32, filters=32, size=(13, 14, 15), kernel=2).vary(
                groups=(8, 32)
            ),
        ]
    ),
    "types": _mixed(PLANE.vary(dtype=FLOATS, offset_dtype=FLOATS), channels=(3, 32)),
    "cast-weights": PLANE.vary(dtype=FLOATS, weight_dtype=FLOATS),
    "tf32": _mixed([case.but(allow_tf32=True) for case in (PLANE, WIDE, DEPTHWISE)]),
    "centres": _mixed(
        [
            case
            for base in (PLANE, WIDE, DEPTHWISE, VOLUME)
            for case in base.but(offsets="lattice").vary(spread=(0.0, 1.5))
        ]
    ),
    "far-offsets": _mixed([case.but(spread=12.0) for case in (PLANE, WIDE, DEPTHWISE)]),
    "non-finite": _mixed(
        [
            case
            for base in (PLANE, WIDE, DEPTHWISE, VOLUME, *_grouped(PLANE, (12, 6, 3, 2)))
            for case in base.vary(offsets=("infinite", "hostile"), dtype=("float32", "float16"))
        ]
    ),
    "im2col-step": _mixed(
        PLANE.but(batch=5).vary(im2col_step=(1, 2, 3, 5, 64, 2**40), channels=(3, 16))
    ),
    "layouts": rotate(PLANE.vary(layout=LAYOUTS, channels=(3, 16)), other_layout=LAYOUTS),
    "needs": PLANE.but(batch=3, im2col_step=2).vary(needs=subsets(*GRADIENTS)),
    "needs-wide": rotate(WIDE.but(batch=1).vary(needs=subsets(*GRADIENTS)), dtype=MOSTLY_FLOAT32),
    "needs-depthwise": DEPTHWISE.but(batch=1).vary(needs=subsets(*GRADIENTS)),
    "needs-of-absent-arguments": PLANE.but(mask=False, bias=False).vary(
        needs=(("mask", "offset"), ("bias", "weight"))
    ),
    "empty": [*PLANE.vary(batch=[0], mask=BOTH), VOLUME.but(batch=0)],
    "3d": _mixed(
        [
            *VOLUME.vary(dtype=FLOATS, channels=(1, 5, 16)),
            *VOLUME.vary(kernel=(1, (1, 3, 3), (3, 1, 2)), stride=(1, (1, 2, 3))),
            VOLUME.but(dilation=(1, 2, 2), padding=(0, 2, 1)),
            *_grouped(VOLUME, *SPLITS[2:8], (16, 16, 16, 1)),
        ]
    ),
    "3d-needs": VOLUME.but(batch=1).vary(needs=[(name,) for name in GRADIENTS]),
    # Large enough for several threads, blocks and tiles.
    "medium": [LAYER, LAYER.but(batch=1, layout="channels_last", mask=False, spread=6.0)],
    "medium-other-types": LAYER.but(batch=1).vary(dtype=FLOATS[1:]),
    "medium-deep": DeformConv(batch=1, channels=272, filters=264).vary(
        dtype=("float32", "float16")
    ),
    "medium-few-channels": [
        DeformConv(batch=1, channels=3, filters=20, size=(70, 91)),
        DeformConv(batch=1, channels=1, filters=1, size=(90, 101)),
    ],
    "medium-strided": [LAYER.but(batch=3, channels=48, filters=136, stride=2, im2col_step=2)],
    "medium-1x1-and-7x7": [
        LAYER.but(kernel=1, padding=0, channels=96),
        LAYER.but(batch=1, channels=16, filters=24, kernel=7, padding=3),
    ],
    "medium-groups": _mixed(
        _grouped(LAYER.but(batch=1), (64, 64, 1, 8), (64, 64, 16, 2), (64, 64, 64, 4))
    ),
    "medium-3d": [DeformConv(batch=1, channels=16, filters=24, size=(6, 9, 11))],
    # On the CPU, the corners of so few samples are fetched from the image, which is not packed.
    "few-samples": _mixed(
        [
            *PLANE.but(size=(70, 81), stride=(33, 40)).vary(channels=(1, 5, 20), dtype=FLOATS),
            *_grouped(PLANE.but(size=(70, 81), stride=40, offsets="hostile"), *SPLITS[2:8]),
            VOLUME.but(size=(20, 21, 22), kernel=2, stride=12),
        ]
    ),
    # Too many pixels for their channels to be padded to whole vectors, or for one wave of images.
    "large-images": _mixed(
        [
            PLANE.but(batch=1, channels=5, size=(330, 340), kernel=1, padding=0, stride=6),
            PLANE.but(batch=1, channels=23, size=(250, 260), kernel=2, stride=9),
            PLANE.but(batch=3, channels=16, size=(300, 310), kernel=2, stride=14),
        ]
    ),
    # One image is cut into bands, whose reach follows from the offsets.
    "medium-bands": _mixed(
        [
            *LAYER.but(batch=1, channels=8, filters=12, size=(60, 23)).vary(
                offsets=("lattice", "hostile"), spread=(0.0, 3.0)
            ),
            LAYER.but(batch=1, channels=5, filters=9, size=(90, 41), stride=2, dilation=3),
            LAYER.but(batch=1, channels=4, filters=9, size=(3, 30), padding=(20, 1)),
            VOLUME.but(batch=1, size=(24, 6, 7), spread=0.5),
        ]
    ),
    # On the GPU, 64 channels that share their offsets have their cells listed once.
    "shared-cells": _mixed(
        [
            *PLANE.but(channels=64).vary(
                offsets=("random", "hostile"), dtype=("float32", *HALVES), filters=(9, 70)
            ),
            PLANE.but(channels=128, offset_groups=2, dtype="float16", offset_dtype="float32"),
            PLANE.but(channels=96, groups=3, kernel=(2, 3), size=(18, 21)),
        ]
    ),
    # Its blocks sum the input's gradient in a patch of pixels, which narrows to reach further.
    "medium-patches": _mixed(
        [
            *WIDE.but(batch=1, filters=9, size=(50, 54)).vary(stride=(1, 2, 3), spread=(1.5, 9.0)),
            WIDE.but(batch=1, channels=56, filters=9, size=(37, 40), dtype="float16"),
            VOLUME.but(batch=1, channels=32, size=(13, 14, 16), kernel=2, dtype="bfloat16"),
            VOLUME.but(batch=1, channels=24, size=(13, 14, 16), kernel=2),
        ]
    ),
    "medium-overloaded-patches": _mixed(
        [
            base.but(offsets="focused", spread=0.2, dtype=dtype)
            for base in (
                LAYER.but(filters=9),
                LAYER.but(batch=1, channels=32, filters=200),
                LAYER.but(batch=1, groups=64),
                VOLUME.but(channels=8, size=(6, 7, 8)),
            )
            for dtype in ("float32", "float16")
        ]
    ),
    # Its tiles hold several small images, and its workspace may hold only some of the batch.
    "medium-small-images": _mixed(
        [
            *WIDE.but(batch=23, filters=9).vary(
                size=((7, 7), (2, 3)), dtype=("float32", "float16")
            ),
            VOLUME.but(batch=2501, channels=3, filters=16, size=(1, 1, 2), kernel=1, padding=0),
        ]
    ),
    "long-batch": [
        DeformConv(batch=66000, channels=1, filters=1, size=(1, 2), kernel=1, padding=0)
    ],
    "many-channels": [
        DeformConv(batch=1, channels=1100, filters=3, size=(3, 3)),
        DeformConv(batch=1, channels=3, filters=1100, size=(3, 3)),
        DeformConv(batch=1, channels=1100, filters=1100, groups=1100, size=(3, 3)),
    ],
}
