"""Starting ranks, and every way in which they end."""

import os
import pty
import subprocess

import psutil
import pytest

from toolkit.record.provenance import hardware

from harness import FRESH, is_alive, refused, rows, show, started, toolkit, wait_until


def test_one_failed_rank_ends_the_rest_and_is_shown_once(project):
    done = toolkit("train", "tricky", "nproc=3", "run_dir=run", cwd=project, env={"FAULT": "raise 3 1"}, code=1)
    assert done.output.count("Traceback") == 1
    assert "Rank 1 failed" in done.stderr
    assert f'File "{project / "tricky.py"}"' in done.stderr
    assert "planted fault" in (project / "run" / "logs" / "rank1.log").read_text()
    summary = show(project / "run")
    assert (summary["status"], summary["attempts"][0]["error"]) == ("failed", "ValueError: planted fault")


def test_a_live_run_listens_on_loopback_alone_and_has_one_writer(project):
    arguments = ("train", "tricky", "nproc=2", "workers=1", "tensorboard=false", "run_dir=run")
    with started(*arguments, cwd=project, env={"FAULT": "hang 2 all"}) as process:
        wait_until(lambda: len(list(project.glob("run/output/hanging*"))) == 2, process)
        family = psutil.Process(process.pid).children(recursive=True)
        addresses = {each.laddr.ip for member in family for each in member.net_connections("inet")}
        assert addresses == {"127.0.0.1"}
        assert "Another process is running" in refused(*arguments, cwd=project)
        process.kill()
        wait_until(lambda: not any(map(is_alive, family)), seconds=10)
    assert len(family) == 5  # the ranks' parent, two ranks and their workers


def test_a_launcher_killed_during_start_up_leaves_nothing(project):
    with started("train", "tricky", "nproc=2", cwd=project, env=FRESH) as process:
        launcher, family = psutil.Process(process.pid), []
        wait_until(lambda: any(project.glob("runs/*/logs/launcher.log")), process)
        wait_until(lambda: family.extend(launcher.children()) or family, process)
    wait_until(lambda: not any(map(is_alive, family)), seconds=10)


@pytest.mark.skipif(bool(hardware.gpus()), reason="needs a machine without a GPU")
def test_an_absent_gpu_is_an_error(project):
    assert "device=cuda was asked for" in refused("train", "tricky", "device=cuda", cwd=project)
    assert not (project / "runs").exists()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("unseeded", "weights differ at the start"),
        ("benchmark", "cudnn.benchmark = True"),
        ("stray", "drew different random numbers in step 1"),
        ("lonely", "Rank 0 is at run.map over 3 items while rank 1 is at"),
    ],
)
def test_what_would_void_the_guarantee_stops_the_run(project, case, message):
    assert message in refused("train", "checks", f"case={case}", "nproc=2", cwd=project)


def test_debug_mode_stops_at_a_breakpoint_and_spares_the_real_folder(project):
    arguments = ("train", "checks", "--debug", "case=breakpoint", "nproc=3", "run_dir=real")
    done = toolkit(*arguments, cwd=project, input="p ('inside', step, run.world_size)\ncontinue\n")
    assert "('inside', 2, 1)" in done.stdout
    (run,) = project.glob("runs/checks-debug-*")
    assert [row["step"] for row in rows(run)] == [1, 2, 3]
    assert not (project / "real").exists()
    assert "debug run" in refused("resume", run, cwd=project)


def test_progress_is_a_bar_on_a_terminal(project):
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "40"], stdin=theirs, check=True)
    with started("train", "checks", cwd=project, stdout=theirs, stderr=theirs) as process:
        assert process.wait() == 0
    screen = os.read(ours, 2**16).decode()
    os.close(ours), os.close(theirs)
    assert "%|" in screen
    assert "Finished at step 6" in screen


def test_file_only_console(project):
    assert toolkit("train", "checks", "console=file", "run_dir=run", cwd=project).output == ""
    assert "step 6/6" in (project / "run" / "logs" / "launcher.log").read_text()
