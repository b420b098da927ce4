"""Against a real Slurm. These submit jobs, so they run only where SLURM_CONF names a cluster called `test`."""

import os
import re
import shlex
import subprocess
import time

import pytest
from cluster.worlds import needs_slurm
from manual.lines import follow, pages_that_need

from harness import TOOLKIT, assert_same_run, show, toolkit, wait_until

pytestmark = [needs_slurm, pytest.mark.long]


def slurm(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def state(job):
    return slurm("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")


def test_srun_gives_the_one_process_digest(project, reference):
    said = slurm("srun", "-n3", *TOOLKIT, "train", "tricky", cwd=project)
    (run,) = project.glob("runs/tricky-*")
    assert said.count("on 3 ranks") == 1
    assert_same_run(run, reference)


def test_a_pty_shell_trains_alone_and_its_own_srun_joins(project):
    train = f"{shlex.join(TOOLKIT)} train tricky steps=2 nproc=1"
    controller, terminal = os.openpty()
    with subprocess.Popen(
        ["srun", "-n3", "--pty", "bash", "--norc"], cwd=project, stdin=terminal, stdout=terminal
    ) as shell:
        os.write(controller, f"{train} run_dir=alone; srun --overlap -n2 {train} run_dir=joined; exit\n".encode())
        try:
            assert shell.wait(200) == 0
        finally:
            shell.kill()
    os.close(controller), os.close(terminal)
    assert [show(project / name)["attempts"][0]["nproc"] for name in ("alone", "joined")] == [1, 2]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_job_that_is_submitted_from_inside_another_runs(project, by_hand):
    submit = f"{shlex.join(TOOLKIT)} submit tricky steps=2 run_dir=run --ntasks=2 --mem=200M"
    command = f"{submit} --print && sbatch run/cfgs/job.sbatch" if by_hand else submit
    job = re.findall(r"job (\d+)", slurm("srun", "--mem-per-cpu=100M", "bash", "-c", command, cwd=project))[-1]
    wait_until(lambda: state(job) in ("COMPLETED", "FAILED"))
    assert show(project / "run")["status"] == "finished", (project / "run/logs/slurm.log").read_text()


def test_a_submitted_job_is_signalled_requeued_and_returns_on_fewer_tasks(project, reference):
    run, gate = project / "50% $(run)", project / ".gate"
    env = {"FAULT": "wait 38 0", "FAULT_ONCE": str(gate)}
    said = toolkit(
        "submit", "tricky", f"run_dir={run.name}", "--ntasks=3", "--time=30", "--sbatch=hold", cwd=project, env=env
    ).stdout
    job = re.search(r"job (\d+)", said)[1]
    assert "nothing to submit" in toolkit("submit", "tricky", f"run_dir={run.name}", cwd=project).stderr
    (project / "tricky.py").write_text("raise SystemError('edited while queued')")
    slurm("scontrol", "release", job)
    wait_until(lambda: gate.exists() or state(job) == "FAILED")
    named = re.search(r'--signal="B:(\w+)@', (run / "cfgs" / "job.sbatch").read_text())[1]
    slurm("scancel", "--batch", f"--signal={named}", job)
    wait_until(lambda: "Stopping" in (run / "logs" / "launcher.log").read_text())
    gate.write_text("open")
    wait_until(lambda: state(job) in ("PENDING", "FAILED"))
    assert (state(job), show(run)["status"], show(run)["checkpoints"][-1]) == (
        "PENDING",
        "interrupted",
        show(run)["step"],
    )
    time.sleep(3)  # Slurm rejects a job that comes back within the second in which it ended
    slurm("scontrol", "update", f"JobId={job}", "NumTasks=2", "NumCPUs=2", "StartTime=now")
    wait_until(lambda: state(job) in ("COMPLETED", "FAILED"), seconds=400)
    assert state(job) == "COMPLETED", slurm("scontrol", "show", "job", job)
    assert [each["nproc"] for each in show(run)["attempts"][1:]] == [3, 2], (run / "logs" / "slurm.log").read_text()
    assert_same_run(run, reference)


@pytest.mark.parametrize("name", pages_that_need("slurm"))
def test_the_manuals_lines_run_and_their_jobs_finish(name, project, once):
    follow(name, "slurm", project, once)
    assert {show(path.parent)["status"] for path in project.glob("runs/*/manifest.json")} == {"finished"}


def test_a_job_gets_a_core_for_each_worker(project):
    said = toolkit("submit", "tricky", "steps=2", "workers=2", "run_dir=run", "--ntasks=2", cwd=project).stdout
    job = re.search(r"job (\d+)", said)[1]
    wait_until(lambda: state(job) in ("COMPLETED", "FAILED"))
    assert "NumCPUs=6 NumTasks=2 CPUs/Task=3" in slurm("scontrol", "show", "job", job)
    assert (show(project / "run")["status"], show(project / "run")["attempts"][-1]["nproc"]) == ("finished", 2)
