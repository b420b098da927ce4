import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from toolkit import ToolkitError
from toolkit.launcher import infiniband
from toolkit.launcher.cluster.environment import find_rank, first_host

SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"} | {
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}


def test_srun_across_machines():
    info = find_rank(SRUN)
    assert (info.rank, info.size, info.local_rank, info.host, info.one_node) == (5, 8, 1, "gpu07", False)
    assert find_rank(SRUN | {"SLURM_STEP_ID": "1"}).port != info.port


def test_torchrun_under_srun_decides():
    info = find_rank(SRUN | {"RANK": "9", "WORLD_SIZE": "16", "MASTER_ADDR": "a", "MASTER_PORT": "1"})
    assert (info.rank, info.size, info.host) == (9, 16, "a")


@pytest.mark.parametrize(
    "environment", [{}, {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, SRUN | {"SLURM_STEP_NUM_TASKS": "1"}]
)
def test_a_batch_shell_or_a_lone_task_starts_its_own_ranks(environment):
    assert find_rank(environment) is None


def test_half_a_description_is_refused():
    with pytest.raises(ToolkitError, match="MASTER_PORT"):
        find_rank({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "a"})


@pytest.mark.parametrize(("nodes", "first"), [("a", "a"), ("a,b[1-2]", "a"), ("r[2,4]n[01-09],c", "r2n01")])
def test_first_host(nodes, first):
    assert first_host(nodes) == first


def test_a_pty_shell_is_alone_but_the_steps_that_it_starts_are_not():
    shell = SRUN | {"SLURM_PTY_PORT": "40405", "SLURM_PROCID": "0"}
    assert find_rank(shell) is None
    controller, terminal = os.openpty()
    for stdin, is_alone in ((terminal, True), (subprocess.PIPE, False)):
        with subprocess.Popen(["sleep", "60"], stdin=stdin) as task:
            found = find_rank(shell | {"SLURM_TASK_PID": str(task.pid)})
            task.kill()
        assert (found is None) == is_alone
    os.close(controller), os.close(terminal)
    assert find_rank(shell | {"SLURM_TASK_PID": str(os.getpid())}).size == 8
    assert find_rank(shell | {"SLURM_PROCID": "1"}).size == 8


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        (["a 1", "a 2"], True),
        (["a 1", "b 1"], True),
        (["a 1", "a 1"], False),
        (["a 1", "b 1", "b 1"], False),
        (["a 1", "aa 1"], True),
    ],
)
def test_slices_of_one_card_do_not_use_nccl(places, expected, monkeypatch):
    from torch.distributed import HashStore

    from toolkit.parallel.joining import nccl_can_join

    store, machine = HashStore(), threading.local()
    monkeypatch.setattr(socket, "gethostname", lambda: machine.name[0])  # `a` and `aa` differ only in their boot ids
    monkeypatch.setattr("toolkit.parallel.joining.Path", lambda _: SimpleNamespace(read_text=lambda: machine.name))

    def ask(rank):
        machine.name, bus = places[rank].split()
        card = SimpleNamespace(uuid=f"MIG-{rank}", pci_domain_id=0, pci_bus_id=int(bus), pci_device_id=0)
        return nccl_can_join(store, rank, len(places), card)

    with ThreadPoolExecutor(len(places)) as ranks:
        assert list(ranks.map(ask, range(len(places)))) == [expected] * len(places)


def test_infiniband_that_cannot_be_used_is_named(tmp_path):
    assert infiniband.obstacle(tmp_path, "libabsent.so") is None
    (tmp_path / "sys/class/infiniband/mlx5_0").mkdir(parents=True)
    assert "/dev/infiniband is missing" in infiniband.obstacle(tmp_path, "libc.so.6")
    (tmp_path / "dev/infiniband/uverbs0").mkdir(parents=True)
    assert "Install libibverbs1 and ibverbs-providers" in infiniband.obstacle(tmp_path, "libabsent.so")
    assert infiniband.obstacle(tmp_path, "libc.so.6") is None
