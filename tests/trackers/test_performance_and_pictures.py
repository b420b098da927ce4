"""One run that logs pictures and waits for its data: killed, stopped, finished and verified, with both trackers."""

import json
import re
import shutil

import pytest
from PIL import Image
from reading.folders import command
from trackers.stored import events, scalars, wandb_history

from toolkit.record.logged_pictures import LoggedPictures
from toolkit.record.performance import FIGURES

from harness import kill_9, rows, show, started, toolkit, wait_until

PROGRAM = """
import os
import signal
import time

import torch
from PIL import Image


class Slow:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.full((2,), index / 64)


def main(run):
    learner = run.learner("model", torch.nn.Linear(2, 1), lambda weights: torch.optim.SGD(weights, 0.1))
    data = run.loader(Slow(), batch_size=4, micro_batch_size=2)
    run.log(given=Image.new("RGB", (5, 4), "red"))
    for step in run.steps(12):
        run.log(learner.update(lambda model, batch: model(batch).square().mean(), next(data)))
        if step == 2 and os.environ["RANK"] == "1":
            torch.ones(2**27)
            time.sleep(0.3)
        if step % 2 == 0 and run.is_main:
            run.log({"../samples": torch.full((3, 5, 6), step / 255)}, prefix="val/")
        if step % 4 == 0:
            run.log({"val/loss": abs(step - 4) + 0.5})
        if (step, os.environ.get("FAULT")) == (8, "hang"):
            time.sleep(300)
        if (step, os.environ.get("FAULT")) == (6, "stop"):
            os.kill(os.getpid(), signal.SIGTERM)
    run.log(final=torch.zeros(2, 1, 6, 6))
"""
CONFIG = "{entry: program.main, device: cpu, run_dir: run, checkpoint: {every: 4, keep: 1}, wandb: {mode: offline}}"
LOGGED = [(0, "given"), *((step, "val/../samples") for step in range(2, 13, 2)), (12, "final")]


@pytest.fixture(scope="module")
def run(tmp_path_factory, silent_server):
    project = tmp_path_factory.mktemp("seen")
    (project / "program.py").write_text(PROGRAM)
    (project / "program.yaml").write_text(CONFIG)
    run, env = project / "run", silent_server.env
    with started("train", "program.yaml", "nproc=2", cwd=project, env=env | {"FAULT": "hang"}) as process:
        # Past the checkpoint of step 4, so that the picture of step 6 is made twice.
        wait_until(lambda: len(rows(run)) == 8 and any(run.glob("checkpoints/step-*4")), process)
        wait_until(lambda: '"val/../samples": [\n    6' in read(run / "summaries/logged-pictures.json"), process)
        wait_until(lambda: any(row["step"] == 6 for row in wandb_history(run)), process)
        kill_9(process)
    toolkit("resume", "run", "nproc=1", cwd=project, env=env | {"FAULT": "stop"}, code=75)
    assert max(run.glob("pictures/val*/*.png")).name == "step-00000006.png"
    toolkit("resume", "run", "nproc=1", cwd=project, env=env)
    return run


def read(path):
    return path.read_text() if path.exists() else ""


def test_each_step_is_measured_once_and_apart_from_the_metrics(run):
    measured = list(map(json.loads, read(run / "performance.jsonl").splitlines()))
    steps = [row["step"] for row in measured]
    assert steps == sorted(set(steps)) == [row["total"]["steps"] for row in measured]
    total = measured[-1]["total"]
    assert (total["steps"], total["samples"]) == (12, 48)
    assert (4 * 2 + 8 * 4) * 0.004 < total["data_wait_seconds"] < total["seconds"] < show(run)["duration_seconds"]
    assert {name for row in rows(run) for name in row} == {"step", "loss", "lr", "val/loss", "fingerprint"}


def test_the_peak_memory_is_the_highest_ranks_and_outlives_a_kill(run):
    last = json.loads(read(run / "performance.jsonl").splitlines()[-1])
    assert show(run)["performance"]["peak_memory_gib"] > last["peak_memory_gib"] + 0.4


def test_the_log_and_show_give_the_pace(run):
    pace = r"step time [\d.]+ m?s  samples/s [\d.,]+  data wait \d+%  peak memory [\d.]+ [MG]iB"
    assert re.search(rf"step 12/12 .*\|  {pace}$", read(run / "logs/launcher.log"), re.MULTILINE)
    shown = command("show", run).out
    assert re.search(r"duration +\d", shown), "the killed attempt's time is known too"
    assert re.search(r"best +val/loss 0.5 at step 4\n", shown)
    assert list(show(run)["performance"]) == list(FIGURES)


def test_the_best_value_outlives_its_checkpoint(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("step-00000004", "wandb"))
    assert (show(copy)["checkpoints"], show(copy)["best"]["step"]) == ([12], 4)


def test_the_record_and_the_trackers_have_each_picture_once(run):
    stored = list(LoggedPictures(run).from_step(0))
    assert [(step, name) for step, name, _ in stored] == LOGGED
    assert sorted(path for _, _, path in stored) == sorted(run.rglob("step-*.png"))
    assert [Image.open(path).getpixel((0, 0)) for _, _, path in stored[1:-1]] == [(n, n, n) for n in range(2, 13, 2)]
    in_events = [(event.step, each.tag) for event in events(run) for each in event.summary.value if each.image.width]
    in_wandb = [(row["step"], row[key]) for row in wandb_history(run) for key in row if key.endswith(".caption")]
    assert in_events == LOGGED
    assert sorted(in_wandb) == sorted(LOGGED)


def test_the_trackers_have_the_performance_and_each_step_once(run):
    assert [event.step for event in events(run)] == [row["step"] for row in wandb_history(run)] == list(range(13))
    measured = list(map(json.loads, read(run / "performance.jsonl").splitlines()))
    for name in FIGURES:
        assert scalars(run, f"toolkit/{name}") == [(row["step"], pytest.approx(row[name])) for row in measured]
        assert wandb_history(run)[-1][f"toolkit/{name}"] == measured[-1][name]


def test_the_report_has_the_pictures_and_the_pace(run, tmp_path):
    command("report", run, "-o", tmp_path / "report.html", "--pictures", 5)
    page = read(tmp_path / "report.html")
    assert re.findall(r'data-step="(\d+)"', page) == ["12", "0", "2", "6", "12"]
    assert "samples a second by step" in page


@pytest.mark.long
def test_verify_is_not_upset(run):
    assert "Verified" in toolkit("verify", "run", "nproc=2", cwd=run.parent).output


@pytest.mark.long
def test_an_evaluation_keeps_its_pictures_apart(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    toolkit("eval", copy, "nproc=1", cwd=run.parent)
    assert [(step, name) for step, name, _ in LoggedPictures(copy / "output/eval-step4").from_step(0)] == [(4, "final")]
    assert [(step, name) for step, name, _ in LoggedPictures(copy).from_step(0)] == LOGGED
