"""SciPy and OpenCV as oracles of grid_sample."""

import numpy as np
import pytest

from tests.ops.grid_sample.cases import FRAME, PLANE, VOLUME
from tests.support.accuracy import FLOAT64_ERROR, Expected
from tests.support.backends import peer


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(
    ("padding_mode", "align_corners", "their_mode"),
    [
        ("constant", False, "grid-constant"),
        ("wrap", False, "grid-wrap"),
        ("border", False, "nearest"),
        ("reflection", False, "reflect"),
        ("reflection", True, "mirror"),
    ],
)
def test_grid_sample_equals_scipy(padding_mode, align_corners, their_mode, backend):
    ndimage = peer("scipy.ndimage")
    shared = {"batch": 1, "channels": 1, "coords": "pixel", "dtype": "float64"}
    for base in PLANE, VOLUME:
        base = base.but(padding_mode=padding_mode, align_corners=align_corners, **shared)
        for case in base.vary(mode=("nearest", "bilinear"), pattern=("scattered", "far")):
            forward = case.calls()[0]
            theirs = ndimage.map_coordinates(
                forward.arrays["input"][0, 0],
                np.moveaxis(forward.arrays["grid"][0, ..., ::-1], -1, 0),
                order=int(case.mode == "bilinear"),
                mode=their_mode,
                cval=forward.options.get("fill_value", 0),
            )
            Expected(theirs, "float64", FLOAT64_ERROR).check(forward.run()["output"][0, 0])


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    ("padding_mode", "align_corners", "border"),
    [
        ("constant", False, "BORDER_CONSTANT"),
        ("wrap", False, "BORDER_WRAP"),
        ("border", False, "BORDER_REPLICATE"),
        ("reflection", False, "BORDER_REFLECT"),
        ("reflection", True, "BORDER_REFLECT_101"),
    ],
)
def test_grid_sample_equals_opencv(padding_mode, align_corners, border, dtype, backend):
    cv2 = peer("cv2")
    base = FRAME.but(size=(20, 30), out=(25, 35), coords="pixel", dtype=dtype)
    base = base.but(padding_mode=padding_mode, align_corners=align_corners)
    modes = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
    for mode, interpolation in modes.items():
        forward = base.but(mode=mode).calls()[0]
        frame = np.ascontiguousarray(forward.arrays["input"][0].transpose(1, 2, 0))
        # OpenCV may round positions to 1/32 of a pixel. Odd multiples of that are no ties.
        grid = (np.floor(forward.arrays["grid"] * 16) + 0.5) / 16
        theirs = cv2.remap(
            frame,
            grid[0],
            None,
            interpolation,
            borderMode=getattr(cv2, border),
            borderValue=[forward.options.get("fill_value", 0)] * 3,
        )
        ours = forward.run(input=frame.transpose(2, 0, 1)[None], grid=grid)["output"]
        # OpenCV interpolates 8-bit images in fixed point.
        allowed = 0 if mode == "nearest" else 1 if dtype == "uint8" else 1e-5
        difference = ours[0].transpose(1, 2, 0).astype(float) - theirs
        assert np.abs(difference).max() <= allowed, mode
