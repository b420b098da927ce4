"""The core trains without the checks and the replay, and a step stays out of most of the tree."""

import json

import pytest

from harness import FRESH, assert_same_run, rows, show, toolkit

UNPLUG = """
import os, sys, types

if "launcher.parent" in " ".join(sys.orig_argv):
    sys.modules["toolkit.checks.plugins"] = types.SimpleNamespace(checks_for=lambda context, state: [])
"""
REPORT = """
import sys, tricky

def main(run):
    tricky.main(run)
    return [name for name in sys.modules if name.startswith(("toolkit.checks.", "toolkit.replay.in_rank"))]
"""


@pytest.mark.long
def test_without_any_check_a_run_resumes_to_the_same_digest(project, short_reference, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(UNPLUG)
    (project / "unplugged.py").write_text(REPORT)
    env = FRESH | {"PYTHONPATH": str(tmp_path / "site")}
    train = ("train", "tricky", "entry=unplugged.main", "steps=40", "nproc=2", "run_dir=run")
    toolkit(*train, cwd=project, env=env | {"FAULT": "SIGTERM 17 all"}, code=75)
    assert not (project / "run" / "seam.jsonl").exists()
    toolkit("resume", "run", "nproc=3", "workers=1", cwd=project, env=env)
    assert (project / "run" / "result.json").read_text().split() == ["[", '"toolkit.checks.plugins"', "]"]
    assert_same_run(project / "run", short_reference)
    assert (len(rows(project / "run")), show(project / "run")["attempts"][1]["from_step"]) == (41, 17)


def test_an_ordinary_step_keeps_out_of_checkpoints_variables_and_repeats(programs):
    toolkit("train", "base.yaml", "entry=entered.main", "nproc=2", "run_dir=entered", cwd=programs)
    files = json.loads((programs / "entered" / "result.json").read_text())
    assert {"core/loop.py", "parallel/tree_sum.py", "checks/ranks.py"} <= set(files)
    assert not [each for each in files if each.startswith(("core/variables/", "checks/repeats", "replay/"))]
    assert len(files) <= 34
