"""The promise, for a small model with all that makes results depend on ranks."""

import json
import re
import shutil

import pytest

from harness import show

TRICKY = ["train", "tricky", "steps=8", "checkpoint.every=2"]


@pytest.fixture
def straight(machine, once):
    """The name of a run on one rank."""
    made = once("tricky-on-a-card", lambda folder: machine.toolkit(*TRICKY, *machine.one_rank, f"run_dir={folder}/run"))
    return shutil.copytree(made / "run", machine.folder / "straight").name


@pytest.mark.long
def test_doctor(machine):
    """toolkit doctor finds nothing wrong."""
    no_engine = {"DOCKER_HOST": "unix:///nonexistent/docker.sock"}  # no claim needs one
    machine.toolkit("doctor", *["--require-gpu"] * (machine.kind != "cpu"), env=no_engine, timeout=900)


@pytest.mark.long
def test_a_repeat(machine, straight):
    """A second run has the same bits."""
    machine.toolkit(*TRICKY, *machine.one_rank, "run_dir=again")
    assert machine.result("again") == machine.result(straight)
    versions = json.loads((machine.folder / "again/provenance/attempt-1.json").read_text())["versions"]
    assert bool(versions["nccl"] and versions["cudnn"]) == (machine.kind == "cuda")


@pytest.mark.long
@pytest.mark.parametrize("backend", ["exact", "fsdp"])
def test_many_ranks(backend, machine, straight):
    """{backend}: many ranks with loader workers get the bits of one."""
    machine.toolkit(*TRICKY, *machine.many_ranks, f"backend={backend}", "workers=1", "run_dir=spread")
    assert machine.result("spread") == machine.result(straight)


def test_a_kill(machine, straight):
    """A run that is killed on many ranks resumes on one, to the same bits."""
    machine.toolkit(*TRICKY, *machine.many_ranks, "run_dir=killed", env={"FAULT": "SIGKILL 7 1"}, code=1)
    machine.toolkit("resume", "killed", *machine.one_rank)
    assert machine.was_resumed("killed")
    assert machine.result("killed") == machine.result(straight)


@pytest.mark.long
def test_verify(machine):
    """toolkit verify passes, on other ranks."""
    machine.toolkit(*TRICKY, *machine.one_rank, "run_dir=run")
    machine.toolkit("verify", "run", *machine.many_ranks)
    assert [each["outcome"] for each in show(machine.folder / "run")["verified"]] == ["equal"]


@pytest.mark.long
def test_scarce_memory(machine, record_property):
    """A convolution that is short of memory keeps its bits, or the run stops."""
    if machine.kind == "cpu":
        pytest.skip("it needs a card")
    done = machine.toolkit("train", "scarce_memory", *machine.one_rank, "run_dir=run", code=None)
    if done.returncode:
        # The second is torch's own error, if no algorithm fits.
        assert re.search("ran out of GPU memory in step 2|unable to find an engine", done.stderr), done.output
        record_property("detail", "it stopped" + ", and the bits had changed" * ("other bits" in done.output))
    else:
        assert "the same bits" in done.output
        record_property("detail", "it found room")
