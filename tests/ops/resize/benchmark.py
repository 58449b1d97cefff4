"""The benchmarks of resize."""

from functools import partial

import numpy as np

from tests.benchmarks.records import Benchmark, Workload


class Resize(Workload):
    operator = "resize"

    @property
    def result_shape(self):
        return (*self.shape[:2], *self.options["size"])

    @property
    def runs_on_xpu(self):
        return not self.image_dtype

    @property
    def runs_in_half(self):
        return not self.image_dtype

    def draw(self, rng):
        if self.image_dtype:  # Peers clip between their passes, so this stays clear of the ends.
            return {"input": rng.integers(48, 208, self.shape, self.image_dtype)}
        return super().draw(rng)

    def arguments(self, arrays, direction, device):
        if direction == "forward":
            return arrays | self.options
        options = {name: self.options[name] for name in ("mode", "antialias")}
        return {"input_shape": self.shape, **options}

    def least_bytes(self, arrays, direction):
        """The backward pass writes the input's gradient, and does not read the input."""
        return arrays["input"].nbytes + self.result_bytes(arrays)

    def torch_forward(self):
        from torch.nn.functional import interpolate

        def resize(input):
            if input.is_cpu or input.is_floating_point():
                return interpolate(input, **self.options)
            return interpolate(input.float(), **self.options).round().clamp(0, 255).to(input.dtype)

        return resize

    @property
    def runtimes(self):
        """OpenCV has no antialiased kernels, and the others take only frames."""
        mode, antialias = self.options["mode"], self.options["antialias"]
        if self.plain or self.rank != 2 or self.shape[1] > 4:
            return []
        if self.image_dtype == "uint8" and antialias:
            return ["pillow", "cykooz", "pic_scale"]
        shrinks = self.options["size"][0] < self.shape[2]
        return [] if mode == "area" or (antialias and shrinks) else ["opencv"]

    def _pictures(self, arrays):
        """Return the frames as HWC, or the planes of images that are not channels-last."""
        image = arrays["input"]
        return np.moveaxis(image, 1, -1) if self.channels_last else np.concatenate(image)

    @property
    def _width_and_height(self):
        return self.options["size"][::-1]

    def opencv(self, arrays):
        """Its cubic has other weights than an antialiased one, but as many."""
        import cv2

        flags = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR}
        flag = flags.get(self.options["mode"], cv2.INTER_CUBIC)
        resize = partial(cv2.resize, dsize=self._width_and_height, interpolation=flag)
        pictures = self._pictures(arrays)
        return lambda: [resize(picture) for picture in pictures]

    def pillow(self, arrays):
        from PIL import Image

        method = Image.Resampling[self.options["mode"].upper()]
        images = [Image.fromarray(picture) for picture in self._pictures(arrays)]
        return lambda: [image.resize(self._width_and_height, method) for image in images]

    def pic_scale(self, arrays, threads):
        import pic_scale
        from PIL import Image

        method = getattr(pic_scale.Resampling, self.options["mode"].upper())
        images = [Image.fromarray(picture) for picture in self._pictures(arrays)]
        size = self._width_and_height
        return lambda: [pic_scale.resize(image, size, method, workers=threads) for image in images]

    def cykooz(self, arrays, threads):
        import cykooz_resizer as peer

        name = {"bicubic": "catmull_rom", "lanczos": "lanczos3"}.get(
            self.options["mode"], "bilinear"
        )
        algorithm = peer.ResizeAlg.convolution(peer.FilterType[name])
        options = peer.ResizeOptions(algorithm, thread_pool=peer.ResizerThreadPool(threads))
        resizer, rgb = peer.Resizer(), peer.PixelType.U8x3
        images = [
            peer.ImageData(*self.shape[:1:-1], rgb, picture.tobytes())
            for picture in self._pictures(arrays)
        ]

        def resize(image):
            result = peer.ImageData(*self._width_and_height, rgb)
            resizer.resize(image, result, options)
            return result

        return lambda: [resize(image) for image in images]


def _resize(name, shape, size, mode, antialias=True, **fields):
    return Resize(name, shape, {"size": size, "mode": mode, "antialias": antialias}, **fields)


_frames = partial(_resize, image_dtype="uint8", channels_last=True)

MAIN = [
    _frames("photo_thumbnail", (1, 3, 3000, 4000), (384, 512), "bicubic"),
    _frames("video_shrink", (8, 3, 1080, 1920), (360, 640), "bilinear"),
    _resize("vit_batch", (16, 3, 720, 1280), (224, 224), "bicubic"),
    _resize("super_resolve", (4, 3, 540, 960), (1080, 1920), "bicubic"),
    _resize("fpn_nearest", (4, 256, 100, 152), (200, 304), "nearest", antialias=False),
]
SHAPES = [
    _frames("photo_icon", (1, 3, 3001, 4001), (24, 32), "bicubic"),
    _frames("frame_enlarge", (1, 3, 719, 1279), (1600, 2845), "bicubic", antialias=False),
    _resize("position_grid", (1, 768, 37, 37), (16, 16), "bicubic"),
    _resize("feature_areas", (8, 64, 127, 129), (32, 32), "area", antialias=False),
    _resize("thin_strips", (8, 40, 2000, 3), (3000, 5), "bilinear", antialias=False),
    _resize("tiny_planes", (64, 1024, 3, 3), (7, 7), "bicubic", antialias=False),
]
_main = {workload.name: workload for workload in MAIN}

RECORD = Benchmark(
    main=MAIN,
    shapes=SHAPES,
    large=[_main["photo_thumbnail"]],
    threads=[_main["fpn_nearest"]],
    targets={("cpu", "float32"): (3.5, 3.5), ("cuda", "float32"): (4.5, 4.5)},
)
