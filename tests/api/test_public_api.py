"""Pins what users build on: Python's names and signatures, and the exported symbols.

tests/c/test_abi.c pins the structs.
"""

import importlib
import inspect
import subprocess
from pathlib import Path

import _pyops
import pytest

import pyops
from pyops._core.functions import Functions
from tests.integrations.cases import CASES
from tests.support.backends import peer

COMMON = "out=None, backend=None"
BACKWARD = f"needs=None, deterministic=False, {COMMON}"
GRID = (
    "mode='bilinear', padding_mode='zeros', align_corners=False, *, coords='normalized', "
    "fill_value=0, ties='even', order=3, prefilter=True"
)
WARP = (
    "mode='bilinear', padding_mode='constant', align_corners=False, *, coords='pixel', "
    "fill_value=0, ties='up', layout=None, order=3, prefilter=True"
)
SPLAT = "mode='bilinear', padding_mode='zeros', align_corners=False, *, coords='normalized'"
CONV = (
    "bias=None, stride=1, padding=0, dilation=1, mask=None, *, im2col_step=None, allow_tf32=False"
)
ATTENTION = "value, shapes, locations, weights, *, points=None, mode='bilinear', softmax=False"
FILTER = "order=3, padding_mode='reflection', align_corners=False, *, axes=None"
WINDOW = "kernel_size, stride=None, padding=0"
POOL = f"{WINDOW}, dilation=1, ceil_mode=False"

BY_RANK = {
    "deform_conv{n}d": f"input, offset, weight, {CONV}, {COMMON}",
    "deform_conv{n}d_backward": f"grad_output, input, offset, weight, {CONV}, {BACKWARD}",
    "upsample_{linear}": (
        f"input, size=None, scale_factor=None, align_corners=True, *, scales=None, {COMMON}"
    ),
    "upsample_{linear}_backward": (
        f"grad_output, input_shape, *, scale_factor=None, align_corners=True, scales=None, {COMMON}"
    ),
    "max_pool{n}d": f"input, {POOL}, return_indices=False, *, {COMMON}",
    "max_pool{n}d_backward": (
        f"grad_output, indices, input_shape, {POOL}, *, check_indices=True, {COMMON}"
    ),
    "max_unpool{n}d": (
        f"input, indices, {WINDOW}, output_size=None, *, check_indices=True, deterministic=False, "
        + COMMON
    ),
    "max_unpool{n}d_backward": f"grad_output, indices, *, check_indices=True, {COMMON}",
}
SIGNATURES = {
    **{name.format(n=2, linear="bilinear"): text for name, text in BY_RANK.items()},
    **{name.format(n=3, linear="trilinear"): text for name, text in BY_RANK.items()},
    "grid_sample": f"input, grid, {GRID}, {COMMON}",
    "grid_sample_backward": f"grad_output, input, grid, {GRID}, {BACKWARD}",
    "warp": f"input, matrix, size=None, {WARP}, {COMMON}",
    "warp_backward": f"grad_output, input, matrix, {WARP}, {BACKWARD}",
    "splat": f"input, grid, size=None, {SPLAT}, deterministic=False, {COMMON}",
    "splat_backward": f"grad_output, input, grid, {SPLAT}, {BACKWARD}",
    "deform_attention": f"{ATTENTION}, {COMMON}",
    "deform_attention_backward": f"grad_output, {ATTENTION}, {BACKWARD}",
    "resize": (
        "input, size=None, scale_factor=None, mode='bilinear', align_corners=False, *, "
        f"antialias=True, layout=None, order=3, prefilter=True, {COMMON}"
    ),
    "resize_backward": (
        "grad_output, input_shape, *, scale_factor=None, mode='bilinear', align_corners=False, "
        f"antialias=True, layout=None, order=3, prefilter=True, {COMMON}"
    ),
    "spline_filter": f"input, {FILTER}, {COMMON}",
    "spline_filter_backward": f"grad_output, {FILTER}, {COMMON}",
    "cross": f"x, y, axis=-1, *, {COMMON}",
    "cross_backward": f"grad_output, x, y, axis=-1, *, needs=None, {COMMON}",
    "available_backends": "",
    "backend_info": "name",
    "get_backend": "",
    "use_backend": "name",
    "release_memory": "",
    "to_device": "array, backend",
    "BackendInfo": "name, available, reason, instruction_set, threads, devices",
    "CrossGrads": "x, y",
    "DeformAttentionGrads": "value, locations, weights",
    "DeformConvGrads": "input, offset, weight, bias, mask",
    "GridSampleGrads": "input, grid",
    "SplatGrads": "input, grid",
    "WarpGrads": "input, matrix",
}

OPERATORS = (
    "cross",
    "deform_attention",
    "deform_conv",
    "grid_sample",
    "max_pool",
    "max_unpool",
    "resize",
    "splat",
    "spline_filter",
    "upsample",
    "warp",
)
RUNTIME = "abi_version version last_error describe_backend malloc free synchronize copy"
RUNTIME += " release_memory synchronize_device xpu_open xpu_close xpu_read"
RUNTIME += " describe_pass plan_create plan_run plan_workspace plan_destroy"
SYMBOLS = {
    *(f"pyops_{operator}{end}" for operator in OPERATORS for end in ("", "_backward", "_layout")),
    *(f"pyops_{name}" for name in RUNTIME.split()),
}
LIBRARIES = Path(_pyops.__spec__.origin).parent
BRIDGES = {LIBRARIES / f"libpyops_{name}.so" for name in ("jax", "torch")}
MODULES = sorted(set(LIBRARIES.glob("libpyops_*.so")) - BRIDGES)


def exported(library):
    command = ["nm", "--dynamic", "--defined-only", "--format=posix", library]
    return {line.split()[0] for line in subprocess.check_output(command, text=True).splitlines()}


def test_names():
    assert set(pyops.__all__) == {*SIGNATURES, "BackendError", "DeviceArray", "xpu"}
    assert set(pyops.xpu.__all__) == {"Card", "Event", "Report", "device"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(pyops, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle"])
def test_every_framework_has_every_differentiable_function(framework):
    peer(framework)
    module = importlib.import_module(f"pyops.{framework}")
    functions = {name for name in vars(Functions) if not name.startswith("_")}
    assert functions <= set(module.__all__)
    assert functions == {case.function for case in CASES.values()}
    for name in functions:
        ours, plain = (inspect.signature(getattr(m, name)).parameters for m in (module, pyops))
        expected = [p for p in plain.values() if p.name not in ("out", "deterministic")]
        assert [(p.name, p.kind, p.default) for p in ours.values()] == [
            (p.name, p.kind, p.default) for p in expected
        ]


def test_the_library_exports_just_what_the_header_declares():
    assert exported(LIBRARIES / "libpyops.so") == SYMBOLS
    declared = {name for name in dir(pyops._library.lib) if name.islower()}
    assert declared - SYMBOLS == set().union(*map(exported, BRIDGES))
    assert declared >= SYMBOLS


@pytest.mark.parametrize("module", MODULES, ids=lambda p: p.stem)
def test_a_module_exports_just_its_entry_point(module):
    assert exported(module) == {"pyops_backend"}
