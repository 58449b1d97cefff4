"""The calls of the sweep: legal, awkward and drawn at random, each with its peer's equivalent."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.nn import functional as F

import pyops
from tests.ops.deform_attention import loop

PADDINGS = ("zeros", "border", "reflection")
# On a longer axis, float32 positions would be too coarse for values to be checked.
LONGEST = 100_003
# The pixels that one image of each kind has along its axes, if it has `n` in all.
KINDS = {
    "square": lambda n, pick: (math.isqrt(n), math.isqrt(n) + pick(0, 1, 7)),
    "wide": lambda n, pick: (math.isqrt(n) // 3 + 1, 3 * math.isqrt(n)),
    "volume": lambda n, pick: tuple(round(n ** (1 / 3)) + pick(0, 1, 5) for _ in range(3)),
    "slab": lambda n, pick: (depth := pick(2, 5), *[math.isqrt(n // depth) + 1] * 2),
    "thin": lambda n, pick: (n // (width := pick(1, 2, 3, 4)) + 1, width),
    "signal": lambda n, pick: (1, n),
    "tiny": lambda n, pick: (pick(1, 2, 3, 5, 7, 8), pick(1, 2, 3, 5, 7, 8)),
}
# The order of the axes in memory, from the outermost, for a rank.
LAYOUTS = {
    "contiguous": lambda rank: range(rank),
    "channels-last": lambda rank: (0, *range(2, rank), 1),
    "transposed": lambda rank: (0, 1, *reversed(range(2, rank))),
}


@dataclass
class Call:
    function: str  # of pyops
    tensors: dict[str, torch.Tensor]
    options: dict
    peer: Callable  # takes the tensors by position
    #: What the backward pass takes beside grad_output: by default the same, and False if none.
    backward: dict | bool = True
    peer_name: str = "torch"
    #: Further options that the label should show.
    notes: dict = field(default_factory=dict)


class Dice:
    """The random choices of one call."""

    def __init__(self, rng, device, elements):
        self.rng, self.device, self.elements = rng, device, elements
        self.dtype = self.pick(*[torch.float32] * 3, torch.float64, torch.float16, torch.bfloat16)
        self.generator = torch.Generator(device).manual_seed(int(rng.integers(2**31)))
        self.words = []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def named(self, *words):
        """Pick a word, which becomes part of the call's label."""
        self.words.append(word := self.pick(*words))
        return word

    def avoid(self, *dtypes):
        """Take float32 in place of a type that the peer lacks."""
        self.dtype = torch.float32 if self.dtype in dtypes else self.dtype

    def noise(self, *shape, scale=1):
        drawn = torch.randn(shape, generator=self.generator, device=self.device)
        return (scale * drawn).to(self.dtype)

    def image(self, kinds=tuple(KINDS), share=1, channels=(1, 1, 2, 3, 3, 4, 7, 16, 40, 256)):
        count, planes = self.elements * share, self.pick(*channels)
        pixels = max(round(count / planes / self.pick(1, 1, 3, 16)), 9)
        size = [min(n, LONGEST) for n in KINDS[self.named(*kinds)](pixels, self.pick)]
        shape = (max(round(count / planes / math.prod(size)), 1), planes, *size)
        layout = self.named("contiguous", "contiguous", "cropped", "channels-last", *LAYOUTS)
        if layout == "cropped":
            return self.noise(*shape[:-1], shape[-1] + 3)[..., 2:-1]
        order = list(LAYOUTS[layout](len(shape)))
        stored = self.noise(*(shape[axis] for axis in order))
        return stored.permute([order.index(axis) for axis in range(len(shape))])

    def matrices(self, batch, dims):
        """Affine, in normalized coordinates, and near the identity or far from it."""
        spread = {"slight": 0.02, "strong": 0.5}[self.named("slight", "strong")]
        return torch.eye(dims, dims + 1).to(self.device, self.dtype) + self.noise(
            batch, dims, dims + 1, scale=spread
        )

    def grid(self, image, patterns=("smooth", "smooth", "scattered", "few")):
        pattern, dims = self.named(*patterns), image.ndim - 2
        if pattern == "smooth":
            return F.affine_grid(self.matrices(len(image), dims).float(), image.shape, False).to(
                self.dtype
            )
        few = (*[1] * (dims - 1), self.pick(1, 9, 100))
        return self.noise(
            len(image), *(few if pattern == "few" else image.shape[2:]), dims, scale=0.6
        )

    def sampling(self, image):
        modes = ("bilinear", "bilinear", "nearest", *["bicubic"] * (image.ndim == 4))
        return {"mode": self.pick(*modes), "padding_mode": self.pick(*PADDINGS)}

    def other_size(self, image):
        factor = self.pick(0.02, 0.2, 0.5, 0.8, 1.25, 2, 3 if image.ndim == 4 else 1.5)
        return tuple(n if n == 1 else max(round(n * factor), 1) for n in image.shape[2:])

    def window(self, image):
        """A window that does not fit an axis covers it whole."""
        chosen = self.pick((2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 1, 1), (7, 4, 3), (math.inf, 1, 0))
        axes = [chosen if chosen[0] <= n else (n, n, 0) for n in image.shape[2:]]
        return dict(zip(("kernel_size", "stride", "padding"), zip(*axes, strict=True), strict=True))

    @property
    def unchecked(self):
        """PyTorch does not wait for a GPU to check indices either."""
        return {"check_indices": self.device == "cpu"}


