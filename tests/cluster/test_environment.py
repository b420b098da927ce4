import pytest

from toolkit import ToolkitError
from toolkit.launcher.cluster.environment import find_rank, first_host
from toolkit.launcher.cluster.slurm import Request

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


def test_an_option_cannot_add_a_line_to_the_batch_script():
    with pytest.raises(ToolkitError, match="no line break"):
        Request(["--partition=main\ntouch marker"])
