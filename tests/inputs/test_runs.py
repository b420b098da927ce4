"""One real run that reads its inputs in every way, is stopped, and is resumed after each of them has changed."""

import json
import shutil
import sqlite3

import numpy as np
import pytest
import safetensors.torch
import torch

from harness import copy_project, refused, show, toolkit

transformers = pytest.importorskip("transformers")

READER = """\
import os, signal, sqlite3, subprocess
from pathlib import Path
import numpy as np, safetensors.torch, torch, transformers

class Files:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index + float(Path("in_the_loop.txt").read_text())])

def main(run):
    shift = safetensors.torch.load_file("teacher.safetensors")["value"].item()
    shift += sqlite3.connect("table.db").execute("select x from t").fetchone()[0]
    shift += float(np.memmap(os.environ["ELSEWHERE"], dtype="f4")[0])
    shift += float(subprocess.check_output(["cat", "by_a_child.txt"]))
    torch.from_file("by_torch.bin", size=1)
    for name in ("folder", "me/net"):
        transformers.AutoModel.from_pretrained(name)
    if run.rank == 1:
        Path("by_rank_1.txt").read_text()
    learner = run.learner("model", torch.nn.Linear(1, 1), lambda params: torch.optim.SGD(params, 0.01))
    data = run.loader(Files(), 4, 2)
    for step in run.steps(12):
        learner.update(lambda model, x: (model(x) - shift).square().mean(), next(data))
        if run.is_main:
            torch.save(step, "export.pt")
        if step % 2 and run.is_main:
            torch.load("export.pt")
        if step == int(os.environ.get("STOP_AT", 0)):
            signal.raise_signal(signal.SIGTERM)
"""
INPUTS = [
    *("teacher.safetensors", "in_the_loop.txt", "table.db", "by_a_child.txt", "by_torch.bin", "by_rank_1.txt"),
    *("folder/model.safetensors", "../elsewhere.bin"),
]
FIRST, SECOND = "a" * 40, "b" * 40


def save_net(folder):
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=4, bos_token_id=0, eos_token_id=0)
    transformers.GPT2Model(config).save_pretrained(folder)


def save_in_hub_cache(repo, commit):
    snapshot = repo / "snapshots" / commit
    save_net(snapshot)
    for folder in ("blobs", "refs"):
        (repo / folder).mkdir(exist_ok=True)
    for file in list(snapshot.iterdir()):
        file.rename(repo / "blobs" / f"{commit}{file.stem}")
        file.symlink_to(f"../../blobs/{commit}{file.stem}")
    (repo / "refs/main").write_text(commit)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    project = copy_project(tmp_path_factory.mktemp("inputs"))
    (project / "reader.py").write_text(READER)
    for name in ("in_the_loop.txt", "by_a_child.txt", "by_rank_1.txt"):
        (project / name).write_text("1")
    safetensors.torch.save_file({"value": torch.ones(())}, project / "teacher.safetensors")
    np.ones(1, "f4").tofile(project / "by_torch.bin")
    np.ones(1, "f4").tofile(project.parent / "elsewhere.bin")
    sqlite3.connect(project / "table.db").executescript("create table t (x); insert into t values (1)")
    save_net(project / "folder")
    save_in_hub_cache(project.parent / "hub/models--me--net", FIRST)
    env = {"ELSEWHERE": f"{project.parent}/elsewhere.bin", "HF_HUB_CACHE": f"{project.parent}/hub"}
    env["HF_HUB_OFFLINE"] = "1"
    train = ("train", "checks", "entry=reader.main", "nproc=2", "workers=1", "run_dir=run")
    toolkit(*train, cwd=project, env=env | {"STOP_AT": "3"}, code=75)
    return project, env


def test_the_record_holds_the_inputs_and_nothing_else(stopped):
    project, env = stopped
    assert set(json.loads((project / "run/data.json").read_text())) == {
        *INPUTS[:-1],
        env["ELSEWHERE"],
        "folder/config.json",
        f"hub:me/net@{FIRST}/",
    }


@pytest.mark.parametrize("name", [*INPUTS, f"../hub/models--me--net/blobs/{FIRST}model"])
def test_a_changed_input_is_refused_by_name(stopped, name):
    project, env = stopped
    content = (project / name).read_bytes()
    (project / name).write_bytes(content[:-1] + b"2")
    message = refused("resume", "run", cwd=project, env=env)
    (project / name).write_bytes(content)
    assert (f"hub:me/net@{FIRST}/model.safetensors" if "hub" in name else name.removeprefix("..")) in message


def test_a_moved_branch_is_refused_and_a_moved_cache_is_not(stopped):
    project, env = stopped
    shutil.copytree(project.parent / "hub", project.parent / "another", symlinks=True)
    save_in_hub_cache(project.parent / "hub/models--me--net", SECOND)
    message = refused("resume", "run", "nproc=1", cwd=project, env=env)
    assert f"hub:me/net@main: was commit {FIRST}, is {SECOND}" in message
    shutil.rmtree(project.parent / "hub")
    toolkit("resume", "run", "nproc=1", cwd=project, env=env | {"HF_HUB_CACHE": f"{project.parent}/another"})
    assert (show(project / "run")["step"], show(project / "run")["guarantee"]) == (12, "exact")
