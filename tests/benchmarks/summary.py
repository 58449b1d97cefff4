"""What the README and docs/performance.md say about the archive's records."""

from dataclasses import dataclass
from statistics import geometric_mean, median

from .archive import SUITES
from .results import OURS, SWEEP, Result, gather, grouped, is_wrong, title
from .tables import table

DEVICES = {"cpu": "CPU", "cuda": "GPU"}
LOSS = 0.9  # timings move by a tenth between runs, so a ratio nearer to 1 is a tie
_ENABLED = "Whole models, `enable`"
_PASSES = {"inference": "forward", "training": "backward"}


def rounded(ratio):
    return f"{ratio:.{2 if ratio < 1.995 else 1 if ratio < 9.95 else 0}f}x"


def mean(results):
    ratios = [result.ratio for result in results if result.ratio]
    return geometric_mean(ratios) if ratios else None


def pass_of(result):
    return _PASSES.get(result["direction"], result["direction"])


def is_half(result):
    return result["dtype"] in ("float16", "bfloat16")


def _markdown(lines):
    return table(lines, tablefmt="github")


def _listed(names):
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def _fused(result):
    """Return a model's result with the fused model in pyops' place."""
    return Result(result.records | {"pyops": result.records["fused"]})


def kinds(records, device):
    """Return a device's results by the line of the summary table that they belong to."""
    results = [result for result in gather([records]) if result["device"] == device and result.peer]
    results.sort(key=lambda result: SUITES.index(result["suite"]))
    found = {}
    for (suite, operator), group in grouped(results, "suite", "operator").items():
        if suite == "models":
            found[_ENABLED] = group
            found["Attention models, `fuse` too"] = [
                _fused(r) for r in group if "fused" in r.records
            ]
        else:
            name = f"`{operator}`" if operator.replace(".", "_").isidentifier() else operator
            found.setdefault(name, []).extend(group)
    return {name: group for name, group in found.items() if group}


def sweep(records, device):
    return [r for r in records if (r["suite"], r["device"]) == (SWEEP, device)]


def hardware(records, device):
    names = dict.fromkeys(record["hardware"] for record in records if record["device"] == device)
    return " and ".join(names).replace("(R)", "").replace(" Processor", "")


# ---- docs/performance.md ----


def _summary_line(name, results):
    def cell(direction, half):
        ratio = mean(r for r in results if (pass_of(r), is_half(r)) == (direction, half))
        return ratio and rounded(ratio)

    peers = dict.fromkeys(c for result in results for c in result.records if c not in OURS)
    costs = [r.records["deterministic"]["ratio"] for r in results if "deterministic" in r.records]
    return {
        "Job": name,
        "Cases": str(len({result["workload"] for result in results})),
        "Beside": ", ".join(map(title, peers)),
        "Time": " and ".join(dict.fromkeys(result["clock"] for result in results)),
        "Forward": cell("forward", False),
        "Backward": cell("backward", False),
        "Forward, float16": cell("forward", True),
        "Backward, float16": cell("backward", True),
        "Lowest": rounded(min(result.ratio or 0 for result in results)),
        "Cost of determinism": f"{min(costs):.1f}x to {max(costs):.1f}x" if costs else None,
    }


def _device_block(records, device):
    lines = [_summary_line(*kind) for kind in kinds(records, device).items()]
    releases = dict.fromkeys(
        f"{title(r['contender'])} {r['version']}"
        for r in records
        if r["device"] == device and r["version"] and r["contender"] != "compile"
    )
    peers = f" The peers are {_listed(releases)}." if releases else ""
    return lines and f"{hardware(records, device)}.{peers}\n\n{_markdown(lines)}"


def _sweep_block(records):
    lines = [
        {
            "Device": DEVICES[device],
            "Time": calls[0]["clock"],
            "Calls": str(len(calls)),
            "Median": rounded(median(ratios)),
            f"Under {LOSS}x": f"{sum(ratio < LOSS for ratio in ratios) / len(ratios):.1%}",
            "Lowest": rounded(min(ratios)),
            "Wrong results": str(sum(map(is_wrong, calls))),
        }
        for device in DEVICES
        if (calls := sweep(records, device)) and (ratios := [call["ratio"] for call in calls])
    ]
    picture = "![A histogram of pyops' speed over its peer in the sweep](images/sweep.png)"
    return lines and f"{picture}\n\n{_markdown(lines)}"


