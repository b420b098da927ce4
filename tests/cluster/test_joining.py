"""Worlds that other launchers start."""

import base64
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from cluster.worlds import as_rank, free_port

from toolkit.launcher.cluster.environment import find_rank
from toolkit.launcher.cluster.heartbeat import Heartbeat
from toolkit.launcher.cluster.rendezvous import Rendezvous

from harness import TOOLKIT, assert_same_run, is_alive, needs_mount_namespaces, show, started, toolkit, wait_until

BIN = Path(sys.executable).parent
TWO_LOCAL_RANKS = "--world_info=" + base64.urlsafe_b64encode(b'{"localhost": [0, 1]}').decode()


def launch(*command, cwd, env=None):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
def test_an_elastic_restart_under_torchrun_finds_its_run(project, reference):
    env = {"FAULT": "SIGKILL 38 1", "FAULT_ONCE": str(project / ".struck")}
    torchrun = (
        BIN / "torchrun",
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    launch(*torchrun, "-m", "toolkit", "train", "tricky", cwd=project, env=env)
    (run,) = project.glob("runs/tricky-*")
    assert [(each["nproc"], each["from_step"]) for each in show(run)["attempts"]] == [(2, 0), (2, 30)]
    assert_same_run(run, reference)


@pytest.mark.long
def test_the_deepspeed_launcher_and_its_local_rank_argument(project, reference):
    command = (sys.executable, "-m", "deepspeed.launcher.launch", TWO_LOCAL_RANKS)
    launch(
        *command, f"--master_port={free_port()}", "--module", "toolkit", "train", "tricky", "run_dir=run", cwd=project
    )
    assert show(project / "run")["attempts"][0]["nproc"] == 2
    assert_same_run(project / "run", reference)


@pytest.mark.long
def test_accelerate_launches_a_script_that_calls_toolkit_launch(project):
    (project / "script.py").write_text(
        "import toolkit\ndef main(run):\n    return run.map(lambda _: run.rank, range(2))\n"
        "if __name__ == '__main__':\n    print('got', toolkit.launch(main, {'device': 'cpu'}))\n"
    )
    options = ("--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}")
    assert launch(BIN / "accelerate", "launch", *options, "script.py", cwd=project).count("got [0, 1]") == 2
    assert len(list(project.glob("runs/script-*"))) == 1


def test_two_ranks_that_were_started_by_hand_give_the_one_process_digest(project, short_reference):
    arguments, port = ("train", "tricky", "steps=40", "run_dir=run"), free_port()
    with started(*arguments, cwd=project, env=as_rank(1, port)) as second:
        assert "on 2 ranks" in toolkit(*arguments, cwd=project, env=as_rank(0, port)).stdout
        assert second.wait(120) == 0
    assert_same_run(project / "run", short_reference)


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_a_stop_through_another_launcher_saves_and_names_its_time_limit(project, launcher):
    run, gate, port = project / "run", project / ".gate", free_port()
    command = {
        "torchrun": [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"],
        "deepspeed": [sys.executable, "-m", "deepspeed.launcher.launch", TWO_LOCAL_RANKS, f"--master_port={port}"],
    }[launcher] + ["--module", "toolkit", "train", "tricky", "run_dir=run"]
    env = os.environ | {"FAULT": "wait 38 0", "FAULT_ONCE": str(gate), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600"}
    with subprocess.Popen(command, cwd=project, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until(gate.exists, process)
        finally:
            process.terminate()
        wait_until(lambda: "Stopping" in (run / "logs" / "launcher.log").read_text(), process)
        if launcher == "torchrun":
            time.sleep(35)  # past its default limit
        gate.write_text("open")
        said = process.communicate(timeout=120)[0]
    assert f"kills the ranks after {600 if launcher == 'torchrun' else 30} seconds" in said
    assert (show(run)["status"], show(run)["checkpoints"][-1]) == ("interrupted", 38)


def test_ranks_that_start_apart_agree_on_one_folder_and_listen_on_loopback(project):
    arguments, port = ("train", "tricky", "run_dir=at-${now:%H%M%S}"), free_port()
    with started(*arguments, cwd=project, env=as_rank(1, port) | {"FAULT": "hang 3 1"}) as second:
        time.sleep(2)
        with started(*arguments, cwd=project, env=as_rank(0, port)) as first:
            wait_until(lambda: any(project.glob("at-*/output/hanging1")), first)
            family = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
            addresses = {each.laddr.ip for member in family for each in member.net_connections("inet")}
            assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
            ranks = psutil.Process(second.pid).children(recursive=True)
            ranks[-1].kill()
            assert (first.wait(120), second.wait(120)) == (1, 1)
            assert "Rank 1 was killed by signal 9" in first.stdout.read()
            assert not any(map(is_alive, ranks))
    (run,) = project.glob("at-*")
    assert show(run)["status"] == "failed"


def test_ranks_that_differ_are_refused(project, tmp_path):
    other, port = shutil.copytree(project, tmp_path / "other"), free_port()
    with (other / "tricky.py").open("a") as source:
        source.write("# an older checkout\n")
    (tmp_path / "site" / "numpy-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "site" / "numpy-1.0.dist-info" / "METADATA").write_text("Name: numpy\nVersion: 1.0\n")
    with (
        started("train", "tricky", cwd=project, env=as_rank(0, port)) as first,
        started(
            "train", "tricky", "lr=0.5", cwd=other, env=as_rank(1, port) | {"PYTHONPATH": str(tmp_path / "site")}
        ) as second,
    ):
        assert (first.wait(200), second.wait(200)) == (2, 2)
        assert "Rank 1 differs from rank 0 (config: lr; code: project/tricky.py; numpy: was" in first.stdout.read()
    assert not (project / "runs").exists()


@pytest.mark.long
@needs_mount_namespaces
def test_a_run_folder_that_ranks_do_not_share_is_refused(project):
    (project / "disk").mkdir()
    arguments, port = ("train", "tricky", "run_dir=disk/deep/run"), free_port()
    on_its_own_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none disk && exec "$@"', "-", *TOOLKIT, *arguments]
    with started(*arguments, cwd=project, env=as_rank(0, port)) as first:
        assert (
            subprocess.run(on_its_own_disk, cwd=project, env=os.environ | as_rank(1, port), timeout=300).returncode == 2
        )
        assert "does not see rank 0's folder" in first.stdout.read()


def test_a_job_that_was_suspended_for_an_hour_misses_no_launcher(monkeypatch):
    world = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    heartbeat = Heartbeat(Rendezvous(find_rank(world | {"MASTER_PORT": str(free_port())})), "/1")
    assert heartbeat.trouble() is None
    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600)
    assert heartbeat.trouble() is None
    heartbeat.stop()
