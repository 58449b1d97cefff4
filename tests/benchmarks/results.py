"""The records of one or more runs, gathered by row."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .workloads import SUITES

OURS = ("pyops", "deterministic", "xpu", "fused")
DIRECTIONS = ("forward", "backward")
# The suite of a workload that ran only so that its variants can be set against it.
BASELINE = "plain"
SWEEP = "sweep"
_PLACES = {w.name: place for place, w in enumerate(w for suite in SUITES.values() for w in suite)}


class Library(NamedTuple):
    title: str
    module: str


# The contenders that are not ours.
LIBRARIES = {
    "torch": Library("PyTorch", "torch"),
    "compile": Library("torch.compile", "torch"),
    "onnxruntime": Library("ONNX Runtime", "onnxruntime"),
    "openvino": Library("OpenVINO", "openvino"),
    "opencv": Library("OpenCV", "cv2"),
    "pillow": Library("Pillow", "PIL"),
    "cykooz": Library("cykooz.resizer", "cykooz_resizer"),
    "pic_scale": Library("pic-scale", "pic_scale"),
    "scipy": Library("SciPy", "scipy"),
    "cupy": Library("CuPy", "cupy"),
    "jax": Library("JAX", "jax"),
    "deformops": Library("deformops", "deformops"),
}


def is_wrong(record):
    """An error is in units of its tolerance."""
    return (record.get("error") or 0) > 1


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
        return any(map(is_wrong, self.records.values()))

    @property
    def ratio(self):
        return self.peer["seconds"] / self["seconds"] if self.peer and not self.wrong else None


def load(path):
    """Return the records of a run that was saved with --benchmark-json, or those of a sweep."""
    saved = json.loads(Path(path).read_text())
    if isinstance(saved, list):
        return [_of_sweep(row) for row in saved]
    return [entry["extra_info"] for entry in saved["benchmarks"]]


def _of_sweep(row):
    """A call of the sweep has one record, which holds its peer's time as a multiple of pyops'."""
    return {
        "suite": SWEEP,
        "device": row["device"],
        "hardware": row["hardware"],
        "clock": row["clock"],
        "operator": row["operator"],
        "workload": row["label"],
        "direction": row["pass"],
        "contender": row["peer"],
        "ratio": row["ratio"],
        "error": math.inf if row["wrong"] else None,
    }


def _place(result):
    """Operators' rows come in the order of their workloads, in whatever order they were run."""
    place = _PLACES.get(result["workload"])
    return (len(_PLACES), False) if place is None else (place, result["direction"] == "backward")


def gather(runs):
    """Return a result for each row. Of two measurements of one thing, the later is used.

    A variant is set against the plain workload of its own run, since speeds drift between runs.
    """
    rows = defaultdict(dict)
    for run in runs:
        run = [record for record in run if record["suite"] != SWEEP]
        seconds = {r["row"]: r["seconds"] for r in run if r["contender"] == "pyops"}
        for record in run:
            if record.get("plain"):
                plain = "{plain}-{direction}-{device}-{dtype}".format(**record)
                record = record | {"plain_seconds": seconds.get(plain)}
            if record["suite"] != BASELINE:
                rows[record["row"]][record["contender"]] = record
    results = [Result(by_name) for by_name in rows.values() if "pyops" in by_name]
    return sorted(results, key=_place)


def grouped(results, *keys):
    groups = defaultdict(list)
    for result in results:
        groups[tuple(result[key] for key in keys)].append(result)
    return groups


def title(contender):
    return LIBRARIES[contender].title if contender in LIBRARIES else contender


def figure(value):
    """Write a number with three digits."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def milliseconds(record):
    return record and figure(1000 * record["seconds"])


def multiple(factor):
    return factor and f"{figure(factor)}x"
