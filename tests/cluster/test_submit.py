"""The batch scripts themselves. tests/slurm runs one."""

import re
import subprocess

import pytest

from toolkit import ToolkitError
from toolkit.cli.main import main
from toolkit.config.toolkit_keys import ToolkitKeys
from toolkit.launcher.cluster.slurm import Request, batch_script, without_this_job
from toolkit.launcher.cores import Allowance, shortage

import simulated
from harness import show, toolkit


@pytest.fixture
def submit(project, monkeypatch, capsys):
    """What the command prints. It starts no rank, so it runs in this process."""
    monkeypatch.chdir(project)

    def run(*arguments, code=0):
        assert main(["submit", *arguments]) == code
        return capsys.readouterr()[bool(code)]

    return run


def script_for(folder, *options, **keys):
    return batch_script("name", ToolkitKeys(**keys), folder, folder, [], Request(list(options)))


def test_a_sweep_gets_a_frozen_run_and_a_script_for_each_point(project, submit):
    said = submit("-m", "tricky", "seed=0,1", "--print", "--ntasks=4", "--sbatch", "mail-type=END")
    runs = list(project.glob("runs/tricky-*"))
    assert len(runs) == said.count('#SBATCH --ntasks="4"\n#SBATCH --mail-type="END"') == 2
    for run in runs:
        assert (show(run)["status"], (run / "source" / "project" / "tricky.py").exists()) == ("interrupted", True)
        subprocess.run(["bash", "-n", run / "cfgs" / "job.sbatch"], check=True)


@pytest.mark.parametrize(
    ("runtime", "expected"), [("pyxis", " '--container-image=/"), ("apptainer", " apptainer exec --nv ")]
)
def test_a_job_can_run_in_an_image(project, submit, runtime, expected):
    (project / "lab.sqsh").touch()
    said = submit("tricky", "--print", "--image=lab.sqsh", f"--runtime={runtime}")
    assert expected in said
    assert f"{project}:{project}' " in said


