"""The chart of the README and of docs/performance.md."""

from statistics import geometric_mean

from matplotlib.figure import Figure

from .results import DIRECTIONS, grouped


def _draw_panel(axes, results, names):
    for direction, shift in zip(DIRECTIONS, (-0.2, 0.2), strict=True):
        shown = [result for result in results if result["direction"] == direction]
        places = [names.index(result["workload"]) + shift for result in shown]
        bars = axes.barh(places, [r.ratio - 1 for r in shown], 0.4, left=1, label=direction)
        axes.bar_label(bars, [f"{r.ratio:.1f}" for r in shown], padding=2, fontsize=7)
    ratios = [result.ratio for result in results]
    axes.set_xscale("log")
    axes.set_xlim(min(1, min(ratios) / 1.3), 1.8 * max(ratios))
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100) if tick < 1.8 * max(ratios)]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    first, mean = results[0], geometric_mean(ratios)
    axes.set_title(f"{first['hardware']}\n{first['dtype']}: {mean:.1f}x overall", fontsize=10)


def draw_chart(results, path):
    """Draw the ratio of every main workload, with one panel for each device and type."""
    rated = [result for result in results if result["suite"] == "main" and result.ratio]
    panels = grouped(rated, "device", "dtype")
    names = list(dict.fromkeys(result["workload"] for result in rated))
    figure = Figure((1.2 + 3.3 * len(panels), 1.4 + 0.25 * len(names)), layout="constrained")
    row_of_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, group in zip(row_of_axes, panels.values(), strict=True):
        _draw_panel(axes, group, names)
    row_of_axes[0].set_yticks(range(len(names)), names, fontsize=9)
    row_of_axes[0].set_ylim(len(names) - 0.4, -0.6)
    row_of_axes[-1].legend(loc="lower right", frameon=False)
    figure.supxlabel("Speed of pyops over the fastest peer", fontsize=10)
    figure.savefig(path, dpi=110)
