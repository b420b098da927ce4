"""Whose code a file is goes by how it was installed, and not by the names of its folders."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness import show, toolkit

ASK = """
import importlib, json, sys
from toolkit.core.own_code import OwnCode
own = OwnCode(sys.argv[1])
assert "torch" not in sys.modules
files = {name: importlib.util.find_spec(name).origin for name in sys.argv[2:]}
print(json.dumps([name for name, file in files.items() if own.has_namespace({"__name__": name, "__file__": file})]))
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def installed(name, *files):
    """What pip leaves of a wheel."""
    record = "".join(f"{each},,\n" for each in (*files, f"{name}-1.0.dist-info/RECORD"))
    metadata = {"RECORD": record, "METADATA": f"Name: {name}\nVersion: 1.0\n"}
    return dict.fromkeys(files, "") | {f"{name}-1.0.dist-info/{part}": text for part, text in metadata.items()}


def built(name):
    return {f"{name}/__init__.py": "", f"{name}.egg-info/top_level.txt": name}


def the_users(project, path, names, entry="mine.main"):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, "-c", ASK, entry, *names]
    return json.loads(subprocess.check_output(command, cwd=project, env=environment))


@pytest.mark.parametrize("above", [".cache", "site-packages"])
def test_code_is_a_librarys_if_it_was_installed_or_built(tmp_path, above):
    top = tmp_path / above
    project = write(top / "project", {"mine.py": "", "helper.py": "", "transformers/__init__.py": ""} | built("ours"))
    vendor = write(project / "vendor", installed("near", "near/__init__.py") | {"copied.py": ""})
    target = write(top / "target", installed("far", "far/__init__.py", "lone.py") | installed("app", "app/__init__.py"))
    write(target, {"lab-1.0.dist-info/direct_url.json": '{"dir_info": {"editable": true}}'} | installed("lab"))
    checkouts = write(top / "checkouts", built("compiled") | built("lab") | {"loose.py": "", "sympy/__init__.py": ""})
    users = ["mine", "helper", "transformers", "ours", "copied", "lab", "loose", "app"]
    libraries = ["near", "far", "lone", "compiled", "sympy", "numpy", "json", "pytest"]
    assert the_users(project, [vendor, target, checkouts], users + libraries, "app.train.main") == users


PROGRAM = """
import far, near, loose, torch
from toolkit.core.own_code import OwnCode

def main(run):
    learner = run.learner("model", torch.nn.Linear(1, 1), lambda params: torch.optim.SGD(params, 0.1))
    data = run.loader(torch.ones(4, 1), 2)
    for step in run.steps(2):
        learner.update(lambda model, x: model(x).mean(), next(data))
    return {"own": sorted(OwnCode("mine.main").modules()), "torch": torch.__file__}
"""


def test_a_run_neither_watches_nor_copies_nor_hashes_the_libraries_on_its_path(tmp_path):
    files = {"mine.py": PROGRAM, "mine.yaml": "entry: mine.main\nnproc: 1\ntensorboard: false"}
    project = write(tmp_path / "site-packages" / "project", files)
    vendor = write(project / "vendor", installed("near", "near.py"))
    target = write(tmp_path / "target", installed("far", "far/__init__.py") | {"loose.py": ""})
    (target / "torch").symlink_to(Path(torch.__file__).parent)  # without metadata, as after a build from source
    toolkit("train", "mine.yaml", "run_dir=run", cwd=project, env={"PYTHONPATH": f"{target}:{vendor}"})
    result, inputs, source = (
        json.loads((project / "run" / f"{name}.json").read_text()) for name in ("result", "data", "source")
    )
    assert result == {"own": ["loose", "mine"], "torch": f"{target}/torch/__init__.py"}
    assert list(source["files"]) == ["project/mine.py", "project/mine.yaml"]
    assert list(inputs) == [f"{target}/loose.py"]
    assert show(project / "run")["guarantee"] == "exact"
