"""The benchmarks of deform_conv."""

import math
from functools import partial

import numpy as np

from tests.benchmarks.records import Benchmark, Workload, near_integer, normal


class DeformConv(Workload):
    operator = "deform_conv"
    constants = ("weight",)
    scatters = "backward"
    compiles = False

    @property
    def function(self):
        return f"deform_conv{self.rank}d"

    @property
    def result_shape(self):
        points = [-(-n // self.options["stride"]) for n in self.shape[2:]]
        return (self.shape[0], self.recipe["filters"], *points)

    @property
    def runs_on_xpu(self):
        return self.rank == 2

    def draw(self, rng):
        image = normal(rng, self.shape)
        batch, channels, *size = self.shape
        recipe = self.recipe
        kernel = [recipe["kernel"]] * len(size)
        points = self.result_shape[2:]
        taps = recipe["offset_groups"] * int(np.prod(kernel))
        weight = normal(rng, (recipe["filters"], channels // recipe["groups"], *kernel))
        return {
            "input": image,
            "offset": 2 * normal(rng, (batch, len(size) * taps, *points)),
            "weight": weight / float(weight[0].size) ** 0.5,
            "mask": rng.random((batch, taps, *points), np.float32),
        }

    def flops(self, arrays, direction):
        products = math.prod(self.result_shape) * math.prod(arrays["weight"].shape[1:])
        return products * (4 if direction == "backward" else 2)

    @property
    def runs_in_torch(self):
        return self.rank == 2

    def torch_forward(self):
        from torchvision.ops import deform_conv2d

        return partial(deform_conv2d, **self.options)

    def kinks(self, tensors, name):
        return near_integer(tensors["offset"].float()) if name == "offset" else None

    def onnx_node(self, arrays):
        attributes = {
            "strides": [self.options["stride"]] * self.rank,
            "pads": [self.options["padding"]] * 2 * self.rank,
            "group": self.recipe["groups"],
            "offset_group": self.recipe["offset_groups"],
        }
        order = ("input", "weight", "offset", "bias", "mask")
        return "DeformConv", {name: arrays.get(name) for name in order}, attributes

    def openvino_node(self, ops, nodes):
        return ops.deformable_convolution(
            nodes["input"],
            nodes["offset"],
            nodes["weight"],
            strides=[self.options["stride"]] * 2,
            pads_begin=[self.options["padding"]] * 2,
            pads_end=[self.options["padding"]] * 2,
            dilations=[1, 1],
            mask=nodes["mask"],
            group=self.recipe["groups"],
            deformable_group=self.recipe["offset_groups"],
            bilinear_interpolation_pad=True,
        )


def _deform(name, shape, filters, kernel=3, stride=1, groups=1, offset_groups=1):
    recipe = {
        "filters": filters,
        "kernel": kernel,
        "groups": groups,
        "offset_groups": offset_groups,
    }
    return DeformConv(name, shape, {"stride": stride, "padding": kernel // 2}, recipe)


MAIN = [
    _deform("resnet_c3", (2, 128, 100, 152), 128),
    _deform("resnet_c5", (2, 512, 25, 38), 512),
    _deform("centernet_up", (4, 64, 128, 128), 64),
    _deform("video_align", (1, 128, 180, 320), 64, offset_groups=16),
]
SHAPES = [
    _deform("odd_layer", (3, 37, 53, 71), 45),
    _deform("strided_layer", (2, 128, 101, 77), 256, stride=2),
    _deform("grouped_layer", (2, 256, 50, 38), 256, groups=32),
    _deform("depthwise_layer", (2, 96, 56, 56), 96, groups=96, offset_groups=4),
    _deform("stem_7x7", (2, 3, 224, 224), 64, kernel=7, stride=2),
    _deform("layer_7x7", (1, 32, 56, 56), 32, kernel=7),
]
_main = {workload.name: workload for workload in MAIN}

_flat_layer = _deform("flat_layer", (2, 32, 192, 192), 32)
OPTIONS = [
    _flat_layer.vary("3d", shape=(2, 32, 12, 32, 32)),  # as many taps in all
]

RECORD = Benchmark(
    main=MAIN,
    shapes=SHAPES,
    options=OPTIONS,
    large=[_main["resnet_c5"]],
    threads=[_main["resnet_c5"]],
    targets={
        ("cpu", "float32"): (1.4, 20),
        ("cuda", "float32"): (2, 3),
        ("cuda", "float16"): (4, 10),
    },
)
