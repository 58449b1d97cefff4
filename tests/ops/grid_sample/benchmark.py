"""The benchmarks of grid_sample."""

from functools import partial

import numpy as np

from tests.benchmarks.records import Benchmark, Workload, normal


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


class GridSample(Workload):
    operator = "grid_sample"
    scatters = "backward"

    @property
    def result_shape(self):
        return (*self.shape[:2], *self.recipe["points"])

    @property
    def runs_in_half(self):
        """Half types cannot hold a large image's pixel coordinates."""
        return self.options.get("coords") != "pixel"

    def draw(self, rng):
        image = normal(rng, self.shape)
        recipe, size = self.recipe, self.shape[2:]
        grid = _draw_grid(rng, self.shape, recipe["pattern"], recipe["points"])
        coords = self.options.get("coords", "normalized")
        if coords != "normalized":
            grid = (grid + 1) * (np.float32(size[::-1]) - 1) / 2
        if coords == "displacement":
            grid -= np.stack(np.indices(size, np.float32)[::-1], axis=-1)
        if self.image_dtype:
            image = rng.integers(0, 256, image.shape, self.image_dtype)
        arrays = {"input": image, "grid": grid}
        if shared := recipe.get("shared"):
            arrays[shared] = arrays[shared][:1]
        return arrays

    def least_bytes(self, arrays, direction):
        """A few points leave most of the image unread."""
        taps = {"nearest": 1, "bicubic": 4}.get(self.options.get("mode"), 2) ** self.rank
        unread = max(arrays["input"].nbytes - taps * self.result_bytes(arrays), 0)
        return super().least_bytes(arrays, direction) - unread

    @property
    def runs_in_torch(self):
        return self.rank == 2 or self.options.get("mode") != "bicubic"

    def torch_forward(self):
        from . import benchmark_torch

        return partial(benchmark_torch.grid_sample, **self.options)

    def kinks(self, tensors, name):
        from . import benchmark_torch

        return benchmark_torch.kinks(tensors, name, self.options)

    @property
    def runtimes(self):
        if self.options.get("coords") != "pixel":
            return super().runtimes
        if self.image_dtype == "uint8":
            return ["opencv"]
        return ["scipy"] if self.rank == 3 else []

    def onnx_node(self, arrays):
        attributes = {
            "mode": self.options.get("mode", "linear").removeprefix("bi"),
            "padding_mode": self.options.get("padding_mode", "zeros"),
            "align_corners": int(self.options.get("align_corners", False)),
        }
        return "GridSample", arrays, attributes

    def openvino_node(self, ops, nodes):
        defaults = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": False}
        return ops.grid_sample(nodes["input"], nodes["grid"], defaults | self.options)

    def opencv(self, arrays):
        import cv2

        frame, grid = arrays["input"][0].transpose(1, 2, 0), arrays["grid"][0]
        remap = partial(
            cv2.remap, frame, grid, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )
        return lambda: remap().transpose(2, 0, 1)[None]

    def scipy(self, arrays):
        from scipy.ndimage import map_coordinates

        volume, points = arrays["input"][0, 0], np.moveaxis(arrays["grid"][0], -1, 0)[::-1].copy()
        return lambda: map_coordinates(volume, points, order=1, mode="grid-constant")[None, None]


def _sample(name, shape, pattern="flow", points=None, **options):
    recipe = {"pattern": pattern, "points": points or shape[2:]}
    return GridSample(name, shape, options, recipe)


MAIN = [
    _sample("frame_warp", (1, 3, 1080, 1920), padding_mode="border", align_corners=True),
    _sample("feature_warp", (4, 64, 180, 320), align_corners=True),
    _sample("raft_lookup", (7040, 1, 55, 128), "window", (9, 9), align_corners=True),
    _sample("detr_attention", (16, 32, 100, 150), "near", (15000, 4)),
    _sample("triplane", (3, 32, 256, 256), "random", (1, 393216)),
    _sample("bicubic_warp", (4, 3, 512, 512), mode="bicubic", padding_mode="reflection"),
    _sample("brain_warp", (1, 1, 160, 192, 224), align_corners=True),
    _sample("volume_features", (2, 16, 64, 64, 64)),
]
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
]
_main = {workload.name: workload for workload in MAIN}

_frame, _brain = _main["frame_warp"], _main["brain_warp"]
_volume = _main["volume_features"]
_frame_pixel = _frame.vary("pixel", {"coords": "pixel"})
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
]

RECORD = Benchmark(
    main=MAIN,
    shapes=SHAPES,
    options=OPTIONS,
    large=[_main["frame_warp"]],
    threads=[_main["frame_warp"], _main["detr_attention"]],
    targets={
        ("cpu", "float32"): (3, 5),
        ("cuda", "float32"): (1.8, 3),
        ("cuda", "float16"): (2.5, 5),
    },
)
