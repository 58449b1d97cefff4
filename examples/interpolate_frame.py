"""Make the frame halfway between two others by softmax splatting, with pyops and NumPy alone.

The frames are a stereo pair, whose measured disparity is the flow from one to the other.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from skimage import data

import pyops

Array = NDArray[np.float32]

SHARPNESS = 0.5  # a pixel with one more pixel of disparity is nearer, and weighs e^0.5 as much
DETAIL = np.s_[120:360, 330:690]  # the part that the picture shows


def softmax_splat(values: Array, shift: Array, importance: Array) -> Array:
    """Move (N, C, H, W) values along x by (N, H, W) pixels, and blend all N into one image.

    Where several land on one pixel, each weighs exp(importance). Where none does, it is NaN.
    """
    flow = np.stack([shift, np.zeros_like(shift)], axis=-1)
    weight = np.exp(importance - np.nanmax(importance))[:, None]
    weighted = np.concatenate([values * weight, weight], axis=1)
    sums = pyops.splat(weighted, flow, coords="displacement").sum(axis=0)
    with np.errstate(invalid="ignore"):
        return sums[:-1] / sums[-1]


def filled(disparity: Array) -> Array:
    """What only the second frame shows is background, which goes on to the right of it."""
    width = disparity.shape[-1]
    known = np.where(np.isnan(disparity), width - 1, np.arange(width))
    next_known = np.minimum.accumulate(known[..., ::-1], axis=-1)[..., ::-1]
    return np.take_along_axis(disparity, next_known, axis=-1)


def interpolate(frames: Array, disparity: Array, time: float, sharpness: float) -> Array:
    """Return the frame at `time`, from 0 to 1. A pixel of unknown disparity, NaN, adds nothing."""
    forward = disparity[None]
    backward = filled(softmax_splat(forward[None], -forward, SHARPNESS * forward))
    shifts = np.concatenate([-time * forward, (1 - time) * backward])
    return softmax_splat(frames, shifts, sharpness * np.concatenate([forward, backward]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out/frame.jpg"), help="the picture")
    output = parser.parse_args().output

    left, right, disparity = data.stereo_motorcycle()
    frames = np.stack([left, right]).transpose(0, 3, 1, 2).astype(np.float32) / 255
    disparity = np.where(np.isfinite(disparity), disparity, np.nan)
    images = {
        "The two frames, overlaid": frames.mean(axis=0),
        "Splatted, with equal weights": interpolate(frames, disparity, 0.5, 0),
        "Splatted, with softmax weights": interpolate(frames, disparity, 0.5, SHARPNESS),
    }

    figure = Figure((11, 2.8), layout="constrained")
    for panel, (title, image) in zip(figure.subplots(1, 3), images.items(), strict=True):
        panel.imshow(np.nan_to_num(image.transpose(1, 2, 0)[DETAIL]).clip(0, 1))
        panel.set_title(title)
        panel.set_axis_off()
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    main()
