"""docs/results.csv: every published measurement, one on a line. The pages are made from it."""

import csv

from .results import SWEEP, gather

SUITES = ("models", "jobs", "main", "host", SWEEP)  # those that are published, in this order
_TEXTS = ("device", "suite", "operator", "workload", "direction", "dtype", "contender", "version")
_COLUMNS = (*_TEXTS, "clock", "ms", "ratio", "error", "peak_mb", "hardware")


def part_of(record):
    """Name the part of the archive that is replaced as a whole."""
    return record["device"], record["suite"], record.get("operator") or ""


def published(runs):
    """Return the runs' records of the published suites, each with its time over pyops'."""
    records = [
        record | {"ratio": record["seconds"] / result["seconds"]}
        for result in gather(runs)
        for record in result.records.values()
    ]
    records += [record for run in runs for record in run if record["suite"] == SWEEP]
    return [record for record in records if record["suite"] in SUITES]


def merged(old, new):
    """Return the new records, and the old ones of the parts that were not measured again."""
    replaced = set(map(part_of, new))
    records = [record for record in old if part_of(record) not in replaced] + new
    return sorted(records, key=lambda record: (record["device"], SUITES.index(record["suite"])))


def _line(record):
    def digits(key, scale=1, count=4):
        return None if record.get(key) is None else f"{record[key] * scale:.{count}g}"

    return record | {
        "ms": digits("seconds", 1e3, 5),
        "ratio": None if record["contender"] == "pyops" else digits("ratio"),
        "error": digits("error"),
        "peak_mb": digits("peak_bytes", 1e-6, 5),
    }


def _record(line):
    def number(key, scale=1):
        return float(line[key]) * scale if line[key] else None

    return line | {
        "row": tuple(line[key] for key in _TEXTS[:6]),
        "seconds": number("ms", 1e-3),
        "ratio": number("ratio"),
        "error": number("error"),
        "peak_bytes": number("peak_mb", 1e6),
    }


def read(path):
    with path.open(newline="") as file:
        return list(map(_record, csv.DictReader(file)))


def write(records, path):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(_line, records))
