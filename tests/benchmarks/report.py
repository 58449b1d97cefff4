"""Publish runs: put them into docs/results.csv, and from that make the manual's tables and charts.

A run is a file of --benchmark-json, or of the sweep. What the runs hold for one operator, in one
suite and on one device, replaces all that the archive had for it, and the rest stays. Of two
measurements of the same thing, the one in the later file is used.
"""

import argparse
import re
from pathlib import Path

from . import archive
from .results import gather, load
from .summary import blocks
from .tables import tables

ROOT = Path(__file__).parents[2]
ARCHIVE, IMAGES = ROOT / "docs/results.csv", ROOT / "docs/images"
PAGES = ROOT / "README.md", ROOT / "docs/performance.md"
_MARKED = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page, records):
    """Return a page's text, with what the records say between each pair of markers."""
    texts = blocks(records)
    return _MARKED.sub(lambda match: f"{match[1]}\n{texts[match[2]]}\n\n{match[3]}", page)


def main():
    from .chart import charts

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="JSON")
    runs = list(map(load, parser.parse_args().runs))
    print(tables(gather(runs)))

    old, new = archive.read(ARCHIVE) if ARCHIVE.exists() else [], archive.published(runs)
    for part in sorted(set(map(archive.part_of, old)) - set(map(archive.part_of, new))):
        print("Kept from an earlier run:", *part)
    archive.write(archive.merged(old, new), ARCHIVE)

    records = archive.read(ARCHIVE)  # rounded, as whoever next makes the page will read them
    for page in PAGES:
        page.write_text(filled(page.read_text(), records))
    for name, figure in charts(records).items():
        figure.savefig(IMAGES / name, dpi=110)


if __name__ == "__main__":
    main()
