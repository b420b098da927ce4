import signal

import pytest

from toolkit import ToolkitError, find_runs
from toolkit.commands.side_by_side import shares_for
from toolkit.config.compose import compose
from toolkit.record.provenance import hardware

from harness import refused, rows, show, started, toolkit, wait_until

SWEEP = ("train", "-m", "heir.yaml", "lr=0.05,0.001,0.01")


def digests(folder):
    return {run.config["lr"]: run.digest for run in find_runs(folder)}


def test_a_failure_loses_no_other_run_and_the_best_comes_first(project, parent):
    done = toolkit(*SWEEP, "--jobs", 2, "run_dir=sweep", cwd=project, env={"FAIL": "1"}, code=1)
    assert "planted fault" in done.stderr
    assert "[lr=0.01] Finished at step 12" in done.stdout
    assert "[2/3] lr=0.001: failed" in done.stdout
    assert digests(project / "sweep")[0.05] == show(parent)["digest"]
    assert [line.split()[:4] for line in done.stdout.splitlines()[-4:]] == [
        ["setting", "runs", "best", "val/loss"],
        ["lr=0.01", "1", "0.01", "4"],
        ["lr=0.05", "1", "0.05", "4"],
        ["lr=0.001", "0", "-", "-"],
    ]


@pytest.mark.long
def test_ctrl_c_saves_all_and_the_digests_are_those_of_one_at_a_time(project):
    sweep = (*SWEEP, "steps=200", "checkpoint.every=null")
    with started(*sweep, "--jobs", 2, "run_dir=both", cwd=project, env={"PAUSE": "0.5"}) as process:
        wait_until(lambda: sum(len(rows(each)) > 4 for each in project.glob("both/*")) == 2, process)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 75
    stopped = find_runs(project / "both")
    assert [(run.status, run.checkpoints[-1]) for run in stopped] == [("interrupted", run.step) for run in stopped]
    assert len(stopped) == 2
    toolkit(*sweep, "--jobs", 3, "run_dir=both", cwd=project)
    toolkit(*sweep, "run_dir=single", cwd=project)
    assert digests(project / "both") == digests(project / "single")


@pytest.mark.long
def test_a_sweep_from_the_latest_run_keeps_its_parent(project, parent):
    for _ in range(2):
        toolkit("train", "-m", "heir.yaml", "init_from=latest", "seed=1,2", "--jobs", 2, cwd=project)
    parent_id = show(parent)["id"]
    assert [run.folder.read_manifest().parent.id for run in find_runs(project / "runs")[1:]] == [parent_id] * 2


def test_jobs_needs_a_sweep(project):
    assert "needs -m" in refused("train", "heir.yaml", "--jobs", 2, cwd=project)
    assert "from 1 up" in refused(*SWEEP, "--jobs", 0, cwd=project)


def test_a_share_never_changes_the_bits_of_a_repeatable_run(project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setattr(hardware, "gpus", lambda: ["H100"] * 4)
    monkeypatch.setattr(hardware, "torch_build", lambda: {"cuda": "13.0"})

    def shares(*overrides):
        return [each.gpus for each in shares_for([compose("heir.yaml", ["device=cuda", *overrides]).config], 2)]

    assert shares("nproc=auto") == shares("backend=ddp", "nproc=2") == [(0, 1), (2, 3)]
    with pytest.raises(ToolkitError, match="such as nproc=2"):
        shares("backend=ddp", "nproc=auto")
    with pytest.raises(ToolkitError, match="nproc=3 needs as many GPUs"):
        shares("nproc=3")
