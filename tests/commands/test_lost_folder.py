"""A run never writes into a folder that is no longer its own."""

import json
import shutil
import signal
import sys

import psutil
import pytest

from toolkit.launcher.plan import WARM

from harness import assert_same_run, files_of, is_alive, long, rows, show, started, toolkit, wait_until

PAUSING = """\
import os
import sys
import time
from pathlib import Path

import torch


def pause_at(moment):
    if os.environ.get("PAUSE_AT") == moment:
        Path(os.environ["SIGNS"], "paused").touch()
        while not Path(os.environ["SIGNS"], "go").exists():
            time.sleep(0.01)
        print("going on")


def pause_in_a_save(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".partial-4/digests.json"):
        pause_at("save")


def main(run):
    sys.addaudithook(pause_in_a_save)
    learner = run.learner("model", torch.nn.Linear(2, 1), lambda params: torch.optim.SGD(params, 0.1))
    data = run.loader(torch.randn(16, 2), batch_size=4)
    pause_at("set-up")
    for step in run.steps(12):
        for folder in (run.output_dir, Path(run.config.run_dir, "output")):
            (folder / "note.txt").write_text(f"seed {run.config.seed}, step {step}")
        run.log(learner.update(lambda model, x: model(x).square().mean(), next(data)))
        if step == 5:
            pause_at("step")
        while step == 5 and os.environ.get("PAUSE_AT") == "save" and not Path(os.environ["SIGNS"], "go").exists():
            time.sleep(0.01)
    pause_at("end")
    return run.config.seed
"""
CONFIG = "entry: pausing.main\ndevice: cpu\nnproc: 1\nmax_restarts: 2\ncheckpoint: {every: 2, keep: 1}\n"
TRAIN = ["train", "pausing.yaml", "run_dir=runs/a"]


def make_project(folder):
    folder.mkdir()
    (folder / "pausing.py").write_text(PAUSING)
    (folder / "pausing.yaml").write_text(CONFIG)
    return folder


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path / "project")


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """The same experiment, left alone."""
    project = make_project(tmp_path_factory.mktemp("straight") / "project")
    toolkit(*TRAIN, cwd=project)
    return project / "runs" / "a"


@pytest.fixture
def pausing(project, tmp_path):
    return lambda moment, *command: started(*command, cwd=project, env={"PAUSE_AT": moment, "SIGNS": str(tmp_path)})


def last_words(process, code=1):
    said = process.communicate(timeout=120)[0]
    assert process.returncode == code, said
    assert not any(word in said for word in ("Traceback", "Free some space", "Restart", "/proc/")), said
    return said


def test_a_moved_run_stops_spares_the_next_one_and_resumes(pausing, project, straight, tmp_path):
    first, old = project / "runs" / "a", project / "runs" / "old one"
    with pausing("step", *TRAIN) as process:
        wait_until(lambda: (tmp_path / "paused").exists() and any(first.glob("checkpoints/step-*4")), process)
        first.rename(old)
        toolkit(*TRAIN, "seed=7", cwd=project)
        second = files_of(first)
        (tmp_path / "go").touch()
        said = last_words(process)
    assert f"{first} was moved to {old}" in said
    assert f"toolkit resume '{old}'" in said
    assert "was moved" in show(old)["attempts"][-1]["error"]
    assert "was moved" in (old / "logs" / "launcher.log").read_text()
    toolkit("resume", old, cwd=project)
    assert_same_run(old, straight)
    assert files_of(first) == second


@pytest.mark.parametrize("moment", [long("set-up"), "save", long("end")])
def test_a_rank_spares_the_next_run_while_its_launcher_is_suspended(pausing, project, straight, tmp_path, moment):
    first = project / "runs" / "a"
    with pausing(moment, *TRAIN, "seed=7") as process:
        wait_until((tmp_path / "paused").exists, process)
        if moment == "save":  # the loop runs on beside the save
            wait_until(lambda: (first / "output" / "note.txt").read_text().endswith("step 5"), process)
        (warm,) = [each for each in psutil.Process(process.pid).children() if WARM in each.cmdline()]
        (parent,) = [each for each in warm.children() if each.cmdline() == warm.cmdline()]
        process.send_signal(signal.SIGSTOP)
        (project / "runs").rename(project / "kept")
        shutil.copytree(straight, first)
        shutil.copytree(first / "checkpoints" / "step-00000012", first / "checkpoints" / "step-00000010")
        second = files_of(first)
        (tmp_path / "go").touch()
        wait_until(lambda: not is_alive(parent), seconds=120)
        process.send_signal(signal.SIGCONT)
        assert f"toolkit resume {project / 'kept' / 'a'}" in last_words(process)
    assert files_of(first) == second
    assert "going on" in (project / "kept" / "a" / "logs" / "rank0.log").read_text()
    if moment == "save":
        assert show(project / "kept" / "a")["checkpoints"] == [4]


def test_a_run_whose_folder_is_deleted_and_made_again_stops_within_its_step(pausing, project, straight, tmp_path):
    first = project / "runs" / "a"
    with pausing("step", *TRAIN, "seed=7") as process:
        wait_until((tmp_path / "paused").exists, process)
        wait_until(lambda: any(first.glob("checkpoints/step-*4")) and any(first.glob("summaries/events*")), process)
        process.send_signal(signal.SIGSTOP)
        shutil.rmtree(first)
        second = files_of(shutil.copytree(straight, first))
        process.send_signal(signal.SIGCONT)
        said = last_words(process)
    assert "was deleted, replaced or moved" in said
    assert files_of(first) == second


def test_an_evaluation_stops_when_its_run_is_moved(pausing, project, straight, tmp_path):
    first = shutil.copytree(straight, project / "runs" / "a")
    with pausing("end", "eval", first) as process:
        wait_until((tmp_path / "paused").exists, process)
        first.rename(project / "old")
        assert "was deleted, replaced or moved" in last_words(process)
    assert not first.exists()
    assert rows(project / "old") == rows(straight)


def test_a_scripts_record_follows_its_folder(pausing, project, tmp_path):
    (project / "script.py").write_text(PAUSING.partition("def pause_in")[0].replace("import torch", ""))
    with (project / "script.py").open("a") as script:
        script.write("pause_at('script')\nPath('out.txt').write_text('done')\n")
    first, old = project / "runs" / "a", project / "runs" / "old"
    with pausing("script", "run", "--run-dir", first, "--", sys.executable, "script.py") as process:
        wait_until((tmp_path / "paused").exists, process)
        first.rename(old)
        toolkit("run", "--run-dir", first, "--", "true", cwd=project)
        second = files_of(first)
        (tmp_path / "go").touch()
        assert f"toolkit verify {old}" in last_words(process, code=0)
    assert files_of(first) == second
    assert show(old)["status"] == "finished"
    assert "out.txt" in json.loads((old / "outputs.json").read_text())
    assert "going on" in (old / "logs" / "rank0.log").read_text()
