import pytest

from toolkit import ToolkitError
from toolkit.launcher.cluster.seat import find_seat, first_host
from toolkit.launcher.cluster.slurm import Request

SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"} | {
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}


def test_srun_across_machines():
    seat = find_seat(SRUN)
    assert (seat.rank, seat.size, seat.local_rank, seat.host, seat.one_machine) == (5, 8, 1, "gpu07", False)
    assert find_seat(SRUN | {"SLURM_STEP_ID": "1"}).port != seat.port


def test_torchrun_under_srun_decides():
    seat = find_seat(SRUN | {"RANK": "9", "WORLD_SIZE": "16", "MASTER_ADDR": "a", "MASTER_PORT": "1"})
    assert (seat.rank, seat.size, seat.host) == (9, 16, "a")


@pytest.mark.parametrize(
    "environment", [{}, {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, SRUN | {"SLURM_STEP_NUM_TASKS": "1"}]
)
def test_a_batch_shell_or_a_lone_task_starts_its_own_ranks(environment):
    assert find_seat(environment) is None


def test_half_a_description_is_refused():
    with pytest.raises(ToolkitError, match="MASTER_PORT"):
        find_seat({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "a"})


@pytest.mark.parametrize(("nodes", "first"), [("a", "a"), ("a,b[1-2]", "a"), ("r[2,4]n[01-09],c", "r2n01")])
def test_first_host(nodes, first):
    assert first_host(nodes) == first


def test_an_option_cannot_add_a_line_to_the_batch_script():
    with pytest.raises(ToolkitError, match="no line break"):
        Request(["--partition=main\ntouch marker"])
