"""Turn runs saved with --benchmark-json into Markdown tables and a chart.

Of two measurements of the same thing, the one in the later file is used.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from tabulate import tabulate

OURS = ("pyops", "deterministic", "xpu")
DIRECTIONS = ("forward", "backward")
# The geometric mean of the ratios that is aimed at, forward and backward, and over all rows.
TARGETS = {
    ("cpu", "float32"): {
        "grid_sample": (3, 5),
        "deform_conv": (1.4, 20),
        "upsample": (3, 6),
        "max_unpool": (1.5, 1.5),
        "cross": (10, 15),
        "all": 4,
    },
    ("cuda", "float32"): {
        "grid_sample": (1.8, 3),
        "deform_conv": (2, 3),
        "upsample": (1.2, 5),
        "max_unpool": (1.4, 1.3),
        "cross": (1, 1),
        "all": 2,
    },
    ("cuda", "float16"): {
        "grid_sample": (2.5, 5),
        "deform_conv": (4, 10),
        "upsample": (3, 15),
        "max_unpool": (1.4, 1.3),
        "cross": (1.1, 1.2),
        "all": 4,
    },
}
SUITE_TITLES = {
    "main": "Workloads",
    "shapes": "Other shapes",
    "options": "Options",
    "channels_last": "Channels-last",
    "large": "Ten times the size",
}
# The type whose time another type's is set against.
WIDER = {
    ("cpu", "float16"): "float32",
    ("cpu", "bfloat16"): "float32",
    ("cuda", "bfloat16"): "float16",
}


@dataclass
class Result:
    """The records of one row by contender. Indexing it reads pyops' own record."""

    records: dict

    def __getitem__(self, key):
        return self.records["pyops"].get(key)

    @property
    def peer(self):
        peers = [record for name, record in self.records.items() if name not in OURS]
        return min(peers, key=lambda record: record["seconds"], default=None)

    @property
    def wrong(self):
        return any((record.get("error") or 0) > 1 for record in self.records.values())

    @property
    def ratio(self):
        return self.peer["seconds"] / self["seconds"] if self.peer and not self.wrong else None


def load(paths):
    """Return the records of saved runs."""
    return [
        entry["extra_info"]
        for path in paths
        for entry in json.loads(Path(path).read_text())["benchmarks"]
    ]


def _results(records):
    rows = defaultdict(dict)
    for record in records:
        rows[record["row"]][record["contender"]] = record
    return {row: Result(by_name) for row, by_name in rows.items() if "pyops" in by_name}


def _grouped(results, *keys):
    groups = defaultdict(list)
    for result in results:
        groups[tuple(result[key] for key in keys)].append(result)
    return groups


def _figure(value):
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _ms(record):
    return record and _figure(1000 * record["seconds"])


def _times(factor):
    return factor and f"{_figure(factor)}x"


def _operator_line(result, results):
    def against(workload, dtype, work=1):
        other = results.get(f"{workload}-{result['direction']}-{result['device']}-{dtype}")
        return other and _times(result["seconds"] / work / other["seconds"])

    wider = WIDER.get((result["device"], result["dtype"]))
    deterministic = result.records.get("deterministic")
    line = {
        "Workload": result["workload"],
        "Pass": result["direction"],
        "Fastest peer": result.peer and result.peer["contender"],
        "Peer ms": _ms(result.peer),
        "pyops ms": _ms(result),
        "Ratio": "WRONG RESULT" if result.wrong else _times(result.ratio),
        "Share of limit": f"{result['limit'] / result['seconds']:.0%}",
        "Time / plain": against(result["plain"], result["dtype"], result["work"]),
        f"Time / {wider}": against(result["workload"], wider),
        "Deterministic": deterministic and _times(deterministic["seconds"] / result["seconds"]),
        "xpu emulation ms": _ms(result.records.get("xpu")),
    }
    if result["scratch"] is not None:
        scratch = max(result["scratch"], deterministic["scratch"] if deterministic else 0)
        line["Scratch MB"] = f"{scratch / 1e6:.0f}"
        line["Scratch / arrays"] = f"{scratch / result['footprint']:.2f}"
    return line


def _mean_lines(group, targets):
    rated = [result for result in group if result.ratio]

    def mean(results):
        return _times(geometric_mean(result.ratio for result in results)) if results else None

    for (operator,), results in _grouped(rated, "operator").items():
        line = {"Geometric mean": operator}
        for direction, target in zip(DIRECTIONS, targets.get(operator, (None, None)), strict=True):
            line[direction.title()] = mean([r for r in results if r["direction"] == direction])
            line[f"{direction.title()} target"] = target and f"{target}x"
        yield line
    if rated:
        yield {
            "Geometric mean": f"all {len(rated)} rows",
            "Both": mean(rated),
            "Target": f"{targets['all']}x" if targets else None,
        }


