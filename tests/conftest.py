"""The `backend` fixture, which runs a test on everything that can compute on this machine."""

import pytest

pytest.register_assert_rewrite("tests.support.calls", "tests.support.checks")

from tests.support.backends import available_targets  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="run the tests past 2^31 elements too")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Run the huge tests in one process: two of them at once may not fit in memory."""
    return 0 if config.getoption("--huge") else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("huge") and not item.config.getoption("--huge"):
        pytest.skip("needs --huge")


def pytest_report_header():
    return "pyops backends: " + ", ".join(map(str, available_targets()))


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    # As the innermost parameter, the backends follow each other and share one cached reference.
    if "backend" in metafunc.fixturenames:
        targets = available_targets()
        if only := metafunc.definition.get_closest_marker("backends"):
            targets = [target for target in targets if target.name in only.args]
        metafunc.parametrize("backend", targets, ids=str, indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    """Make one backend, instruction set or card the default for every call of the test."""
    for variable, value in request.param.environment.items():
        monkeypatch.setenv(variable, value)
    return request.param
