"""The examples that the manual names, each cut down to a few seconds. The demo has its own file."""

import importlib.util
import re
import sys
from functools import partial

import numpy as np
import pytest

import pyops
from tests.support.backends import peer
from tests.support.processes import ROOT


@pytest.fixture
def load(monkeypatch):
    """Return a function that imports an example, and sets its command line."""

    def load(name, *arguments, needs):
        for module in needs:
            peer(module)
        spec = importlib.util.spec_from_file_location(name, ROOT / f"examples/{name}.py")
        example = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(example)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return example

    return load


def test_dask_zarr_warp(load, capsys):
    example = load("dask_zarr_warp", "--side", 40, needs=["dask", "zarr"])
    with example.dask.config.set(num_workers=1):  # restores what the example sets
        example.main()
    assert float(re.search(r"Interpolation error +(\S+)", capsys.readouterr().out)[1]) < 1e-3


def test_torch_deformable_net(load, capsys, tmp_path):
    picture = tmp_path / "net.png"
    example = load("torch_deformable_net", "--output", picture, needs=["torch", "skimage"])
    example.STEPS, example.BATCH = 100, 1
    example.main()
    decibels = dict(re.findall(r"(\w+): (\S+) dB", capsys.readouterr().out))
    assert float(decibels["DeformConv2d"]) > float(decibels["Conv2d"]) + 1
    assert picture.stat().st_size > 0


def test_torch_detr(load, capsys, monkeypatch):
    example = load("torch_detr", needs=["torch", "transformers", "skimage"])
    example.DeformableDetrConfig = partial(
        example.DeformableDetrConfig, encoder_layers=1, decoder_layers=2
    )
    example.ResNetConfig = partial(example.ResNetConfig, depths=[1] * 4, hidden_sizes=[32] * 4)
    photograph = example.data.astronaut()
    monkeypatch.setattr(example.data, "astronaut", lambda: photograph[::4, ::4])
    try:
        example.main()
    finally:
        example.pyops.torch.disable()
    stock, _, fused = (line.split() for line in capsys.readouterr().out.splitlines()[-3:])
    assert int(fused[-2]) < int(stock[-2])  # MB kept for training
    assert float(fused[-1]) < 1e-4  # the change in a box


def test_cubic_voxels(load, capsys, tmp_path):
    picture, needs = tmp_path / "scan.png", ["nibabel", "scipy", "matplotlib"]
    load("cubic_voxels", "--voxel", 3, "--output", picture, needs=needs).main()
    assert "int16. Largest difference: 0\n" in capsys.readouterr().out
    assert picture.stat().st_size > 0


def test_cubic_voxels_of_other_scans(load, capsys, tmp_path):
    nibabel, path = peer("nibabel"), tmp_path / "scan.nii.gz"
    example = load("cubic_voxels", path, "--output", tmp_path / "a.png", needs=["matplotlib"])
    holes = np.where(np.eye(6)[..., None], np.nan, np.ones((6, 6, 4)))
    holes[0, 1, 0] = np.inf
    image = nibabel.Nifti1Image(holes, np.diag([1500, 1500, 1500, 1]))
    image.header.set_xyzt_units("micron")
    image.to_filename(path)
    example.main()
    report = re.search(r"to \(12, 12, 8\) .* difference: (\S+)", capsys.readouterr().out)
    assert float(report[1]) < 1e-11
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(SystemExit):
        example.main()
    assert "cannot read" in capsys.readouterr().err
    nibabel.Nifti1Image(holes[..., 0], np.eye(4)).to_filename(path)
    with pytest.raises(SystemExit):
        example.main()
    assert "expected a volume" in capsys.readouterr().err


def test_register(load):
    example = load("register", needs=["matplotlib", "PIL", "skimage"])
    moving = pyops.resize(example.data.coffee(), (100, 150), layout="HWC")
    fixed = pyops.warp(moving, example.TILT, **example.WARP)
    np.testing.assert_allclose(example.register(fixed, moving), example.TILT, atol=0.01)


def test_register_reads_deep_greys(load, tmp_path):
    example = load("register", needs=["matplotlib", "PIL", "skimage"])
    example.Image.fromarray(np.uint16([[1000, 2000, 6000]])).save(tmp_path / "deep.png")
    assert example.read(tmp_path / "deep.png")[0, :, 1].tolist() == [0, 51, 255]
