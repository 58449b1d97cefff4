"""The benchmarks of max_unpool."""

from functools import partial

import numpy as np

from tests.benchmarks.records import Benchmark, Workload, normal


class MaxUnpool(Workload):
    operator = "max_unpool"
    images = ("input", "indices")
    fixed = ("indices",)
    scatters = "forward"

    @property
    def function(self):
        return f"max_unpool{self.rank}d"

    @property
    def result_shape(self):
        return (*self.shape[:2], *(self.options["kernel_size"] * n for n in self.shape[2:]))

    def draw(self, rng):
        """Each index is a random cell of its own window, as pooling leaves them."""
        image = normal(rng, self.shape)
        side, size = self.options["kernel_size"], self.shape[2:]
        indices = np.zeros(self.shape, np.int64)
        for n, window in zip(size, np.indices(size, sparse=True), strict=True):
            indices *= side * n
            indices += side * window
            indices += rng.integers(0, side, self.shape, np.uint8)
        return {"input": image, "indices": indices}

    def arguments(self, arrays, direction, device):
        given = arrays | self.options if direction == "forward" else {"indices": arrays["indices"]}
        # PyTorch does not wait for the device either.
        return given | {"check_indices": False} if device == "cuda" else given

    def least_bytes(self, arrays, direction):
        if direction == "forward":
            return super().least_bytes(arrays, direction)
        rows = self.options["kernel_size"] * arrays["input"].nbytes  # one of each window is read
        return arrays["indices"].nbytes + rows + self.gradient_bytes(arrays)

    def torch_forward(self):
        from torch.nn import functional

        return partial(getattr(functional, self.function), **self.options)

    @property
    def runtimes(self):
        return [] if self.plain else ["onnxruntime"]

    def onnx_node(self, arrays):
        # ONNX counts unpooling indices over the whole tensor, not within a plane.
        batch, channels, *size = self.result_shape
        planes = np.arange(batch * channels).reshape(batch, channels, *[1] * self.rank)
        inputs = arrays | {"indices": arrays["indices"] + planes * np.prod(size)}
        window = [self.options["kernel_size"]] * self.rank
        return "MaxUnpool", inputs, {"kernel_shape": window, "strides": window}


def _unpool(name, shape, side=2):
    return MaxUnpool(name, shape, {"kernel_size": side})


MAIN = [
    _unpool("segnet_unpool", (4, 64, 180, 240)),
    _unpool("volume_unpool", (1, 32, 48, 48, 48)),
]
SHAPES = [
    _unpool("odd_unpool", (3, 37, 111, 149)),
    _unpool("small_planes_unpool", (32, 512, 7, 7)),
    _unpool("side_3_unpool", (4, 32, 75, 101), side=3),
]
_main = {workload.name: workload for workload in MAIN}

RECORD = Benchmark(
    main=MAIN,
    shapes=SHAPES,
    large=[_main["volume_unpool"]],
    threads=[_main["segnet_unpool"]],
    targets={
        ("cpu", "float32"): (1.5, 1.5),
        ("cuda", "float32"): (1.4, 1.3),
        ("cuda", "float16"): (1.4, 1.3),
    },
)
