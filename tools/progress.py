"""Run a build behind one line of progress: progress.py LOG COMMAND...

All of its output goes to the log, whose end is shown if the build fails.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

NINJA_STEP = re.compile(r"^\[(\d+)/(\d+)\] ", re.MULTILINE)
LINES_SHOWN = 40


def stage(output: str) -> str:
    if not (steps := NINJA_STEP.findall(output)):
        return "installing packages"
    done, total = steps[-1]
    return "installing" if done == total else f"compiling {done} of {total}"


def main() -> int:
    log, start = Path(sys.argv[1]), time.monotonic()
    log.parent.mkdir(parents=True, exist_ok=True)

    def line(status: str) -> str:
        return f"Building pyops: {status} ({time.monotonic() - start:.0f} s)"

    def show(text: str) -> None:
        if sys.stdout.isatty():
            print(f"\r\033[K{text}", end="", flush=True)

    with log.open("w") as file:
        build = subprocess.Popen(sys.argv[2:], stdout=file, stderr=subprocess.STDOUT)
    try:
        while build.poll() is None:
            show(line(stage(log.read_text(errors="replace"))))
            time.sleep(0.2)
    except KeyboardInterrupt:
        build.wait()  # The terminal has interrupted it too.
    show("")
    print(line("failed" if build.returncode else "done"))
    if build.returncode:
        ending = log.read_text(errors="replace").splitlines()[-LINES_SHOWN:]
        print(*ending, f"The whole output is in {log}.", sep="\n", file=sys.stderr)
    return int(build.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
