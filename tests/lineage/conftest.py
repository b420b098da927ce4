import shutil
from pathlib import Path

import pytest

from harness import edit_json, toolkit

SOURCE = Path(__file__).with_name("project")


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(SOURCE, tmp_path / "my projét", ignore=shutil.ignore_patterns("__pycache__"))


@pytest.fixture
def parent(project, once):
    """runs/parent in `project`: 12 steps, of which step 4 is the best."""

    def train(folder):
        shutil.copytree(SOURCE, folder, dirs_exist_ok=True)
        toolkit("train", "heir.yaml", "run_dir=runs/parent", cwd=folder)

    copy = shutil.copytree(once("heir", train) / "runs", project / "runs") / "parent"
    edit_json(copy / "manifest.json", lambda manifest: manifest.update(project=str(project)))
    return copy
