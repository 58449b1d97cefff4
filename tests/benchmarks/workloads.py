"""What is measured: layer shapes of real models, and seeded inputs for them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Workload:
    """One call of one operator."""

    name: str
    operator: str  # grid_sample, deform_conv, upsample, max_unpool or cross, in any rank
    shape: tuple[int, ...]  # of the first argument
    options: dict[str, Any] = field(default_factory=dict)  # passed on to the call
    recipe: dict[str, Any] = field(default_factory=dict)  # says how to draw the arrays
    channels_last: bool = False
    image_dtype: str | None = None  # an integer type, which has no backward pass
    plain: "Workload | None" = None  # the workload that this one varies
    work: float = 1  # its size, relative to `plain`

    @property
    def function(self):
        """The name of the pyops function."""
        rank = len(self.shape) - 2
        return {
            "deform_conv": f"deform_conv{rank}d",
            "max_unpool": f"max_unpool{rank}d",
            "upsample": "upsample_bilinear" if rank == 2 else "upsample_trilinear",
        }.get(self.operator, self.operator)

    def vary(self, suffix, options=None, **changes):
        """Return a variant, which is reported relative to this workload."""
        options = self.options | (options or {})
        return replace(self, name=f"{self.name}_{suffix}", options=options, plain=self, **changes)


def _sample(name, shape, pattern="flow", points=None, **options):
    recipe = {"pattern": pattern, "points": points or shape[2:]}
    return Workload(name, "grid_sample", shape, options, recipe)


def _deform(name, shape, filters, kernel=3, stride=1, groups=1, offset_groups=1):
    recipe = {
        "filters": filters,
        "kernel": kernel,
        "groups": groups,
        "offset_groups": offset_groups,
    }
    return Workload(name, "deform_conv", shape, {"stride": stride, "padding": kernel // 2}, recipe)


def _upsample(name, shape, size, align_corners=True):
    return Workload(name, "upsample", shape, {"size": size, "align_corners": align_corners})


def _unpool(name, shape, side=2):
    return Workload(name, "max_unpool", shape, {"kernel_size": side})


def _cross(name, shape, axis):
    return Workload(name, "cross", shape, {"axis": axis})


# The speed targets are stated for these, forward and backward: 38 rows.
MAIN = [
    _sample("frame_warp", (1, 3, 1080, 1920), padding_mode="border", align_corners=True),
    _sample("feature_warp", (4, 64, 180, 320), align_corners=True),
    _sample("raft_lookup", (7040, 1, 55, 128), "window", (9, 9), align_corners=True),
    _sample("detr_attention", (16, 32, 100, 150), "near", (15000, 4)),
    _sample("triplane", (3, 32, 256, 256), "random", (1, 393216)),
    _sample("bicubic_warp", (4, 3, 512, 512), mode="bicubic", padding_mode="reflection"),
    _sample("brain_warp", (1, 1, 160, 192, 224), align_corners=True),
    _sample("volume_features", (2, 16, 64, 64, 64)),
    _deform("resnet_c3", (2, 128, 100, 152), 128),
    _deform("resnet_c5", (2, 512, 25, 38), 512),
    _deform("centernet_up", (4, 64, 128, 128), 64),
    _deform("video_align", (1, 128, 180, 320), 64, offset_groups=16),
    _upsample("deeplab_logits", (4, 21, 65, 65), (513, 513)),
    _upsample("unet_2x", (4, 128, 128, 128), (256, 256)),
    _upsample("frame_4k", (1, 3, 1080, 1920), (2160, 3840)),
    _unpool("segnet_unpool", (4, 64, 180, 240)),
    _unpool("volume_unpool", (1, 32, 48, 48, 48)),
    _cross("mesh_normals", (8_000_000, 3), -1),
    _cross("depth_normals", (8, 3, 720, 1280), 1),
]
_main = {workload.name: workload for workload in MAIN}

# Awkward shapes of the same kinds, which show whether the speed carries over.
SHAPES = [
    _sample("odd_frame", (2, 3, 721, 1283), padding_mode="reflection"),
    _sample("odd_features", (3, 19, 97, 161)),
    _sample("wide_features", (2, 256, 47, 63), "random", (900, 16)),
    _sample("grey_scatter", (1, 1, 1999, 2003), "random", (1001, 1003)),
    _sample("tiny_map_warp", (8, 2, 7, 9), "flow", (481, 643), padding_mode="border"),
    _sample("nearest_frame", (2, 3, 719, 1279), mode="nearest"),
    _sample("zoom_warp", (2, 3, 123, 217), "flow", (719, 1279)),
    _sample("nearest_zoom", (3, 2, 150, 131), "flow", (601, 523), mode="nearest"),
    _sample("cubic_features", (2, 48, 90, 131), mode="bicubic"),
    _sample("voxel_queries", (2, 12, 67, 71, 73), "random", (1, 1, 200_003)),
    _deform("odd_layer", (3, 37, 53, 71), 45),
    _deform("strided_layer", (2, 128, 101, 77), 256, stride=2),
    _deform("grouped_layer", (2, 256, 50, 38), 256, groups=32),
    _deform("depthwise_layer", (2, 96, 56, 56), 96, groups=96, offset_groups=4),
    _deform("stem_7x7", (2, 3, 224, 224), 64, kernel=7, stride=2),
    _deform("layer_7x7", (1, 32, 56, 56), 32, kernel=7),
    _upsample("pyramid_pool", (4, 512, 6, 6), (60, 60), align_corners=False),
    _upsample("tiny_map_blowup", (2, 8, 3, 5), (769, 1025)),
    _upsample("odd_resize", (3, 19, 131, 173), (307, 401), align_corners=False),
    _upsample("small_planes_2x", (16, 512, 14, 14), (28, 28), align_corners=False),
    _upsample("frame_shrink", (4, 3, 1080, 1920), (384, 683), align_corners=False),
    _unpool("odd_unpool", (3, 37, 111, 149)),
    _unpool("small_planes_unpool", (32, 512, 7, 7)),
    _unpool("side_3_unpool", (4, 32, 75, 101), side=3),
    _cross("planar_vectors", (3, 4_000_037), 0),
    _cross("short_rows", (300_007, 3, 7), 1),
]

_frame, _brain = _main["frame_warp"], _main["brain_warp"]
_volume = _main["volume_features"]
_frame_pixel = _frame.vary("pixel", {"coords": "pixel"})
_flat_layer = _deform("flat_layer", (2, 32, 192, 192), 32)

# Each option beside its nearest plain case.
OPTIONS = [
    _frame_pixel,
    _frame.vary("displacement", {"coords": "displacement"}),
    _frame.vary("constant", {"padding_mode": "constant", "fill_value": 0.5}),
    _frame.vary("wrap", {"padding_mode": "wrap"}),
    _frame_pixel.vary("uint8_hwc", image_dtype="uint8", channels_last=True),
    _frame_pixel.vary("uint16", image_dtype="uint16"),
    _frame_pixel.vary("labels", {"mode": "nearest"}, image_dtype="int32"),
    _brain.vary("pixel", {"coords": "pixel"}),
    _brain.vary("displacement", {"coords": "displacement"}),
    _volume.vary("cubic", {"mode": "bicubic"}),
    *(
        workload.vary(f"shared_{shared}", recipe=workload.recipe | {"shared": shared})
        for workload in [_main["feature_warp"]]
        for shared in ("input", "grid")
    ),
    _flat_layer.vary("3d", shape=(2, 32, 12, 32, 32)),  # as many taps in all
    _main["unet_2x"].vary("3d", {"size": (64, 64, 64)}, shape=(2, 64, 32, 32, 32)),
]

CHANNELS_LAST = [
    workload.vary("channels_last", channels_last=True)
    for workload in MAIN
    if len(workload.shape) > 2 and workload.shape[1] > 1
]

LARGE = [
    workload.vary("x10", shape=(10 * workload.shape[0], *workload.shape[1:]), work=10)
    for name in ("frame_warp", "resnet_c5", "deeplab_logits", "volume_unpool", "mesh_normals")
    for workload in [_main[name]]
]

SUITES = {
    "main": MAIN,
    "shapes": SHAPES,
    "options": OPTIONS,
    "channels_last": CHANNELS_LAST,
    "large": LARGE,
}

# Drawing is slower than most operators, so large arrays repeat after this (prime) many values.
_PERIOD = 2_000_003


def normal(rng, shape):
    """Draw float32 values from the standard normal distribution."""
    count = min(int(np.prod(shape)), _PERIOD)
    return np.resize(rng.standard_normal(count, dtype=np.float32), shape)


def _lattice(size):
    """Normalized x, y(, z) of evenly spaced points, each broadcastable to `size`."""
    axes = [np.linspace(-1, 1, n, dtype=np.float32) for n in size]
    return np.meshgrid(*axes, indexing="ij", sparse=True)[::-1]


def _draw_grid(rng, shape, pattern, points):
    batch, size = shape[0], shape[2:]
    full, per_image = (batch, *points), (batch, *(1 for _ in points))
    lattice = _lattice(points)

    def coordinate(axis):
        pixel = 2 / size[-1 - axis]
        own = lattice[axis]
        if pattern == "flow":  # smooth, up to 8 pixels, with a little noise
            phase = rng.uniform(0, 2 * np.pi, per_image).astype(np.float32)
            wave = np.sin(5 * lattice[axis - 1] + 2 * own + phase)
            return own + pixel * (8 * wave + 0.1 * normal(rng, full))
        if pattern == "window":  # unit steps around one random centre in each image
            return rng.uniform(-1, 1, per_image) + pixel * (points[0] // 2) * own
        if pattern == "near":  # a few points around each pixel, as attention takes them
            queries = np.resize(np.broadcast_to(_lattice(size)[axis], size), (points[0], 1))
            return queries + pixel * 3 * normal(rng, full)
        return rng.uniform(-1, 1, full)

    grid = np.empty((*full, len(size)), np.float32)
    for axis in range(len(size)):
        grid[..., axis] = coordinate(axis)
    return grid


def _grid_sample_arrays(rng, workload, image):
    recipe, size = workload.recipe, workload.shape[2:]
    grid = _draw_grid(rng, workload.shape, recipe["pattern"], recipe["points"])
    coords = workload.options.get("coords", "normalized")
    if coords != "normalized":
        grid = (grid + 1) * (np.float32(size[::-1]) - 1) / 2
    if coords == "displacement":
        grid -= np.stack(np.indices(size, np.float32)[::-1], axis=-1)
    if workload.image_dtype:
        image = rng.integers(0, 256, image.shape, workload.image_dtype)
    arrays = {"input": image, "grid": grid}
    if shared := recipe.get("shared"):
        arrays[shared] = arrays[shared][:1]
    return arrays


def _deform_conv_arrays(rng, workload, image):
    batch, channels, *size = workload.shape
    recipe = workload.recipe
    kernel = [recipe["kernel"]] * len(size)
    points = [-(-n // workload.options["stride"]) for n in size]
    taps = recipe["offset_groups"] * int(np.prod(kernel))
    weight = normal(rng, (recipe["filters"], channels // recipe["groups"], *kernel))
    return {
        "input": image,
        "offset": 2 * normal(rng, (batch, len(size) * taps, *points)),
        "weight": weight / float(weight[0].size) ** 0.5,
        "mask": rng.random((batch, taps, *points), np.float32),
    }


def _max_unpool_arrays(rng, workload, image):
    """Each index is a random cell of its own window, as pooling leaves them."""
    side, size = workload.options["kernel_size"], workload.shape[2:]
    indices = np.zeros(workload.shape, np.int64)
    for n, window in zip(size, np.indices(size, sparse=True), strict=True):
        indices *= side * n
        indices += side * window
        indices += rng.integers(0, side, workload.shape, np.uint8)
    return {"input": image, "indices": indices}


def draw_arrays(workload):
    """Return the arrays of the forward call by name, C-contiguous."""
    rng = np.random.default_rng(0)
    first = normal(rng, workload.shape)
    match workload.operator:
        case "grid_sample":
            return _grid_sample_arrays(rng, workload, first)
        case "deform_conv":
            return _deform_conv_arrays(rng, workload, first)
        case "max_unpool":
            return _max_unpool_arrays(rng, workload, first)
        case "cross":
            return {"x": first, "y": normal(rng, workload.shape)}
    return {"input": first}


def result_shape(workload):
    """Return the shape of the forward result."""
    batch, channels, *size = workload.shape
    options = workload.options
    match workload.operator:
        case "grid_sample":
            size = workload.recipe["points"]
        case "deform_conv":
            channels = workload.recipe["filters"]
            size = [-(-n // options["stride"]) for n in size]
        case "upsample":
            size = options["size"]
        case "max_unpool":
            size = [options["kernel_size"] * n for n in size]
    return (batch, channels, *size)
