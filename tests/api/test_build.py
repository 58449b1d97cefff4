"""What the build makes of an nvcc that is too old."""

import os
import shutil
import subprocess

import pytest

from tests.support.processes import ROOT

# `make` keeps the build tools in an environment of their own.
PATH = os.pathsep.join([str(ROOT / ".venv/build/bin"), os.environ["PATH"]])

pytestmark = pytest.mark.skipif(not shutil.which("meson", path=PATH), reason="needs meson")


def configure(folder, cuda):
    nvcc = folder / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.2, V12.2.140'\n")
    nvcc.chmod(0o755)
    return subprocess.run(
        ["meson", "setup", folder / "build", ROOT, f"-Dcuda={cuda}"],
        env={"PATH": f"{folder}{os.pathsep}{PATH}"},
        capture_output=True,
        text=True,
    )


def test_auto_leaves_cuda_out_and_records_why(tmp_path):
    process = configure(tmp_path, "auto")
    assert process.returncode == 0, process.stdout
    facts = (tmp_path / "build/build_facts.h").read_text()
    assert "nvcc 12.2 is too old" in facts
    assert "cuda" not in facts


def test_enabled_fails_with_the_reason(tmp_path):
    process = configure(tmp_path, "enabled")
    assert process.returncode != 0
    assert "nvcc 12.2 is too old; install pyops again with nvcc 12.4 or later" in process.stdout
