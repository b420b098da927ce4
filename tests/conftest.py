import compileall

import pytest

from toolkit.record.provenance.hardware import usable_cores

pytest.register_assert_rewrite("harness")

from harness import ROOT, copy_project, toolkit  # noqa: E402


def pytest_sessionstart():
    # Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile toolkit again.
    compileall.compile_dir(ROOT / "toolkit", quiet=2)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since the tests often wait for their ranks."""
    return usable_cores() + 1


@pytest.fixture
def project(tmp_path):
    """A user's project, in a path with a space and an accent."""
    return copy_project(tmp_path)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The folder of `tricky`, trained straight through on one rank. Copy it before changing it."""
    project = copy_project(tmp_path_factory.mktemp("reference"))
    toolkit("train", "tricky", "nproc=1", "run_dir=run", cwd=project)
    return project / "run"
