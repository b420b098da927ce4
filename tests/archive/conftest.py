import json
import subprocess
import sys

import pytest

from harness import toolkit

EXPERIMENT = """
from pathlib import Path

import torch


def main(run):
    rows = torch.tensor([float(word) for word in Path(run.config.numbers).read_text().split()]).view(-1, 2)
    rows = rows * float(Path(run.config.data.root, "gain.txt").read_text())
    model = torch.nn.Linear(2, 1)
    model.frozen = torch.nn.Parameter(torch.randn(2**21), requires_grad=False)
    learner = run.learner("model", model, lambda params: torch.optim.SGD(params, 0.01))
    data = run.loader(rows, batch_size=4, micro_batch_size=2)
    run.track(notes={"read": run.config.numbers})
    for step in run.steps(run.config.steps):
        run.log(learner.update(lambda model, x: model(x).square().mean(), next(data)))
        run.log({"val/loss": abs(step - 2)})
    run.log(read=run.config.numbers)
"""


class Author:
    """Someone with a name, a home and a repository, whose run mentions them wherever it can."""

    def __init__(self, base):
        self.home = base / "homes" / "zelda"
        self.project = self.home / "my projét"
        self.run = self.project / "runs" / "a"
        self.variables = {"HOME": str(self.home), "LOGNAME": "zelda", "HF_TOKEN": "hf_" + "a1B2c3" * 6}

    def train(self):
        (self.project / "data").mkdir(parents=True)
        (self.project / "data" / "gain.txt").write_text("0.3125")
        (self.home / "numbers.txt").write_text(" ".join(map(str, range(16))))
        (self.project / "line.py").write_text(EXPERIMENT)
        config = {"entry": "line.main", "steps": 6, "numbers": f"{self.home}/numbers.txt", "tensorboard": False}
        config |= {"data": {"root": f"{self.project}/data"}, "checkpoint": {"every": 2}, "contact": "z.f@hyrule.edu"}
        (self.project / "line.yaml").write_text(json.dumps(config))
        for words in ("init -qb zelda-wip", "remote add origin git@example.org:hyrule-lab/triforce.git"):
            subprocess.run(["git", *words.split()], cwd=self.project, check=True)
        overrides = ["nproc=1", f"run_dir='{self.run}'", "tags=[zelda]", "wandb.entity=hyrule-lab"]
        toolkit("train", "line.yaml", *overrides, cwd=self.project, env=self.variables)
        manifest = json.loads((self.run / "manifest.json").read_text())
        manifest["attempts"][0] |= {"host": "kakariko7.hyrule.edu", "error": f"kakariko7 lacks {sys.executable}"}
        (self.run / "manifest.json").write_text(json.dumps(manifest))
        said = toolkit("pack", self.run, "-o", self.home / "a.zip", cwd=self.project, env=self.variables).stdout
        (self.home / "said.txt").write_text(said)


@pytest.fixture(scope="session")
def author(once):
    return Author(once("packed", lambda folder: Author(folder).train()))


@pytest.fixture
def as_author(author, monkeypatch):
    for name, value in author.variables.items():
        monkeypatch.setenv(name, value)
    return author


@pytest.fixture
def archive(author):
    return author.home / "a.zip"
