"""What a run folder holds."""

import json
import subprocess
import sys

import pytest
import torch

from harness import copy_project, files_of, refused, show, toolkit

READER = """\
import json, os, runpy
from pathlib import Path
import checks
from lib import helper

PASSWORD = "ENV-SECRET-VALUE"

def main(run):
    runpy.run_path("lib/by_path.py")
    json.loads((Path(__file__).parent / "table.json").read_text())
    Path("notes.txt").write_text("written by the run")
    assert (run.config.db.password, PASSWORD) == ("typed-secret", os.environ["MY_API_KEY"])
    print("connecting with", PASSWORD, run.config.db.password, run.config.db.url)
    run.log(note=PASSWORD)
    checks.linear(run)
"""
SECRETS = {"MY_API_KEY": "ENV-SECRET-VALUE"}
CONFIG = (
    "defaults: [checks]\nentry: reader.main\ndata: {root: set}\ndb: {password: null, url: 'pg://me:url-secret@db'}\n"
)


def git(*arguments, cwd):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.run(["git", *identity, *arguments], cwd=cwd, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = copy_project(tmp_path_factory.mktemp("record"))
    (project / ".gitignore").write_text("private.yaml\n")
    git("init", cwd=project), git("add", ".", cwd=project), git("commit", "-m", "Start", cwd=project)
    files = {
        "reader.py": READER,
        "lib/helper.py": "",
        "lib/by_path.py": "",
        "table.json": "[1]",
        "set/a.json": "1",
        "private.yaml": "",
    }
    for name, text in (files | {"cfgs/reader.yaml": CONFIG, "weights.pt": ""}).items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    env = SECRETS | {"MKL_CBWR": "COMPATIBLE", "PRIVATE_NOTE": "mine"}
    toolkit("train", "reader", "db.password=typed-secret", "nproc=2", "run_dir=run", cwd=project, env=env)
    return project / "run"


def test_the_folder_has_its_parts(run):
    assert {"hparams.json", "metrics.jsonl", "manifest.json", "cfgs", "logs", "checkpoints", "summaries", "output"} <= {
        path.name for path in run.iterdir()
    }
    assert set(files_of(run / "logs")) == {"launcher.log", "rank0.log", "rank1.log"}
    assert set(files_of(run / "cfgs")) == {"reader.yaml", "checks.yaml", "toolkit_defaults.yaml", "hydra-job.json"}
    assert json.loads((run / "manifest.json").read_text())["format_version"] == 3
    assert show(run)["attempts"][0]["command"][1:4] == [
        "train",
        "reader",
        "db.password=<secret:TOOLKIT_SECRET_DB_PASSWORD>",
    ]


def test_provenance(run):
    provenance = json.loads((run / "provenance" / "attempt-1.json").read_text())
    assert provenance["packages"]["pytest"] == pytest.__version__
    assert provenance["versions"]["torch"] == torch.__version__
    assert {"cuda", "cudnn", "nccl"} <= provenance["versions"].keys()
    assert provenance["git"]["commit"] == git("rev-parse", "HEAD", cwd=run.parent).strip()
    assert "?? reader.py" in provenance["git"]["status"]
    assert provenance["environment"]["MKL_CBWR"] == "COMPATIBLE"
    assert "PRIVATE_NOTE" not in provenance["environment"]


def test_the_source_copy_has_untracked_code_and_no_data_or_ignored_file(run):
    copied = set(files_of(run / "source" / "project"))
    assert {"reader.py", "lib/helper.py", "checks.py", "cfgs/reader.yaml"} <= copied
    assert not copied & {"private.yaml", "weights.pt", "set/a.json", "notes.txt"}


def test_no_file_holds_a_secret(run):
    everything = b"".join(files_of(run).values())
    assert b"connecting with <secret:MY_API_KEY>" in everything
    for secret in (b"ENV-SECRET-VALUE", b"typed-secret", b"url-secret"):
        assert secret not in everything


def test_changed_data_is_refused_and_moved_data_is_not(run):
    project, env = run.parent, SECRETS | {"TOOLKIT_SECRET_DB_URL": "url-secret"}
    resume = ("resume", "run", "steps=7", "db.password=typed-secret")
    assert set(json.loads((run / "data.json").read_text())) == {"data.root", "table.json", "lib/by_path.py"}
    assert "TOOLKIT_SECRET_DB_URL, which is not set" in refused(*resume, cwd=project, env=SECRETS)
    (project / "table.json").write_text("[2]")
    (project / "set" / "b.json").write_text("2")
    message = refused(*resume, cwd=project, env=env)
    assert "changed: table.json" in message
    assert "new: set/b.json" in message

    (project / "table.json").write_text("[1]")
    (project / "set" / "b.json").unlink()
    (project / "set").rename(project / "elsewhere")
    toolkit(*resume, "data.root=elsewhere", cwd=project, env=env)
    assert (show(run)["step"], show(run)["guarantee"]) == (7, "exact")
    assert json.loads((run / "provenance" / "attempt-2.json").read_text())["environment"]["MKL_CBWR"] == "COMPATIBLE"


def test_the_last_few_and_the_best_are_kept_and_plain_torch_loads_them(reference):
    summary = show(reference)
    assert summary["checkpoints"] == sorted({80, 90, 100, summary["best_checkpoint"]})
    script = (
        "import sys, safetensors.torch, torch; weights = safetensors.torch.load_file(sys.argv[1]); "
        "torch.nn.Linear(8, 1).load_state_dict({k[10:]: v for k, v in weights.items() if k.startswith('sometimes')})"
    )
    subprocess.run(
        [sys.executable, "-c", script, reference / "checkpoints/step-00000100/model.safetensors"], check=True
    )
    assert {path.suffix for path in reference.glob("checkpoints/*/*")} == {".json", ".safetensors"}


def test_too_much_source_is_refused_before_anything_is_written(project):
    (project / "generated.py").write_text("#" * 2**21)
    assert "generated.py" in refused("train", "tricky", "source_limit_mb=1", cwd=project)
    assert not (project / "runs").exists()


def test_a_mistyped_entry_is_refused_before_anything_is_written(project):
    assert "Did you mean 'tricky'?" in refused("train", "tricky", "entry=triky.main", cwd=project)
    assert not (project / "runs").exists()