def _sample(input, grid, **options):
    """On the CPU, PyTorch's own kernel corrupts memory in the half types."""
    if input.is_cpu and input.itemsize == 2:
        return _sample(input.float(), grid.float(), **options).to(input.dtype)
    return F.grid_sample(input, grid, align_corners=False, **options)


def grid_sample(dice):
    image = dice.image()
    tensors, options = {"input": image, "grid": dice.grid(image)}, dice.sampling(image)
    return Call("grid_sample", tensors, options, partial(_sample, **options))


def warp(dice):
    """The image is smooth, since on noise a matrix's gradient depends on every rounding."""
    dice.avoid(torch.float16, torch.bfloat16)
    image = dice.image()
    axes = [torch.linspace(0, 3, n, device=dice.device) for n in image.shape[2:]]
    phases = dice.noise(*image.shape[:2], *[1] * len(axes))
    image.copy_((sum(torch.meshgrid(axes, indexing="ij")) + phases).sin())
    options = dice.sampling(image) | {"padding_mode": dice.pick("border", "reflection")}

    def peer(input, matrix):
        return _sample(input, F.affine_grid(matrix, input.shape, False), **options)

    tensors = {"input": image, "matrix": dice.matrices(len(image), image.ndim - 2)}
    return Call("warp", tensors, options | {"coords": "normalized", "ties": "even"}, peer)


def splat(dice):
    """PyTorch splats only as the gradient of its grid_sample."""
    dice.avoid(torch.float16, torch.bfloat16)
    image = dice.image()
    grid, options = dice.grid(image, ("smooth", "scattered")), dice.sampling(image)
    codes = (
        ("bilinear", "nearest", "bicubic").index(options["mode"]),
        PADDINGS.index(options["padding_mode"]),
    )
    adjoint = getattr(torch.ops.aten, f"grid_sampler_{image.ndim - 2}d_backward")

    def peer(input, grid):
        return adjoint(input, input, grid, *codes, False, [True, False])[0]

    return Call("splat", {"input": image, "grid": grid}, options, peer, backward=False)


def spline(dice):
    """A prefilter and a sampling pass, beside SciPy on the CPU and CuPy on a GPU."""
    dice.avoid(torch.float16, torch.bfloat16)
    image = dice.image(("square", "wide", "volume", "slab", "thin"), 0.2, channels=(1,))[:1]
    size = torch.tensor(image.shape[:1:-1], device=dice.device)
    grid = ((dice.grid(image) + 1) * (size - 1) / 2).to(dice.dtype)
    order = dice.pick(2, 3, 3, 3, 4, 5)
    if dice.device == "cuda":
        import cupy as library
        from cupyx.scipy import ndimage
    else:
        import numpy as library
        from scipy import ndimage

    def peer(input, grid):
        volume, points = map(library.from_dlpack, (input[0, 0], grid[0].flip(-1).movedim(-1, 0)))
        return torch.from_dlpack(
            ndimage.map_coordinates(volume, points, order=order, mode="mirror")
        )[None, None]

    options = {"mode": "spline", "order": order, "coords": "pixel"}
    options |= {"padding_mode": "reflection", "align_corners": True}
    name = "cupy" if dice.device == "cuda" else "scipy"
    return Call("grid_sample", {"input": image, "grid": grid}, options, peer, False, name)


def resize(dice):
    image = dice.image()
    filters = ("bilinear", "bicubic") if image.ndim == 4 else ("trilinear",)
    mode = dice.pick("nearest", "area", *filters, *filters)
    antialias = mode in ("bilinear", "bicubic") and dice.pick(False, True)
    size = dice.other_size(image)
    # On the CPU, PyTorch has no antialiasing for half types, and gets a result of one column wrong.
    if dice.device == "cpu" and (image.itemsize == 2 or size[-1] == 1):
        antialias = False
    # On a GPU, PyTorch's area multiplies two lengths in 32 bits, and then reads out of bounds.
    if mode == "area" and max(size) * (max(image.shape[2:]) + 1) >= 2**31:
        mode = "nearest"
    options = {"mode": mode, "antialias": antialias}
    peer = partial(F.interpolate, size=size, **options)
    backward = {"input_shape": image.shape, **options}
    return Call("resize", {"input": image}, {"size": size, **options}, peer, backward)


