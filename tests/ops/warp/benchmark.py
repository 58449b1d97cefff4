"""The benchmarks of warp."""

from functools import partial

import numpy as np

from tests.benchmarks.records import Benchmark, Workload
from tests.ops.warp.reference import units


def _from_normalized(size):
    centre, radius = units(size, False, "normalized")
    matrix = np.diag([*radius, 1])
    matrix[:-1, -1] = centre
    return matrix


class Warp(Workload):
    """Matrices are normalized float32, as PyTorch takes them.

    pyops gets them as OpenCV does, float64 and in pixels, for 8-bit frames and for a forward pass
    on a GPU. A gradient is compared with PyTorch's, and so needs PyTorch's matrix.
    """

    operator = "warp"
    scatters = "backward"

    @property
    def result_shape(self):
        return (*self.shape[:2], *self.options["size"])

    @property
    def runs_on_xpu(self):
        return not self.image_dtype

    @property
    def runs_in_half(self):
        """PyTorch's grid would be of the half type, which cannot tell these pixels apart."""
        return False

    def draw(self, rng):
        """Smooth waves, since PyTorch's float32 positions are too coarse to agree on noise."""
        phases = rng.uniform(0, 6, (*self.shape[:2], *(1,) * self.rank)).astype(np.float32)
        axes = np.ix_(*(np.linspace(0, np.pi, n, dtype=np.float32) for n in self.shape[2:]))
        image = np.sin(phases + sum(axes))
        for axis in axes:
            image *= np.sin(axis) ** 2
        if self.image_dtype:
            image = np.rint(127 * image + 128).astype(self.image_dtype)
        matrices = [self._matrix(rng) for _ in range(self.shape[0])]
        return {"input": image, "matrix": np.float32(matrices)}

    def _matrix(self, rng):
        """Turn by 10 to 25 degrees in each plane, and scale by up to a tenth."""
        dims, size = self.rank, self.options["size"]
        matrix = np.diag([*[rng.uniform(0.9, 1.1)] * dims, 1])
        for axis in range(dims - 1):
            angle, turn = np.radians(rng.uniform(10, 25)), np.eye(dims + 1)
            cos, sin = np.cos(angle), np.sin(angle)
            turn[axis : axis + 2, axis : axis + 2] = [[cos, -sin], [sin, cos]]
            matrix = turn @ matrix
        matrix *= np.outer([*1 / np.array(self.shape[:1:-1]), 1], [*size[::-1], 1])
        matrix[dims, :dims] = 0.05
        return matrix[: dims + self.recipe.get("projective", False)]

    def arguments(self, arrays, direction, device):
        size = {"size": self.options["size"]} if direction == "forward" else {}
        if not self.image_dtype and (direction, device) != ("forward", "cuda"):
            return arrays | size | {"mode": self.options["mode"], "coords": "normalized"}
        given = arrays["matrix"]
        matrix = np.stack([self._in_pixels(matrix) for matrix in given.tolist()])
        matrix = given.double().new_tensor(matrix) if device == "cuda" else matrix
        return arrays | size | {"mode": self.options["mode"], "matrix": matrix}

    def _in_pixels(self, matrix):
        square = np.vstack([matrix, np.eye(self.rank + 1)[-1]])[: self.rank + 1]
        to_output = np.linalg.inv(_from_normalized(self.options["size"]))
        return (_from_normalized(self.shape[2:]) @ square @ to_output)[: len(matrix)]

    def torch_forward(self):
        from torch.nn.functional import affine_grid, grid_sample

        dims, grid_of = self.rank, partial(affine_grid, size=self.result_shape, align_corners=False)

        def warp(input, matrix):
            grid = grid_of(matrix[:, :dims])
            if matrix.shape[1] > dims:
                grid = grid / grid_of(matrix[:, dims:].expand(-1, dims, -1))
            result = grid_sample(input.float(), grid, self.options["mode"], align_corners=False)
            return result.round().clamp(0, 255).to(input.dtype) if self.image_dtype else result

        return warp

    @property
    def runtimes(self):
        return ["opencv"] if self.rank == 2 and self.shape[1] <= 4 and not self.plain else []

    def opencv(self, arrays):
        """It takes frames as HWC, and other images a plane at a time."""
        import cv2

        flag = cv2.INTER_CUBIC if self.options["mode"] == "bicubic" else cv2.INTER_LINEAR
        size, calls = self.options["size"], []
        for image, matrix in zip(arrays["input"], arrays["matrix"], strict=True):
            function = cv2.warpAffine if len(matrix) == 2 else cv2.warpPerspective
            options = {"M": self._in_pixels(matrix), "dsize": size[::-1]}
            pictures = [np.moveaxis(image, 0, -1)] if self.channels_last else image
            calls += [
                partial(function, picture, **options, flags=flag | cv2.WARP_INVERSE_MAP)
                for picture in pictures
            ]
        return lambda: [call() for call in calls]


def _warp(name, shape, size=None, mode="bilinear", projective=False, **fields):
    options = {"size": size or shape[2:], "mode": mode}
    return Warp(name, shape, options, {"projective": projective}, **fields)


_frames = partial(_warp, image_dtype="uint8", channels_last=True)

MAIN = [
    _frames("photo_rotate", (1, 3, 1080, 1920)),
    _frames("photo_cubic", (1, 3, 1080, 1920), mode="bicubic"),
    _frames("page_rectify", (1, 3, 2160, 3840), projective=True),
    _warp("augment_batch", (64, 3, 256, 256), (224, 224)),
    _warp("scan_align", (1, 1, 192, 224, 192)),
]
SHAPES = [
    _frames("sprite_sheet", (3, 4, 701, 903), (515, 1027)),
    _warp("digit_transformer", (512, 1, 28, 28)),
    # Linear slopes jump at whole pixels, where PyTorch's float32 positions cost it three digits.
    _warp("feature_homography", (4, 64, 121, 161), mode="bicubic", projective=True),
    _warp("cubic_crops", (16, 3, 301, 401), (127, 129), "bicubic"),
]
_main = {workload.name: workload for workload in MAIN}

RECORD = Benchmark(
    main=MAIN,
    shapes=SHAPES,
    large=[_main["photo_rotate"]],
    threads=[_main["augment_batch"]],
    targets={("cpu", "float32"): (2.5, 2.5), ("cuda", "float32"): (5, 5)},
)
