"""The tables that end a run: every row that it measured, and the means beside their targets."""

from statistics import geometric_mean

from tabulate import tabulate

from .results import DIRECTIONS, figure, grouped, milliseconds, multiple
from .workloads import BENCHMARKS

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


def _operator_line(result, by_row):
    seconds, wider = result["seconds"], WIDER.get((result["device"], result["dtype"]))
    widened = by_row.get(f"{result['workload']}-{result['direction']}-{result['device']}-{wider}")
    plain, deterministic = result["plain_seconds"], result.records.get("deterministic")
    line = {
        "Workload": result["workload"],
        "Pass": result["direction"],
        "Fastest peer": result.peer and result.peer["contender"],
        "Peer ms": milliseconds(result.peer),
        "pyops ms": milliseconds(result),
        "Ratio": "WRONG RESULT" if result.wrong else multiple(result.ratio),
        "Share of limit": f"{result['limit'] / seconds:.0%}",
        "Time / plain": plain and multiple(seconds / result["work"] / plain),
        f"Time / {wider}": widened and multiple(seconds / widened["seconds"]),
        "Deterministic": deterministic and multiple(deterministic["seconds"] / seconds),
    }
    if result["suite"] == "options":
        del line["Share of limit"]
    elif result["scratch"] is not None:
        scratch = max(result["scratch"], deterministic["scratch"] if deterministic else 0)
        line["Scratch / arrays"] = f"{scratch / result['footprint']:.2f}"
    return line


def _emulation_lines(results):
    for result in results:
        if "xpu" in result.records:
            line = {"Workload": result["workload"], "Pass": result["direction"]}
            yield line | {
                "cpu ms": milliseconds(result),
                "xpu emulation ms": milliseconds(result.records["xpu"]),
            }


def _mean_lines(group, setting):
    """`setting` is the device and dtype whose targets apply, if any do."""
    rated = [result for result in group if result.ratio]

    def mean(results):
        return multiple(geometric_mean(result.ratio for result in results)) if results else None

    for (operator,), results in grouped(rated, "operator").items():
        line = {"Geometric mean": operator}
        targets = BENCHMARKS[operator].targets.get(setting, (None, None))
        for direction, target in zip(DIRECTIONS, targets, strict=True):
            line[direction.title()] = mean([r for r in results if r["direction"] == direction])
            line[f"{direction.title()} target"] = target and f"{target}x"
        yield line | {"Both": mean(results)}


def _conditions(group):
    gemm = next((result["gemm_rate"] for result in group if result["gemm_rate"]), None)
    text = f"{group[0]['hardware']}. Copy: {group[0]['copy_rate'] / 1e9:.0f} GB/s."
    if gemm:
        text += f" GEMM: {figure(gemm / 1e12)} TFLOP/s."
    if unchecked := sum(result["error"] is None for result in group):
        text += f" Results not checked against PyTorch: {unchecked}."
    return text


def _thread_lines(results):
    counts = sorted({result["threads"] for result in results})
    for (workload, direction), group in grouped(results, "workload", "direction").items():
        for contender in dict.fromkeys(name for result in group for name in result.records):
            records = {result["threads"]: result.records.get(contender) for result in group}
            line = {"Workload": workload, "Pass": direction, "Library": contender}
            yield line | {f"{count} (ms)": milliseconds(records.get(count)) for count in counts}


def _call_lines(results):
    for result in results:
        short = result["seconds"] < 1e-3
        time = f"{1e6 * result['seconds']:.1f} us" if short else f"{milliseconds(result)} ms"
        yield {"Small call, Python included": result["row"], "Time": time}


def _model_lines(results):
    ratios = []
    for result in results:
        fused, theirs = result.records.get("fused"), result.peer
        ratios.append((result.ratio, theirs["seconds"] / (fused or result)["seconds"]))
        memory = fused and fused["peak_bytes"] and fused["peak_bytes"] / theirs["peak_bytes"]
        yield {
            "Model": result["workload"],
            "Step": result["direction"],
            "PyTorch ms": milliseconds(theirs),
            "`enable`": multiple(result.ratio),
            "And `fuse`": fused and multiple(ratios[-1][1]),
            "Memory, fused": memory and f"{memory:.0%}",
        }
    enabled, fused = (multiple(geometric_mean(column)) for column in zip(*ratios, strict=True))
    yield {"Model": "Geometric mean", "`enable`": enabled, "And `fuse`": fused}


def _job_lines(results):
    for result in results:
        yield {
            "Kind": result["operator"],
            "Workload": result["workload"],
            "Pass": result["direction"],
            "Clock": result["clock"],
            "Fastest peer": result.peer and result.peer["contender"],
            "Peer ms": milliseconds(result.peer),
            "pyops ms": milliseconds(result),
            "Ratio": "WRONG RESULT" if result.wrong else multiple(result.ratio),
        }


OTHER_SUITES = {
    "threads": ("Threads", _thread_lines),
    "calls": ("Small calls", _call_lines),
    "host": ("Host time in PyTorch", _job_lines),
    "jobs": ("Whole jobs", _job_lines),
    "models": ("Whole models", _model_lines),
    "single": ("Whole models on one image", _model_lines),
}


def table(lines, **style):
    """Lay out dicts as rows, without the columns that are empty."""
    lines = list(lines)
    columns = dict.fromkeys(key for line in lines for key in line)
    filled = [key for key in columns if any(line.get(key) for line in lines)]
    rows = [[line.get(key) for key in filled] for line in lines]
    return tabulate(rows, filled, disable_numparse=True, **style) if rows else ""


def tables(results):
    """Return every table that the results fill."""
    by_row, parts = {result["row"]: result for result in results}, []
    for (suite, device, dtype), group in grouped(results, "suite", "device", "dtype").items():
        if suite in OTHER_SUITES:
            title, lines = OTHER_SUITES[suite]
            parts += [f"### {title}: {device}", f"{group[0]['hardware']}.", table(lines(group))]
            continue
        parts += [f"### {SUITE_TITLES[suite]}: {device}, {dtype}", _conditions(group)]
        parts.append(table(_operator_line(result, by_row) for result in group))
        if suite in ("main", "shapes"):
            setting = (device, dtype) if suite == "main" else None
            parts.append(table(_mean_lines(group, setting)))
        parts.append(table(_emulation_lines(group)))
    return "\n\n".join(filter(None, parts))
