"""A verdict never depends on what a program calls its variables, functions and methods."""

import ast
import re
from pathlib import Path

import pytest

from harness import long, rows, show
from renaming import rename

PROJECT = Path(__file__).with_name("project")
QUICK = {"forgetful.timing_itself"}
# These need a setting, a backend or a library of their own, or name a global variable in a string.
APART = {"scattered.penalty", "scattered.edited_global", "forgetful.loading_on_first_use"}
ENTRIES = [
    f"{module}.{node.name}"
    for module in ("forgetful", "scattered")
    for node in ast.parse((PROJECT / f"{module}.py").read_text()).body
    if isinstance(node, ast.FunctionDef) and [each.arg for each in node.args.args] == ["run"]
]


def verdict(programs, entry, into):
    """Of a run on two ranks, which is stopped in step 5 and resumed on one."""
    steps = 30 if into.startswith(("brief", "late_large")) else 12
    command = ["train", "base.yaml", f"entry={entry}", f"run_dir={into}", "nproc=2", f"steps={steps}"]
    done = programs.toolkit(*command, env={"PREEMPT": "5"}, code=None)
    if done.returncode == 75:
        done = programs.toolkit("resume", into, "nproc=1", code=None)
    assert "Traceback" not in done.output
    summary, cause = show(programs.folder / into), re.search(r"error: ([\w. ]{20})", done.stderr)
    fingerprints = [row.get("fingerprint") for row in rows(programs.folder / into)]
    return done.returncode, cause and cause[1], summary["guarantee"], fingerprints


@pytest.mark.parametrize("entry", [each if each in QUICK else long(each) for each in ENTRIES if each not in APART])
def test_other_names_give_the_same_verdict(programs, entry):
    module, name = entry.split(".")
    as_written = verdict(programs, entry, name)
    names = rename([programs.folder / f"{each}.py" for each in ("common", "forgetful", "scattered")])
    assert {"run", "learner", "misfit", "fit"} <= names.keys()
    assert verdict(programs, f"{module}.{names.get(name, name)}", f"{name}-renamed") == as_written