def test_no_sbatch_is_a_clear_error(submit, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "login node" in submit("tricky", code=2)


def test_a_prepared_run_keeps_its_config_and_gets_a_task_for_each_gpu(submit):
    arguments = ("tricky", "--print", "run_dir=run", "--gpus-per-node=h100:8")
    assert '--ntasks-per-node="8"' in submit(*arguments)
    assert "another experiment" in submit(*arguments, "lr=2", code=2)
    assert "one rank count" in submit(*arguments, "backend=ddp", "--nodes=1-4", code=2)


def test_an_option_cannot_add_a_line_to_the_batch_script():
    with pytest.raises(ToolkitError, match="no line break"):
        Request(["--partition=main\ntouch marker"])


def test_a_folder_cannot_add_a_line_either(tmp_path):
    with pytest.raises(ToolkitError, match="another run_dir"):
        script_for(tmp_path / "a\ntouch marker")


@pytest.mark.parametrize("option", ["--sbatch=export=ALL,WANDB_API_KEY=hush1234", "--image=docker://a:hush1234@hub/x"])
def test_a_secret_stays_out_of_the_batch_script(project, submit, option):
    said = submit("tricky", "--print", option, code=2)
    assert "holds a secret" in said
    assert "hush1234" not in said
    assert not list(project.glob("runs/*"))


def test_a_time_limit_must_leave_time_to_train():
    for limit in ("2", "1:30", "0:02:00", "0-0:1"):
        with pytest.raises(ToolkitError, match="requeue itself for ever"):
            Request([f"--time={limit}"])
    for limit in ("3", "2:01", "1:00:00", "0-1", "1-0", "0", "UNLIMITED"):
        assert Request([f"--time={limit}"]).values() == {"time": limit}


@pytest.mark.parametrize(
    ("options", "tasks"),
    [
        ("--gres=gpu:a100:4,lscratch:100", "ntasks-per-node=4"),
        ("--gres=gpu:4,tmpfs:10G", "ntasks-per-node=4"),
        ("--gres=gpumem:20,gres/gpu:2080:3", "ntasks-per-node=3"),
        ("--gres=gpu:a100:2,gpu:1g.10gb:3", "ntasks-per-node=5"),
        ("--gres=gpu", "ntasks-per-node=1"),
        ("--gres=gpu:a100", "ntasks-per-node=1"),
        ("--gres=lscratch:100", ""),
        ("--gpus=8", "ntasks=8"),
        ("--gpus=a100:8 --nodes=2", "ntasks=8"),
        ("--gpus=8 --gpus-per-node=4", "ntasks-per-node=4"),
        ("--gres=gpu:4 --ntasks=2", "ntasks=2"),
    ],
)
def test_there_is_a_task_for_each_gpu(tmp_path, options, tasks):
    found = re.findall(r"#SBATCH --(ntasks.*)", script_for(tmp_path, *options.split()).replace('"', ""))
    assert found == tasks.split()


@pytest.mark.parametrize(
    ("options", "keys", "cores"),
    [
        ("--gpus-per-node=8", {}, "2"),
        ("--gpus=8", {"workers": 4, "threads": 2, "nproc": 8}, "7"),
        ("--ntasks=4", {}, ""),
        ("--nodes=2", {"workers": 2, "nproc": 8}, "3"),
        ("", {"workers": 1, "nproc": 4}, "8"),
        ("--ntasks=1 --gres=gpu:a100:4", {"workers": 1}, "12"),
        ("--gpus=8 --cpus-per-task=1", {"workers": 4}, "1"),
        ("--gpus=8 --cpus-per-gpu=12", {}, ""),
        ("--ntasks=2 --tres-per-task=cpu=9,gres/gpu:1", {}, ""),
    ],
)
def test_a_task_gets_the_cores_that_its_ranks_need_unless_the_user_chooses(tmp_path, options, keys, cores):
    assert re.findall(r'--cpus-per-task="(.*)"', script_for(tmp_path, *options.split(), **keys)) == cores.split()


def test_too_few_cores_are_named_however_the_ranks_share_them():
    def said(*by_machine):
        return shortage(ToolkitKeys(workers=2), True, list(by_machine))

    bound, shared = [Allowance({*range(4 * rank, 4 * rank + 4)}, 4) for rank in range(2)], Allowance({*range(8)}, 8)
    assert said(bound, [shared] * 2) is None
    assert "has 2 of the 4 cores" in said(bound, [shared] * 4)
    assert "has 1 of the 4 cores" in said([Allowance({0}, 1), Allowance({1}, 1)], bound)
    assert "--cpus-per-task=4" in said([shared._replace(usable=3)])  # a container's quota


def test_a_run_on_gpus_says_once_that_it_has_too_few_cores(tmp_path):
    (tmp_path / "idle.py").write_text("def main(run): pass")
    (tmp_path / "idle.yaml").write_text("entry: idle.main")
    done = toolkit("train", "idle.yaml", "workers=256", cwd=tmp_path, env=simulated.environment(cards=2))
    assert done.output.count("of the 258 cores that it needs for threads=1, workers=256 and NCCL") == 1


@pytest.mark.parametrize(
    ("options", "is_unbound"),
    [
        ("--gpus-per-task=1 --ntasks=4", True),
        ("--tres-per-task=gres/gpu:1", True),
        ("--ntasks-per-gpu=1 --gpus=4", True),
        ("--gpus=4", True),
        ("--gpus-per-task=1 --gpu-bind=closest", False),
        ("--ntasks=4 --partition=gpu", False),
    ],
)
def test_each_task_sees_its_machines_gpus_unless_the_user_binds_them(tmp_path, options, is_unbound):
    assert bool(re.search(r"^srun .*--gpu-bind=none", script_for(tmp_path, *options.split()), re.M)) == is_unbound


def test_a_new_job_inherits_nothing_that_describes_the_submitters():
    stale = ["SLURM_JOB_ID", "SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SLURM_STEP_NUM_TASKS", "RANK", "MASTER_ADDR"]
    kept = ["SLURM_CONF", "SBATCH_ACCOUNT", "NCCL_DEBUG", "PATH"]
    assert list(without_this_job(dict.fromkeys(stale + kept, "1"))) == kept
    assert without_this_job({"SLURM_HINT": "nomultithread"}) == {"SLURM_HINT": "nomultithread"}