def _losses_block(records):
    return (
        _markdown(
            {
                "Device": DEVICES[device],
                "Job": name,
                "Case": ", ".join(
                    filter(None, map(result.__getitem__, ("workload", "direction", "dtype")))
                ),
                "Beside": title(result.peer["contender"]),
                "Time": result["clock"],
                "Speed": "wrong result" if result.wrong else rounded(result.ratio),
            }
            for device in DEVICES
            for name, results in kinds(records, device).items()
            for result in results
            if result["suite"] != "host" and (result.wrong or result.ratio < LOSS)
        )
        or f"No model, job or operator's workload is under {LOSS}x."
    )


def _sweep_losses_block(records):
    lines = []
    for device in DEVICES:
        for (operator,), calls in sorted(grouped(sweep(records, device), "operator").items()):
            worst = min(calls, key=lambda call: call["ratio"])
            if lost := sum(call["ratio"] < LOSS for call in calls):
                lines.append(
                    {
                        "Device": DEVICES[device],
                        "Operator": f"`{operator}`",
                        f"Calls under {LOSS}x": f"{lost} of {len(calls)}",
                        "Lowest": rounded(worst["ratio"]),
                        "That call": f"{worst['direction']}, `{worst['workload']}`",
                    }
                )
    return _markdown(lines)


# ---- The README ----


@dataclass(frozen=True)
class Job:
    """A bar of the README's chart: the rows that it covers, and the tool that it is set against."""

    label: str
    workload: str  # the start of its name
    direction: str | None = "forward"
    tool: str | None = None  # where this one was not timed, the fastest peer
    suites: tuple[str, ...] = ("main", "jobs")
    fused: bool = False

    def results(self, records, device):
        for result in gather([records]):
            if (
                result["device"] == device
                and result["suite"] in self.suites
                and result["workload"].startswith(self.workload)
                and self.direction in (None, result["direction"])
                and not is_half(result)
                and result.ratio
            ):
                ours = (_fused(result) if self.fused else result).records
                peer = ours.get(self.tool, result.peer)
                yield Result({"pyops": ours["pyops"], peer["contender"]: peer})


_MODELS = ("models",)
_DETR = Job(
    "Train Deformable DETR, with fuse()", "deformable_detr", "training", suites=_MODELS, fused=True
)
JOBS = {
    "Models": [
        Job("Eight models with enable(), geometric mean", "", None, suites=_MODELS),
        Job("Run SegFormer, with enable()", "segformer", "inference", suites=_MODELS),
        _DETR,
    ],
    "Photographs": [
        Job("Rotate a 1080p frame", "photo_rotate", tool="opencv"),
        Job("Shrink 12 megapixels to a thumbnail", "photo_thumbnail", tool="pillow"),
    ],
    "Scans": [
        Job("Zoom a CT volume, by cubic splines", "ct_zoom"),
        Job("Deform a scan, by cubic splines", "scan_elastic"),
    ],
    "Derivatives": [
        Job("A step of 3-D registration, under jax.jit", "jax_affine", "backward"),
        Job("Train a neural field with an eikonal loss", "triplane_eikonal", "backward"),
    ],
}


def _headline_block(records):
    lines = []
    for device, name in DEVICES.items():
        if steps := kinds(records, device).get(_ENABLED):
            low, high = (rounded(extreme(step.ratio for step in steps)) for extreme in (min, max))
            lines.append(
                f"- On the {name}, `enable()` gains from {low} to {high} in wall time over"
                f" {len(steps)} inference and training steps, depending on the model."
            )
    for step in _DETR.results(records, "cuda"):
        memory = step["peak_bytes"] / step.peer["peak_bytes"]
        lines.append(f"- With `fuse`, Deformable DETR trains in {memory:.0%} of the GPU memory.")
    return "\n".join(lines)


def blocks(records):
    """Return the text for each pair of markers in the pages, by its name."""
    texts = {device: _device_block(records, device) for device in DEVICES} | {
        "headline": _headline_block(records),
        "sweep": _sweep_block(records),
        "losses": _losses_block(records),
        "sweep losses": _sweep_losses_block(records),
    }
    return {name: text or "" for name, text in texts.items()}
