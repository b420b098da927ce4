"""`reproduce --rebuild`, with the real pip."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from toolkit.archive.index import Requirements
from toolkit.archive.rebuild import Environment, describe_unmatched, rebuild
from toolkit.errors import ToolkitError
from toolkit.record.folder import RunFolder

from harness import ROOT, TOOLKIT, show, toolkit


def add_wheel(folder, name, version):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        about = f"{name}-{version}.dist-info"
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")


@pytest.mark.long
def test_it_takes_the_nearest_version_and_says_what_it_could_not_match(tmp_path, monkeypatch):
    for name, version in [("same", "1.0"), ("same", "2.0"), ("built", "1.0"), ("near", "1.2.9"), ("near", "2.0")]:
        add_wheel(tmp_path, name, version)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    wanted = {"same": "1.0", "built": "1.0+cu126", "near": "1.2.3", "gone": "1.0"}
    environment = Environment(tmp_path / "environment")
    environment.create(sys.executable)
    environment.install(wanted, print)
    assert describe_unmatched(wanted, environment.packages()) == [
        "built was 1.0+cu126, and is 1.0. To get that build, add its index to pip's settings",
        "near was 1.2.3, and is 1.2.9",
        "gone was 1.0, and pip can install no version of it",
    ]
    with pytest.raises(ToolkitError, match="pip can install no version of numpy"):
        environment.install({"numpy": "2.0"}, print)


def test_a_cache_in_an_unknown_users_home_is_refused(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "~no-such-user/cache")
    needs = Requirements(packages={}, local={}), {}
    monkeypatch.setattr("toolkit.archive.rebuild.needs_of", lambda folder, say: needs)
    with pytest.raises(ToolkitError, match="Write ~/"):
        rebuild(RunFolder(ROOT / "tests" / "release" / "stored" / "format-1"), print)


@pytest.mark.long
def test_an_environment_that_lacks_a_version_is_kept_and_gets_it_later(tmp_path, monkeypatch):
    for name, value in {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path, "XDG_CACHE_HOME": tmp_path / "cache"}.items():
        monkeypatch.setenv(name, str(value))
    needs = Requirements(packages={"built": "1.0+cu126"}, local={}), {}
    monkeypatch.setattr("toolkit.archive.rebuild.needs_of", lambda folder, say: needs)
    run = RunFolder(ROOT / "tests" / "release" / "stored" / "format-1")
    add_wheel(tmp_path, "built", "1.0")
    environment = rebuild(run, print)
    assert environment.packages()["built"] == "1.0"
    (environment.path / "mine").touch()
    add_wheel(tmp_path, "built", "1.0+cu126")
    assert rebuild(run, print).packages()["built"] == "1.0+cu126"
    assert (environment.path / "mine").exists()


@pytest.mark.long
def test_a_packed_run_reproduces_without_its_project_from_an_environment_with_another_numpy(project, tmp_path):
    toolkit("train", "tricky", "steps=30", "nproc=1", "run_dir=run", cwd=project)
    digest = show(project / "run")["digest"]
    toolkit("pack", "run", "-o", tmp_path / "run.zip", cwd=project)
    shutil.rmtree(project)

    other = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", tmp_path / "other"]
    subprocess.run([*other, f"numpy<{np.__version__}"], check=True)
    path = os.pathsep.join(filter(None, [str(tmp_path / "other"), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert (
        subprocess.check_output(
            [sys.executable, "-c", "import numpy; print(numpy.__version__)"], env=env, text=True
        ).strip()
        != np.__version__
    )

    (work := tmp_path / "work").mkdir()
    command = [*TOOLKIT, "reproduce", "../run.zip", "--rebuild", "nproc=1", "--run-dir", "again"]
    done = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "packages are as recorded" in done.stdout
    assert "Not as recorded" not in done.stdout
    assert show(work / "again")["digest"] == digest
    packages = json.loads((work / "again" / "provenance" / "attempt-1.json").read_text())["packages"]
    assert (packages["numpy"], "ruff" in packages) == (np.__version__, False)
    shutil.rmtree(tmp_path / "cache")
