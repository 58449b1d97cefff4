"""Which backend a call runs on, and what happens when it cannot."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import pyops
from tests.ops.table import each_function
from tests.support.backends import TARGETS, available_targets
from tests.support.checks import refused

NAMES = ("cpu", "cuda", "xpu")


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    monkeypatch.delenv("PYOPS_BACKEND", raising=False)
    monkeypatch.delenv("PYOPS_CPU_ISA", raising=False)


def cross(**options):
    return pyops.cross(np.float64([1, 0, 0]), np.float64([0, 1, 0]), **options)


def ran_on(**options):
    """Tell `cpu` from `xpu`, which has no float64."""
    try:
        cross(**options)
    except NotImplementedError:
        return "xpu"
    return "cpu"


def test_the_first_match_wins(monkeypatch):
    assert (pyops.get_backend(), ran_on()) == ("auto", "cpu")
    monkeypatch.setenv("PYOPS_BACKEND", "xpu")
    assert (pyops.get_backend(), ran_on()) == ("xpu", "xpu")
    with pyops.use_backend("cpu"):
        assert (pyops.get_backend(), ran_on()) == ("cpu", "cpu")
        assert ran_on(backend="xpu") == "xpu"
        with pyops.use_backend("xpu"):
            assert (ran_on(), ran_on(backend="auto")) == ("xpu", "cpu")
        assert ran_on() == "cpu"
    assert ran_on() == "xpu"
    monkeypatch.setenv("PYOPS_BACKEND", "")
    assert (pyops.get_backend(), ran_on()) == ("auto", "cpu")


def test_names_in_any_letter_case(monkeypatch):
    assert ran_on(backend="XPU") == "xpu"
    with pyops.use_backend("Xpu"):
        assert pyops.get_backend() == "xpu"
    monkeypatch.setenv("PYOPS_BACKEND", "CPU")
    assert pyops.get_backend() == "cpu"


def test_an_exception_ends_the_block():
    with pytest.raises(KeyError), pyops.use_backend("xpu"):
        raise KeyError
    assert pyops.get_backend() == "auto"


def test_a_block_holds_for_its_own_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(ran_on).result() == "cpu"
        with pyops.use_backend("xpu"):
            assert pool.submit(ran_on).result() == "cpu"


def test_a_block_holds_for_its_own_task():
    async def run_in(name):
        with pyops.use_backend(name):
            await asyncio.sleep(0)
            return ran_on()

    async def run_both():
        return await asyncio.gather(run_in("xpu"), run_in("cpu"))

    assert asyncio.run(run_both()) == ["xpu", "cpu"]


@each_function()
def test_an_unknown_name_as_an_argument(call):
    with refused(ValueError, call.name, "tpu", "auto", *NAMES):
        call.run(backend="tpu")


def test_an_unknown_name_in_a_block():
    with pytest.raises(ValueError, match="tpu"), pyops.use_backend("tpu"):
        pass


@pytest.mark.parametrize(
    ("variable", "valid"),
    [("PYOPS_BACKEND", NAMES), ("PYOPS_CPU_ISA", ("baseline", "avx2", "avx512"))],
)
def test_an_unknown_name_in_a_variable(variable, valid, monkeypatch):
    monkeypatch.setenv(variable, "quantum")
    with refused(ValueError, "cross", variable, "quantum", *valid):
        cross()


@pytest.mark.parametrize("name", NAMES)
def test_a_backend_runs_or_says_why_not(name):
    info = pyops.backend_info(name)
    assert info.name == name
    assert info.available == (name in pyops.available_backends())
    x, y = np.eye(3, dtype=np.float32)[:2]
    if info.available:
        assert not info.reason
        assert pyops.cross(x, y, backend=name).tolist() == [0, 0, 1]
    else:
        assert info.reason
        with refused(pyops.BackendError, "cross", name, info.reason):
            pyops.cross(x, y, backend=name)
        assert issubclass(pyops.BackendError, RuntimeError)


def test_the_tests_reach_every_available_backend():
    assert {target.name for target in available_targets()} == set(pyops.available_backends())


def test_the_widest_instruction_set_is_the_default():
    widest = [target for target in TARGETS if target.name == "cpu" and target.is_available()][-1]
    assert pyops.backend_info("cpu").instruction_set == widest.variant


def test_threadpoolctl_limits_the_team():
    assert pyops.backend_info("cpu").threads >= 1
    with threadpoolctl.threadpool_limits(1, "openmp"):
        assert pyops.backend_info("cpu").threads == 1
