"""Every launch fits the card, for cards that are not at hand. None of this needs a GPU.

Under PYOPS_CUDA_DRY_RUN the backend plans each call for a described card, with the code that plans
for a real one, and refuses a launch that the card would.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import pyops
from tests.ops.table import TABLE
from tests.ops.test_tangents import RECORDS, TangentCall
from tests.support.accuracy import FLOATS
from tests.support.calls import Call
from tests.support.memory import arrange
from tests.support.processes import run_python, run_silently

# Compute capability, multiprocessors, their threads, a block's KB of shared memory, KB of L2.
CARDS = {
    "T4": "75,40,1024,64,4096",
    "A100": "80,108,2048,163,40960",
    "RTX 4090": "89,128,1536,99,73728",
    "H100": "90,132,2048,227,51200",
    "RTX 5090": "120,170,1536,99,98304",
}


@pytest.fixture(autouse=True)
def built_with_cuda():
    if "has no cuda module" in (pyops.backend_info("cuda").reason or ""):
        pytest.skip("needs a build with CUDA")


def outline(call):
    """Return all that a plan can depend on, which leaves out the values."""
    arrays = {
        n: (a.shape, a.dtype, call.layouts.get(n, "contiguous")) for n, a in call.arrays.items()
    }
    variants = [call.options] + [call.options | call.deterministic] * bool(call.deterministic)
    return call.name, arrays, variants


def tangents_of(calls):
    """Return the calls of grid_sample and warp along a direction, one for each set of arrays."""
    tangents = {}
    for call in calls:
        name, backward, _ = call.name.partition("_backward")
        if name in RECORDS and call.arrays["input"].dtype.name in FLOATS:
            arrays = {**call.arrays, "direction": call.arrays[RECORDS[name].points]}
            moving = TangentCall(
                f"{name}_tangent{backward}", arrays, call.options, {}, call.layouts
            )
            tangents[repr(outline(moving)[:2])] = moving
    return list(tangents.values())


def plan_outlines():
    """Run the outlines in the file that the command line names."""
    for name, outlines, variants in pickle.loads(Path(sys.argv[1]).read_bytes()):
        arrays = {n: arrange(np.zeros(*like), layout) for n, (*like, layout) in outlines.items()}
        kind = TangentCall if "_tangent" in name else Call
        for options in variants:
            try:
                kind(name, arrays, options, {}).function(**arrays, **options)
            except pyops.BackendError as error:
                print(error, outlines, options)


def test_the_table_fits_every_card(tmp_path):
    cases = [case for rows in TABLE.values() for row in rows.values() for case in row]
    calls = [call for case in cases for call in case.calls()]
    tangents = tangents_of(calls)
    assert len({call.name for call in tangents}) == 2 * len(RECORDS)
    path = tmp_path / "outlines"
    path.write_bytes(pickle.dumps([outline(call) for call in calls + tangents]))
    code = f"from {__name__} import plan_outlines; plan_outlines()"
    for name, card in CARDS.items():
        done = run_python("-c", code, path, PYOPS_BACKEND="cuda", PYOPS_CUDA_DRY_RUN=card)
        assert (done.returncode, done.stdout[:2000], done.stderr) == (0, "", ""), name


def describe_the_card():
    info = pyops.backend_info("cuda")
    assert "computes nothing" in info.devices[0]
    assert info.instruction_set == "sm_90 (generic)"


def test_a_dry_run_says_what_it_is_and_a_cap_turns_the_hopper_paths_off():
    run_silently(describe_the_card, PYOPS_CUDA_DRY_RUN=CARDS["H100"], PYOPS_CUDA_SHARED_KB="99")


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("PYOPS_CUDA_PATH", "fast", "'auto' or 'generic'"),
        ("PYOPS_CUDA_POOL", "0", "'auto' or 'off'"),
        ("PYOPS_CUDA_SHARED_KB", "48", "a whole number from 64"),
        ("PYOPS_CUDA_SHARED_KB", "99KB", "a whole number from 64"),
        ("PYOPS_CUDA_DRY_RUN", "75,40,", "a card's compute capability"),
    ],
)
def test_bad_variables_are_refused(variable, value, expected):
    done = run_python("-c", "import pyops; pyops.to_device([1.0], 'cuda')", **{variable: value})
    message = done.stderr.splitlines()[-1]
    assert message.startswith("ValueError")
    assert f"{variable} must be {expected}" in message
    assert f"got '{value}'" in message
