"""One run on three ranks: killed, stopped, finished and extended, with both trackers on."""

import os

import psutil
import pytest
from trackers.stored import events, logged, scalars, wandb_history, wandb_parts, wandb_runs

from harness import copy_project, files_of, kill_9, rows, show, started, toolkit, wait_until

PAINTER = """\
import os
from PIL import Image
import tricky

def paint(run, moment, misbehave=tricky.misbehave):
    if run.is_main and moment in (5, "after"):
        Image.new("RGB", (4, 4), (run.step, 0, 0)).save(run.output_dir / ("early.png" if moment == 5 else "last.png"))
        print("using", os.environ["MY_API_KEY"], run.config.db.password, run.config.db.url)
    misbehave(run, moment)

def main(run):
    tricky.misbehave = paint
    run.log(note=os.environ["MY_API_KEY"])
    tricky.main(run)
"""
CONFIG = """\
defaults: [tricky]
entry: painter.main
steps: 20
db: {password: null, url: 'pg://me:config-secret@db'}
tags: [ours]
wandb: {mode: offline, project: paintings, entity: team, tags: [theirs]}
"""
SECRETS = {"MY_API_KEY": "environment-secret", "WANDB_API_KEY": "0123456789" * 4}
AGAIN = {"TOOLKIT_SECRET_DB_URL": "config-secret", "TOOLKIT_SECRET_DB_PASSWORD": "typed-secret"}


@pytest.fixture(scope="module")
def run(tmp_path_factory, silent_server):
    project = copy_project(tmp_path_factory.mktemp("mirrored"))
    (project / "painter.py").write_text(PAINTER)
    (project / "cfgs" / "painter.yaml").write_text(CONFIG)
    run, env = project / "run", SECRETS | silent_server.env | {"WANDB_RUN_ID": "another", "WANDB_MODE": "online"}
    train = ("train", "painter", "db.password=typed-secret", "nproc=3", "run_dir=run")
    with started(*train, cwd=project, env=env | {"FAULT": "hang 16 0"}) as process:
        # Past the checkpoint of step 10, and live: the run has not ended.
        wait_until(lambda: any(row["step"] == 14 for row in wandb_history(run)), process)
        holders = [
            child.cmdline()
            for child in psutil.Process(process.pid).children(recursive=True)
            if any(file.path.endswith(".toolkit.lock") and not file.flags & os.O_PATH for file in child.open_files())
        ]
        assert len(holders) >= 3, "each rank holds the lock"
        assert all("toolkit.launcher.parent" in words for words in holders)
        kill_9(process)
    toolkit("resume", "run", "nproc=3", cwd=project, env=env | AGAIN | {"FAULT": "SIGTERM 18 1"}, code=75)
    toolkit("resume", "run", "nproc=3", cwd=project, env=env | AGAIN)
    toolkit("resume", "run", "nproc=4", "steps=25", cwd=project, env=env | AGAIN)
    return run


def test_wandb_holds_each_row_once(run):
    history = wandb_history(run)
    assert [row["_step"] for row in history] == list(range(26))
    assert [logged(row) for row in history] == rows(run)
    assert "final/loss" in history[20]


def test_every_attempt_and_rank_is_one_wandb_run(run):
    assert [attempt["from_step"] for attempt in show(run)["attempts"]] == [0, 10, 18, 20]
    assert len(wandb_parts(run)) == 4
    names = ("run_id", "display_name", "project", "entity")
    described = {(*map(each.get, names), *each["tags"]) for each in wandb_runs(run)}
    assert described == {(show(run)["id"], "painter", "paintings", "team", "ours", "theirs")}
    config = wandb_runs(run)[-1]["config"]["update"]
    assert (config["steps"], config["db"]["password"]) == (25, "${oc.env:TOOLKIT_SECRET_DB_PASSWORD}")


def test_tensorboard_holds_each_step_once(run):
    assert [event.step for event in events(run)] == list(range(26))
    for tag in ("loss", "final/loss"):
        assert scalars(run, tag) == [(row["step"], pytest.approx(row[tag])) for row in rows(run) if tag in row] != []


def test_each_version_of_a_picture_is_sent_once(run):
    in_wandb = [(name, row["step"]) for row in wandb_history(run) for name in row if name.endswith(".png.path")]
    in_events = [(each.tag, event.step) for event in events(run) for each in event.summary.value if each.image.width]
    assert [name for name, _ in in_wandb] == [f"output/{name}.png.path" for name in ("early", "last", "last")]
    assert [name for name, _ in in_events] == ["early.png", "last.png", "last.png"]
    assert in_wandb[-1][1] == in_events[-1][1] == 25
    assert (run / "output" / "last.png").read_bytes() in files_of(wandb_parts(run)[-1].parent / "files").values()


def test_no_file_holds_a_secret(run):
    everything = b"".join(files_of(run).values())
    assert b"using <secret:MY_API_KEY>" in everything
    for secret in (*SECRETS.values(), *AGAIN.values()):
        assert secret.encode() not in everything


def test_nothing_leaves_the_machine_or_points_out_of_the_folder(run, silent_server):
    assert not silent_server.was_called()
    assert not [path for path in run.rglob("*") if path.is_symlink()]
