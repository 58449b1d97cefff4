"""The stereo demo takes photographs as people save them."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.backends import peer
from tests.support.processes import ROOT

Image, filters = peer("PIL.Image"), peer("skimage.filters")

SHIFT = 2
ORIENTATION, TURNED_CLOCKWISE = 0x0112, 6


@pytest.fixture(scope="module")
def demo():
    peer("matplotlib"), peer("tqdm")
    return SimpleNamespace(**runpy.run_path(ROOT / "examples/stereo.py"))


def as_bytes(grey):
    return Image.fromarray(np.uint8(255 * grey))


def save_turned(grey, path):
    exif = Image.Exif()
    exif[ORIENTATION] = TURNED_CLOCKWISE
    as_bytes(np.rot90(grey)).save(path, exif=exif, quality=95)


def save_with_holes(grey, path):
    pixels = np.float32(1e-8 * (grey - 2))
    pixels[5, 5:7] = np.nan, np.inf
    Image.fromarray(pixels).save(path)


SAVES = {
    "turned.jpg": save_turned,
    "turned.tif": lambda grey, path: as_bytes(np.rot90(grey)).save(
        path, tiffinfo={ORIENTATION: TURNED_CLOCKWISE}
    ),
    "holes.tif": save_with_holes,
    "alpha.png": lambda grey, path: as_bytes(grey).convert("LA").save(path),
    "palette.png": lambda grey, path: (
        as_bytes(grey).convert("P").save(path, transparency=b"\0\x80")
    ),
    "deep.png": lambda grey, path: Image.fromarray(np.uint16(30000 + 4000 * grey)).save(path),
    "cmyk.jpg": lambda grey, path: as_bytes(grey).convert("CMYK").save(path, quality=95),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SAVES)
def test_the_disparity_is_found(demo, name, tmp_path):
    scene = filters.gaussian(np.random.default_rng(0).random((24, 40 + SHIFT)), 1.5)
    scene = (scene - scene.min()) / np.ptp(scene)
    paths = [tmp_path / f"{side}-{name}" for side in ("left", "right")]
    SAVES[name](scene[:, :-SHIFT], paths[0])
    SAVES[name](scene[:, SHIFT:], paths[1])
    disparity = demo.estimate(*demo.read_pair(paths))
    assert disparity.shape == (24, 40)
    assert np.median(np.abs(disparity - SHIFT)) < 0.2


def test_a_picture_of_nothing_but_holes(demo, tmp_path):
    Image.fromarray(np.full((24, 24), np.nan, np.float32)).save(tmp_path / "void.tif")
    with pytest.raises(ValueError, match=r"void\.tif.*no pixel is finite"):
        demo.read_pair([tmp_path / "void.tif"] * 2)
