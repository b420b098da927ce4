"""The built-in experiments, at a tiny size."""

import pytest
from experiments.tiny import DIALOG, DYN, SNARF, sentiment

from harness import rows, wait_for_step

pytestmark = pytest.mark.long

SHORT = {
    "mipnerf_pose": [*SNARF.overrides, "steps=4", "evaluation.views=1"],
    "dialog_lm": [*DIALOG.overrides, "epochs=0.02"],
}


@pytest.mark.parametrize("name", ["mipnerf_pose", "dialog_lm", "ppo_sentiment"])
def test_many_ranks(name, machine, once):
    """{name} has one digest on one rank and on many."""
    if name in SHORT:
        overrides, preload = SHORT[name], ()
    else:
        pytest.importorskip("transformers", reason="needs transformers")
        tiny = sentiment(once, "ppo")
        overrides, preload = [*tiny.overrides, "steps=2", "evaluation.episodes=6"], tiny.preload
    for run, placement in {"one": machine.one_rank, "many": machine.many_ranks}.items():
        machine.toolkit("train", name, *overrides, *placement, f"run_dir={run}", preload=preload)
    assert machine.result("many") == machine.result("one")


def test_a_stop(machine):
    """mipnerf_dyn, stopped by a signal on many ranks and resumed on one, has the digest of a straight run."""
    # A GPU's steps are over before a signal can be sent.
    steps = 20 if machine.kind == "sim" else 300
    train = ["train", DYN.experiment, *DYN.overrides, f"steps={steps}", "evaluation.animation_frames=1"]
    machine.toolkit(*train, *machine.one_rank, "run_dir=straight")
    with machine.started(*train, *machine.many_ranks, "run_dir=stopped") as process:
        wait_for_step(machine.folder / "stopped", 2, process)
        process.terminate()
        assert process.wait() == 75
    machine.toolkit("resume", "stopped", *machine.one_rank)

    assert machine.was_resumed("stopped")
    assert machine.result("stopped") == machine.result("straight")
    assert rows(machine.folder / "stopped") == rows(machine.folder / "straight")
