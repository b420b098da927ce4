"""Worlds that other launchers start."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from harness import TOOLKIT, assert_same_run, is_alive, needs_mount_namespaces, show, started, wait_until

BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def seat(rank, port, size=2):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    return {name: str(number) for name, number in numbers.items()} | {"MASTER_ADDR": "127.0.0.1"}


def launch(*command, cwd, env=None):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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


def test_the_deepspeed_launcher_and_its_local_rank_argument(project, reference):
    command = (
        sys.executable,
        "-m",
        "deepspeed.launcher.launch",
        "--world_info=eyJsb2NhbGhvc3QiOiBbMCwgMV19",
    )  # localhost: 0, 1
    launch(
        *command, f"--master_port={free_port()}", "--module", "toolkit", "train", "tricky", "run_dir=run", cwd=project
    )
    assert show(project / "run")["attempts"][0]["nproc"] == 2
    assert_same_run(project / "run", reference)


def test_accelerate_launches_a_script_that_calls_toolkit_launch(project):
    (project / "script.py").write_text(
        "import toolkit\ndef main(run):\n    return run.map(lambda _: run.rank, range(2))\n"
        "if __name__ == '__main__':\n    print('got', toolkit.launch(main, {'device': 'cpu'}))\n"
    )
    options = ("--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}")
    assert launch(BIN / "accelerate", "launch", *options, "script.py", cwd=project).count("got [0, 1]") == 2
    assert len(list(project.glob("runs/script-*"))) == 1


def test_ranks_that_start_apart_agree_on_one_folder_and_listen_on_loopback(project):
    arguments, port = ("train", "tricky", "run_dir=at-${now:%H%M%S}"), free_port()
    with started(*arguments, cwd=project, env=seat(1, port) | {"FAULT": "hang 3 1"}) as second:
        time.sleep(2)
        with started(*arguments, cwd=project, env=seat(0, port)) as first:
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
        started("train", "tricky", cwd=project, env=seat(0, port)) as first,
        started(
            "train", "tricky", "lr=0.5", cwd=other, env=seat(1, port) | {"PYTHONPATH": str(tmp_path / "site")}
        ) as second,
    ):
        assert (first.wait(200), second.wait(200)) == (2, 2)
        assert "Rank 1 differs from rank 0 (config: lr; code: project/tricky.py; numpy: was" in first.stdout.read()
    assert not (project / "runs").exists()


@needs_mount_namespaces
def test_a_run_folder_that_ranks_do_not_share_is_refused(project):
    (project / "disk").mkdir()
    arguments, port = ("train", "tricky", "run_dir=disk/deep/run"), free_port()
    on_its_own_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none disk && exec "$@"', "-", *TOOLKIT, *arguments]
    with started(*arguments, cwd=project, env=seat(0, port)) as first:
        assert subprocess.run(on_its_own_disk, cwd=project, env=os.environ | seat(1, port), timeout=300).returncode == 2
        assert "does not see rank 0's folder" in first.stdout.read()
