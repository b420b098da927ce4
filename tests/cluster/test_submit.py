"""The batch scripts themselves. tests/slurm runs one."""

import subprocess

import pytest

from harness import refused, show, toolkit


def test_a_sweep_gets_a_frozen_run_and_a_script_for_each_point(project):
    said = toolkit(
        "submit", "-m", "tricky", "seed=0,1", "--print", "--ntasks=4", "--sbatch", "mail-type=END", cwd=project
    ).stdout
    runs = list(project.glob("runs/tricky-*"))
    assert len(runs) == said.count('#SBATCH --ntasks="4"\n#SBATCH --mail-type="END"') == 2
    for run in runs:
        assert (show(run)["status"], (run / "source" / "project" / "tricky.py").exists()) == ("interrupted", True)
        subprocess.run(["bash", "-n", run / "cfgs" / "job.sbatch"], check=True)


@pytest.mark.parametrize(
    ("runtime", "expected"), [("pyxis", " '--container-image=/"), ("apptainer", " apptainer exec --nv ")]
)
def test_a_job_can_run_in_an_image(project, runtime, expected):
    (project / "lab.sqsh").touch()
    said = toolkit("submit", "tricky", "--print", "--image=lab.sqsh", f"--runtime={runtime}", cwd=project).stdout
    assert expected in said
    assert f"{project}:{project}' " in said


def test_no_sbatch_is_a_clear_error(project):
    assert "login node" in refused("submit", "tricky", cwd=project, env={"PATH": ""})


def test_a_prepared_run_keeps_its_config_and_gets_a_task_for_each_gpu(project):
    arguments = ("submit", "tricky", "--print", "run_dir=run", "--gpus-per-node=h100:8")
    assert '--ntasks-per-node="8"' in toolkit(*arguments, cwd=project).stdout
    assert "another experiment" in refused(*arguments, "lr=2", cwd=project)
    assert "one rank count" in refused(*arguments, "backend=ddp", "--nodes=1-4", cwd=project)
