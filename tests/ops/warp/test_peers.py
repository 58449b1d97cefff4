"""warp beside OpenCV and SciPy. tests/integrations/test_peers.py has PyTorch."""

import numpy as np
import pytest

import pyops
from tests.support.backends import peer

pytestmark = pytest.mark.backends("cpu", "cuda")

PHOTO = np.random.default_rng(0).integers(0, 256, (97, 131, 3), np.uint8)
HOMOGRAPHY = np.array([[0.93, -0.41, 17.3], [0.38, 1.07, -29.1], [6e-4, -9e-4, 1]])
FILL = (124, 116, 104)
BORDERS = {
    "CONSTANT": {"padding_mode": "constant"},
    "REPLICATE": {"padding_mode": "border"},
    "REFLECT": {"padding_mode": "reflection"},
    "REFLECT_101": {"padding_mode": "reflection", "align_corners": True},
    "WRAP": {"padding_mode": "wrap"},
}


def both(matrix, mode, flag, border):
    cv2 = peer("cv2")
    if int(cv2.__version__.split(".")[0]) < 5:
        pytest.skip("OpenCV 4 rounds positions to 1/32 of a pixel")
    theirs = (cv2.warpAffine if len(matrix) == 2 else cv2.warpPerspective)(
        *(PHOTO, matrix, (140, 90)),
        flags=getattr(cv2, f"INTER_{flag}") | cv2.WARP_INVERSE_MAP,
        borderMode=getattr(cv2, f"BORDER_{border}"),
        borderValue=FILL,
    )
    options = {"fill_value": FILL, "layout": "HWC", **BORDERS[border]}
    return pyops.warp(PHOTO, matrix, (90, 140), mode, **options), theirs


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize(("mode", "flag"), [("bilinear", "LINEAR"), ("bicubic", "CUBIC")])
def test_within_one_level_of_opencv(backend, mode, flag, rows, border):
    ours, theirs = both(HOMOGRAPHY[:rows], mode, flag, border)
    assert np.abs(ours.astype(int) - theirs).max() <= 1


@pytest.mark.parametrize("border", BORDERS)
def test_nearest_is_opencvs(backend, border):
    matrix = np.array([[1.25, -0.5, 3.375], [0.25, 1.5, -20.125]])
    np.testing.assert_array_equal(*both(matrix, "nearest", "NEAREST", border))


@pytest.mark.parametrize(("mode", "order"), [("nearest", 0), ("trilinear", 1)])
def test_a_volume_equals_scipys(backend, mode, order):
    """With ties, which OpenCV rounds one way or the other by its build and its border."""
    volume = np.random.default_rng(0).standard_normal((7, 8, 9))
    matrix = np.array([[1, 0.25, 0, -0.5], [-0.25, 1, 0.5, 0.5], [0, -0.5, 0.75, 2]])
    theirs = peer("scipy.ndimage").affine_transform(
        volume, matrix[::-1, 2::-1], matrix[::-1, 3], order=order, mode="grid-constant", cval=2
    )
    ours = pyops.warp(volume, matrix, mode=mode, fill_value=2, layout="DHW")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10)
