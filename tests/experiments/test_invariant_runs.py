"""Each built-in experiment ends on the same bits, whatever the ranks, the workers and the crashes."""

import pytest
from experiments.tiny import DIALOG, DYN, NARF, SNARF, sentiment

from harness import assert_same_run, files_of, kill_9, long, show, started, wait_for_step

EXPERIMENTS = {each.name: each for each in (DYN, SNARF, NARF, DIALOG)}


@pytest.fixture(params=[DYN.name, long(SNARF.name), long(NARF.name), long(DIALOG.name), long("ppo")])
def tiny(request, once):
    return EXPERIMENTS.get(request.param) or sentiment(once, request.param)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("nproc=2 workers=1", "nproc=3 workers=0"),
        long("nproc=4 workers=0", "nproc=2 workers=2"),
        long("nproc=3 backend=fsdp", "nproc=2"),
    ],
)
def test_a_kill_and_a_resume_on_other_ranks_change_nothing(tiny, once, tmp_path, before, after):
    reference, run = tiny.reference(once), tmp_path / "run"
    with started(*tiny.command(*before.split()), cwd=tmp_path, preload=tiny.preload) as process:
        wait_for_step(run, show(reference)["step"] // 2 + 1, process)
        kill_9(process)
    assert show(run)["status"] == "interrupted"
    tiny.toolkit("resume", "run", *after.split(), cwd=tmp_path)
    assert show(run)["attempts"][1]["from_step"] > 0
    assert_same_run(run, reference)
    assert files_of(run / "output") == files_of(reference / "output") != {}


@pytest.mark.long
def test_the_two_encodings_of_a_pose_differ(once):
    assert show(NARF.reference(once))["digest"] != show(SNARF.reference(once))["digest"]
