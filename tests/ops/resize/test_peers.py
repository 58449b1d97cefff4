"""Pillow and OpenCV as oracles."""

import numpy as np
import pytest

import pyops
from tests.support.backends import peer

pytestmark = pytest.mark.backends("cpu", "cuda")

SIZES = [(15, 20), (23, 131), (100, 37), (151, 203)]


def picture(dtype):
    """Return noise that no kernel pushes out of 8 bits, where Pillow clips between its passes."""
    return np.random.default_rng(0).uniform(64, 192, (60, 80, 3)).astype(dtype)


def largest_difference(ours, theirs):
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(float) - theirs).max()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "lanczos"])
def test_antialiasing_equals_pillow(mode, backend):
    image = peer("PIL.Image")
    method = image.Resampling[mode.upper()]
    kinds = [(picture("float32")[..., 0], "HW", 1e-4), (picture("uint8"), "HWC", 1)]
    for array, layout, allowed in kinds:
        for size in SIZES:
            theirs = np.asarray(image.fromarray(array).resize(size[::-1], method))
            ours = pyops.resize(array, size, mode=mode, layout=layout)
            assert largest_difference(ours, theirs) <= allowed, (layout, size)


def test_nearest_exact_equals_pillow(backend):
    image, array = peer("PIL.Image"), picture("uint8")
    # No output of these lies midway between two inputs, where rounding decides.
    for size in (20, 16), (180, 160), (28, 112):
        theirs = np.asarray(image.fromarray(array).resize(size[::-1], image.Resampling.NEAREST))
        ours = pyops.resize(array, size, mode="nearest-exact", layout="HWC")
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("dtype", "allowed"), [("float32", 2e-3), ("uint8", 1), ("int16", 1)])
@pytest.mark.parametrize(
    ("mode", "flag", "sizes"),
    [
        ("nearest", "INTER_NEAREST", SIZES),
        ("bilinear", "INTER_LINEAR", SIZES),
        ("bicubic", "INTER_CUBIC", SIZES),
        ("area", "INTER_AREA", [(15, 20), (20, 8)]),  # OpenCV weighs parts of pixels.
    ],
)
def test_plain_modes_equal_opencv(mode, flag, sizes, dtype, allowed, backend):
    cv2, array = peer("cv2"), picture(dtype)
    for size in sizes:
        theirs = cv2.resize(array, size[::-1], interpolation=getattr(cv2, flag))
        ours = pyops.resize(array, size, mode=mode, antialias=False, layout="HWC")
        assert largest_difference(ours, theirs) <= (0 if mode == "nearest" else allowed), size
