"""The GPU's code paths, on the simulated device."""

import simulated
from harness import assert_same_run, copy_project, show, toolkit

TRAIN = ["train", "tricky", "device=cuda", "steps=6", "checkpoint.every=2", "run_dir=run"]


def test_one_digest_over_cards_backends_and_a_kill(tmp_path, project):
    one, cards = copy_project(tmp_path / "one"), simulated.environment(cards=3)
    toolkit(*TRAIN, "nproc=1", cwd=one, env=cards)
    toolkit(*TRAIN, "workers=1", cwd=project, env=cards | {"FAULT": "SIGKILL 5 1"}, code=1)
    toolkit("resume", "run", "nproc=2", "backend=fsdp", cwd=project, env=cards)
    assert_same_run(project / "run", one / "run")
    assert show(project / "run")["attempts"][-1]["from_step"] > 0
