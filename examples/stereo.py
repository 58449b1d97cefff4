"""Recover depth from a stereo pair by gradient descent, with pyops and NumPy alone.

The right image is warped by a guessed disparity until it matches the left one. Without arguments
this runs on the Middlebury motorcycle pair, whose true disparity is known.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image, ImageOps
from skimage import data, filters
from tqdm import tqdm

import pyops

Array = NDArray[np.float32]  # images and disparities are (1, channels, height, width)

STEPS = 150  # on each level of the pyramid
LEARNING_RATE = 0.5  # in pixels; it decays to zero over a level
SMOOTHNESS = 0.2  # weight of the total variation against the mismatch
SMALLEST_SIDE = 12  # of the coarsest level, where a disparity should be a pixel or two
WARP = {"coords": "displacement", "padding_mode": "border"}
PROGRESS = "Matching the images: {percentage:.0f}% ({elapsed})"


def resize(image: Array, size: tuple[int, ...]) -> Array:
    return pyops.upsample_bilinear(image, size, align_corners=False)


def half_size(image: Array) -> tuple[int, int]:
    return image.shape[2] // 2, image.shape[3] // 2


def pyramid(picture: Image.Image) -> list[Array]:
    """Return the picture at each scale, coarsest first, with its local contrast normalised."""
    pixels = np.atleast_3d(np.asarray(picture, np.float32))
    pixels = np.broadcast_to(pixels / max(pixels.max(), 1e-6), (*pixels.shape[:2], 3))
    levels = [np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])]
    while min(half_size(levels[0])) >= SMALLEST_SIDE:
        levels.insert(0, resize(levels[0], half_size(levels[0])))

    def normalise(image: Array) -> Array:
        detail = image - filters.gaussian(image, (0, 0, 2, 2))
        return detail / np.sqrt(filters.gaussian(detail**2, (0, 0, 2, 2)) + 1e-4)

    return [normalise(level) for level in levels]


def charbonnier_slope(residual: Array) -> Array:
    """Return the derivative of sqrt(residual**2 + 0.01), a smooth absolute value."""
    return residual / np.sqrt(residual**2 + 0.01)


def loss_gradient(disparity: Array, left: Array, right: Array) -> Array:
    """Return the gradient of mismatch + total variation, for a disparity at half resolution."""
    flow = np.zeros((1, *left.shape[2:], 2), np.float32)
    flow[..., 0] = -resize(disparity, left.shape[2:])[:, 0]
    warped = pyops.grid_sample(right, flow, **WARP)

    grad_warped = charbonnier_slope(warped - left)
    grad_flow = pyops.grid_sample_backward(grad_warped, right, flow, needs="grid", **WARP).grid
    grad = pyops.upsample_bilinear_backward(
        -grad_flow[:, None, ..., 0], disparity.shape, align_corners=False
    )
    grad *= disparity.size / left.size  # both terms are means

    for axis in (2, 3):
        pull = SMOOTHNESS * charbonnier_slope(np.diff(disparity, axis=axis))
        grad -= np.diff(pull, axis=axis, prepend=0, append=0)
    return grad


def refine(disparity: Array, left: Array, right: Array, progress: tqdm) -> None:
    """Improve the disparity in place, by Adam."""
    mean, square = np.zeros_like(disparity), np.zeros_like(disparity)
    for step in range(1, STEPS + 1):
        grad = loss_gradient(disparity, left, right)
        mean += 0.1 * (grad - mean)
        square += 0.01 * (grad**2 - square)
        rate = LEARNING_RATE * (1 - step / STEPS) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        disparity -= rate * mean / (np.sqrt(square) + 1e-8)
        progress.update(left.size)


def estimate(left: Image.Image, right: Image.Image) -> Array:
    """Return by how many pixels each point of `left` has moved leftwards in `right`."""
    disparity, width = np.zeros((1, 1, 1, 1), np.float32), 1
    lefts, rights = pyramid(left), pyramid(right)
    work = STEPS * sum(level.size for level in lefts)
    with tqdm(total=work, bar_format=PROGRESS, leave=False, disable=None) as progress:
        for left_level, right_level in zip(lefts, rights, strict=True):
            disparity = resize(disparity, half_size(left_level)) * (left_level.shape[3] / width)
            width = left_level.shape[3]
            refine(disparity, left_level, right_level, progress)
    return resize(disparity, (left.height, left.width))[0, 0]


def draw(left: Image.Image, disparity: Array, truth: Array | None) -> Figure:
    maps = {"Disparity found": disparity} | ({} if truth is None else {"True disparity": truth})
    height = 0.3 + 4 * min(left.height / left.width, 2)
    figure = Figure((4 * (1 + len(maps)) + 0.8, height), layout="constrained")
    panels = figure.subplots(1, 1 + len(maps))
    panels[0].imshow(left, cmap="gray")
    low, high = np.percentile(disparity, (1, 99))
    for panel, values in zip(panels[1:], maps.values(), strict=True):
        shown = panel.imshow(values, cmap="turbo", vmin=low, vmax=high)
    for panel, title in zip(panels, ["Left image", *maps], strict=True):
        panel.set_title(title)
        panel.set_axis_off()
    figure.colorbar(shown, ax=panels, label="pixels", shrink=0.85, pad=0.01)
    return figure


def stretched(picture: Image.Image) -> Image.Image:
    """Bring a grey picture of more than 8 bits to the range from 0 to 1, and fill its holes."""
    pixels = np.asarray(picture, np.float64)
    known = np.isfinite(pixels)
    if not known.any():
        raise ValueError("no pixel is finite")
    low, middle, high = np.percentile(pixels[known], (0.1, 50, 99.9))  # ignores hot pixels
    pixels = np.where(known, pixels, middle).clip(low, high)
    return Image.fromarray(np.float32((pixels - low) / (high - low or 1)))


def read(path: Path) -> Image.Image:
    """Return a photograph the way up that it is displayed, as RGB or as floating-point grey."""
    try:
        with path.open("rb") as file:  # Given a path, Pillow garbles some turned TIFFs.
            picture = ImageOps.exif_transpose(Image.open(file))
        if picture.mode.startswith(("I", "F")):
            return stretched(picture)
        return picture.convert("RGBA").convert("RGB")  # RGBA takes a palette's transparency
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {path} as an image: {error}") from error


def read_pair(paths: list[Path]) -> tuple[Image.Image, Image.Image]:
    if len(paths) != 2:
        raise ValueError(f"expected two images, left and right, got {len(paths)}")
    left, right = map(read, paths)
    if left.size != right.size:
        raise ValueError(f"the images must have the same size, got {left.size} and {right.size}")
    if min(left.size) < SMALLEST_SIDE:
        raise ValueError(f"each side must be at least {SMALLEST_SIDE} pixels, got {left.size}")
    return left, right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=Path, help="a rectified pair: left, then right")
    parser.add_argument("--output", type=Path, default=Path("out/stereo.png"), help="the picture")
    arguments = parser.parse_args()

    if arguments.images:
        try:
            (left, right), truth = read_pair(arguments.images), None
        except ValueError as error:
            parser.error(str(error))
    else:
        *pair, truth = data.stereo_motorcycle()
        left, right = map(Image.fromarray, pair)

    start = time.perf_counter()
    disparity = estimate(left, right)
    print(f"Found the disparity in {time.perf_counter() - start:.1f} s.")
    if truth is not None:
        error = np.abs(disparity - truth)[np.isfinite(truth)]
        print(f"Median error: {np.median(error):.2f} px; {np.mean(error < 1):.0%} within 1 px.")
    try:
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        draw(left, disparity, truth).savefig(arguments.output)
    except (OSError, ValueError) as error:
        parser.error(f"cannot write {arguments.output}: {error}")
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
