"""The charts of the README and of docs/performance.md."""

import math

import numpy as np
from matplotlib.figure import Figure

from .results import grouped, title
from .summary import DEVICES, JOBS, LOSS, hardware, is_half, kinds, mean, pass_of, rounded, sweep

COLOURS = ("#2a6fb0", "#e08a1e", "#3b9468", "#8a63b0")
_TICKS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


def _ratio_axis(axes, low, high):
    axes.set_xscale("log")
    ticks = [tick for tick in _TICKS if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks], fontsize=9)
    axes.set_xlim(low, high)
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)


def _bars(records):
    """Return, for each job that was measured, its colour and its results by device."""
    bars = {}
    for colour, jobs in zip(COLOURS, JOBS.values(), strict=False):
        for job in jobs:
            found = {device: list(job.results(records, device)) for device in DEVICES}
            if any(found.values()):
                bars[job.label] = colour, found
    return bars


def jobs_chart(records):
    """Draw a bar for each of the README's jobs, with a panel for each device."""
    bars = _bars(records)
    figure = Figure((10.5, 1.2 + 0.33 * len(bars)), layout="constrained")
    panels = figure.subplots(1, len(DEVICES), sharey=True)
    highest = max((mean(r) or 1 for _, found in bars.values() for r in found.values()), default=1)
    for axes, device in zip(panels, DEVICES, strict=True):
        for place, (colour, found) in enumerate(bars.values()):
            if results := found[device]:
                ratio, first = mean(results), results[0]
                axes.barh(place, ratio - 1, 0.68, left=1, color=colour)
                text = f" {rounded(ratio)} {title(first.peer['contender'])}"
                text += f", {first['clock']} time" * (device == "cuda")
                axes.text(max(ratio, 1), place, text, va="center", fontsize=9)
        _ratio_axis(axes, 0.9, 6 * highest)
        clock = " (wall time)" * (device == "cpu")
        axes.set_title(f"{DEVICES[device]}{clock}\n{hardware(records, device)}", fontsize=9.5)
    panels[0].set_yticks(range(len(bars)), list(bars), fontsize=10)
    panels[0].invert_yaxis()
    figure.supxlabel("How many times as fast as the named tool pyops is", fontsize=10)
    return figure


def _device_lines(records, device):
    """Return a label and results for each line of a device's chart. A heading has no results."""
    lines = []
    for name, results in kinds(records, device).items():
        if results[0]["suite"] != "host":
            lines.append((f"{name.replace('`', '')} ({results[0]['clock']} time)", []))
            by_workload = grouped(results, "workload")
            lines += [(workload.split(",")[0], group) for (workload,), group in by_workload.items()]
    return lines


def _draw_lines(axes, lines):
    for place, (_, results) in enumerate(lines):
        if results:
            axes.axhline(place, color="0.92", linewidth=0.8, zorder=0)
        for result in filter(lambda result: result.ratio, results):
            colour = COLOURS[pass_of(result) == "backward"]
            label = pass_of(result) + f", {result['dtype']}" * is_half(result)
            face = "none" if is_half(result) else colour
            axes.plot(result.ratio, place, "o", ms=5, color=colour, mfc=face, label=label)
    axes.set_yticks(range(len(lines)), [label for label, _ in lines], fontsize=8.5)
    for text, (_, results) in zip(axes.get_yticklabels(), lines, strict=True):
        text.set_fontweight("normal" if results else "bold")


def device_chart(records, device):
    """Draw a dot for each row of one device, in two columns that part at a heading."""
    lines = _device_lines(records, device)
    if not lines:
        return None
    headings = [place for place, (_, results) in enumerate(lines) if not results]
    middle = min(headings, key=lambda place: abs(place - len(lines) / 2))
    height = max(middle, len(lines) - middle)
    ratios = [result.ratio for _, results in lines for result in results if result.ratio]
    figure = Figure((11, 1.2 + 0.19 * height), layout="constrained")
    keys = {}
    for axes, column in zip(figure.subplots(1, 2), (lines[:middle], lines[middle:]), strict=True):
        _draw_lines(axes, column)
        _ratio_axis(axes, min(1, *ratios) / 1.2, 1.2 * max(ratios))
        axes.set_ylim(height - 0.4, -0.6)
        keys |= {line.get_label(): line for line in axes.get_legend_handles_labels()[0]}
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"Speed over the fastest peer: {hardware(records, device)}", fontsize=10)
    return figure


def sweep_chart(records):
    """Draw one histogram of the sweep's ratios, with an outline for each device."""
    found = {device: calls for device in DEVICES if (calls := sweep(records, device))}
    if not found:
        return None
    ratios = [call["ratio"] for calls in found.values() for call in calls]
    steps = 3  # to a doubling. One edge lies at LOSS, so that no bin mixes losses with ties.
    low, high = (steps * math.log2(extreme(ratios) / LOSS) for extreme in (min, max))
    edges = LOSS * 2 ** (np.arange(math.floor(low), math.floor(high) + 2) / steps)
    figure = Figure((8, 3), layout="constrained")
    axes = figure.subplots()
    for colour, (device, calls) in zip(COLOURS, found.items(), strict=False):
        shares = 100 * np.histogram([call["ratio"] for call in calls], edges)[0] / len(calls)
        axes.stairs(shares, edges, fill=True, color=colour, alpha=0.25)
        label = f"{DEVICES[device]}, {calls[0]['clock']} time"
        axes.stairs(shares, edges, color=colour, linewidth=1.5, label=label)
    _ratio_axis(axes, min(edges[0], LOSS), edges[-1])
    axes.set(xlabel="Speed over the peer", ylabel="Share of the calls, %")
    axes.legend(frameon=False)
    return figure


def charts(records):
    """Return each chart that the records fill, by the name of its file."""
    figures = {f"speed_{device}": device_chart(records, device) for device in DEVICES}
    figures |= {"jobs": jobs_chart(records), "sweep": sweep_chart(records)}
    return {f"{name}.png": figure for name, figure in figures.items() if figure}
