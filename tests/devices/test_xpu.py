"""The emulated card as a device: its driver, engine, memory, faults and report.

The operators' values are tested on it with everything else, by the shared table of cases.
"""

import gc
import itertools
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pyops
from tests.ops.deform_conv.reference import deform_conv
from tests.ops.table import one_call_of_each_function
from tests.support.backends import peer, team_of
from tests.support.checks import refused
from tests.support.processes import ROOT, run_silently

CALLS = one_call_of_each_function()
LEVELS = {"int31": 2**30 - 1, "int16": 32767, "int8": 127}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def layer(batch=5, channels=4, size=6, kernel=3, groups=1, offset_groups=1):
    taps = offset_groups * kernel**2
    out = size + 2 * (kernel // 2) - kernel + 1
    return {
        "input": normal(batch, channels, size, size),
        "offset": normal(batch, 2 * taps, out, out),
        "weight": normal(6, channels // groups, kernel, kernel),
        "bias": normal(6),
        "mask": normal(batch, taps, out, out),
        "padding": kernel // 2,
    }


def names(card):
    return [launch.name for launch in card.report().launches]


@pytest.fixture(autouse=True)
def on_xpu(monkeypatch):
    monkeypatch.setenv("PYOPS_BACKEND", "xpu")


class TestStepping:
    @pytest.mark.parametrize(("step", "chunks"), [(1, 5), (2, 3), (5, 1), (64, 1), (None, 1)])
    def test_one_launch_for_each_chunk(self, step, chunks):
        arguments = layer()
        with pyops.xpu.device() as card:
            output = pyops.deform_conv2d(**arguments, im2col_step=step)
        assert names(card) == ["zero", *["deform_conv2d"] * chunks]
        np.testing.assert_array_equal(output, pyops.deform_conv2d(**arguments, im2col_step=3))

        with pyops.xpu.device() as card:
            pyops.deform_conv2d_backward(output, **arguments, im2col_step=step)
        assert names(card) == [*["zero"] * 4, *["deform_conv2d_backward", "add"] * chunks, "sum"]

    def test_an_unwanted_gradient_gets_no_buffer_and_no_launch(self):
        arguments, upstream = layer(), normal(5, 6, 6, 6)
        peaks = {}
        for needs in [("offset",), ("offset", "weight")]:
            with pyops.xpu.device() as card:
                pyops.deform_conv2d_backward(upstream, **arguments, needs=needs)
            assert ("add" in names(card)) == ("weight" in needs)
            peaks[needs] = card.report().peak_bytes
        gradient_and_scratch = 2 * -(-arguments["weight"].nbytes // 64) * 64
        assert peaks["offset", "weight"] - peaks["offset",] == gradient_and_scratch

    def test_the_default_step_is_the_largest_that_fits(self):
        # One image's columns take 9 MiB, so L3 has room for one.
        arguments, columns = layer(channels=64, size=64), 64 * 9 * 64 * 64 * 4
        with pyops.xpu.device() as card:
            pyops.deform_conv2d(**arguments, im2col_step=1)
        tensors = card.report().peak_bytes - columns
        for room, chunks in [(0, 5), (3, 2)]:
            with pyops.xpu.device(memory=tensors + room * columns) as card:
                pyops.deform_conv2d(**arguments)
                assert names(card).count("deform_conv2d") == chunks
                with refused(MemoryError, "deform_conv2d", "im2col_step 4", str(4 * columns)):
                    pyops.deform_conv2d(**arguments, im2col_step=4)

    @pytest.mark.parametrize(
        ("model", "changes", "words"),
        [
            ("kunlun1", {"groups": 2}, "groups = 1"),
            ("kunlun1", {"offset_groups": 2}, "offset groups = 1"),
            ("kunlun1", {"kernel": 9}, "8x8"),
            ("kunlun2", {"kernel": 9}, "8x8"),
        ],
    )
    def test_limits_are_named(self, model, changes, words):
        with pyops.xpu.device(model), refused(NotImplementedError, "deform_conv2d", model, words):
            pyops.deform_conv2d(**layer(**changes))


class TestEngine:
    @staticmethod
    def pointwise(image, weight):
        """With no offsets, a 1x1 layer's columns are its input."""
        offset = np.zeros((len(image), 2, *image.shape[2:]), np.float32)
        return pyops.deform_conv2d(image, offset, weight[:, :, None, None])

    @pytest.mark.parametrize("gemm", LEVELS)
    def test_quantisation_rule(self, gemm):
        def quantised(values):
            largest = float(np.abs(values).max())
            return np.rint(values.astype(float) * LEVELS[gemm] / largest) * largest / LEVELS[gemm]

        # More than one tile on each side, and images of very different magnitude.
        weight = normal(130, 300)
        image = normal(2, 300, 3, 50) * np.float32([1, 1e-6]).reshape(2, 1, 1, 1)
        with pyops.xpu.device(gemm=gemm):
            output = self.pointwise(image, weight)
        for result, columns in zip(output, image, strict=True):
            expected = np.tensordot(quantised(weight), quantised(columns), 1)
            np.testing.assert_allclose(result, expected, rtol=2e-7, atol=1e-13 * expected.max())

    def test_halves_round_to_even(self):
        image = np.float32([127, 0.5, 1.5, 2.5, -3.5]).reshape(1, 1, 1, 5)
        with pyops.xpu.device(gemm="int8"):
            output = self.pointwise(image, np.ones((1, 1), np.float32))
        assert output.ravel().tolist() == [127, 0, 2, 2, -4]

    def test_a_non_finite_operand_spoils_only_what_it_enters(self):
        image, weight = normal(1, 3, 2, 2), normal(4, 3)
        weight[1, 2] = np.inf
        output = self.pointwise(image, weight)
        assert np.isnan(output[0, 1]).all()
        expected = np.tensordot(weight[[0, 2, 3]], image[0], 1)
        np.testing.assert_allclose(output[0, [0, 2, 3]], expected, atol=1e-6)

    def test_narrower_integers_are_coarser(self):
        arguments = layer(channels=16)
        exact, errors = deform_conv(**arguments), []
        for gemm in LEVELS:
            with pyops.xpu.device(gemm=gemm) as card:
                errors.append(np.abs(pyops.deform_conv2d(**arguments) - exact).max())
            assert card.report().launches[-1].matrix_ops == 2 * exact.size * 16 * 9
        assert errors[0] * 20 < errors[1] < errors[2] / 20


def every_call():
    image, grid, vectors = normal(2, 3, 4, 6), normal(1, 3, 3, 2), normal(7, 3)
    values, indices = pyops.max_pool2d(image, 2, return_indices=True, backend="cpu")
    return {
        "deform_conv": lambda: pyops.deform_conv2d(**layer(), im2col_step=2),
        "deform_conv_backward": lambda: (
            pyops.deform_conv2d_backward(normal(5, 6, 6, 6), **layer(), im2col_step=2).weight
        ),
        "grid_sample": lambda: pyops.grid_sample(image[..., ::2], grid),
        "grid_sample_backward": lambda: (
            pyops.grid_sample_backward(normal(2, 3, 3, 3), image, grid).grid
        ),
        "upsample": lambda: pyops.upsample_bilinear(image, 9),
        "upsample_backward": lambda: pyops.upsample_bilinear_backward(image, (2, 3, 2, 2)),
        "max_pool": lambda: pyops.max_pool2d(image, 2, return_indices=True)[1],
        "max_pool_backward": lambda: pyops.max_pool2d_backward(values, indices, image.shape, 2),
        "max_unpool": lambda: pyops.max_unpool2d(values, indices, 2),
        "max_unpool_backward": lambda: pyops.max_unpool2d_backward(image, indices),
        "cross_backward": lambda: pyops.cross_backward(vectors, vectors, vectors[0]).y,
        "resident": lambda: pyops.upsample_bilinear(pyops.to_device(image, "xpu"), 9).numpy(),
    }


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("name", CALLS)
def test_no_argument_is_converted_to_float32(name, dtype):
    call = CALLS[name]
    floating = [key for key, array in call.arrays.items() if array.dtype.kind == "f"]
    assert floating
    for key in floating:
        with pyops.xpu.device() as card, refused(NotImplementedError, name, key, dtype, "code 4"):
            call.run(**{key: call.arrays[key].astype(dtype)})
        assert not card.report().events


class TestMemory:
    @pytest.mark.parametrize("name", every_call())
    def test_each_allocation_fails_in_turn(self, name):
        call = every_call()[name]
        expected = call()
        for failing in itertools.count(1):
            with pyops.xpu.device(fail_allocation=failing) as card:
                try:
                    call()
                    break
                except MemoryError as error:
                    assert "705" in str(error)
                assert card.report().live_bytes == 0
                np.testing.assert_array_equal(call(), expected)
        assert failing > 2

    def test_a_small_card_says_what_was_wanted_and_what_was_free(self):
        vectors = normal(1600, 3)
        with pyops.xpu.device(memory=32_000) as card:
            with refused(MemoryError, "cross", "19200 bytes wanted", "12800 free"):
                pyops.cross(vectors, vectors)
            assert card.report().live_bytes == 0
            halves = vectors[:800], vectors[800:]
            np.testing.assert_allclose(pyops.cross(*halves), np.cross(*halves), rtol=0, atol=2e-6)
        assert card.report().peak_bytes == 3 * 9600

    @pytest.mark.parametrize(("images", "grids"), [(1, 5), (5, 1)])
    def test_a_shared_batch_is_not_copied(self, images, grids):
        image, grid = normal(images, 4, 8, 8), normal(grids, 4, 4, 2)
        with pyops.xpu.device() as card:
            result = pyops.grid_sample(image, grid)
        assert card.report().peak_bytes == image.nbytes + grid.nbytes + result.nbytes

    def test_arrays_stay_on_their_card(self):
        with pyops.xpu.device() as card:
            x = pyops.to_device(normal(160, 3), "xpu")
            y = pyops.cross(x, pyops.cross(x, x))
        assert [event.name for event in card.report().events] == ["upload", "cross", "cross"]
        assert card.report().live_bytes == 2 * 1920
        with pyops.xpu.device(), refused(ValueError, "cross", "y is on xpu"):
            pyops.cross(x, pyops.to_device(normal(160, 3), "xpu"))
        del x
        gc.collect()
        assert card.report().live_bytes == 1920
        del card
        gc.collect()
        assert not pyops.cross(y, y).numpy().any()

    def test_a_kernel_that_leaves_its_buffer_faults(self):
        with pyops.xpu.device() as card:
            x = pyops.to_device(normal(16, 3), "xpu")
            longer = pyops.DeviceArray(x._address, x._view._replace(shape=(17, 3)), x)
            with refused(pyops.BackendError, "cross", "714"):
                pyops.cross(longer, longer)
            assert card.report().live_bytes == 192
            assert not pyops.cross(x, x).numpy().any()


class TestReport:
    def test_counts_follow_from_the_data_moved(self):
        with pyops.xpu.device() as card:
            pyops.cross(normal(1000, 3), normal(1000, 3))
        report = card.report()
        assert [(event.name, event.dma_bytes) for event in report.events] == [
            ("upload", 12000),
            ("upload", 12000),
            ("cross", 36000),
            ("download", 12000),
        ]
        assert report.launches[0].estimated_seconds == pytest.approx(2e-6 + 36000 / 256e9)
        assert report.estimated_seconds == pytest.approx(2e-6 + 36000 / 256e9 + 36000 / 9e9)
        assert str(report).splitlines()[2].split() == ["cross", "1", "0.036", "0.000", "0.002"]

    def test_it_does_not_depend_on_threads(self):
        arguments, reports = layer(channels=32, size=24), []
        for threads in (1, 2, 5):
            with team_of(threads), pyops.xpu.device() as card:
                pyops.deform_conv2d_backward(pyops.deform_conv2d(**arguments), **arguments)
            reports.append(card.report())
        assert reports[0] == reports[1] == reports[2]

    def test_trace(self, tmp_path):
        with pyops.xpu.device() as card:
            pyops.deform_conv2d(**layer(), im2col_step=2)
        report = card.report()
        report.save_trace(tmp_path / "run.json")
        trace = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
        slices = [entry for entry in trace if entry["ph"] == "X"]
        assert [entry["name"] for entry in slices] == [event.name for event in report.events]
        end = slices[-1]["ts"] + slices[-1]["dur"]
        assert end == pytest.approx(report.estimated_seconds * 1e6)

    def test_threads_that_share_a_card_take_turns(self):
        x, y = (np.tile(row, (1600, 1)) for row in np.eye(3, dtype=np.float32)[:2])
        with pyops.xpu.device(memory=3 * x.nbytes) as card, ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda n: pyops.cross(n * x, y), range(200)))
        assert all((result == [0, 0, n]).all() for n, result in enumerate(results))
        events = [event.name for event in card.report().events]
        assert events == ["upload", "upload", "cross", "download"] * 200


class TestSettings:
    @pytest.mark.parametrize(
        ("setting", "value", "words"),
        [
            ("model", "kunlun3", "'kunlun1', 'kunlun2'"),
            ("gemm", "int4", "'int31', 'int16', 'int8'"),
            ("memory", "8 GB", "integer"),
            ("memory", 0, "positive"),
        ],
    )
    def test_bad_ones(self, setting, value, words, monkeypatch):
        with refused(ValueError, "xpu", setting, words), pyops.xpu.device(**{setting: value}):
            pass
        variable = f"PYOPS_XPU_{setting.upper()}"
        monkeypatch.setenv(variable, str(value))
        with refused(ValueError, "xpu", variable, words):
            pyops.cross(normal(3), normal(3))

    def test_variables_set_up_the_card(self, monkeypatch):
        monkeypatch.setenv("PYOPS_XPU_MODEL", "kunlun2")
        monkeypatch.setenv("PYOPS_XPU_GEMM", "int8")
        arguments = layer(groups=2)
        output = pyops.deform_conv2d(**arguments)
        with pyops.xpu.device("kunlun2", "int8"):
            np.testing.assert_array_equal(output, pyops.deform_conv2d(**arguments))
        monkeypatch.setenv("PYOPS_XPU_MEMORY", "1024")
        with refused(MemoryError, "deform_conv2d", "1024 free"):
            pyops.deform_conv2d(**arguments)


def emulate_a_resnet_layer():
    def peak_of_process():
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    shapes = {"input": (2, 128), "offset": (2, 18), "mask": (2, 9)}
    before = peak_of_process()
    arrays = {name: normal(*shape, 100, 152) for name, shape in shapes.items()}
    arrays["weight"] = normal(128, 128, 3, 3)
    with pyops.xpu.device() as card:
        pyops.deform_conv2d(**arrays, padding=1)
    allowed = 2 * card.report().peak_bytes + sum(array.nbytes for array in arrays.values())
    assert peak_of_process() - before <= allowed


@pytest.mark.plain_malloc
def test_the_host_needs_at_most_twice_the_cards_memory():
    run_silently(emulate_a_resnet_layer)


def test_example(tmp_path):
    peer("matplotlib")
    script = ROOT / "examples/xpu_layer.py"
    small = "--batch", "3", "--channels", "8", "--size", "10", "12", "--memory", "1"
    command = [sys.executable, script, *small, "--output", tmp_path / "layer.png"]
    assert "the largest step that fits in 1 MiB is 3" in subprocess.check_output(command, text=True)
    assert (tmp_path / "layer.png").stat().st_size > 0
