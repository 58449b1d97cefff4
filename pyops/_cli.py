"""The command line."""

import argparse
import shlex
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import pyops
from pyops._backends import BACKENDS
from pyops._check import check
from pyops._library import FOLDER


def info() -> int:
    print(f"pyops {pyops.__version__}")
    print(f"current backend: {pyops.get_backend()}")
    for name in BACKENDS:
        backend = pyops.backend_info(name)
        print(f"{name}: {'available' if backend.available else f'unavailable: {backend.reason}'}")
        facts = [("instruction set", backend.instruction_set), ("threads", backend.threads)]
        for label, value in facts + [("device", device) for device in backend.devices]:
            if backend.available and value:
                print(f"  {label}: {value}")
    return 0


def flags() -> int:
    print(shlex.join([f"-I{FOLDER}/include", f"-L{FOLDER}", f"-Wl,-rpath,{FOLDER}", "-lpyops"]))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pyops", description="Inspect this pyops installation.")
    parser.add_argument("--version", action="version", version=f"pyops {pyops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the version, backends, threads and devices")
    commands.add_parser("check", help="run every operator on every backend and compare the results")
    commands.add_parser("flags", help="print the flags that build a C program against this copy")
    command = parser.parse_args(argv).command
    try:
        return {"info": info, "check": check, "flags": flags}[command]()
    except (ValueError, pyops.BackendError) as error:
        print(f"pyops: {error}", file=sys.stderr)
        return 2


def run() -> NoReturn:
    """Be the program. Like other tools, it ends quietly when the reader of its output has gone."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    raise SystemExit(main())
