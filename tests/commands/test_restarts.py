"""Under `max_restarts`, new ranks are forks of a process that has kept torch imported."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from cluster.worlds import as_rank, free_port
from trackers.stored import logged, wandb_history

from toolkit.record.folder import LOCK
from toolkit.record.lock import is_held

import simulated
from harness import FRESH, assert_same_run, is_alive, rows, show, started, toolkit, wait_until

pytestmark = pytest.mark.long
# Each attempt starts a process that ignores SIGTERM, and waits at step 15 until the test lets it go on.
WAITING = """
import json, os, subprocess, time, psutil, tricky

def wait(run, moment):
    notes = os.environ["NOTES"]
    if moment == 15 and not os.access(f"{notes}/go", os.F_OK):
        child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
        parent = psutil.Process().parent()
        print("pids", json.dumps([os.getpid(), child.pid, parent.pid, parent.ppid()]), flush=True)
        while not os.access(f"{notes}/go", os.F_OK):
            time.sleep(0.05)

def main(run):
    tricky.misbehave = wait
    tricky.main(run)
"""
STARTS_THE_DRIVER = """
import ctypes, sys

if "--warm" in sys.orig_argv:
    start = lambda event, what: event == "import" and what[0] == "torch" and ctypes.CDLL("libcuda.so.1").cuInit(0)
    sys.addaudithook(start)
"""
TRAIN = ("train", "tricky", "steps=40", "nproc=2", "max_restarts=3", "run_dir=run")


class Attempt:
    """The processes of the run's attempt of this number, once both of its ranks wait."""

    def __init__(self, project, number, launcher):
        def told():
            logs = sorted(project.glob("run/logs/rank*.log"))
            lines = ([line for line in log.read_text().splitlines() if line.startswith("pids")] for log in logs)
            return [json.loads(each[number - 1].removeprefix("pids")) for each in lines if len(each) >= number]

        wait_until(lambda: len(told()) == 2, launcher)
        self.ranks, self.children, (self.parent, _), (self.warm, _) = (
            list(map(psutil.Process, each)) for each in zip(*told(), strict=True)
        )
        self.own = [*self.ranks, *self.children, self.parent]


@pytest.fixture
def waiting(project, tmp_path):
    (project / "waiting.py").write_text(WAITING)
    with started(*TRAIN, "entry=waiting.main", cwd=project, env=FRESH | {"NOTES": str(tmp_path)}) as launcher:
        yield launcher


def test_restarts_share_a_warm_parent_and_leave_nothing_behind(waiting, project, short_reference, tmp_path):
    first = Attempt(project, 1, waiting)
    assert first.warm.ppid() == waiting.pid
    descriptors = first.warm.num_fds()
    first.ranks[1].kill()
    second = Attempt(project, 2, waiting)
    assert not any(each.is_running() for each in first.own)
    second.parent.kill()
    third = Attempt(project, 3, waiting)
    assert not any(each.is_running() for each in second.own)
    assert first.warm == second.warm == third.warm
    assert (third.warm.num_fds(), is_held(project / "run" / LOCK)) == (descriptors, True)
    third.warm.kill()
    fourth = Attempt(project, 4, waiting)
    assert not any(map(is_alive, third.own))
    (tmp_path / "go").touch()
    assert waiting.wait(300) == 0
    wait_until(lambda: not any(map(is_alive, [*fourth.own, fourth.warm])), seconds=10)
    assert_same_run(project / "run", short_reference)


def test_a_killed_launcher_takes_restarted_ranks_and_the_warm_parent_with_it(waiting, project):
    Attempt(project, 1, waiting).ranks[0].kill()
    second = Attempt(project, 2, waiting)
    assert any(each.path.endswith(LOCK) and not each.flags & os.O_PATH for each in second.ranks[1].open_files())
    waiting.kill()
    wait_until(lambda: not any(map(is_alive, [*second.own, second.warm])), seconds=10)


@pytest.mark.parametrize("to_all", [False, True])
def test_restarted_ranks_save_and_stop_on_a_signal(waiting, project, tmp_path, to_all):
    Attempt(project, 1, waiting).ranks[0].kill()
    second = Attempt(project, 2, waiting)
    for each in [waiting, *([second.warm, *second.own] if to_all else [])]:
        each.send_signal(signal.SIGTERM)
    wait_until(lambda: "Stopping" in (project / "run" / "logs" / "launcher.log").read_text(), waiting)
    (tmp_path / "go").touch()
    assert waiting.wait(300) == 75
    summary = show(project / "run")
    assert 15 <= summary["checkpoints"][-1] == summary["step"] < 40
    assert len(summary["attempts"]) == 2


def test_each_launcher_of_a_joined_world_keeps_a_warm_parent(project, short_reference, tmp_path):
    (project / "waiting.py").write_text(WAITING)
    arguments, port, env = (*TRAIN, "entry=waiting.main"), free_port(), {"NOTES": str(tmp_path)}
    with (
        started(*arguments, cwd=project, env=env | as_rank(0, port)) as leader,
        started(*arguments, cwd=project, env=env | as_rank(1, port)) as follower,
    ):
        first = Attempt(project, 1, leader)
        warm = [each.parent().parent() for each in first.ranks]
        first.ranks[1].kill()
        assert [each.parent().parent() for each in Attempt(project, 2, leader).ranks] == warm
        assert [each.ppid() for each in warm] == [leader.pid, follower.pid]
        assert not any(each.is_running() for each in first.own)
        (tmp_path / "go").touch()
        assert (leader.wait(300), follower.wait(300)) == (0, 0)
    assert_same_run(project / "run", short_reference)


def test_ranks_on_gpus_restart_to_the_same_bits(project):
    cards, fault = FRESH | simulated.environment(2), {"FAULT": "SIGKILL 18 1", "FAULT_ONCE": str(project / ".struck")}
    assert "Restart 1 of 3" in toolkit(*TRAIN, "device=cuda", cwd=project, env=cards | fault).output
    toolkit("train", "tricky", "steps=40", "nproc=1", "device=cuda", "run_dir=straight", cwd=project, env=cards)
    assert_same_run(project / "run", project / "straight")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_no_rank_is_forked_from_a_process_in_which_an_import_has_started_the_driver(project, tmp_path):
    driver = Path(__file__).parents[1] / "kernels" / "programs" / "driver.c"
    (site := tmp_path / "site").mkdir()
    subprocess.run(["cc", "-shared", "-fPIC", "-o", site / "libcuda.so.1", driver], check=True)
    (site / "sitecustomize.py").write_text(STARTS_THE_DRIVER)
    (project / "asking.py").write_text("import sys\ndef main(run):\n    return sys.orig_argv\n")
    env = FRESH | {"PYTHONPATH": str(site), "LD_LIBRARY_PATH": str(site), "DRIVER_LOG": str(tmp_path / "log")}
    toolkit(*TRAIN, "entry=asking.main", "nproc=1", cwd=project, env=env)
    command = json.loads((project / "run" / "result.json").read_text())
    assert "--warm" in command
    assert "toolkit.rank" not in command, "the warm parent has started again, with nothing to import"


@pytest.mark.parametrize("gives_up", [False, True])
def test_the_trackers_end_with_each_row_once(project, gives_up):
    fault = {"FAULT": "SIGKILL 18 1"} | ({} if gives_up else {"FAULT_ONCE": str(project / ".struck")})
    done = toolkit(*TRAIN, "max_restarts=1", "wandb.mode=offline", cwd=project, env=fault, code=int(gives_up))
    assert "incomplete" not in done.output
    assert [logged(row) for row in wandb_history(project / "run")] == rows(project / "run")