def upsample(dice):
    image = dice.image()
    mode, size = ("bilinear", "trilinear")[image.ndim - 4], dice.other_size(image)
    options = {"align_corners": dice.pick(False, True)}
    peer = partial(F.interpolate, size=size, mode=mode, **options)
    backward = {"input_shape": image.shape, **options}
    return Call(f"upsample_{mode}", {"input": image}, {"size": size, **options}, peer, backward)


def max_pool(dice):
    image = dice.image()
    name, window = f"max_pool{image.ndim - 2}d", dice.window(image)
    peer = partial(getattr(F, name), **window)
    indices = peer(image, return_indices=True)[1]
    backward = {"indices": indices, "input_shape": image.shape, **window, **dice.unchecked}
    return Call(name, {"input": image}, window, peer, backward)


def max_unpool(dice):
    image = dice.image()
    dims, window = image.ndim - 2, dice.window(image)
    pooled, indices = getattr(F, f"max_pool{dims}d")(image, **window, return_indices=True)
    name, options = f"max_unpool{dims}d", window | {"output_size": tuple(image.shape[2:])}
    tensors, peer = {"input": pooled, "indices": indices}, partial(getattr(F, name), **options)
    return Call(
        name, tensors, options | dice.unchecked, peer, {"indices": indices, **dice.unchecked}
    )


def deform_conv(dice):
    """torchvision has no bfloat16, and its float16 positions overflow on a long axis."""
    from torchvision.ops import deform_conv2d

    dice.avoid(torch.bfloat16)
    image = dice.image(("square", "wide", "tiny"), 0.04, channels=(1, 3, 8, 32, 64))[:64]
    batch, channels, *size = image.shape
    side, stride = dice.pick(1, 3, 3, 5), dice.pick(1, 1, 2)
    groups, fields = (math.gcd(channels, dice.pick(1, 1, 4, channels)) for _ in range(2))
    taps, out = fields * side**2, [-(-n // stride) for n in size]
    tensors = {
        "input": image,
        "offset": dice.noise(batch, 2 * taps, *out, scale=dice.pick(1, 1, 20)),
        "weight": dice.noise(groups * dice.pick(1, 6, 16), channels // groups, side, side),
        "mask": dice.noise(batch, taps, *out),
    }
    options = {"stride": stride, "padding": side // 2}

    def peer(input, offset, weight, mask):
        return deform_conv2d(input, offset, weight, mask=mask, **options)

    notes = {"weight": tuple(tensors["weight"].shape), "offset_groups": fields}
    return Call("deform_conv2d", tensors, options, peer, notes=notes)


def deform_attention(dice):
    dice.avoid(*(torch.float16, torch.bfloat16) * (dice.device == "cpu"))
    batch, heads, width = dice.pick(1, 2, 5), dice.pick(1, 3, 8), dice.pick(1, 7, 16, 32, 80)
    side = math.isqrt(round(dice.elements / (4 * batch * heads * width))) + 1
    shapes = [(side // 2**n + 1, side // 2**n + 2) for n in range(dice.pick(1, 3, 4))]
    pixels, points = sum(map(math.prod, shapes)), dice.pick(1, 4, 4, 9)
    rows = (batch, dice.pick(1, 100, pixels), heads, len(shapes), points)
    tensors = {
        "value": dice.noise(batch, pixels, heads, width),
        "locations": dice.noise(*rows, 2, scale=0.3) + 0.5,
        "weights": dice.noise(*rows),
    }
    options = {"shapes": shapes, "softmax": dice.pick(False, True)}

    def peer(value, locations, weights):
        return loop.deform_attention(value, locations=locations, weights=weights, **options)

    return Call("deform_attention", tensors, options, peer, notes={"rows": rows})


def cross(dice):
    axis, side = dice.pick(0, 1, 2), dice.pick(1, 5, 300)
    shape = [side, round(dice.elements / 3 / side)][:: dice.pick(1, -1)]
    other = [dice.pick(n, n, 1) for n in shape]
    x, y = (dice.noise(*s[:axis], 3, *s[axis:]) for s in (shape, other))
    peer, notes = partial(torch.linalg.cross, dim=axis), {"y": tuple(y.shape)}
    return Call("cross", {"x": x, "y": y}, {"axis": axis}, peer, notes=notes)


def pyops_calls(call, grad_output, convert):
    """Return pyops' forward call, and its backward one. `convert` gives the arrays that it gets."""

    def bound(name, arguments):
        given = {k: convert(v) if torch.is_tensor(v) else v for k, v in arguments.items()}
        return partial(getattr(pyops, name), **given)

    same = call.tensors | call.options
    backward = {"grad_output": grad_output} | (
        same if call.backward is True else call.backward or {}
    )
    return bound(call.function, same), bound(f"{call.function}_backward", backward)


# The operators that models call most come up twice as often.
OPERATORS = [grid_sample, warp, resize, upsample] * 2
OPERATORS += [splat, spline, max_pool, max_unpool, deform_conv, deform_attention, cross]
