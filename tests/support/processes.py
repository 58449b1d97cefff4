"""Runs code in a fresh interpreter."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 300  # seconds after which a process counts as hung


def run_python(*arguments, prefix=(), **variables):
    return subprocess.run(
        [*prefix, sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def run_silently(code, **options):
    """Run source text, or a module-level function. It must succeed and print nothing."""
    if callable(code):
        code = f"from {inspect.getmodule(code).__name__} import {code.__name__} as f; f()"
    process = run_python("-c", code, **options)
    if (process.returncode, process.stdout, process.stderr) != (0, "", ""):
        raise AssertionError(f"exit status {process.returncode}\n{process.stdout}{process.stderr}")
