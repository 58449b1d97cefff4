"""Register two photographs by gradient descent on a homography, with pyops and NumPy alone.

Without arguments, the second one is a tilted, darker and noisier view of the first.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image, ImageOps
from skimage import data

import pyops

Array = NDArray[np.generic]

WIDTHS = (24, 48, 96, 192, 384)  # of the pyramid's levels
STEPS = 80  # on each level
LEARNING_RATE = 0.3  # in pixels of a level; it decays to zero over it
# In normalized coordinates, one matrix serves every level, and its entries have one scale.
WARP = {"coords": "normalized", "layout": "HWC"}
TILT = np.array([[0.82, -0.14, 0.05], [0.2, 0.8, -0.04], [0.09, -0.06, 1]])


def level(photo: Array, size: tuple[int, int]) -> Array:
    small = pyops.resize(photo, size, layout="HWC").astype(np.float32)
    return (small - small.mean((0, 1))) / (small.std((0, 1)) + 1e-3)


def register(fixed: Array, moving: Array) -> Array:
    """Return the matrix that warps `moving` onto `fixed`, by Adam on the squared difference."""
    matrix = np.eye(3)
    for width in WIDTHS:
        size = max(round(width * fixed.shape[0] / fixed.shape[1]), 1), width
        target, source = level(fixed, size), level(moving, size)
        mean, square = np.zeros((3, 3)), np.zeros((3, 3))
        for step in range(1, STEPS + 1):
            warped = pyops.warp(source, matrix, fill_value=np.nan, **WARP)
            residual = np.nan_to_num(warped - target)  # counts only where the two overlap
            grad = pyops.warp_backward(residual, source, matrix, needs="matrix", **WARP).matrix
            mean += 0.2 * (grad - mean)
            square += 0.05 * (grad**2 - square)
            rate = 2 * LEARNING_RATE / width * (1 - step / STEPS)
            matrix -= rate * mean / (np.sqrt(square / (1 - 0.95**step)) + 1e-12)
    return matrix / matrix[2, 2]


def read(path: Path) -> Array:
    """Return a photograph the way up that it is displayed, as 8-bit RGB."""
    with path.open("rb") as file:  # Given a path, Pillow garbles some turned TIFFs.
        photo = ImageOps.exif_transpose(Image.open(file))
    if photo.mode.startswith(("I", "F")):  # Pillow would clip these greys at 255.
        grey = np.nan_to_num(np.asarray(photo, np.float64), posinf=0, neginf=0)
        photo = Image.fromarray(np.uint8(255 * (grey - grey.min()) / (np.ptp(grey) or 1)))
    return np.asarray(photo.convert("RGB"))


def checkered(first: Array, second: Array) -> Array:
    rows, columns = np.indices(first.shape[:2]) * 8 // first.shape[1]
    return np.where((rows + columns)[..., None] % 2, first, second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=Path, help="the fixed one, then the moving one")
    parser.add_argument("--output", type=Path, default=Path("out/register.jpg"), help="the picture")
    arguments = parser.parse_args()

    if not arguments.images:
        moving = data.coffee()
        view = 0.8 * pyops.warp(moving, TILT, mode="bicubic", **WARP)
        fixed = np.uint8(np.random.default_rng(0).normal(view, 5).clip(0, 255))
    elif len(arguments.images) == 2:
        try:
            fixed, moving = map(read, arguments.images)
        except OSError as error:
            parser.error(str(error))
    else:
        parser.error(f"expected two images, got {len(arguments.images)}")

    matrix = register(fixed, moving)
    print(matrix.round(4))
    if not arguments.images:
        print(f"Largest error of an entry: {np.abs(matrix - TILT).max():.1e}")

    figure = Figure((10, 0.4 + 5 * min(fixed.shape[0] / fixed.shape[1], 2)), layout="constrained")
    stages = {"Before": np.eye(3), "After": matrix}
    for panel, (title, stage) in zip(figure.subplots(1, 2), stages.items(), strict=True):
        panel.imshow(checkered(fixed, pyops.warp(moving, stage, fixed.shape[:2], **WARP)))
        panel.set_title(title)
        panel.set_axis_off()
    try:
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(arguments.output)
    except (OSError, ValueError) as error:
        parser.error(f"cannot write {arguments.output}: {error}")
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
