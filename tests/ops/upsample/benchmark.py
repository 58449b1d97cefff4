"""The benchmarks of upsample."""

from functools import partial

import numpy as np

from tests.benchmarks.records import Benchmark, Workload


class Upsample(Workload):
    operator = "upsample"
    constants = ("sizes",)

    @property
    def function(self):
        return "upsample_bilinear" if self.rank == 2 else "upsample_trilinear"

    @property
    def result_shape(self):
        return (*self.shape[:2], *self.options["size"])

    def arguments(self, arrays, direction, device):
        if direction == "forward":
            return arrays | self.options
        return {"input_shape": self.shape, "align_corners": self.options["align_corners"]}

    def least_bytes(self, arrays, direction):
        """The backward pass writes the input's gradient, and does not read the input."""
        return arrays["input"].nbytes + self.result_bytes(arrays)

    def torch_forward(self):
        from torch.nn.functional import interpolate

        return partial(interpolate, mode=self.function.removeprefix("upsample_"), **self.options)

    @property
    def _corner_rule(self):
        return "align_corners" if self.options["align_corners"] else "half_pixel"

    def onnx_node(self, arrays):
        inputs = arrays | {"roi": None, "scales": None, "sizes": np.int64(self.result_shape)}
        attributes = {"mode": "linear", "coordinate_transformation_mode": self._corner_rule}
        return "Resize", inputs, attributes

    def openvino_node(self, ops, nodes):
        return ops.interpolate(
            nodes["input"],
            np.int64(self.result_shape),
            "linear_onnx",
            "sizes",
            coordinate_transformation_mode=self._corner_rule,
        )


def _upsample(name, shape, size, align_corners=True):
    return Upsample(name, shape, {"size": size, "align_corners": align_corners})


MAIN = [
    _upsample("deeplab_logits", (4, 21, 65, 65), (513, 513)),
    _upsample("unet_2x", (4, 128, 128, 128), (256, 256)),
    _upsample("frame_4k", (1, 3, 1080, 1920), (2160, 3840)),
]
SHAPES = [
    _upsample("pyramid_pool", (4, 512, 6, 6), (60, 60), align_corners=False),
    _upsample("tiny_map_blowup", (2, 8, 3, 5), (769, 1025)),
    _upsample("odd_resize", (3, 19, 131, 173), (307, 401), align_corners=False),
    _upsample("small_planes_2x", (16, 512, 14, 14), (28, 28), align_corners=False),
    _upsample("frame_shrink", (4, 3, 1080, 1920), (384, 683), align_corners=False),
]
_main = {workload.name: workload for workload in MAIN}
OPTIONS = [_main["unet_2x"].vary("3d", {"size": (64, 64, 64)}, shape=(2, 64, 32, 32, 32))]

RECORD = Benchmark(
    main=MAIN,
    shapes=SHAPES,
    options=OPTIONS,
    large=[_main["deeplab_logits"]],
    threads=[_main["unet_2x"]],
    targets={
        ("cpu", "float32"): (3, 6),
        ("cuda", "float32"): (1.2, 5),
        ("cuda", "float16"): (3, 15),
    },
)
