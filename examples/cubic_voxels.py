"""Resample an MRI scan to cubic voxels with pyops and with SciPy, and compare the two.

Without an argument, the scan is example4d.nii.gz of NiBabel (MIT licence, the NiBabel developers).
"""

import argparse
import time
from pathlib import Path

import nibabel
import numpy as np
import scipy.ndimage
from matplotlib.figure import Figure

import pyops.ndimage

EXAMPLE = Path(nibabel.__file__).parent / "tests/data/example4d.nii.gz"
MILLIMETRES = {1: 1000, 3: 0.001}  # by NIfTI's codes for metres and microns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, default=EXAMPLE, help="a NIfTI file")
    parser.add_argument("--voxel", type=float, default=0.75, help="the new side, in mm")
    parser.add_argument("--output", type=Path, default=Path("out/cubic_voxels.png"))
    arguments = parser.parse_args()

    try:
        image = nibabel.load(arguments.scan)
        if not isinstance(image, nibabel.spatialimages.SpatialImage):
            parser.error(f"expected a volume, got a {type(image).__name__}")
        scan = np.asarray(image.dataobj)  # as it is stored: here int16, in Fortran order
    except (OSError, EOFError, nibabel.filebasedimages.ImageFileError) as error:
        parser.error(f"cannot read {arguments.scan}: {error}")
    if scan.ndim < 3 or scan.dtype.kind not in "iuf":
        parser.error(f"expected a volume of real numbers, got {scan.shape} {scan.dtype}")
    if not arguments.voxel > 0:
        parser.error(f"--voxel must be positive, got {arguments.voxel}")
    # Maps of statistics have NaN outside the brain, which SciPy would spread everywhere.
    scan = np.nan_to_num(scan[(..., *[0] * (scan.ndim - 3))], posinf=0, neginf=0)
    unit = int(image.header["xyzt_units"]) % 8 if isinstance(image, nibabel.Nifti1Pair) else 0
    spacing = MILLIMETRES.get(unit, 1) * np.array(image.header.get_zooms()[:3])

    panels = {f"Scan, {' x '.join(f'{side:.2g}' for side in spacing)} mm": scan}
    for name, ndimage in {"SciPy": scipy.ndimage, "pyops": pyops.ndimage}.items():
        start = time.perf_counter()
        cubic = ndimage.zoom(scan, spacing / arguments.voxel, mode="mirror")
        panels[f"{name}, {1000 * (time.perf_counter() - start):,.0f} ms"] = cubic
    _, theirs, ours = panels.values()
    if ours.size == 0:
        parser.error(f"--voxel {arguments.voxel} is larger than the scan")
    difference = np.abs(ours.astype(float) - theirs).max()
    title = f"{scan.shape} to {ours.shape} {ours.dtype}. Largest difference: {difference:g}"
    print(*panels, title, sep="\n")

    figure = Figure((9, 2.85), layout="constrained")
    figure.suptitle(title)
    width, height, _ = spacing * scan.shape
    for axes, (name, volume) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        middle = volume[:, :, volume.shape[2] // 2].T
        options = {"extent": (0, width, 0, height), "origin": "lower", "interpolation": "nearest"}
        axes.imshow(middle, "gray", vmin=scan.min(), vmax=scan.max(), **options)
        axes.set(title=name, xticks=[], yticks=[])
    try:
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(arguments.output)
    except (OSError, ValueError) as error:
        parser.error(f"cannot write {arguments.output}: {error}")
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
