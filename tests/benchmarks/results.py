"""The records of one or more runs, gathered by row."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from .workloads import SUITES

OURS = ("pyops", "deterministic", "xpu", "fused")
DIRECTIONS = ("forward", "backward")
# The suite of a workload that ran only so that its variants can be set against it.
BASELINE = "plain"
_PLACES = {w.name: place for place, w in enumerate(w for suite in SUITES.values() for w in suite)}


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


def load(path):
    """Return the records of a run that was saved with --benchmark-json."""
    return [entry["extra_info"] for entry in json.loads(Path(path).read_text())["benchmarks"]]


def _place(result):
    """Rows come in the order of the workloads, in whatever order they were run."""
    return _PLACES.get(result["workload"], len(_PLACES)), result["direction"] == "backward"


def gather(runs):
    """Return a result for each row. Of two measurements of one thing, the later is used.

    A variant is set against the plain workload of its own run, since speeds drift between runs.
    """
    rows = defaultdict(dict)
    for run in runs:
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
