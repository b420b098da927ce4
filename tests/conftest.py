import pytest

pytest.register_assert_rewrite("harness")

from harness import copy_project, toolkit  # noqa: E402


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
