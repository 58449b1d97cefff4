"""The example that registers two photographs."""

import runpy

import numpy as np

import pyops
from tests.support.backends import peer
from tests.support.processes import ROOT


def test_the_homography_is_found():
    peer("matplotlib"), peer("PIL")
    moving = pyops.resize(peer("skimage.data").coffee(), (100, 150), layout="HWC")
    example = runpy.run_path(ROOT / "examples/register.py")
    fixed = pyops.warp(moving, example["TILT"], **example["WARP"])
    np.testing.assert_allclose(example["register"](fixed, moving), example["TILT"], atol=0.01)
