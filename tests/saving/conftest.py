import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return shutil.copytree(Path(__file__).with_name("project"), tmp_path_factory.mktemp("saving") / "project")
