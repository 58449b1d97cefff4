"""The command line."""

import functools
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import pyops
from pyops._cli import main
from pyops._library import FOLDER
from tests.ops import NAMES
from tests.support.processes import run_python


def test_info():
    process = run_python("-m", "pyops", "info")
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.startswith(f"pyops {pyops.__version__}\n")
    for info in map(pyops.backend_info, ["cpu", "cuda", "xpu"]):
        state = "available" if info.available else f"unavailable: {info.reason}"
        assert f"{info.name}: {state}\n" in process.stdout
        assert all(device in process.stdout for device in info.devices)
    cpu = pyops.backend_info("cpu")
    assert f"instruction set: {cpu.instruction_set}\n  threads: {cpu.threads}\n" in process.stdout


def test_check_passes_on_every_backend(capsys):
    assert main(["check"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for operator in NAMES:
        for backend in pyops.available_backends():
            assert any(line.startswith(operator) and f" {backend:5} ok" in line for line in lines)


@pytest.mark.parametrize(("dtype", "factor"), [("f4", 1.001), ("f4", np.nan), ("f8", 1.00001)])
def test_check_fails_on_a_wrong_result(dtype, factor, monkeypatch, capsys):
    def spoilt(cross, x, y, **options):
        return cross(x, y, **options) * (factor if x.dtype == dtype else 1)

    monkeypatch.setattr(pyops, "cross", functools.partial(spoilt, pyops.cross))
    monkeypatch.setattr(pyops, "available_backends", lambda: ["cpu"])
    assert main(["check"]) == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert [line.split()[0] for line in failures] == ["cross", "1"]


@pytest.mark.parametrize("arguments", [[], ["frobnicate"]])
def test_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "{info,check,flags}" in capsys.readouterr().err


def test_a_bad_variable_gets_one_line(monkeypatch, capsys):
    monkeypatch.setenv("PYOPS_CPU_ISA", "quantum")
    assert main(["info"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "PYOPS_CPU_ISA" in line


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_gone_is_no_error(unbuffered):
    read, write = os.pipe()
    os.close(read)
    with open(write) as pipe:
        process = subprocess.run(
            [sys.executable, "-m", "pyops", "info"],
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            stdout=pipe,
            stderr=subprocess.PIPE,
        )
    assert (process.returncode, process.stderr) == (-signal.SIGPIPE, b"")


def test_a_build_without_the_xpu_says_so(tmp_path):
    left_out = shutil.ignore_patterns("libpyops_xpu.so", "libpyops_cuda.so")
    shutil.copytree(FOLDER, tmp_path / "_pyops", ignore=left_out)
    command = [sys.executable, "-m", "pyops", "info"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "xpu: unavailable" in done.stdout
