"""Will this deformable layer fit on a Kunlun card, at what cost, and with what error?

The default is a layer of ResNet-50's fifth stage, on a batch of eight 800 x 1216 pictures.
"""

import argparse
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import pyops

MIB = 2**20


def make_layer(batch: int, channels: int, size: list[int]) -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return rng.standard_normal(shape, dtype=np.float32)

    return {
        "input": np.maximum(normal(batch, channels, *size), 0),
        "offset": 2 * normal(batch, 18, *size),
        "weight": normal(channels, channels, 3, 3) / np.float32(3 * channels**0.5),
        "mask": rng.random((batch, 9, *size), dtype=np.float32),
        "padding": 1,
    }


def try_steps(layer: dict[str, Any], model: str, memory: int) -> dict[int, pyops.xpu.Report]:
    """Run ever larger steps, until the card is full."""
    reports = {}
    print("im2col_step  launches  peak MiB  estimated ms on the card")
    for step in range(1, len(layer["input"]) + 1):
        with pyops.xpu.device(model, memory=memory) as card:
            try:
                pyops.deform_conv2d(**layer, im2col_step=step, backend="xpu")
            except MemoryError as error:
                print(f"{step:11}  {error}")
                break
        report = reports[step] = card.report()
        print(
            f"{step:11}{len(report.launches):10}{report.peak_bytes / MIB:10.1f}"
            f"{milliseconds(report):14.3f}"
        )
    return reports


def milliseconds(report: pyops.xpu.Report) -> float:
    return 1e3 * sum(launch.estimated_seconds for launch in report.launches)


def try_precisions(layer: dict[str, Any], model: str) -> dict[str, float]:
    exact = pyops.deform_conv2d(**layer | {"input": layer["input"].astype(float)}, backend="cpu")
    errors = {}
    print("\n gemm  largest error over largest result")
    for gemm in ("int31", "int16", "int8"):
        with pyops.xpu.device(model, gemm):
            result = pyops.deform_conv2d(**layer, im2col_step=1, backend="xpu")
        errors[gemm] = np.abs(result - exact).max() / np.abs(exact).max()
        print(f"{gemm:>5}  {errors[gemm]:.1e}")
    return errors


def draw(reports: dict[int, pyops.xpu.Report], errors: dict[str, float], path: Path) -> None:
    figure, (memory, time, error) = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
    steps = [str(step) for step in reports]
    memory.bar(steps, [report.peak_bytes / MIB for report in reports.values()])
    memory.set(title="Peak memory, with L3", xlabel="im2col_step", ylabel="MiB")
    time.bar(steps, [milliseconds(report) for report in reports.values()])
    time.set(title="Estimated time on the card", xlabel="im2col_step", ylabel="ms")
    error.bar(list(errors), list(errors.values()), log=True, color="tab:orange")
    error.set(title="Error over largest result", xlabel="gemm")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["kunlun1", "kunlun2"], default="kunlun1")
    parser.add_argument("--memory", type=int, default=100, help="MiB of main memory to spare")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--channels", type=int, default=512)
    parser.add_argument("--size", type=int, nargs=2, default=[25, 38], metavar=("H", "W"))
    parser.add_argument("--output", type=Path, default=Path("out/xpu_layer.png"))
    args = parser.parse_args()

    layer = make_layer(args.batch, args.channels, args.size)
    reports = try_steps(layer, args.model, args.memory * MIB)
    if not reports:
        raise SystemExit(f"no step fits in {args.memory} MiB")
    print(f"the largest step that fits in {args.memory} MiB is {max(reports)}")
    draw(reports, try_precisions(layer, args.model), args.output)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
