"""Rules for the files that no test here can run."""

import re
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from toolkit.commands.doctor_versions import read_pins
from toolkit.record.provenance.machine import package_name

from harness import ROOT

LOCKS = [ROOT / "requirements" / name for name in ("common.txt", "cuda.txt", "uv.txt")]
WORKFLOWS = sorted((ROOT / ".github" / "workflows").glob("*.yml"))


def test_the_locks_follow_the_pins_and_pyproject():
    locked = {name: version for lock in LOCKS for name, version in read_pins(lock).items()}
    assert read_pins(ROOT / "requirements" / "pins.txt").items() <= locked.items(), "run make lock"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for wanted in map(Requirement, group):
            version = locked.get(package_name(wanted.name))
            assert version and version in wanted.specifier, f"{wanted} is not locked: run make lock"


@pytest.mark.parametrize("lock", LOCKS, ids=lambda lock: lock.name)
def test_each_package_has_hashes_and_no_address(lock):
    entry = r"[\w.-]+==\S+( ; [^\n/]+)?( \\\n    --hash=sha256:[0-9a-f]{64})+\n"
    assert re.fullmatch(rf"#[^\n]*\n({entry})+", lock.read_text())


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_a_fork_reaches_neither_our_runners_nor_a_token_that_writes(path):
    workflow = yaml.load(path.read_text(), yaml.BaseLoader)
    assert workflow["permissions"] == {"contents": "read"}
    if workflow["on"].keys() - {"push", "schedule", "workflow_dispatch"}:
        for job in workflow["jobs"].values():
            assert job["runs-on"] == "ubuntu-latest"
            assert "permissions" not in job or job["if"] == "github.ref_type == 'tag'"


def test_no_action_targets_node_20():
    first_on_node_24 = {"checkout": 5, "setup-python": 6, "upload-artifact": 6}
    used = [each for path in WORKFLOWS for each in re.findall(r"uses: actions/([\w-]+)@v(\d+)", path.read_text())]
    assert used
    assert [(name, major) for name, major in used if int(major) < first_on_node_24[name]] == []
