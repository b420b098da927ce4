"""Each test here is a claim of `make test-gpu`, and its docstring is the claim's line in the report.

Without `--device`, as in `make test`, they run on three simulated cards.
"""

import fcntl
import shutil
from pathlib import Path

import pytest
from gpu.machine import Machine
from gpu.report import Report


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "sim", "cpu"], help="run tests/gpu there")
    parser.addoption("--cards", type=int, help="how many cards --device=sim has (default: 3)")
    parser.addoption("--wide", action="store_true", help="add each backend in each precision")
    parser.addoption("--report", type=Path, help="print a report of the claims, and save it here")


def pytest_configure(config):
    machine = Machine.of(config)
    if config.getoption("--report", None) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Report(machine, config.getoption("--report")))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--wide", False):
        items[:] = [item for item in items if not item.get_closest_marker("wide")]


@pytest.fixture(autouse=True)
def machine(request, record_property, tmp_path):
    """It runs commands in a copy of both test projects."""
    machine, case = Machine.of(request.config), getattr(request.node, "callspec", None)
    record_property("claim", request.function.__doc__.format(**case.params if case else {}))
    if request.node.get_closest_marker("gpu") and machine.kind == "sim":
        pytest.skip("the simulated device cannot run it")
    machine.folder = tmp_path
    for project in (Path(__file__).parents[1] / "project", Path(__file__).with_name("project")):
        shutil.copytree(project, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    # Claims run side by side, but for one that measures time.
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        yield machine
    record_property("commands", machine.commands)
