"""One real run whose names hold escape codes and whose settings hold secrets, and what the commands make of it."""

import json
import os
import shutil
import subprocess
import zipfile

import pytest

from toolkit.cli.main import main

from harness import TOOLKIT, files_of, rows, show, toolkit

CODE = "\x1b[2J\x07\x9b\r"
SPELT = r"\x1b[2J\x07\x9b"
PROGRAM = f"""
import torch

def main(run):
    learner = run.learner("model", torch.nn.Linear(1, 1), lambda params: torch.optim.SGD(params, 0.1))
    data = run.loader(torch.ones(4, 1), 2)
    run.track(session={{"header": run.config.password_prod.encode()}})
    for step in run.steps(run.config.steps):
        run.log(learner.update(lambda model, x: model(x).mean(), next(data)))
        run.log({{"val/" + {CODE!r}: step, "text": {CODE!r} + "x", "said": run.config.auth.partition(":")[2]}})
    run.log(score=1)
"""
SECRETS = {
    **{key: f"{key}-Zq7" for key in ("password_prod", "dbpassword", "api_key_2", "hf_token_write", "github_pat")},
    "auth": "bob:word-Zq7",
    "fetch": "curl -u bob:Zq7 https://host",
    "url": "postgres://me:a/Zq7@host/db",
}
SCRIPT = """#!/bin/sh
export HF_TOKEN=hf_abcdZq7efgh
MY_PASSWORD="two Zq7" toolkit train a.yaml "$@"
wandb login 0123456789abcdef0123456789abcdef01234567
curl -u bob:3-Zq7 https://host
"""
NAME = f"a{CODE}.yaml"


def train(project):
    config = {"entry": "a.main", "steps": 2, "nproc": 1, "tensorboard": False, "tags": [CODE], f"note{CODE}": CODE}
    (project / "a.py").write_text(PROGRAM)
    (project / "run.sh").write_text(SCRIPT)
    (project / NAME).write_text(json.dumps(config | SECRETS))
    (project / "said").write_text(toolkit("train", NAME, "-m", "seed=1", cwd=project).output, newline="")


@pytest.fixture
def project(once, monkeypatch):
    folder = once("awkward", train)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def run(project):
    (folder,) = project.glob("runs/a*-*-*")
    return folder


@pytest.fixture
def exported(monkeypatch):
    for key, value in (SECRETS | {"fetch": "bob:Zq7", "url": "a/Zq7"}).items():
        monkeypatch.setenv(f"TOOLKIT_SECRET_{key.upper()}", value)


def test_no_secret_reaches_the_record_or_the_archive(project, run, tmp_path):
    assert main(["pack", str(run), "-o", str(tmp_path / "a.zip")]) == 0
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        files = files_of(run) | {name: archive.read(name) for name in archive.namelist()}
    assert [name for name, content in files.items() if b"Zq7" in content or b"0123456789abcdef012" in content] == []
    assert b'toolkit train a.yaml "$@"' in files["source/project/run.sh"]
    assert "Zq7" not in (project / "said").read_text()


def test_escape_codes_reach_the_terminal_as_text(project, run, exported, tmp_path, capsys):
    other = shutil.copytree(run, tmp_path / CODE)
    (other / "hparams.json").write_text((other / "hparams.json").read_text().replace('"note', '"remark'))
    said = [(project / "said").read_bytes().decode(), (run / "logs" / "launcher.log").read_bytes().decode()]
    for words in (["ls"], ["show", run], ["diff", run, other], ["resume", other], ["show", tmp_path / "no" / CODE]):
        main(list(map(str, words)))
        said.append("".join(capsys.readouterr()))
    for text in said:
        assert SPELT in text
        assert text.replace("\n", "").isprintable(), text


@pytest.mark.parametrize(
    "words",
    [
        ["train", NAME, "run_dir=ftp://bucket/a"],
        ["train", NAME, "-m", "seed=1,2", "run_dir=gcs://bucket/a"],
        ["train", NAME, "init_from=ftp://bucket/a@2"],
        ["branch", "latest", "run_dir=ftp://bucket/a"],
        ["reproduce", "latest", "--run-dir", "ftp://bucket/a"],
        ["pack", "latest", "-o", "az://bucket/a.zip"],
        ["unpack", "a.zip", "s3://bucket/a"],
        ["resume", "ftp://bucket/a"],
        ["ls", "simplecache::s3://bucket"],
    ],
)
def test_a_url_that_is_no_stored_run_is_refused_and_makes_no_folder(project, exported, words, capsys):
    assert main(words) == 2
    assert " a URL, but" in capsys.readouterr().err
    assert not list(project.glob("*:"))


@pytest.mark.long
@pytest.mark.skipif(os.getuid() == 0 and not shutil.which("setpriv"), reason="root may write anywhere")
def test_a_read_only_run_is_evaluated_into_the_working_folder(run, exported, tmp_path):
    theirs = shutil.copytree(run, tmp_path / "theirs")
    (mine := tmp_path / "mine").mkdir()
    subprocess.run(["chmod", "-R", "a-w", theirs], check=True)
    command = [*["setpriv", "--bounding-set=-dac_override"] * (os.getuid() == 0), *TOOLKIT, "eval", theirs]
    refusal = subprocess.run(command, cwd=theirs, capture_output=True, text=True)
    assert "Run the command from a folder that you can write to" in refusal.stderr
    subprocess.run(command, cwd=mine, check=True)
    (output,) = mine.glob("runs/theirs-output/eval-step*")
    assert rows(output)[-1]["score"] == 1
    assert show(theirs)["digest"] == show(run)["digest"]
