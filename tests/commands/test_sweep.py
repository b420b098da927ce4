import statistics

import pytest

from harness import long, refused, show, toolkit


@pytest.mark.parametrize("wandb", ["disabled", long("offline")])
def test_a_rerun_skips_the_finished_and_resumes_the_rest(project, wandb):
    sweep = ("train", "-m", "tricky", "steps=12", "nproc=1", "lr=1e-2,3e-3", "seed=0,1", f"wandb.mode={wandb}")
    toolkit("train", "tricky", "steps=12", "nproc=1", "lr=1e-2", "seed=0", cwd=project)
    toolkit(*sweep, cwd=project, env={"FAULT": "SIGTERM 7 0"}, code=75)
    assert len(list(project.glob("runs/tricky-*"))) == 2
    said = toolkit(*sweep, cwd=project).stdout
    runs = sorted(map(show, project.glob("runs/tricky-*")), key=lambda run: run["created"])
    assert [[attempt["from_step"] for attempt in run["attempts"]] for run in runs] == [[0], [0, 7], [0], [0]]
    mirrored = {path.stem.removeprefix("run-") for path in project.glob("runs/*/wandb/**/*.wandb")}
    assert mirrored == {run["id"] for run in runs[1:] if wandb == "offline"}
    losses = [run["metrics"]["final/loss"] for run in runs[2:]]
    assert said.splitlines()[-1].split()[:5] == [
        "lr=0.003",
        "2",
        f"{statistics.mean(losses):.5g}",
        "±",
        f"{statistics.stdev(losses):.2g}",
    ]


def test_a_result_of_other_data_or_code_is_not_reused(project):
    (project / "set").mkdir()
    (project / "set/a.txt").write_text("1")
    arguments = ("checks", "nproc=1", "+data.root=set")
    toolkit("train", "-m", *arguments, "run_dir=runs", cwd=project)
    (run,) = project.glob("runs/checks-*")
    (project / "tricky.py").write_text("# never imported")
    assert "finished already" in toolkit("train", "-m", *arguments, cwd=project).stderr

    (project / "set/a.txt").write_text("2")
    assert "data, changed: set/a.txt" in refused("train", *arguments, f"run_dir={run}", cwd=project)
    assert "data, changed: set/a.txt" in toolkit("resume", run, cwd=project).stderr
    stale = toolkit("train", "-m", *arguments, "run_dir=runs", cwd=project, code=2)
    assert "data, changed: set/a.txt" in stale.stderr
    assert stale.stdout.splitlines()[-1].split() == ["all", "0"]

    (project / "set/a.txt").write_text("1")
    (project / "checks.py").write_text((project / "checks.py").read_text().replace("params, 0.1", "params, 0.2"))
    assert "code, edited: checks.py" in refused("train", *arguments, "--resume", cwd=project)
    assert "code, edited: checks.py). Training anew." in toolkit("train", "-m", *arguments, cwd=project).stdout
    assert len({show(each)["digest"] for each in project.glob("runs/checks-*")}) == 2


def test_a_bad_point_is_refused_before_any_run_starts(project):
    assert "does not divide" in refused("train", "-m", "tricky", "micro_batch_size=4,5", cwd=project)
    assert "more than 1000 runs" in refused("train", "-m", "tricky", "seed=range(0,1000000000)", cwd=project)
    assert not (project / "runs").exists()
