import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    pytest.importorskip("deepspeed")
    project, ignored = Path(__file__).with_name("project"), shutil.ignore_patterns("__pycache__")
    return shutil.copytree(project, tmp_path_factory.mktemp("zero") / "project", ignore=ignored)