def _conditions(group):
    gemm = next((result["gemm_rate"] for result in group if result["gemm_rate"]), None)
    text = f"{group[0]['hardware']}. Copy: {group[0]['copy_rate'] / 1e9:.0f} GB/s."
    if gemm:
        text += f" GEMM: {_figure(gemm / 1e12)} TFLOP/s."
    if unchecked := sum(result["error"] is None for result in group):
        text += f" Results not checked against PyTorch: {unchecked}."
    return text


def _thread_lines(results):
    for (workload, direction), group in _grouped(results, "workload", "direction").items():
        for contender in group[0].records:
            records = [r.records[contender] for r in group if contender in r.records]
            yield (
                {"Workload": workload, "Pass": direction, "Library": contender}
                | {f"{record['threads']} (ms)": _ms(record) for record in records}
                | {"Speed-up": _times(records[0]["seconds"] / records[-1]["seconds"])}
            )


def _call_lines(results):
    for result in results:
        yield {"Call": result["row"], "Microseconds": _figure(1e6 * result["seconds"])}


def _model_lines(results):
    for result in results:
        yield {
            "Model": result["workload"],
            "Step": result["direction"],
            "PyTorch ms": _ms(result.peer),
            "With pyops ms": _ms(result),
            "Ratio": _times(result.ratio),
        }


def tables(records, style):
    """Return every table that the records fill, in one of tabulate's styles."""

    def table(lines):
        lines = list(lines)
        columns = dict.fromkeys(key for line in lines for key in line)
        filled = [key for key in columns if any(line.get(key) for line in lines)]
        cells = [[line.get(key) for key in filled] for line in lines]
        return tabulate(cells, filled, style, disable_numparse=True) if lines else ""

    results, parts = _results(records), []
    others = {
        "threads": ("Threads", _thread_lines),
        "calls": ("Small calls", _call_lines),
        "models": ("Whole models", _model_lines),
    }
    for (suite, device, dtype), group in _grouped(
        results.values(), "suite", "device", "dtype"
    ).items():
        if suite in others:
            title, lines = others[suite]
            parts += [f"### {title}: {device}", f"{group[0]['hardware']}.", table(lines(group))]
        elif suite in SUITE_TITLES:
            parts += [f"### {SUITE_TITLES[suite]}: {device}, {dtype}", _conditions(group)]
            parts.append(table(_operator_line(result, results) for result in group))
            if suite in ("main", "shapes"):
                targets = TARGETS.get((device, dtype), {}) if suite == "main" else {}
                parts.append(table(_mean_lines(group, targets)))
    return "\n\n".join(filter(None, parts))


def draw_chart(records, path):
    """Draw the ratio of every main workload, with one panel for each device and type."""
    from matplotlib.figure import Figure

    rated = [r for r in _results(records).values() if r["suite"] == "main" and r.ratio]
    panels = _grouped(rated, "device", "dtype")
    names = list(dict.fromkeys(result["workload"] for result in rated))
    figure = Figure((1.2 + 3.3 * len(panels), 1.4 + 0.25 * len(names)), layout="constrained")
    row_of_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, ((_, dtype), group) in zip(row_of_axes, panels.items(), strict=True):
        for direction, shift in zip(DIRECTIONS, (-0.2, 0.2), strict=True):
            results = [result for result in group if result["direction"] == direction]
            places = [names.index(result["workload"]) + shift for result in results]
            bars = axes.barh(places, [r.ratio - 1 for r in results], 0.4, left=1, label=direction)
            axes.bar_label(bars, [f"{r.ratio:.1f}" for r in results], padding=2, fontsize=7)
        ratios = [result.ratio for result in group]
        axes.set_xscale("log")
        axes.set_xlim(min(1, min(ratios) / 1.3), 1.8 * max(ratios))
        ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100) if tick < 1.8 * max(ratios)]
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
        mean = geometric_mean(ratios)
        axes.set_title(f"{group[0]['hardware']}\n{dtype}: {mean:.1f}x overall", fontsize=10)
    row_of_axes[0].set_yticks(range(len(names)), names, fontsize=9)
    row_of_axes[0].set_ylim(len(names) - 0.4, -0.6)
    row_of_axes[-1].legend(loc="lower right", frameon=False)
    figure.supxlabel("Speed of pyops over the fastest peer", fontsize=10)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--chart", type=Path, metavar="PNG", help="also draw the ratios")
    arguments = parser.parse_args()
    records = load(arguments.runs)
    print(tables(records, "github"))
    if arguments.chart:
        draw_chart(records, arguments.chart)


if __name__ == "__main__":
    main()
