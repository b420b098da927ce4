"""Two torchrun nodes, each in a network namespace of its own that reaches only the other."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from cluster.traffic import crossed, on_the_wire, ring_all_reduce

from harness import assert_same_run, is_alive, show, toolkit, wait_until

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
def node(machines, name, ranks, project, env, experiment=("tricky",), nodes="1:2"):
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
        f"--nnodes={nodes}",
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
        command = [*on_machine, *torchrun, "-m", "toolkit", "train", *experiment, "run_dir=run"]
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


@pytest.mark.long
@pytest.mark.parametrize("backend", ["exact", "fsdp"])
def test_the_wire_between_two_machines_of_four_ranks_carries_what_a_ring_would(machines, programs, tmp_path, backend):
    project, experiment = shutil.copytree(programs, tmp_path / "project"), ("crossing.yaml", "layers=12", "width=768")
    run, job = project / "run", (project, {}, (*experiment, f"backend={backend}"), "2")
    with node(machines, "a", 4, *job) as first, node(machines, "b", 4, *job) as second:
        assert (first.wait(900), second.wait(60)) == (0, 0), (tmp_path / "a.log").read_text()
    print(f"Gradients' worth in a step: {on_the_wire(run):.3f} on the wire, and {crossed(run):.3f} by the ranks' count")
    # The wire also carries TCP's headers, and the ranks' small messages.
    assert on_the_wire(run) == pytest.approx(crossed(run), rel=0.1)
    assert on_the_wire(run) <= 1.2 * ring_all_reduce(2, 8)
    toolkit("train", *experiment, "nproc=1", "run_dir=alone", cwd=project)
    assert_same_run(run, project / "alone")
