"""Two torchrun nodes, each in a network namespace of its own that reaches only the other."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness import assert_same_run, is_alive, show, wait_until

ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2"}
pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True)


@pytest.fixture
def machines():
    names = {node: f"toolkit{os.getpid()}{node}" for node in ADDRESSES}
    try:
        if refusal := "".join(ip("netns", "add", name).stderr for name in names.values()):
            pytest.skip(f"cannot make network namespaces: {refusal}")
        ip(
            "-n", names["a"], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names["b"]
        ).check_returncode()
        for node, name in names.items():
            for command in (f"addr add {ADDRESSES[node]}/24 dev wire", "link set wire up", "link set lo up"):
                ip("-n", name, *command.split()).check_returncode()
        yield names
    finally:
        for name in names.values():
            ip("netns", "delete", name)


@contextlib.contextmanager
def node(machines, name, ranks, project, env):
    # Names that are their own addresses need no name server.
    on_machine = [
        "ip",
        "netns",
        "exec",
        machines[name],
        "unshare",
        "--uts",
        "sh",
        "-c",
        'hostname "$0" && exec "$@"',
        ADDRESSES[name],
    ]
    torchrun = [
        Path(sys.executable).with_name("torchrun"),
        "--nnodes=1:2",
        f"--nproc-per-node={ranks}",
        "--max-restarts=3",
    ]
    torchrun += [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={ADDRESSES['a']}:29400",
        "--rdzv-id=test",
        f"--local-addr={ADDRESSES[name]}",
    ]
    torchrun += [f"--rdzv-conf=is_host={int(name == 'a')},last_call_timeout=20,keep_alive_interval=3"]
    with (project.parent / f"{name}.log").open("w") as log:
        command = [*on_machine, *torchrun, "-m", "toolkit", "train", "tricky", "run_dir=run"]
        process = subprocess.Popen(command, cwd=project, env=os.environ | env, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.mark.long
def test_the_job_goes_on_with_fewer_ranks_after_a_node_is_killed(machines, project, reference):
    run, env = project / "run", {"FAULT": "hang 38 2", "FAULT_ONCE": str(project / ".struck")}
    with node(machines, "a", 2, project, env) as first, node(machines, "b", 1, project, env) as second:
        wait_until(lambda: (run / "output" / "hanging2").exists() or first.poll() is not None)
        workers = psutil.Process(second.pid).children(recursive=True)
        second.kill()  # torchrun alone: its workers must notice
        wait_until(lambda: not any(map(is_alive, workers)), seconds=20)
        assert first.wait(400) == 0, (project.parent / "a.log").read_text()
    attempts = show(run)["attempts"]
    assert (attempts[0]["nproc"], attempts[-1]["nproc"], attempts[-1]["from_step"]) == (3, 2, 30)
    assert_same_run(run, reference)
