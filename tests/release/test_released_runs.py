"""Runs that each release makes here and now, in the hands of today's code. Digests differ between CPU models."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from toolkit.record.formats import FORMAT_VERSION

from harness import assert_same_run, copy_as_if_killed, files_but_findings, rows, show, toolkit

TRAIN = ["train", "tricky", "steps=50"]
WHEREABOUTS = """\
import sys


def main(run):
    from toolkit.config.files import BUILT_IN

    ours = [module for name, module in sys.modules.items() if name.partition(".")[0] == "toolkit"]
    return [str(BUILT_IN), *(module.__file__ for module in ours)]
"""
SCRIPT = """\
import random
from pathlib import Path

import numpy as np

Path("out").mkdir(exist_ok=True)
np.save("out/draws.npy", float(Path("scale.txt").read_text()) * np.random.rand(5) + random.random())
"""
# It seeds itself and lists a folder, and a new run treats both otherwise than a released one did.
HABITS = """\
import os
import signal

import torch


def main(run):
    torch.manual_seed(7)
    samples = torch.tensor([[float(name)] for name in os.listdir("numbers")])
    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.5))
    learner = run.learner("model", model, lambda params: torch.optim.Adam(params, 0.1))
    data = run.loader(samples, 4, 2)
    for step in run.steps(8):
        run.log(learner.update(lambda model, x: (model(x) - x).square().mean(), next(data)))
        if step == int(os.environ.get("KILL_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
"""
# It reads keys whose names toolkit has taken since.
NAMESAKES = """\
import os
import signal

import torch


def main(run):
    scale = run.config.get("per_rank", 3) * (run.config.get("fsdp_blocks") or 1)
    learner = run.learner("model", torch.nn.Linear(1, 1), lambda params: torch.optim.SGD(params, 0.01))
    data = run.loader(torch.arange(8.0).view(8, 1), 4, 2)
    for step in run.steps(4):
        run.log(learner.update(lambda model, x: (model(x) - scale).square().mean(), next(data)))
        if step == int(os.environ.get("STOP_AT", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture(scope="module")
def project(release, tmp_path_factory):
    return shutil.copytree(release.checkout / "tests" / "project", tmp_path_factory.mktemp("released") / "project")


@pytest.fixture(scope="module")
def finished(release, project):
    toolkit(*TRAIN, "nproc=1", "run_dir=runs/finished", cwd=project, env=release.env)
    return project / "runs" / "finished"


@pytest.fixture(scope="module")
def stopped(release, project):
    env = release.env | {"FAULT": "SIGTERM 33 all"}
    toolkit(*TRAIN, "nproc=2", "run_dir=runs/stopped", cwd=project, env=env, code=75)
    return project / "runs" / "stopped"


def format_of(run_dir):
    return json.loads((run_dir / "manifest.json").read_text())["format_version"]


def logged_values(run_dir):
    return [{name: value for name, value in row.items() if name != "fingerprint"} for row in rows(run_dir)]


@pytest.mark.long
def test_the_releases_ranks_import_the_released_code_and_configs(release, tmp_path):
    (tmp_path / "whereabouts.py").write_text(WHEREABOUTS)
    (tmp_path / "where.yaml").write_text("entry: whereabouts.main\ndevice: cpu\n")
    toolkit("train", "where.yaml", "nproc=1", "run_dir=run", cwd=tmp_path, env=release.env)
    paths = json.loads((tmp_path / "run" / "result.json").read_text())
    assert str(release.installed / "toolkit" / "runtime" / "rank.py") in paths
    assert [path for path in paths if not Path(path).is_relative_to(release.installed)] == []


def test_they_are_shown_listed_compared_and_reported(release, project, finished, stopped, tmp_path):
    for run_dir in (finished, stopped):
        as_released = json.loads(toolkit("show", run_dir, "--json", cwd=project, env=release.env).stdout)
        now = show(run_dir)
        for then, attempt in zip(as_released.pop("attempts"), now["attempts"], strict=True):
            assert then.items() <= attempt.items()
        assert as_released.items() <= now.items()
    listed = json.loads(toolkit("ls", "--json", cwd=project).stdout)
    assert {(run["status"], run["step"]) for run in listed} == {("finished", 50), ("interrupted", 33)}
    assert "equal at every step up to 33" in toolkit("diff", finished, stopped, cwd=project, code=1).stdout
    toolkit("report", finished, stopped, "-o", tmp_path / "report.html", cwd=project)
    assert all(show(run_dir)["id"] in (tmp_path / "report.html").read_text() for run_dir in (finished, stopped))


@pytest.mark.long
def test_eval_gives_the_score_that_training_ended_on(project, finished, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "run")
    toolkit("eval", copy, "nproc=1", cwd=project)
    assert rows(copy / "output" / "eval-step50")[-1]["final/loss"] == rows(finished)[-1]["final/loss"]


@pytest.mark.long
def test_a_finished_run_verifies_and_stays_as_it_was(project, finished):
    before = files_but_findings(finished)
    toolkit("verify", finished, cwd=project)
    assert files_but_findings(finished) == before
    assert [each["outcome"] for each in show(finished)["verified"]] == ["equal"]


def test_a_stopped_run_resumes_to_the_released_bits_and_reproduces(release, project, finished, stopped, tmp_path):
    resumed = shutil.copytree(stopped, tmp_path / "resumed")
    toolkit("resume", resumed, "nproc=1", cwd=project)
    assert [attempt["from_step"] for attempt in show(resumed)["attempts"]] == [0, 33]
    assert_same_run(resumed, finished)
    toolkit("reproduce", resumed, "nproc=1", "--run-dir", tmp_path / "again", cwd=project)
    assert_same_run(tmp_path / "again", finished)
    assert format_of(resumed) == format_of(tmp_path / "again") == release.format_version


@pytest.mark.long
def test_a_killed_run_resumes_to_the_released_bits(project, finished, tmp_path):
    killed = copy_as_if_killed(finished, tmp_path / "killed")
    toolkit("resume", killed, "nproc=2", cwd=project)
    assert 0 < show(killed)["attempts"][-1]["from_step"] < 50
    assert_same_run(killed, finished)


@pytest.mark.long
def test_a_run_keeps_the_seeding_and_ordering_that_it_began_with(release, tmp_path):
    (tmp_path / "habits.py").write_text(HABITS)
    (tmp_path / "habits.yaml").write_text("entry: habits.main\ndevice: cpu\ncheckpoint: {every: 2}\n")
    (tmp_path / "numbers").mkdir()
    for number in (5, 11, 2, 8, 0, 9, 3, 7, 1, 10, 6, 4):
        (tmp_path / "numbers" / str(number)).touch()
    train = ["train", "habits.yaml", "nproc=1"]
    toolkit(*train, "run_dir=whole", cwd=tmp_path, env=release.env)
    toolkit(*train, "run_dir=killed", cwd=tmp_path, env=release.env | {"KILL_AT": "7"}, code=1)
    toolkit("resume", "killed", "nproc=2", cwd=tmp_path)
    assert show(tmp_path / "killed")["attempts"][-1]["from_step"] > 0
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
    toolkit("verify", "killed", cwd=tmp_path)
    toolkit("reproduce", "whole", "--run-dir", "again", cwd=tmp_path)
    assert_same_run(tmp_path / "again", tmp_path / "whole")


def test_todays_code_trains_to_the_released_bits(release, project, finished, tmp_path):
    today = tmp_path / "today"
    toolkit(*TRAIN, "nproc=2", f"run_dir={today}", cwd=project)
    assert (format_of(finished), format_of(today)) == (release.format_version, FORMAT_VERSION)
    assert (show(today)["digest"], show(today)["guarantee"]) == (show(finished)["digest"], "exact")
    assert logged_values(today) == logged_values(finished)
    assert "The results are the same." in toolkit("diff", finished, today, cwd=project).stdout


@pytest.mark.long
def test_a_recorded_script_verifies_and_is_seeded_as_it_was(release, tmp_path):
    (tmp_path / "draw.py").write_text(SCRIPT)
    (tmp_path / "scale.txt").write_text("2")
    command = ["--seed", "5", "--", sys.executable, "draw.py"]
    toolkit("run", "--run-dir", "released", *command, cwd=tmp_path, env=release.env)
    assert "out/draws.npy" in toolkit("verify", "released", cwd=tmp_path).stdout
    shutil.rmtree(tmp_path / "out")
    toolkit("run", "--run-dir", "today", *command, cwd=tmp_path)
    assert (tmp_path / "today/outputs.json").read_text() == (tmp_path / "released/outputs.json").read_text()
    toolkit("diff", "released", "today", cwd=tmp_path)


@pytest.mark.long
def test_a_run_with_keys_that_toolkit_has_taken_since_resumes_and_verifies(release, tmp_path):
    (tmp_path / "namesakes.py").write_text(NAMESAKES)
    own = "per_rank: 4\n" + "fsdp_blocks: 2\n" * (release.format_version == 1)
    (tmp_path / "own.yaml").write_text(f"entry: namesakes.main\ndevice: cpu\nnproc: 1\n{own}")
    toolkit("train", "own.yaml", "run_dir=straight", cwd=tmp_path, env=release.env)
    toolkit("train", "own.yaml", "run_dir=run", cwd=tmp_path, env=release.env | {"STOP_AT": "2"}, code=75)
    toolkit("verify", "straight", "nproc=1", cwd=tmp_path)
    toolkit("resume", "run", cwd=tmp_path)
    assert_same_run(tmp_path / "straight", tmp_path / "run")
    assert show(tmp_path / "run")["guarantee"] == "exact"


@pytest.mark.long
def test_a_run_does_not_gain_a_later_key_when_it_is_trained_again(release, tmp_path):
    (tmp_path / "namesakes.py").write_text(NAMESAKES)
    (tmp_path / "own.yaml").write_text("entry: namesakes.main\ndevice: cpu\nnproc: 1\n")
    toolkit("train", "own.yaml", "run_dir=run", cwd=tmp_path, env=release.env | {"STOP_AT": "2"}, code=75)
    toolkit("train", "own.yaml", "run_dir=run", cwd=tmp_path)
    assert "per_rank" not in json.loads((tmp_path / "run" / "hparams.json").read_text())
