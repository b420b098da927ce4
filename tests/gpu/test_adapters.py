"""Code that was written for other tools: a LightningModule, a Trainer of Transformers, and a plain script."""

import shutil
import sys
from importlib.util import find_spec

import pytest
from adapters.results import result

from harness import ROOT, assert_same_run, show

pytestmark = [pytest.mark.long, pytest.mark.gpu]

PROGRAMS = {"Lightning": ("lit", ["lightning"]), "Transformers": ("hf", ["transformers", "accelerate", "datasets"])}


@pytest.mark.parametrize("tool", PROGRAMS)
def test_a_kill(tool, machine):
    """{tool}'s adapter, killed on many ranks and resumed on one, has the digest of a straight run."""
    program, needs = PROGRAMS[tool]
    if absent := [name for name in needs if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(absent)}")
    shutil.copytree(ROOT / "tests/adapters/project", machine.folder, dirs_exist_ok=True)
    train = ["train", "base.yaml", f"entry={program}.noisy", "checkpoint.every=2"]
    machine.toolkit(*train, *machine.one_rank, "run_dir=straight")
    machine.toolkit(*train, *machine.many_ranks, "run_dir=killed", env={"KILL": "7"}, code=1)
    machine.toolkit("resume", "killed", *machine.one_rank)

    straight, killed = machine.folder / "straight", machine.folder / "killed"
    assert machine.was_resumed("killed")
    assert machine.result("killed") == machine.result("straight")
    assert_same_run(killed, straight)
    assert result(killed) == result(straight)


def test_a_script(machine):
    """A script with its own loop, under toolkit run, writes the same weights again."""
    machine.toolkit("run", "--", sys.executable, "own_loop_on_a_card.py", machine.device)
    machine.toolkit("verify", "latest")
    (run,) = machine.folder.glob("runs/*/manifest.json")
    assert [each["outcome"] for each in show(run.parent)["verified"]] == ["equal"]
